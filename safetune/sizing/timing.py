"""An estimate of a step's time, from the seconds that a rehearsal has found for its parts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from safetune.cluster.gpus import Rates, Target
from safetune.data.batches import global_batch, steps_per_epoch, total_steps
from safetune.execution.batching import Batching
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.fake.counts import Additive, Seconds

MOST_STEPS_SAMPLED = 32  # of a run's real batches
FORWARD_SHARE = 1 / 3  # of a micro-batch's time, beside the recompute and backward


@dataclass
class Timing(Additive):
    """The estimated seconds of a step, or of a part of one. `Seconds` explains the fields."""

    arithmetic: float = 0  # with attention's
    memory: float = 0
    link: float = 0
    host: float = 0
    link_wait: float = 0
    host_wait: float = 0  # the part of `host` for which the device has nothing to do
    disk: float = 0
    disk_wait: float = 0  # the part of `disk` that nothing else hides

    @property
    def device(self) -> float:
        """The time in which kernels run."""
        return self.arithmetic + self.memory

    @property
    def seconds(self) -> float:
        """The time from start to end."""
        return self.device + self.link_wait + self.host_wait + self.disk_wait

    @property
    def parts(self) -> dict[str, float]:
        """How long each part is busy, by name. They overlap, so they add up to more."""
        parts = {
            "arithmetic": self.arithmetic,
            "memory": self.memory,
            "link": self.link,
            "host": self.host,
        }
        if self.disk:
            parts["disk"] = self.disk
        return parts

    @property
    def waits(self) -> dict[str, float]:
        """How long the device waits for each of the other parts, by name."""
        waits = {"link": self.link_wait, "host": self.host_wait}
        if self.disk:
            waits["disk"] = self.disk_wait
        return waits

    @property
    def bound_by(self) -> str:
        """The name of the part that limits the step most."""
        if self.disk > max(self.device, self.link, self.host):
            return "disk"
        if self.device >= max(self.link, self.host):
            return "arithmetic" if self.arithmetic >= self.memory else "memory"
        return "link" if self.link >= self.host else "host"


@dataclass(frozen=True)
class StepCost:
    """The seconds of two micro-batches and of the update, from which any step's follow."""

    shortest: Seconds  # of one row of almost no tokens, which still reads and gathers all weights
    worst: Seconds
    worst_tokens: float  # of one sequence of each row
    worst_token_pairs: float  # the sum of the squares of the rows' lengths
    update: Seconds  # all that is done once in a step
    sampling: Seconds = field(default_factory=Seconds)  # by the ranks, of the longest answers

    @classmethod
    def from_json(cls, record: Json) -> "StepCost":
        """Read the `step_cost` of a plan."""
        return cls(
            shortest=Seconds(**record["shortest"]),
            worst=Seconds(**record["worst"]),
            worst_tokens=record["worst_tokens"],
            worst_token_pairs=record["worst_token_pairs"],
            update=Seconds(**record["update"]),
            sampling=Seconds(**record["sampling"]),
        )

    @property
    def overlap(self) -> float:
        """The share of the transfers, or of compute if that is shorter, that the other hides."""
        could_overlap = min(self.worst.device, self.worst.link)
        if could_overlap <= 0:
            return 0
        return (self.worst.link - self.worst.link_wait) / could_overlap

    def of_micro_batch(self, lengths: Sequence[int]) -> Seconds:
        """Return the seconds of a micro-batch whose rows have these lengths.

        Attention grows with the squares of the lengths, and all else with their sum.
        """
        share_of_tokens = sum(lengths) / self.worst_tokens
        seconds = self.shortest + (self.worst - self.shortest) * share_of_tokens
        seconds.memory = max(seconds.memory, min(self.shortest.memory, self.worst.memory))
        seconds.attention = self.worst.attention * token_pairs(lengths) / self.worst_token_pairs
        seconds.link_wait = waiting_seconds(seconds.device, seconds.link, self.overlap)
        return seconds


def token_pairs(lengths: Sequence[int]) -> int:
    """Return the pairs of tokens within rows of these lengths, by which attention's work goes."""
    return sum(length**2 for length in lengths)


def waiting_seconds(device: float, link: float, overlap: float) -> float:
    """Return how long compute waits for transfers. `overlap` is as in `StepCost`."""
    return max(link - overlap * min(device, link), 0)


def timing_of(seconds: Seconds, on_gpu: bool) -> Timing:
    """Return the time of a stretch of work in which the host can run ahead of the device."""
    if on_gpu:
        link_wait = seconds.link_wait
        host_wait = max(seconds.host - seconds.device - link_wait, 0)
    else:  # a CPU does everything in turn
        link_wait = seconds.link
        host_wait = seconds.host
    return Timing(
        arithmetic=seconds.arithmetic + seconds.attention,
        memory=seconds.memory,
        link=seconds.link,
        host=seconds.host,
        link_wait=link_wait,
        host_wait=host_wait,
        disk=seconds.disk,
        disk_wait=_disk_wait(seconds.disk, busy=seconds.device + link_wait + host_wait),
    )


def _disk_wait(disk: float, busy: float) -> float:
    """Return how long a micro-batch waits for the disk, if it is otherwise `busy` for so long.

    Forward has half of the disk's work and less of the rest, and cannot borrow from backward.
    """
    in_forward = max(disk / 2 - FORWARD_SHARE * busy, 0)
    in_backward = max(disk / 2 - (1 - FORWARD_SHARE) * busy, 0)
    return in_forward + in_backward


def step_timing(
    cost: StepCost, batching: Batching, target: Target, lengths: Sequence[int]
) -> Timing:
    """Return the time of a step on a global batch whose rows have these lengths.

    A pair's length is that of each of its two sequences.
    """
    on_gpu = target.gpu is not None
    timing = timing_of(cost.update, on_gpu) + timing_of(cost.sampling, on_gpu)
    for micro_batch, count in Counter(_largest_micro_batches(batching, target, lengths)).items():
        timing += timing_of(cost.of_micro_batch(micro_batch), on_gpu) * count
    return timing


def mean_step_timing(
    cost: StepCost, batching: Batching, target: Target, recipe: Recipe, lengths: np.ndarray
) -> Timing:
    """Return the mean time of a run's steps, where `lengths` are those of all its training rows.

    It is taken over some of the global batches of the first epoch, as the run will draw them.
    """
    row_count = len(lengths)
    last_step = min(total_steps(recipe, row_count), steps_per_epoch(recipe, row_count))
    steps = range(1, last_step + 1, math.ceil(last_step / MOST_STEPS_SAMPLED))
    total = Timing()
    for step in steps:
        rows = global_batch(recipe, row_count, step)
        step_lengths = lengths[rows].astype(int)
        if recipe.objective.samples_answers:  # which are taken to be as long as they may be
            step_lengths = step_lengths.repeat(recipe.objective.generations)
            step_lengths += recipe.objective.max_new_tokens
        total += step_timing(cost, batching, target, step_lengths.tolist())
    return total * (1 / len(steps))


def _largest_micro_batches(
    batching: Batching, target: Target, lengths: Sequence[int]
) -> list[tuple[int, ...]]:
    """Return the rows' lengths on the rank that the others wait for, in each accumulation step."""

    def as_computed(indices: list[int]) -> tuple[int, ...]:
        rows = tuple(lengths[index] for index in indices)
        if batching.padding_free:
            return rows
        return (max(rows, default=0),) * len(rows)

    row_tokens = [length * batching.sequences for length in lengths]
    split = batching.split(row_tokens, target.ranks)
    return [max(map(as_computed, by_rank), key=sum) for by_rank in split]


def rates_for(recipe: Recipe, target: Target) -> Rates:
    """Return the target's assumed rates, with those that the recipe's `hardware` section gives."""
    assumed = target.rates(recipe.model.dtype)
    given = recipe.hardware.model_dump(include=set(asdict(assumed)), exclude_none=True)
    return replace(assumed, **given)
