"""Tries changes to a job's recipe: whether the job then fits, and how fast it would be."""

import time

from safetune.cluster.gpus import PROCESS_MIB, Target
from safetune.cluster.topology import tell
from safetune.execution.batching import Batching
from safetune.recipe.memory import LEAN, size_in_bytes
from safetune.recipe.schema import Changes, Recipe, as_overrides
from safetune.resolve.job import Job
from safetune.sizing.estimator import Estimator
from safetune.sizing.footprint import Footprint
from safetune.sizing.records import MIB
from safetune.sizing.timing import Timing, step_timing, timing_of

MARGIN = 0.97  # the share of the room that a search fills. The rest is for the plan's own error
# Before torch 2.14.1, pinned blocks round up to a power of two, which is half more on average.
PINNED_OVERHEAD = 1.5
QUIET_SECONDS = 3  # a longer search shows each try


def room_mib(recipe: Recipe, target: Target) -> float:
    """Return the MiB of tensors that a rank may hold, by its device and by `memory.budget`."""
    on_device = target.tensor_room_mib(target.capacity_mib)
    budget = recipe.memory.budget
    if budget in (None, LEAN, "auto"):
        return on_device
    budget_mib = size_in_bytes(str(budget)) / MIB
    if target.gpu:  # there the budget is for the whole process
        budget_mib = target.tensor_room_mib(budget_mib)
    return min(budget_mib, on_device)


def offload_room_mib(target: Target) -> float | None:
    """Return the MiB that a GPU rank may offload, or None where no limit is known."""
    if not (target.gpu and target.host_mib):
        return None
    still_to_load_mib = PROCESS_MIB["gpu"] / 2  # the rank had the other half when RAM was measured
    return (target.host_mib - still_to_load_mib) / PINNED_OVERHEAD


def new_in(changes: Changes, recipe: Recipe) -> Changes:
    """Return the changes that set a key to another value than the recipe has."""
    return {key: value for key, value in changes.items() if recipe.value(key) != value}


class Search:
    """Answers questions about variants of a job. Each method takes the changes to its recipe."""

    def __init__(self, job: Job, target: Target, estimator: Estimator) -> None:
        self.job = job
        self.recipe = job.recipe
        self.target = target
        self.estimator = estimator
        self.room_mib = room_mib(job.recipe, target)
        self._began = time.monotonic()
        self._tried: set[str] = set()

    def changed(self, changes: Changes) -> "Search":
        """Return the search for variants of this variant."""
        if not changes:
            return self
        return Search(self.job.changed(changes), self.target, self.estimator)

    def footprint(self, changes: Changes) -> Footprint:
        """Return the variant's footprint."""
        return self.estimator.footprint(self.job.changed(changes))

    def peak_mib(self, changes: Changes) -> float:
        """Return what the variant takes of a rank's room."""
        footprint = self.footprint(changes)
        peak = footprint.peak_mib
        if not self.target.gpu:  # on a CPU, what is offloaded takes the same memory as the rest
            peak += footprint.offloaded_mib
        self._show_progress(changes, peak)
        return peak

    def fits(self, changes: Changes, margin: float = MARGIN) -> bool:
        """Return whether the variant fits this share of the room, and the host's memory."""
        if self.peak_mib(changes) > margin * self.room_mib:
            return False
        host_room = offload_room_mib(self.target)
        return host_room is None or self.footprint(changes).offloaded_mib <= host_room

    def timing(self, changes: Changes) -> Timing:
        """Return the estimated time of the variant's step, on rows that all are the longest."""
        job = self.job.changed(changes)
        lengths = [self.estimator.length] * job.recipe.samples_per_step
        cost = self.estimator.footprint(job).cost
        return step_timing(cost, job.execution.batching, self.target, lengths)

    def sampling_timing(self, changes: Changes) -> Timing:
        """Return the part of `timing` that the local sampler takes."""
        return timing_of(self.footprint(changes).cost.sampling, self.target.gpu is not None)

    def batching(self, changes: Changes) -> Batching:
        """Return how the variant cuts its global batch."""
        return self.job.changed(changes).execution.batching

    def micro_batch_tokens(self, changes: Changes) -> int:
        """Return the tokens of the variant's largest micro-batch, with both sides of each pair."""
        job = self.job.changed(changes)
        return sum(self.estimator.worst_lengths(job)) * job.execution.batching.sequences

    def _show_progress(self, changes: Changes, peak_mib: float) -> None:
        overrides = as_overrides(new_in(changes, self.recipe))
        is_slow = time.monotonic() - self._began > QUIET_SECONDS
        if self.recipe.memory.has_limit and is_slow and overrides not in self._tried:
            tell(f"Fitting {MARGIN * self.room_mib:,.0f} MiB: {peak_mib:,.0f} with {overrides}.")
        self._tried.add(overrides)
