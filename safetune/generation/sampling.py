"""Answers to many prompts, in batches that the ranks share out."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from safetune.cluster.device import free_bytes
from safetune.cluster.progress import progress_bar
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import full_shape, gather_together, is_gathered, is_sharded
from safetune.compat.generate import Decoder, generate_with, padding_not_looked_for
from safetune.compat.kv_cache import cache_with_room
from safetune.data.chat.stops import stop_tokens
from safetune.data.sample import Example
from safetune.execution.batching import Batching, Split
from safetune.execution.optimizations import Optimization
from safetune.generation.decoding import Batch, DecodingRow, prompt_key
from safetune.generation.requests import Completion, Decoding, OnTokens, Request
from safetune.generation.rollouts import worst_batches
from safetune.generation.row_selection import TRIAL_STEPS, can_select_rows
from safetune.model.attention.interface import own_attention
from safetune.model.build import ShardedModel
from safetune.model.context import ForwardContext
from safetune.objectives.policy import Policy
from safetune.resolve.execution import rope_depends_on_longest_row
from safetune.resolve.job import Job
from safetune.zero.units import gathered

T = TypeVar("T")

MAX_BATCH_ROWS = 64  # on a rank, where a batch is sized by its tokens
# While a prompt is read, a block holds about so many values of the hidden size for each token.
BLOCK_ACTIVATIONS = 16


class RequestKind(NamedTuple):
    """Only requests of one kind can be answered at the same time."""

    # A prompt with media is a kind of its own, since a tower's work may depend on its images.
    prompt_with_media: Hashable | None
    length: int  # 0 where prompts can be padded to one length
    reshaped: bool


@dataclass
class Sampler:
    """Generates with a sharded model. Every rank makes the same calls, with the same prompts."""

    job: Job
    sharded: ShardedModel
    policy: Policy
    ranks: Ranks
    inference: Callable[[str], AbstractContextManager]  # `Tuner.inference`

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end an answer."""
        if not self.job.tokenizer:  # in a plan
            return [1]
        return stop_tokens(self.job.tokenizer, self.sharded.inner.generation_config.eos_token_id)

    def answer_all(
        self,
        prompts: Sequence[Example],
        decoding: Decoding,
        batching: Batching,
        title: str | None = None,
    ) -> list[list[int]]:
        """Return the new token ids for each prompt, whose draws follow from the seed and its index.

        With a `title`, a progress bar is shown.
        """
        requests = [
            Request(prompt, replace(decoding, seed=f"{decoding.seed} {index}"))
            for index, prompt in enumerate(prompts)
        ]
        return [completion.ids for completion in self.complete(requests, batching, title)]

    def complete(
        self,
        requests: Sequence[Request],
        batching: Batching,
        title: str | None = None,
        on_tokens: OnTokens | None = None,
    ) -> list[Completion]:
        """Return an answer to each request, on every rank.

        `on_tokens` is called after each token, equally often on all ranks. It makes the host wait
        for the device each time.
        """
        answered: list[DecodingRow] = []  # by this rank
        progress = progress_bar(title or "", "prompts", total=len(requests), is_shown=bool(title))
        with progress, self.inference("generate"):
            for indices_by_rank in self._batches(requests, batching):
                answered += self._answer_batch(
                    requests, indices_by_rank, self.end_tokens, on_tokens
                )
                progress.update(sum(map(len, indices_by_rank)))
                # The watchdog takes collectives as a sign of progress.
                dist.all_reduce(torch.zeros(1, device=self.ranks.device))
        of_all_ranks = self.ranks.gather([(row.index, asdict(row.completion)) for row in answered])
        by_index = dict(chain(*of_all_ranks))
        return [Completion(**by_index[index]) for index in range(len(requests))]

    def try_longest_rollouts(self, length: int, on_tokens: OnTokens | None = None) -> None:
        """Take the memory of the local sampler's worst batch, if the job has that sampler.

        `length` is the most tokens that a prompt and its answer have together.
        """
        if not self.job.execution.sampler_rows:
            return
        with self.inference("generate"):
            for requests in worst_batches(self.job, length, self._can_pad()):
                on_each_rank = [list(range(len(requests)))] * self.ranks.size
                self._answer_batch(requests, on_each_rank, end_tokens=[], on_tokens=on_tokens)

    def limit(self, request: Request) -> int:
        """Return the most tokens that the request's answer may have."""
        return min(request.decoding.max_new_tokens, self.job.room_after(request.prompt))

    @contextmanager
    def using_free_memory(self, batch_size: int | None) -> Iterator[Batching]:
        """Gather all weights if they fit, and yield a batching that fills half of what is left.

        It is for a job that only answers, since the weights stay gathered throughout.
        """
        ranks = self.ranks
        free = min(ranks.gather(free_bytes(ranks.device, ranks.on_node)))
        with self.inference("generate"), ExitStack() as held:
            parameters = self.sharded.model.parameters()
            sharded = [p for p in parameters if is_sharded(p) and not is_gathered(p)]
            whole_bytes = sum(full_shape(p).numel() * p.itemsize for p in sharded)
            if whole_bytes <= free / 2:
                free -= whole_bytes
                frozen = [parameter for parameter in sharded if not parameter.requires_grad]
                held.enter_context(gathered(frozen, ranks.device))
                for parameter in sharded:
                    if parameter.requires_grad:  # DeepSpeed must know, since it releases these
                        gather_together([parameter])
            else:
                tell(
                    "The weights do not fit a rank whole, so they are gathered again for each "
                    "token. That is slow."
                )
            yield Batching(batch_size, int(free / 2 / self._bytes_per_token()))

    def _bytes_per_token(self) -> int:
        """Return an upper estimate of the memory that one token of a batch takes."""
        config = self.job.base.text_config
        # They are taken to be as wide as the model.
        keys_and_values = 2 * self.job.checkpointed_values.inputs
        activations = BLOCK_ACTIVATIONS * getattr(config, "hidden_size", 1)
        logits = config.vocab_size // MAX_BATCH_ROWS
        return (keys_and_values + activations + logits) * self.policy.dtype.itemsize

    def _can_pad(self) -> bool:
        """Whether prompts of unlike lengths can share a batch with no change to their answers."""
        job = self.job
        if not job.execution.uses(Optimization.MASK_FREE_PADDING):
            return False
        if job.modality.row_encoder.has_source:
            return True
        if not job.modality.decoder_only or job.recipe.adapter.positions_taken:
            return False
        if rope_depends_on_longest_row(job.recipe, job.base.text_config):
            return False
        # Padding goes on the left. Only attention that goes through transformers' own interface,
        # as ours does, is sure to pass over it.
        return job.execution.uses(Optimization.MASK_FREE_ATTENTION)

    @cached_property
    def _selects_rows(self) -> bool:
        """Whether a batch can share prompts and drop rows. The first batch of several finds out."""
        if not self.job.modality.decoder_only:
            return False
        is_proven = can_select_rows(partial(self._generate, steps=TRIAL_STEPS), self._can_pad())
        self.sharded.gathers.release()  # a trial that fails may end inside a block
        if all(self.ranks.gather(is_proven)):
            return True
        tell(
            "This model keeps state outside its cache, so each answer reads its own prompt, and "
            "stays in its batch to the end. That only costs time."
        )
        return False

    def _batches(self, requests: Sequence[Request], batching: Batching) -> Split:
        """Return, for each round of generation, the indices of each rank's requests."""
        rounds: Split = []
        for group in self._groups(requests):
            steps = max(self.limit(requests[index]) for index in group)
            sizes = [len(requests[index].prompt.input_ids) + steps for index in group]
            if not batching.rows:
                smallest_size = batching.tokens // MAX_BATCH_ROWS
                sizes = [max(size, smallest_size) for size in sizes]
            has_media = bool(requests[group[0]].prompt.media)
            of_group = Batching(rows=1) if has_media else batching
            for places_by_rank in of_group.split(sizes, self.ranks.size):
                indices_by_rank = []
                for places in places_by_rank:
                    indices_by_rank.append([group[place] for place in places])
                rounds.append(indices_by_rank)
        return rounds

    def _groups(self, requests: Sequence[Request]) -> list[list[int]]:
        """Return groups of requests that may share a batch, each with its longest prompt first."""
        can_pad = self._can_pad()
        lengths = [len(request.prompt.input_ids) for request in requests]
        groups_by_kind: dict[RequestKind, list[list[int]]] = {}
        for index in sorted(range(len(requests)), key=lambda index: -lengths[index]):
            request = requests[index]
            kind = RequestKind(
                prompt_with_media=prompt_key(request.prompt) if request.prompt.media else None,
                length=0 if can_pad else lengths[index],
                reshaped=request.decoding.reshaped,
            )
            groups = groups_by_kind.setdefault(kind, [])
            for group in groups:
                # A row may run on until its batch ends, and must not run out of positions.
                if self.limit(request) <= self.job.room_after(requests[group[0]].prompt):
                    group.append(index)
                    break
            else:
                groups.append([index])
        return list(chain(*groups_by_kind.values()))

    def _answer_batch(
        self,
        requests: Sequence[Request],
        indices_by_rank: list[list[int]],
        end_tokens: list[int],
        on_tokens: OnTokens | None,
    ) -> list[DecodingRow]:
        """Run one round of generation, and return this rank's rows of it."""
        all_indices = list(chain(*indices_by_rank))
        limits = {index: self.limit(requests[index]) for index in all_indices}
        own_indices = indices_by_rank[self.ranks.rank]
        own_rows = [DecodingRow(index, requests[index], limits[index]) for index in own_indices]
        rows = own_rows
        if not rows:  # this rank repeats another's prompt, so that all run the same modules
            rows = [
                DecodingRow(all_indices[-1], requests[all_indices[-1]], limit=0, is_running=False)
            ]

        has_several_rows = max(map(len, indices_by_rank)) > 1
        batch = Batch(
            rows,
            steps=max(limits.values()),
            end_tokens=end_tokens,
            ranks=self.ranks,
            selects_rows=has_several_rows and self._selects_rows,
            on_tokens=on_tokens,
        )
        self._generate([row.request.prompt for row in rows], batch.decode, batch.steps)
        return own_rows

    def _generate(self, prompts: list[Example], loop: Callable[[Decoder], T], steps: int) -> T:
        """Have transformers prepare one batch for so many steps, and return what `loop` does."""
        generate = partial(
            generate_with,
            loop,
            self.sharded.model,
            **self.policy.moved(self.job.modality.prompt(prompts)),
            max_new_tokens=steps,
            eos_token_id=self.end_tokens,
            pad_token_id=self.end_tokens[0],
        )
        with own_attention(self.sharded.model), ForwardContext().active(), ExitStack() as stack:
            if len(prompts) > 1:
                stack.enter_context(cache_with_room())
            if len({len(prompt.input_ids) for prompt in prompts}) > 1:
                stack.enter_context(padding_not_looked_for())
            return self.sharded.engine(generate)
