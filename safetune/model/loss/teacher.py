"""What is kept of a teacher's distribution for each of n tokens, and how it is taken at its head.

Either that is the head's input, from which the head gives the exact distribution again, or it is
the k likeliest tokens. Both are a table of [n, columns].
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetune.cluster.device import is_gpu, synchronize
from safetune.cluster.offload import copy_stream
from safetune.model.loss.chunked_loss import MIN_SLICE_TOKENS, chunks
from safetune.model.loss.head import HeadInput
from safetune.model.loss.head_pieces import count_pieces, head_pieces, takes_pieces, token_chunks
from safetune.model.loss.large_vocabulary import gathered_whole
from safetune.model.loss.transforms import Transform
from safetune.model.weights.linear import fill_shard
from safetune.model.weights.stored import Stored, concatenated, zeros
from safetune.zero.storage import placeholder, shard_alone


class TeacherHead(nn.Module):
    """A teacher's head without the rest of it, sharded over the ranks.

    It has as many rows as the student's, so that the two are cut into the same pieces. The rows
    that it gains or loses by that are padding.
    """

    def __init__(self, rows: int, width: int, dtype: torch.dtype, transform: Transform) -> None:
        super().__init__()
        self.weight = nn.Parameter(placeholder((rows, width), dtype), requires_grad=False)
        self.bias: Tensor | None = None
        self.transform = transform
        self.piece_stream: torch.Stream | None = None

    def load(
        self,
        weight: Stored,
        bias: Tensor | None,
        device: torch.device,
        group: torch.distributed.ProcessGroup | None,
        *,
        on_host: bool,
    ) -> None:
        """Read this rank's shard of `weight` [vocabulary, width]. All ranks do so together."""
        rows, width = self.weight.shape
        padding = zeros((rows, width), weight.dtype)
        shard_alone(self.weight, device, group, on_host=on_host)
        fill_shard(self.weight, concatenated([weight, padding], (rows, width)))
        if bias is not None:
            self.bias = F.pad(bias, (0, rows - len(bias))).to(device, self.weight.dtype)
        if on_host and is_gpu(device):
            self.piece_stream = copy_stream(device)
        synchronize(device)  # gathers run on a stream that does not wait for these writes


@dataclass(frozen=True)
class TeacherStates:
    """The exact distribution."""

    hidden: Tensor  # [n, the teacher's width]
    head: TeacherHead


@dataclass(frozen=True)
class TeacherTopK:
    """The distribution over the k likeliest tokens, and one more class for all the rest."""

    ids: Tensor  # [n, k], the likeliest first
    log_probs: Tensor  # [n, k + 1]

    @classmethod
    def from_table(cls, table: Tensor) -> "TeacherTopK":
        """Read what `top_k_table` returns."""
        k = table.shape[1] // 2
        return cls(table[:, :k].long(), table[:, k:])


def states_table(given: HeadInput) -> Tensor:
    """Return the head's input for the supervised tokens, [n, width]."""
    return given.hidden[given.positions]


def top_k_table(k: int, temperature: float, vocabulary_size: int, given: HeadInput) -> Tensor:
    """Return [n, 2k + 1] in fp32: the ids and then the log-probabilities of a `TeacherTopK`.

    Only the first `vocabulary_size` tokens count. fp32 holds any id below 16 million exactly.
    """
    hidden = states_table(given)
    running = _RunningTopK(len(hidden), k, hidden.device)

    def add(chunk: slice, first: int, head_output: Tensor) -> None:
        logits = given.transform(head_output)[:, : max(vocabulary_size - first, 0)]
        running.add(chunk, first, logits.float() / temperature)

    if takes_pieces(given):
        for piece in head_pieces(given.head, count_pieces(given.head), hidden.device):
            for chunk in token_chunks(len(hidden), piece):
                add(chunk, piece.first, F.linear(hidden[chunk], piece.rows, piece.bias))
            del piece  # before the one after next is fetched
    else:
        with gathered_whole(given.head, hidden.device):
            for chunk in chunks(len(hidden), MIN_SLICE_TOKENS):
                add(chunk, 0, given.project(hidden[chunk]))

    log_probs = torch.cat([running.logits, running.rest_lse], dim=1).log_softmax(1)
    return torch.cat([running.ids.float(), log_probs], dim=1)


class _RunningTopK:
    """The k largest logits of each token so far, and the log-sum-exp of all the others."""

    def __init__(self, tokens: int, k: int, device: torch.device) -> None:
        self.logits = torch.full((tokens, k), -math.inf, device=device)
        self.ids = torch.zeros(tokens, k, dtype=torch.long, device=device)
        self.rest_lse = torch.full((tokens, 1), -math.inf, device=device)

    def add(self, chunk: slice, first: int, logits: Tensor) -> None:
        """Add the `logits` [chunk, columns] of the tokens from `first` on."""
        k = self.logits.shape[1]
        candidates = torch.cat([self.logits[chunk], logits], dim=1)
        largest, places = candidates.topk(k, dim=1)
        earlier_ids = self.ids[chunk].gather(1, places.clamp(max=k - 1))
        self.ids[chunk] = torch.where(places < k, earlier_ids, places - k + first)
        self.logits[chunk] = largest
        dropped_lse = candidates.scatter_(1, places, -math.inf).logsumexp(1, keepdim=True)
        self.rest_lse[chunk] = torch.logaddexp(self.rest_lse[chunk], dropped_lse)
