"""Answers to many prompts, in batches that the ranks share out. A draw does not depend on who takes which."""

import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import LogitsProcessorList, TopPLogitsWarper

from safetune.cluster.device import free_bytes
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import full_shape, gather_together, is_gathered, is_sharded
from safetune.compat.kv_cache import cache_with_room
from safetune.data.sample import Example
from safetune.execution.batching import Batching
from safetune.execution.optimizations import Optimization
from safetune.model.attention.interface import own_attention
from safetune.model.context import ForwardContext
from safetune.recipe.schema import Json
from safetune.resolve.execution import rope_depends_on_longest_row

if TYPE_CHECKING:
    from safetune.training.tuner import Tuner

MOST_ROWS = 64


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | str = 0
    batch_size: int | None = None  # on a rank. By default what its free memory holds
    # A model's generation config may reshape its distribution, and a policy gradient needs the model's own.
    reshaped: bool = True


def answer_all(
    tuner: "Tuner",
    prompts: Sequence[Example],
    decoding: Decoding,
    batching: Batching,
    title: str | None = None,
) -> list[list[int]]:
    """The new ids for each prompt, through its end token, on every rank. With a `title` it shows its progress."""
    ranks, found = tuner.ranks, list[tuple[int, list[int]]]()
    shown = {
        "disable": not (title and ranks.first),
        "delay": 1,
        "mininterval": 0.2 if sys.stderr.isatty() else 10,
    }
    with (
        tuner.inference("generate"),
        own_attention(tuner.model),
        ForwardContext().active(),
        tqdm(None, title, len(prompts), unit=" prompts", **shown) as bar,
    ):
        for step in _steps(tuner, prompts, decoding.max_new_tokens, batching):
            every = [index for part in step for index in part]
            room = min(tuner.job.room_after(prompts[index]) for index in every)
            mine = step[
                ranks.rank
            ]  # a rank with none repeats another's, so that all run the same modules
            answers = _generate(
                tuner, [prompts[index] for index in mine or every[-1:]], mine, decoding, room
            )
            found += zip(mine, answers, strict=False)
            bar.update(len(every))
            dist.all_reduce(
                torch.zeros(1, device=ranks.device)
            )  # the watchdog takes collectives for progress
    return [
        answer for _, answer in sorted(pair for of_rank in ranks.gather(found) for pair in of_rank)
    ]


def _steps(
    tuner: "Tuner", prompts: Sequence[Example], most: int, batching: Batching
) -> Iterator[list[list[int]]]:
    """For each rank its prompts. Those of one step have the same room for an answer."""
    job, ranks = tuner.job, tuner.ranks.size
    # Padding goes on the left, which only attention through transformers' masks is sure to pass over.
    pads_exactly = job.execution.uses(Optimization.MASK_FREE_PADDING)
    masked = (
        pads_exactly
        and job.execution.uses(Optimization.MASK_FREE_ATTENTION)
        and not rope_depends_on_longest_row(job.recipe, job.base.text_config)
    )
    masked = masked and job.modality.decoder_only and not job.recipe.adapter.positions_taken
    can_pad = masked or (job.modality.row_encoder.has_source and pads_exactly)

    def kind(index: int) -> tuple[bool, int, int]:
        prompt = prompts[index]
        return (
            bool(prompt.media),
            min(job.room_after(prompt), most),
            0 if can_pad else len(prompt.input_ids),
        )

    for (has_media, room, _), group in groupby(sorted(range(len(prompts)), key=kind), kind):
        indices = list(group)
        if (
            has_media
        ):  # every rank takes the same one, since a tower's work may depend on its images
            yield from ([[index]] + [[]] * (ranks - 1) for index in indices)
            continue
        lengths = [len(prompts[index].input_ids) + room for index in indices]
        if not batching.rows:  # so that no batch has more than `MOST_ROWS`
            lengths = [max(length, batching.tokens // MOST_ROWS) for length in lengths]
        order = sorted(range(len(indices)), key=lambda at: -len(prompts[indices[at]].input_ids))
        for step in batching.split([lengths[at] for at in order], ranks):
            yield [[indices[order[at]] for at in part] for part in step]


def _generate(
    tuner: "Tuner", prompts: list[Example], indices: list[int], decoding: Decoding, room: int
) -> list[list[int]]:
    modality, ends, device = tuner.job.modality, tuner.end_tokens, tuner.ranks.device
    options: Json = {
        "max_new_tokens": min(decoding.max_new_tokens, room),
        "do_sample": False,
        "num_beams": 1,
        "use_cache": True,
        "disable_compile": True,  # a static cache would have transformers compile a model whose weights come and go
    }
    options |= {"eos_token_id": ends, "pad_token_id": ends[0], "synced_gpus": tuner.ranks.size > 1}
    options |= {} if decoding.reshaped else {"repetition_penalty": 1, "no_repeat_ngram_size": 0}
    draws = [
        torch.Generator(device).manual_seed(zlib.crc32(f"{decoding.seed} {at}".encode()))
        for at in indices
    ]
    noise = LogitsProcessorList(
        [partial(_with_noise, draws, decoding)] if indices and decoding.temperature else []
    )
    inputs = tuner.policy.moved(modality.prompt(prompts))
    with cache_with_room() if len(prompts) > 1 else nullcontext():
        output = tuner.engine(
            partial(tuner.model.generate, **inputs, **options, logits_processor=noise)
        )
    rows = output[
        :, modality.answer_start(max(len(prompt.input_ids) for prompt in prompts)) :
    ].tolist()
    return [
        new[: next((at + 1 for at, token in enumerate(new) if token in ends), None)] for new in rows
    ]


def _with_noise(
    generators: list[torch.Generator],
    decoding: Decoding,
    input_ids: torch.Tensor,
    scores: torch.Tensor,
) -> torch.Tensor:
    """The largest of the logits plus Gumbel noise is a draw from their softmax. Each row has a stream of its own."""
    scores, noise = scores / decoding.temperature, torch.empty_like(scores)
    scores = TopPLogitsWarper(decoding.top_p)(input_ids, scores) if decoding.top_p < 1 else scores
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return scores - noise.log_()


@contextmanager
def using_free_memory(tuner: "Tuner", batch_size: int | None) -> Iterator[Batching]:
    """For a job that only answers: whole weights if they fit, and batches that fill a part of what is left."""
    job, ranks = tuner.job, tuner.ranks
    free = min(ranks.gather(free_bytes(ranks.device, ranks.on_node)))
    with tuner.inference("generate"):
        sharded = [p for p in tuner.model.parameters() if is_sharded(p) and not is_gathered(p)]
        size = sum(full_shape(p).numel() * p.itemsize for p in sharded)
        if size <= free / 2:
            free -= size
            for parameter in sharded:
                gather_together([parameter])
        else:
            tell(
                "The weights do not fit a rank whole, so they are gathered again for each token. That is slow."
            )
        text = job.base.text_config
        # Keys and values as wide as the model, and a block's activations while the prompt is read.
        values = (
            2 * job.checkpointed_values
            + 16 * getattr(text, "hidden_size", 1)
            + text.vocab_size // MOST_ROWS
        )
        yield Batching(batch_size, int(free / 2 / (values * tuner.policy.dtype.itemsize)))
