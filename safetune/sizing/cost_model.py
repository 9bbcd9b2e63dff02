"""Predicts the memory and time of a job's variants, without rehearsing them.

It starts from the rehearsed footprints of one variant, the anchor, and works out by arithmetic what
another layout would change. That is exact enough to rank them. The winner is then rehearsed.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

from safetune.cluster.device import DTYPES
from safetune.execution.batching import Batching
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.recipe.schema import Changes
from safetune.resolve.job import Job
from safetune.sizing.estimator import depth_of
from safetune.sizing.fake.counts import Seconds
from safetune.sizing.footprint import PASSES, Footprint
from safetune.sizing.limits import GRADIENT_BYTES, OPTIMIZER_BYTES
from safetune.sizing.measure import update_on_host
from safetune.sizing.records import MIB
from safetune.sizing.search import Search
from safetune.sizing.timing import rates_for, timing_of, waiting_seconds

# These were read off rehearsals of Llama's shapes. They only rank variants, so they may be rough.
TILED_OPERATIONS = 1.6  # of a block whose MLP is tiled, as a multiple of an untiled block's
TILED_ACTIVATIONS = 0.75  # and the same for the activations of its recompute
LAYER_MAJOR_HIDDEN_STATES = 3  # that stay on the device for each token of a micro-batch
DEEP_PREFETCH_WEIGHTS = 1.5  # that are gathered at once, as a multiple of those by default
DEEP_PREFETCH_OVERLAP = 0.9
# Attention's flops in forward, in a recompute and in backward are as 2 to 2 to 5.
ATTENTION_IN_RECOMPUTE = 2 / 9
PASSES_WITH_RECOMPUTE = 3


@dataclass(frozen=True)
class Forecast:
    """What a rank needs for a variant of the job, and how long its step takes."""

    variant: Changes
    plain_blocks: int  # that the planner adds
    peak_mib: float  # of the rank's room
    offloaded_mib: float  # of the host's memory, on a GPU
    seconds: float

    @property
    def changes(self) -> Changes:
        """All the changes to the recipe."""
        if not self.plain_blocks:
            return self.variant
        return self.variant | {"memory.plain_blocks": self.plain_blocks}


@dataclass(frozen=True)
class _StepShape:
    """How the busiest rank works through a step in which all rows are the longest."""

    tokens: int  # of the whole step. All tokens here are those of one sequence of each row
    micro_batches: int  # each gathers the weights
    micro_batch_tokens: int
    block_passes: int  # more than `micro_batches` in layer-major execution
    block_tokens: int  # that a block computes at once

    @property
    def passes_in_a_micro_batch(self) -> int:
        return math.ceil(self.micro_batch_tokens / self.block_tokens)


@dataclass(frozen=True)
class _FixedCosts:
    """What a pass through the blocks takes however few its tokens, as for dequantizing."""

    work: Seconds
    activation_bytes: float


@dataclass(frozen=True)
class _Needs:
    """A variant's bytes and seconds. Each grows in a straight line with the plain blocks."""

    pass_peak: float
    other_peak: float  # of the phases that hold no activations
    offloaded: float
    work: Seconds  # of all micro-batches
    update: Seconds  # with sampling, which is also done once in a step

    def towards(self, other: "_Needs", share: float) -> "_Needs":
        """Return the point that lies this share of the way to `other`."""
        return _Needs(
            pass_peak=self.pass_peak + share * (other.pass_peak - self.pass_peak),
            other_peak=self.other_peak,
            offloaded=self.offloaded,
            work=self.work + (other.work - self.work) * share,
            update=self.update,
        )


class CostModel:
    """Forecasts variants from the `anchor`, which it rehearses with and without plain blocks.

    With `plain_blocks` of 0, no forecast adds any. `other_size` changes the micro-batch's size. It
    is rehearsed too, and may be empty if no variant has another size.
    """

    def __init__(
        self, search: Search, anchor: Changes, plain_blocks: int, other_size: Changes
    ) -> None:
        job = search.job.changed(anchor)
        self._search = search
        self._anchor = job.execution
        self._plain_blocks = plain_blocks
        self._depth = depth_of(job, default=1)
        self._rates = rates_for(job.recipe, search.target)
        self._itemsize = DTYPES[job.recipe.model.dtype].itemsize
        self._shape_of = cache(self._step_shape)

        self._checkpointed = search.footprint(anchor)
        self._with_plain_blocks = self._checkpointed
        if plain_blocks:
            with_plain_blocks = anchor | {"memory.plain_blocks": plain_blocks}
            self._with_plain_blocks = search.footprint(with_plain_blocks)
        self._fixed = self._fixed_costs(anchor | other_size)

    def forecasts(self, variant: Changes) -> list[Forecast]:
        """Return the variant's forecast for each number of plain blocks that it can have."""
        job = self._search.job.changed(variant)
        execution = job.execution
        checkpointed = self._needs(job, self._checkpointed, plain_blocks=0)
        forecasts = [self._forecast(variant, 0, checkpointed)]

        # Layer-major execution has no plain blocks. Beside one, a tiled recompute saves no memory.
        adds_tiles = self._adds_tiles(execution)
        if not self._plain_blocks or execution.activations.offload or adds_tiles:
            return forecasts
        with_plain_blocks = self._needs(job, self._with_plain_blocks, self._plain_blocks)
        for count in range(1, self._depth + 1):
            needs = checkpointed.towards(with_plain_blocks, count / self._plain_blocks)
            forecasts.append(self._forecast(variant, count, needs))
        return forecasts

    def _forecast(self, variant: Changes, plain_blocks: int, needs: _Needs) -> Forecast:
        on_gpu = self._search.target.gpu is not None
        peak = max(needs.pass_peak, needs.other_peak)
        offloaded = needs.offloaded
        if not on_gpu:  # there, what is offloaded takes the same memory as the rest
            peak += offloaded
            offloaded = 0
        seconds = timing_of(needs.work, on_gpu).seconds + timing_of(needs.update, on_gpu).seconds
        return Forecast(variant, plain_blocks, peak / MIB, offloaded / MIB, seconds)

    def _needs(self, job: Job, anchor: Footprint, plain_blocks: int) -> _Needs:
        """Return a variant's needs, from the anchor's footprint with as many plain blocks."""
        execution = job.execution
        checkpointed_share = 1 - plain_blocks / self._depth
        peak_pass = _peak_pass(anchor)
        pass_peak = anchor.phases_mib[peak_pass] * MIB
        other_peak = MIB * max(
            size for phase, size in anchor.phases_mib.items() if phase not in PASSES
        )

        working = self._working_bytes(self._anchor, anchor, checkpointed_share)
        more_activations = (
            self._resized(working, execution)
            - working
            + self._kept_on_device(execution, checkpointed_share)
            - self._kept_on_device(self._anchor, checkpointed_share)
        )
        gathered = anchor.peaks[peak_pass].gathered_weights
        more_resting = self._more_weights(execution, anchor, gathered)
        more_offloaded = self._offloaded_bytes(execution) - self._offloaded_bytes(self._anchor)

        update = anchor.cost.update + self._sampling(execution, anchor)
        if execution.layout.offload_optimizer and not self._anchor.layout.offload_optimizer:
            values = anchor.model.trainable_parameters / job.ranks
            moved = (OPTIMIZER_BYTES[job.recipe.train.optimizer] + GRADIENT_BYTES) * values
            more_resting -= moved
            more_offloaded += moved
            update += update_on_host(job, anchor.model, self._rates)
        return _Needs(
            pass_peak=pass_peak + more_resting + more_activations,
            other_peak=other_peak + more_resting,
            offloaded=anchor.resting.offloaded + more_offloaded,
            work=self._work(execution, anchor, checkpointed_share),
            update=update,
        )

    def _more_weights(self, execution: ExecutionPlan, anchor: Footprint, gathered: float) -> float:
        """Return the bytes of weights that a rank holds beyond the anchor's."""
        layout = execution.layout
        if not self._anchor.layout.gathers_weights:
            return 0
        shard = anchor.resting.weight_shard
        if not layout.gathers_weights:
            return anchor.model.total_bytes - shard - gathered

        more = 0.0
        if layout.shard_within != self._anchor.layout.shard_within:
            more += shard * (layout.ranks / self._search.target.per_node - 1)
        if layout.prefetch > self._anchor.layout.prefetch:
            more += gathered * (DEEP_PREFETCH_WEIGHTS - 1)
        return more

    def _working_bytes(
        self, execution: ExecutionPlan, footprint: Footprint, checkpointed_share: float
    ) -> float:
        """Return the bytes of a rehearsal's peak that blocks and the loss are working on."""
        peak_pass = _peak_pass(footprint)
        held = footprint.resting.total + footprint.peaks[peak_pass].gathered_weights
        held += self._kept_on_device(execution, checkpointed_share)
        return max(footprint.phases_mib[peak_pass] * MIB - held, 0)

    def _resized(self, working_bytes: float, execution: ExecutionPlan) -> float:
        """Return what the anchor's working bytes come to with another size and other tiles."""
        fixed = min(self._fixed.activation_bytes, working_bytes)
        block_tokens = self._shape_of(execution.batching).block_tokens
        growth = block_tokens / self._shape_of(self._anchor.batching).block_tokens
        resized = fixed + growth * (working_bytes - fixed)
        if self._adds_tiles(execution):
            resized *= TILED_ACTIVATIONS
        return resized

    def _kept_on_device(self, execution: ExecutionPlan, checkpointed_share: float) -> float:
        """Return the bytes that checkpoints hold on the device between forward and backward."""
        tokens = self._shape_of(execution.batching).micro_batch_tokens
        if execution.activations.offload:
            return tokens * LAYER_MAJOR_HIDDEN_STATES * self._hidden_state_bytes(execution)
        return tokens * checkpointed_share * self._kept_for_a_token(execution)

    def _offloaded_bytes(self, execution: ExecutionPlan) -> float:
        """Return the bytes of a micro-batch's activations that wait in host memory."""
        if not execution.activations.offload:
            return 0
        tokens = self._shape_of(execution.batching).micro_batch_tokens
        return tokens * self._kept_for_a_token(execution)

    def _kept_for_a_token(self, execution: ExecutionPlan) -> float:
        """Return the bytes that all blocks' checkpoints keep for one token."""
        values = self._search.job.checkpointed_values
        inputs = self._depth * self._hidden_state_bytes(execution)
        if execution.activations.keep_attention:
            return inputs * (1 + values.attention_outputs / values.inputs)
        return inputs

    def _hidden_state_bytes(self, execution: ExecutionPlan) -> float:
        """Return a rank's bytes of one token's hidden state, in each sequence of a row."""
        batching = execution.batching
        width = self._search.job.checkpointed_values.inputs / self._depth
        return width * self._itemsize * batching.sequences / batching.context_parallel_size

    def _work(
        self, execution: ExecutionPlan, anchor: Footprint, checkpointed_share: float
    ) -> Seconds:
        """Return the seconds of a step's micro-batches.

        Some of the anchor's go by the tokens, some by the passes through a block, and the gathers
        by the micro-batches.
        """
        cost = anchor.cost
        old_passes = self._shape_of(self._anchor.batching).passes_in_a_micro_batch
        new = self._shape_of(execution.batching)
        # A plain block dequantizes for two of the three passes. Its launches fall as all do.
        weight_passes = PASSES_WITH_RECOMPUTE - 1 + checkpointed_share
        fixed = self._fixed.work
        for_a_pass = fixed * (weight_passes / PASSES_WITH_RECOMPUTE)
        for_a_pass.host = fixed.host * cost.worst.host / self._checkpointed.cost.worst.host
        gathering = Seconds(link=min(cost.shortest.link, cost.worst.link))
        for_a_token = (cost.worst - for_a_pass * old_passes - gathering) * (1 / cost.worst_tokens)

        work = for_a_token * new.tokens + for_a_pass * new.block_passes
        work += gathering * (new.micro_batches * self._share_of_traffic(execution, anchor))
        if self._adds_tiles(execution):
            work.host *= TILED_OPERATIONS
        if execution.activations.keep_attention and not self._anchor.activations.keep_attention:
            spared = checkpointed_share * ATTENTION_IN_RECOMPUTE
            without_recompute = 1 - ATTENTION_IN_RECOMPUTE
            work.attention *= without_recompute / (without_recompute + spared)

        more_copied = self._copied_bytes(execution) - self._copied_bytes(self._anchor)
        work.link += more_copied / self._rates.offload_gb_per_s / 1e9
        overlap = self._overlap(execution, anchor)
        return replace(work, link_wait=waiting_seconds(work.device, work.link, overlap))

    def _sampling(self, execution: ExecutionPlan, anchor: Footprint) -> Seconds:
        """Return the seconds of the local sampler, whose only traffic is gathers."""
        sampling = anchor.cost.sampling
        share = 0.0
        if execution.layout.gathers_weights:
            share = self._share_of_traffic(execution, anchor)
        link = share * sampling.link
        return replace(sampling, link=link, link_wait=min(sampling.link_wait, link))

    def _copied_bytes(self, execution: ExecutionPlan) -> float:
        """Return the bytes of activations that go to the host and back in a step."""
        if not execution.activations.offload:
            return 0
        return 2 * self._shape_of(execution.batching).tokens * self._kept_for_a_token(execution)

    def _share_of_traffic(self, execution: ExecutionPlan, anchor: Footprint) -> float:
        """Return the time of a micro-batch's collectives, as a share of the anchor's."""
        if not self._anchor.layout.gathers_weights:
            return 1
        reducing = self._share_of_reducing(anchor)
        if not execution.layout.gathers_weights:
            return reducing
        if execution.layout.shard_within != self._anchor.layout.shard_within:
            in_node = self._rates.network_gb_per_s / self._rates.link_gb_per_s
            return reducing + (1 - reducing) * in_node
        return 1

    def _share_of_reducing(self, anchor: Footprint) -> float:
        """Return the gradients' share of what is sent, where the weights are gathered twice."""
        gradient_bytes = anchor.model.trainable_parameters * self._itemsize
        return gradient_bytes / (gradient_bytes + 2 * anchor.model.total_bytes)

    def _overlap(self, execution: ExecutionPlan, anchor: Footprint) -> float:
        """Return the share of the transfers that compute hides. See `StepCost.overlap`."""
        newly_offloads = execution.activations.offload and not self._anchor.activations.offload
        if not execution.layout.gathers_weights:
            if newly_offloads:
                return DEEP_PREFETCH_OVERLAP
            if self._anchor.layout.gathers_weights:
                return 0  # only the reducing of gradients is left, which compute waits for
        if execution.layout.prefetch > self._anchor.layout.prefetch:
            hidden = DEEP_PREFETCH_OVERLAP * (1 - self._share_of_reducing(anchor))
            return max(anchor.cost.overlap, hidden)
        return anchor.cost.overlap

    def _adds_tiles(self, execution: ExecutionPlan) -> bool:
        tiles = Optimization.MLP_TILES
        return execution.uses(tiles) and not self._anchor.uses(tiles)

    def _step_shape(self, batching: Batching) -> _StepShape:
        job = self._search.job
        length = self._search.estimator.length
        row_tokens = length * batching.sequences
        split = batching.split([row_tokens] * job.recipe.samples_per_step, job.ranks)
        rows = [max(map(len, by_rank)) for by_rank in split]

        worst = batching.worst_cases(job.recipe.samples_per_step, job.ranks, length)[0]
        block_tokens = sum(worst)
        block_rows = max(rows)
        if batching.row_tile:
            block_tokens = min(block_tokens, max(batching.row_tile // batching.sequences, length))
            block_rows = block_tokens // length
        return _StepShape(
            tokens=length * sum(rows),
            micro_batches=len(rows),
            micro_batch_tokens=sum(worst),
            block_passes=sum(math.ceil(count / block_rows) for count in rows),
            block_tokens=block_tokens,
        )

    def _fixed_costs(self, resized: Changes) -> _FixedCosts:
        """Tell fixed costs from those of each token, by the anchor and the same at another size."""
        execution = self._search.job.changed(resized).execution
        old = self._shape_of(self._anchor.batching)
        new = self._shape_of(execution.batching)
        old_passes_per_token = old.passes_in_a_micro_batch / old.micro_batch_tokens
        new_passes_per_token = new.passes_in_a_micro_batch / new.micro_batch_tokens
        if old_passes_per_token == new_passes_per_token or old.block_tokens == new.block_tokens:
            return _FixedCosts(Seconds(), activation_bytes=0)

        footprint = self._search.footprint(resized)
        old_work = self._checkpointed.cost.worst * (1 / old.micro_batch_tokens)
        new_work = footprint.cost.worst * (1 / new.micro_batch_tokens)
        work = (old_work - new_work) * (1 / (old_passes_per_token - new_passes_per_token))

        old_bytes = self._working_bytes(self._anchor, self._checkpointed, checkpointed_share=1)
        new_bytes = self._working_bytes(execution, footprint, checkpointed_share=1)
        bytes_per_token = max((new_bytes - old_bytes) / (new.block_tokens - old.block_tokens), 0)
        return _FixedCosts(
            work=Seconds(
                arithmetic=max(work.arithmetic, 0),  # on the padding of experts
                memory=max(work.memory, 0),
                host=max(work.host, 0),
            ),
            activation_bytes=max(old_bytes - bytes_per_token * old.block_tokens, 0),
        )


def _peak_pass(footprint: Footprint) -> str:
    phases = footprint.phases_mib
    return max(PASSES, key=lambda phase: phases[phase])
