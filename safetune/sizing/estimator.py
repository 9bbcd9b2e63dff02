"""One rank's footprint for a model of any depth, from rehearsing a few blocks and scaling."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from safetune.execution.plan import ExecutionPlan
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Changes
from safetune.resolve.job import Job
from safetune.sizing.depth import (
    KeptBlocks,
    Scaling,
    scaling_after_dense_blocks,
    scaling_of,
    with_only,
)
from safetune.sizing.fake.cluster import FakeCluster
from safetune.sizing.fake.memory import StorageGauge
from safetune.sizing.footprint import PASSES, SAMPLING, SEPARATE_PASSES, Footprint
from safetune.sizing.measure import measure_footprint, measure_inference
from safetune.sizing.records import MIB
from safetune.training.passes import Compute


@dataclass(frozen=True)
class _Estimate:
    """The footprint of the whole model, and the smallest rehearsal that it was scaled from."""

    footprint: Footprint
    rehearsed_job: Job
    rehearsed_blocks: KeptBlocks | None  # None for all of them


@dataclass
class Estimator:
    """Estimates variants of one job, which differ only in their recipe. It repeats no rehearsal."""

    cluster: FakeCluster
    gauge: StorageGauge
    length: int  # tokens of the longest row
    prompt_tokens: int  # of the longest prompt in the recipe's `samples`
    # What a model that does not train computes, such as a teacher.
    inference: Compute[Tensor] | None = None
    # Another model that stays loaded beside this one. Its `cost.update` is what it adds to a step.
    beside: Footprint | None = None
    _measured: dict[str, Footprint] = field(default_factory=dict)

    def footprint(self, job: Job) -> Footprint:
        """Return the job's footprint at its model's full depth."""
        return self._estimate(job).footprint.with_other_model(self.beside)

    def worst_lengths(self, job: Job) -> list[int]:
        """Return the lengths of the rows in the job's largest micro-batch."""
        return job.worst_lengths(self.length)[0]

    def sequences_at_once(self, job: Job) -> int:
        """Return how many sequences of a longest row go through the model together."""
        batching = job.execution.batching
        if batching.splits_pairs(self.length * batching.sequences):
            return 1
        return batching.sequences

    def changes_for_length(self, job: Job, length: int) -> Changes:
        """Return the keys for rows of another length. Sampled answers make up the difference."""
        changes: Changes = {"data.max_length": length}
        objective = job.recipe.objective
        if objective.samples_answers:
            new_tokens = objective.max_new_tokens + length - self.length
            changes["objective.max_new_tokens"] = min(max(new_tokens, 1), length - 1)
        return changes

    def resized_peak_mib(self, job: Job, rows: int, length: int) -> float:
        """Return the peak with a micro-batch of so many rows of this length.

        It costs only one shallow rehearsal, since what the other blocks add is already known: their
        weights, which stay as they are, and their activations, which grow with the tokens.
        """
        estimate = self._estimate(job)
        blocks = estimate.rehearsed_blocks
        resized_job = estimate.rehearsed_job.changed(self._micro_batch_of(job, rows, length))
        full = estimate.footprint.with_other_model(self.beside)
        shallow = self._measure(estimate.rehearsed_job, blocks)
        resized = self._measure(resized_job, blocks, length)

        token_ratio = rows * length / sum(self.worst_lengths(job))
        other_weights = full.resting.total - shallow.resting.total
        growth_by_phase = dict.fromkeys((*PASSES, *SEPARATE_PASSES), token_ratio)
        growth_by_phase |= dict.fromkeys(SAMPLING, length / self.length)
        peaks_mib = [full.peaks[phase].total / MIB for phase in ("optimizer", "save", "generate")]
        peaks_mib.append(full.phases_mib["load"])
        for phase, growth in growth_by_phase.items():
            if not full.peaks[phase].total:
                continue
            other_activations = full.peaks[phase].total - shallow.peaks[phase].total - other_weights
            peak = resized.peaks[phase].total + other_weights + growth * other_activations
            peaks_mib.append(peak / MIB)
        return max(peaks_mib)

    def _micro_batch_of(self, job: Job, rows: int, length: int) -> Changes:
        """Return the keys for a step of one such micro-batch, with pairs split as they are now."""
        batching = job.execution.batching
        groups = job.ranks // batching.context_parallel_size
        least_batch = min(job.recipe.train.global_batch, 2)  # KTO needs two rows
        splits_pairs = self.sequences_at_once(job) < batching.sequences
        changes = self.changes_for_length(job, length) | {
            "train.micro_batch": rows,
            "train.global_batch": max(rows * groups, least_batch),
            "train.micro_batch_tokens": None,
            "memory.pairs_apart": True if splits_pairs else None,
        }
        if job.execution.sampler_rows:  # the sampler's batch stays as it is
            prompts = math.ceil(rows * groups / job.recipe.objective.generations)
            changes["train.global_batch"] = max(prompts, job.recipe.train.global_batch)
            changes["objective.sampler_rows"] = job.execution.sampler_rows
        return changes

    def _estimate(self, job: Job) -> _Estimate:
        """Rehearse a few blocks and scale to the model's depth, or else rehearse all of them."""
        scaling = _scaling_for(job)
        if scaling is None:
            return _Estimate(self._measure(job, blocks=None), job, rehearsed_blocks=None)

        # Whether the adapters stay whole goes by their size in the whole model, which is known only
        # after a first estimate.
        layout = job.execution.layout
        may_stay_whole = layout.resident_adapters is not False
        estimate = self._scale_by_depth(job, scaling, resident_adapters=may_stay_whole)
        if not layout.keeps_adapters_whole(estimate.footprint.model.adapter_bytes):
            estimate = self._scale_by_depth(job, scaling, resident_adapters=False)

        plain_blocks = _plain_blocks(job)
        if plain_blocks:
            return self._with_plain_blocks(estimate, scaling, plain_blocks)
        return estimate

    def _scale_by_depth(self, job: Job, scaling: Scaling, resident_adapters: bool) -> _Estimate:
        """Estimate the whole model with every block checkpointed alike."""
        job = job.changed({"zero.resident_adapters": resident_adapters, "memory.plain_blocks": 0})
        small = self._measure(job, scaling.small)
        footprint = small
        for deeper in scaling.deeper:
            with_more_blocks = self._measure(job, deeper.blocks)
            footprint = footprint.extrapolated(small, with_more_blocks, deeper.times)
        if self.inference:
            copies = [self._measure(job, deeper.blocks) for deeper in scaling.deeper]
            footprint = footprint.with_forward_of([small, *copies])
        return _Estimate(footprint, job, scaling.small)

    def _with_plain_blocks(self, estimate: _Estimate, scaling: Scaling, count: int) -> _Estimate:
        """Add what so many blocks without checkpointing cost. The first differs from the rest."""
        job = estimate.rehearsed_job
        deeper = scaling.copy_for_plain_blocks(count)
        assert deeper, "`_scaling_for` has checked this."
        blocks = deeper.blocks
        with_none = self._measure(job, blocks)
        with_one = self._measure(job.changed({"memory.plain_blocks": 1}), blocks)
        with_two = self._measure(job.changed({"memory.plain_blocks": 2}), blocks)
        footprint = estimate.footprint.extrapolated(with_none, with_one, times=1)
        footprint = footprint.extrapolated(with_one, with_two, times=count - 1)
        return replace(estimate, footprint=footprint)

    def _measure(self, job: Job, blocks: KeptBlocks | None, length: int | None = None) -> Footprint:
        """Rehearse the job with only these blocks, or return what an earlier rehearsal found."""
        length = length or self.length
        key = f"{blocks} {length} {job.recipe.model_dump_json()}"
        if key not in self._measured:
            base = replace(job.base, config=with_only(job.base.config, blocks or []))
            arguments = (replace(job, base=base), self.cluster, self.gauge, length)
            if self.inference:
                self._measured[key] = measure_inference(*arguments, self.inference)
            else:
                self._measured[key] = measure_footprint(*arguments, self.prompt_tokens)
        return self._measured[key]


def depth_of(job: Job, default: int = 0) -> int:
    """Return the number of blocks in the job's language model, if its config gives one."""
    return getattr(job.base.text_config, "num_hidden_layers", default)


def _plain_blocks(job: Job) -> int:
    return min(job.recipe.memory.plain_blocks, depth_of(job, default=1))


def _least_depth(execution: ExecutionPlan) -> int:
    """Return the fewest blocks that use all the buffers which any number of blocks would share.

    With fewer, the next block would seem to add one of those, and so would every further block.
    """
    depth = 2
    if execution.layout.gathers_weights:
        depth = math.ceil(execution.layout.prefetch) + 1
        if execution.sampler_rows:  # its peak is in a block that prefetches, and is not the first
            depth += 1
    if execution.activations.spill:  # two blocks allocate its buffers, and the last uses fewer
        depth = max(depth, 4)
    return depth


def _scaling_for(job: Job) -> Scaling | None:
    """Return how to scale the job from a few blocks, or None if all of them must be rehearsed."""
    recipe = job.recipe
    if recipe.adapter.init_from or recipe.adapter.names_blocks:
        return None  # adapters may sit on chosen blocks
    if recipe.zero.reuse_distance:
        return None  # a weight stays gathered for reuse over many blocks
    if "stage3_max_live_parameters" in passed_on(recipe).get("zero_optimization", {}):
        return None  # the window may hold all of a few blocks, and not all of many
    scaling = scaling_of(job.base.config, _least_depth(job.execution))
    if scaling is None and job.execution.activations.offload:
        scaling = scaling_after_dense_blocks(job.base.config)
    plain_blocks = _plain_blocks(job)
    if scaling and plain_blocks and not scaling.copy_for_plain_blocks(plain_blocks):
        return None
    return scaling
