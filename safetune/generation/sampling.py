"""Answers to many prompts, in batches that the ranks share out.

A prompt's draws follow from the seed and its index alone, so they are the same on any ranks.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import LogitsProcessorList, TopPLogitsWarper

from safetune.cluster.device import free_bytes
from safetune.cluster.progress import progress_bar
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import full_shape, gather_together, is_gathered, is_sharded
from safetune.compat.kv_cache import cache_with_room
from safetune.data.chat.stops import stop_tokens
from safetune.data.sample import Example
from safetune.execution.batching import Batching
from safetune.execution.optimizations import Optimization
from safetune.model.attention.interface import own_attention
from safetune.model.build import ShardedModel
from safetune.model.context import ForwardContext
from safetune.objectives.policy import Policy
from safetune.recipe.schema import Json
from safetune.resolve.execution import rope_depends_on_longest_row
from safetune.resolve.job import Job
from safetune.zero.units import gathered

MAX_BATCH_ROWS = 64  # on a rank
# While a prompt is read, a block holds about so many values of the hidden size for each token.
BLOCK_ACTIVATIONS = 16


@dataclass(frozen=True)
class Decoding:
    """How answers are drawn."""

    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | str = 0
    batch_size: int | None = None  # on a rank. By default, what its free memory holds
    # Whether the generation config's penalties apply. A policy gradient needs the model's own
    # distribution, without them.
    reshaped: bool = True


class PromptKind(NamedTuple):
    """Only prompts of one kind can share a batch."""

    has_media: bool
    room: int  # for the answer, in tokens
    length: int  # 0 where prompts can be padded to one length


@dataclass
class Sampler:
    """Generates with a sharded model. Every rank makes the same calls, with the same prompts."""

    job: Job
    sharded: ShardedModel
    policy: Policy
    ranks: Ranks
    inference: Callable[[str], AbstractContextManager]  # `Tuner.inference`

    @property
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
        """Return the new token ids for each prompt, through its end token, on every rank.

        With a `title`, a progress bar is shown.
        """
        ranks = self.ranks
        answers: list[tuple[int, list[int]]] = []  # this rank's, each with its prompt's index
        progress = progress_bar(title or "", "prompts", total=len(prompts), is_shown=bool(title))
        with (
            progress,
            self.inference("generate"),
            own_attention(self.sharded.model),
            ForwardContext().active(),
        ):
            for indices_by_rank in self._batches(prompts, decoding.max_new_tokens, batching):
                all_indices = list(chain(*indices_by_rank))
                room = min(self.job.room_after(prompts[index]) for index in all_indices)
                indices = indices_by_rank[ranks.rank]
                # A rank with no prompt repeats another's, so that all run the same modules.
                batch = [prompts[index] for index in indices or all_indices[-1:]]
                new_ids = self._generate(batch, indices, decoding, room)
                answers += zip(indices, new_ids, strict=False)
                progress.update(len(all_indices))
                # The watchdog takes collectives as a sign of progress.
                dist.all_reduce(torch.zeros(1, device=ranks.device))
        in_order = sorted(chain(*ranks.gather(answers)))
        return [ids for _, ids in in_order]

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
                for parameter in sharded:
                    if parameter.requires_grad:  # DeepSpeed must know, since it releases these
                        gather_together([parameter])
                    else:
                        held.enter_context(gathered([parameter], ranks.device))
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

    def _batches(
        self, prompts: Sequence[Example], max_new_tokens: int, batching: Batching
    ) -> Iterator[list[list[int]]]:
        """Yield, for each round of generation, the indices of each rank's prompts."""
        can_pad = self._can_pad()

        def length(index: int) -> int:
            return len(prompts[index].input_ids)

        def kind_of(index: int) -> PromptKind:
            room = min(self.job.room_after(prompts[index]), max_new_tokens)
            return PromptKind(bool(prompts[index].media), room, 0 if can_pad else length(index))

        for kind, group in groupby(sorted(range(len(prompts)), key=kind_of), kind_of):
            if kind.has_media:
                # All ranks run the same prompt, since a tower's work may depend on its images.
                for index in group:
                    yield [[index]] + [[]] * (self.ranks.size - 1)
                continue

            longest_first = sorted(group, key=length, reverse=True)
            sizes = [length(index) + kind.room for index in longest_first]
            if not batching.rows:
                smallest_size = batching.tokens // MAX_BATCH_ROWS
                sizes = [max(size, smallest_size) for size in sizes]
            for step in batching.split(sizes, self.ranks.size):
                indices_by_rank = []
                for positions in step:
                    indices_by_rank.append([longest_first[position] for position in positions])
                yield indices_by_rank

    def _generate(
        self, prompts: list[Example], indices: list[int], decoding: Decoding, room: int
    ) -> list[list[int]]:
        """Run transformers' `generate` on one batch. `indices` seed the prompts' draws."""
        modality = self.job.modality
        end_tokens = self.end_tokens
        options: Json = {
            "max_new_tokens": min(decoding.max_new_tokens, room),
            "do_sample": False,  # `_add_gumbel_noise` makes the greedy choice a draw
            "num_beams": 1,
            "use_cache": True,
            # With a static cache, transformers would compile a model whose weights come and go.
            "disable_compile": True,
            "eos_token_id": end_tokens,
            "pad_token_id": end_tokens[0],
            "synced_gpus": self.ranks.size > 1,
            "logits_processor": LogitsProcessorList(),
        }
        if not decoding.reshaped:
            options |= {"repetition_penalty": 1, "no_repeat_ngram_size": 0}
        if indices and decoding.temperature:
            generators = [self._generator(decoding.seed, index) for index in indices]
            options["logits_processor"].append(partial(_add_gumbel_noise, generators, decoding))

        inputs = self.policy.moved(modality.prompt(prompts))
        with ExitStack() as stack:
            if len(prompts) > 1:
                stack.enter_context(cache_with_room())
            output = self.sharded.engine(partial(self.sharded.model.generate, **inputs, **options))

        longest_prompt = max(len(prompt.input_ids) for prompt in prompts)
        new_ids = output[:, modality.answer_start(longest_prompt) :].tolist()
        return [_through_end(ids, end_tokens) for ids in new_ids]

    def _generator(self, seed: int | str, prompt_index: int) -> torch.Generator:
        key = f"{seed} {prompt_index}"
        return torch.Generator(self.ranks.device).manual_seed(zlib.crc32(key.encode()))


def _through_end(ids: list[int], end_tokens: list[int]) -> list[int]:
    """Drop the padding that follows the first end token."""
    for position, token in enumerate(ids):
        if token in end_tokens:
            return ids[: position + 1]
    return ids


def _add_gumbel_noise(
    generators: list[torch.Generator],
    decoding: Decoding,
    input_ids: torch.Tensor,
    scores: torch.Tensor,
) -> torch.Tensor:
    """Return `scores` [rows, vocabulary] plus noise, so that their argmax is a draw.

    Each row has a generator of its own, so its draws do not depend on the other rows.
    """
    scores = scores / decoding.temperature
    if decoding.top_p < 1:
        scores = TopPLogitsWarper(decoding.top_p)(input_ids, scores)
    noise = torch.empty_like(scores)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return scores - noise.log_()
