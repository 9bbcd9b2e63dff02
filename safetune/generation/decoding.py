"""One batch of requests on one rank, token by token.

The host does not wait for each token. It reads the drawn tokens now and then, and only there
learns which rows have ended. Those leave the batch, and the ranks agree on whether to go on. Until
then they all run the model, since each takes part in every gather.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from safetune.cluster.device import to_device
from safetune.cluster.ranks import Ranks
from safetune.compat.generate import Decoder
from safetune.data.sample import Example
from safetune.generation.draws import Drawn, draw_tokens, seed_number
from safetune.generation.requests import Completion, OnTokens, Request

# Tokens that are drawn after a row's end are wasted, so the host reads often while rows are short.
MAX_UNREAD_SHARE = 1 / 8  # of the tokens so far
MAX_UNREAD_TOKENS = 16


@dataclass
class DecodingRow:
    """A request that is being answered."""

    index: int  # among all ranks' requests
    request: Request
    limit: int  # the most tokens that its answer may have
    is_running: bool = True
    completion: Completion = field(default_factory=Completion)

    def __post_init__(self) -> None:
        self.generator = np.random.default_rng(seed_number(self.request.decoding.seed))

    def append(self, token: int, log_prob: float, end_tokens: Collection[int]) -> None:
        """Add a token to the answer, unless that is complete."""
        if not self.is_running:
            return
        self.completion.ids.append(token)
        self.completion.log_probs.append(log_prob)
        self.completion.ended = token in end_tokens
        if self.completion.ended or len(self.completion.ids) == self.limit:
            self.is_running = False


@dataclass
class Batch:
    """The rows that a rank answers together. Every rank decodes a batch at the same time."""

    rows: list[DecodingRow]
    steps: int  # the highest limit on any rank
    end_tokens: Collection[int]
    ranks: Ranks
    selects_rows: bool  # whether equal prompts are read once, and rows that have ended are dropped
    on_tokens: OnTokens | None = None

    def decode(self, decoder: Decoder) -> None:
        """Fill in each row's completion. `decoder` has a row for each of `rows`."""
        penalties = None
        if decoder.penalties and self.rows[0].request.decoding.reshaped:
            penalties = _Penalties(decoder)
        places = list(range(len(self.rows)))  # in `rows`, of those that the decoder still has
        unread: list[Drawn] = []

        drawn = self._draw(self._read_prompts(decoder), places, penalties)
        for step in range(1, self.steps + 1):
            unread.append(drawn)
            tokens = drawn.tokens
            if step == self.steps or len(unread) >= self._most_unread(step):
                rows = [self.rows[place] for place in places]
                self._read(unread, rows)
                unread = []
                if not self._goes_on():
                    return
                # A rank whose rows have all ended goes on with one of them.
                kept = [number for number, row in enumerate(rows) if row.is_running] or [0]
                if self.selects_rows and len(kept) < len(rows):
                    kept_rows = _indices(kept, tokens.device)
                    decoder.select_rows(kept_rows)
                    tokens = tokens[kept_rows]
                    places = [places[number] for number in kept]
            drawn = self._draw(decoder.advance(tokens), places, penalties)

    def _draw(self, logits: Tensor, places: list[int], penalties: "_Penalties | None") -> Drawn:
        """Draw the next token of the rows at these places, from their [rows, vocabulary]."""
        rows = [self.rows[place] for place in places]
        if penalties:
            logits = penalties.apply(logits, places)
        decodings = [row.request.decoding for row in rows]
        drawn = draw_tokens(logits, decodings, [row.generator for row in rows])
        if penalties:
            penalties.append(drawn.tokens, places)
        return drawn

    def _read_prompts(self, decoder: Decoder) -> Tensor:
        """Return each row's first logits. Rows with one prompt get copies of its cache."""
        keys = [prompt_key(row.request.prompt) for row in self.rows]
        distinct_keys = list(dict.fromkeys(keys))
        if not self.selects_rows or len(distinct_keys) == len(keys):
            return decoder.read_prompts()

        device = self.ranks.device
        decoder.select_rows(_indices([keys.index(key) for key in distinct_keys], device))
        logits = decoder.read_prompts()
        prompt_of_row = _indices([distinct_keys.index(key) for key in keys], device)
        decoder.select_rows(prompt_of_row)
        return logits[prompt_of_row]

    def _most_unread(self, step: int) -> float:
        if self.on_tokens:
            return 1
        return min(step * MAX_UNREAD_SHARE, MAX_UNREAD_TOKENS)

    def _read(self, unread: list[Drawn], rows: Sequence[DecodingRow]) -> None:
        """Bring some steps' tokens and log-probabilities to the host, in one wait."""
        tokens = torch.stack([drawn.tokens for drawn in unread], dim=1)
        log_probs = torch.stack([drawn.log_probs for drawn in unread], dim=1)
        pairs_by_row = torch.stack([tokens.double(), log_probs.double()], dim=2).tolist()

        were_running = [row for row in rows if row.is_running]
        for row, pairs in zip(rows, pairs_by_row, strict=True):
            for token, log_prob in pairs:
                row.append(int(token), log_prob, self.end_tokens)

        if self.on_tokens:
            to_stop = self.on_tokens({row.index: row.completion.ids[-1] for row in were_running})
            for row in were_running:
                if row.index in to_stop:
                    row.is_running = False

    def _goes_on(self) -> bool:
        """Whether any rank has a row that is still running."""
        return any(self.ranks.gather(any(row.is_running for row in self.rows)))


def prompt_key(prompt: Example) -> Hashable:
    """Return a value that is equal only for prompts that give the model the same inputs."""
    return prompt.input_ids.tobytes(), id(prompt.media), id(prompt.image)


class _Penalties:
    """The generation config's penalties. Some know the rows by place, so they are given all."""

    def __init__(self, decoder: Decoder) -> None:
        self._processors = decoder.penalties
        self._input_ids = decoder.input_ids

    def apply(self, logits: Tensor, places: list[int]) -> Tensor:
        """Return the penalised logits of the rows at these places."""
        rows = _indices(places, logits.device)
        of_all_rows = logits.new_zeros(len(self._input_ids), logits.shape[1])
        of_all_rows.index_copy_(0, rows, logits)
        return self._processors(self._input_ids, of_all_rows)[rows]

    def append(self, tokens: Tensor, places: list[int]) -> None:
        """Note the tokens that the rows at these places have drawn."""
        of_all_rows = tokens.new_zeros(len(self._input_ids))
        of_all_rows.index_copy_(0, _indices(places, tokens.device), tokens)
        self._input_ids = torch.cat([self._input_ids, of_all_rows[:, None]], dim=1)


def _indices(numbers: list[int], device: torch.device) -> Tensor:
    return to_device(torch.tensor(numbers), device)
