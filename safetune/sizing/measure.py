"""Measures a job's `Footprint`, by building its model on the fake cluster and taking one step.

Nothing here knows a model family, so it covers whatever trains, and cannot drift from the code.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from safetune.cluster.device import CPU
from safetune.cluster.gpus import CPU_RATES, Rates
from safetune.cluster.rehearsal import current_rehearsal
from safetune.compat.deepspeed import (
    full_nbytes,
    full_shape,
    host_tensors,
    is_sharded,
    shard_of,
    stepped_tensors,
)
from safetune.memory.meter import Meter
from safetune.model.skeleton import find_blocks, head_of
from safetune.model.towers import tower_blocks
from safetune.resolve.job import Job
from safetune.sizing.blank import generate_blank
from safetune.sizing.fake.cluster import FakeCluster
from safetune.sizing.fake.counts import Counts, Seconds, Work
from safetune.sizing.fake.memory import Peak, StorageGauge, Use
from safetune.sizing.footprint import (
    DRAWING_TOKENS,
    IN_TOWERS,
    ON_TEXT,
    PHASES,
    READING_PROMPTS,
    SAMPLING,
    SEPARATE_PASSES,
    Footprint,
    ModelSize,
    PhasePeak,
    Resting,
)
from safetune.sizing.timing import StepCost, token_pairs
from safetune.training.passes import Compute
from safetune.training.tuner import Tuner
from safetune.zero.adamw_8bit import MOMENTS
from safetune.zero.sources import disk_shard

SHORTEST_ROW = 2  # tokens
# What a micro-batch's forward, recompute and backward cost together, in forward passes.
WORK_OF_A_MICRO_BATCH = 3
TRAFFIC_OF_A_MICRO_BATCH = 2  # the recompute and backward share one gather
FOR_A_SPLIT_PAIR = 0.5  # more of both, since one of its two sequences first runs without gradients
FP32_BYTES = 4
ADAMW_BYTES = 28  # that it moves for a value: it reads four fp32 tensors, and writes three


@dataclass(frozen=True)
class StepParts:
    """The work from which that of a step of any size follows."""

    shortest_micro_batch: Work
    worst_micro_batch: Work
    last_micro_batch: Work  # a short one. Below ZeRO stage 2, only the last reduces gradients
    update: Work


class _CountingMeter(Meter):
    """A meter that also notes the cluster's work where passes and the update begin."""

    def __init__(self, gauge: StorageGauge, work: Work) -> None:
        super().__init__(CPU, gauge)
        self.between_rests: list[Work] = []  # each from a first pass to the next rest
        self.later_passes_do_less: list[bool] = []  # than each of those
        self.at_latest_pass = Work()
        self.at_update = Work()
        self.on_text = False  # while it is set, passes are metered as those of `ON_TEXT`
        self.work = work
        self._at_first_pass: Work | None = None

    def begin_pass(self) -> None:
        """Note that a forward pass begins."""
        self.at_latest_pass = self.work.copy()
        if self._at_first_pass is None:
            self._at_first_pass = self.at_latest_pass

    def enter(self, phase: str) -> None:
        """End the current phase and begin another."""
        if phase == "optimizer":
            self.at_update = self.work.copy()
        if phase == "rest" and self._at_first_pass is not None:
            self.between_rests.append(self.work - self._at_first_pass)
            self._at_first_pass = None
            rehearsal = current_rehearsal()
            assert rehearsal is not None
            self.later_passes_do_less.append(rehearsal.later_passes_do_less)
            rehearsal.later_passes_do_less = False
        if self.on_text:
            phase = ON_TEXT.get(phase, phase)
        super().enter(phase)


def measure_footprint(
    job: Job, cluster: FakeCluster, gauge: StorageGauge, length: int, prompt_tokens: int
) -> Footprint:
    """Load, train, save and generate once, with exactly the blocks that the job's config has.

    `length` is the tokens of the longest row, and `prompt_tokens` those of the longest prompt in
    the recipe's `samples`. `gauge` is the one that the cluster was made with.
    """
    gauge.reset()
    cluster.timeline.shards_on_host = job.execution.layout.offload_params
    meter = _CountingMeter(gauge, cluster.timeline.work)
    tuner = Tuner(job, cluster.ranks, meter)
    _attribute_head_to_loss(head_of(tuner.model), gauge)
    if job.modality.most_media:
        _meter_towers_apart(tuner.sharded.inner, meter)

    parts = _take_a_step(tuner, meter, length)
    resting = _resting(tuner, meter)
    model = _model_size(tuner)
    _read_largest_tensor(tuner)
    generate_blank(tuner, prompt_tokens)
    sampling = _sample_for_a_step(tuner, meter, length)

    cost = _cost_of_a_step(job, length, parts, update_on_host(job, model, cluster.timeline.rates))
    footprint = Footprint(
        peaks=_peaks(meter, gauge),
        load_peaks=list(meter.load_peaks),
        resting=resting,
        model=model,
        step=_counts_of_a_step(job, length, parts) + sampling.counts,
        cost=replace(cost, sampling=sampling.seconds),
    )
    tuner.close()
    cluster.progress.update()
    return footprint


def measure_inference(
    job: Job, cluster: FakeCluster, gauge: StorageGauge, length: int, compute: Compute[torch.Tensor]
) -> Footprint:
    """Like `measure_footprint`, for a model that only runs `compute` without gradients."""
    gauge.reset()
    cluster.timeline.shards_on_host = job.execution.layout.offload_params
    meter = _CountingMeter(gauge, cluster.timeline.work)
    tuner = Tuner(job, cluster.ranks, meter)
    if job.modality.most_media:
        _meter_towers_apart(tuner.sharded.inner, meter)
    with tuner.engine.module.register_forward_pre_hook(lambda *_: meter.begin_pass()):
        tuner.try_inference(compute, length)
    shortest, worst, *_ = meter.between_rests
    parts = StepParts(shortest, worst, last_micro_batch=shortest, update=Work())

    footprint = Footprint(
        peaks=_peaks(meter, gauge),
        load_peaks=list(meter.load_peaks),
        resting=_resting(tuner, meter),
        model=_model_size(tuner),
        step=_counts_of_a_step(job, length, parts),
        cost=_cost_of_a_step(job, length, parts, on_host=Seconds()),
    )
    tuner.close()
    cluster.progress.update()
    return footprint


def _attribute_head_to_loss(head: nn.Module, gauge: StorageGauge) -> None:
    """Count what is allocated while the head runs as the loss's, since the loss is taken there."""

    def before_head(*_: object) -> None:
        gauge.current_use = Use.LOSS

    def after_head(*_: object) -> None:
        gauge.current_use = Use.OTHER

    head.register_forward_pre_hook(before_head)
    head.register_forward_hook(after_head)


def _meter_towers_apart(model: nn.Module, meter: Meter) -> None:
    """Give the part of each pass that lies below the language model's first block its own phase."""

    def before_first_block(_block: nn.Module, args: tuple) -> None:
        if meter.phase != "forward":
            return
        meter.phase = IN_TOWERS["forward"]  # renames the stretch that ends here
        meter.enter("forward")
        if args and args[0].requires_grad:
            args[0].register_hook(lambda _grad: meter.enter(IN_TOWERS["backward"]))

    of_towers = tower_blocks(model)
    first_block = next(block for block in find_blocks(model) if block not in of_towers)
    first_block.register_forward_pre_hook(before_first_block)


def _take_a_step(tuner: Tuner, meter: _CountingMeter, length: int) -> StepParts:
    """Run the worst micro-batches for their peak, and then a step on the shortest rows."""
    job = tuner.job
    groups = job.ranks // job.execution.batching.context_parallel_size
    with tuner.engine.module.register_forward_pre_hook(lambda *_: meter.begin_pass()):
        tuner.try_longest(length)
        if meter.later_passes_do_less[1]:  # so the worst micro-batch was dearer than a step's
            meter.between_rests.clear()
            tuner.try_longest(length)
        shortest_micro_batch, worst_micro_batch, *_ = meter.between_rests
        meter.on_text = True
        tuner.try_longest_text(length)
        meter.on_text = False
        tuner.step([job.worst_case(SHORTEST_ROW)] * groups)
    return StepParts(
        shortest_micro_batch=shortest_micro_batch,
        worst_micro_batch=worst_micro_batch,
        last_micro_batch=meter.at_update - meter.at_latest_pass,
        update=meter.work - meter.at_update,
    )


def _sample_for_a_step(tuner: Tuner, meter: _CountingMeter, length: int) -> Work:
    """Run the local sampler's worst batches for their peaks, and return its work in a step."""
    job = tuner.job
    objective = job.recipe.objective
    if not job.execution.sampler_rows:
        return Work()
    tokens: list[Work] = []  # what each took. The first of a batch took the reading of its prompts

    def before_batch(*_: object) -> None:
        meter.enter(READING_PROMPTS)
        meter.begin_pass()

    def after_token(_: dict[int, int]) -> tuple[()]:
        tokens.append(meter.work - meter.at_latest_pass)
        meter.enter(DRAWING_TOKENS)
        meter.begin_pass()
        return ()

    with tuner.engine.module.register_forward_pre_hook(before_batch):
        tuner.sampler.try_longest_rollouts(length, after_token)

    # The cache grows evenly, from the first of the two batches to the second.
    with_short_cache = tokens[len(tokens) // 2 - 1]
    mean_token = (with_short_cache + tokens[-1]) * 0.5
    batch = tokens[0] + mean_token * (objective.max_new_tokens - 1)
    batches = math.ceil(job.recipe.samples_per_step / (job.execution.sampler_rows * job.ranks))
    return batch * (batches / objective.num_iterations)


def _read_largest_tensor(tuner: Tuner) -> None:
    """Peak as saving does, which gathers one tensor at a time."""
    state = tuner.sharded.state
    largest = max(state.shapes, key=lambda name: state.shapes[name].numel())
    with tuner.meter.during("save"):
        state.read(largest, MOMENTS[0])  # in 8 bits, a moment takes more to read than a weight


def _peaks(meter: Meter, gauge: StorageGauge) -> dict[str, PhasePeak]:
    phases = (*PHASES, *SEPARATE_PASSES, *SAMPLING)
    return {phase: _peak_of(phase, meter, gauge) for phase in phases}


def _peak_of(phase: str, meter: Meter, gauge: StorageGauge) -> PhasePeak:
    by_use = gauge.peaks.get(phase, Peak()).by_use
    return PhasePeak(
        total=meter.peaks.get(phase, 0),
        gathered_weights=by_use.get(Use.GATHERED_WEIGHTS, 0),
        loss=by_use.get(Use.LOSS, 0),
    )


def _rows_per_micro_batch(job: Job, length: int) -> list[int]:
    """Return the busiest rank's rows in each accumulation step, if all rows are the longest."""
    batching = job.execution.batching
    row_lengths = [length * batching.sequences] * job.recipe.samples_per_step
    return [max(map(len, by_rank)) for by_rank in batching.split(row_lengths, job.ranks)]


def _counts_of_a_step(job: Job, length: int, parts: StepParts) -> Counts:
    """Return the counts of a whole step on a global batch of the longest rows."""
    rows = _rows_per_micro_batch(job, length)
    micro_batches = len(rows)
    worst = parts.worst_micro_batch.counts
    last = parts.last_micro_batch.counts
    update = parts.update.counts
    if _splits_pairs(job, length):
        last = worst  # the short pair that was measured may have gone through whole
    traffic = worst * (micro_batches - 1) + last + update
    work = worst * micro_batches + update
    # Flops go by the tokens, since a step's micro-batches need not all be full.
    flops = worst.flops * length * sum(rows) / sum(job.worst_lengths(length)[0])

    work_factor = _with_extra_passes(job, length, WORK_OF_A_MICRO_BATCH)
    traffic_factor = _with_extra_passes(job, length, TRAFFIC_OF_A_MICRO_BATCH)
    return replace(
        traffic * traffic_factor,
        operations=work.operations * work_factor,
        flops=flops * work_factor,
        bytes_moved=work.bytes_moved * work_factor,
        bytes_copied=work.bytes_copied * traffic_factor,
        bytes_spilled=work.bytes_spilled,
    )


def _cost_of_a_step(job: Job, length: int, parts: StepParts, on_host: Seconds) -> StepCost:
    """Return the seconds of a step's parts. `on_host` is what an offloaded optimizer adds."""
    work_factor = _with_extra_passes(job, length, WORK_OF_A_MICRO_BATCH)
    traffic_factor = _with_extra_passes(job, length, TRAFFIC_OF_A_MICRO_BATCH)

    def with_extra_passes(seconds: Seconds) -> Seconds:
        traffic = seconds * traffic_factor
        work = seconds * work_factor
        return replace(work, link=traffic.link, link_wait=traffic.link_wait, disk=traffic.disk)

    shortest = parts.shortest_micro_batch.seconds
    only_in_last = max(parts.last_micro_batch.seconds.link - shortest.link, 0)
    reducing = Seconds(link=only_in_last, link_wait=only_in_last)
    worst_lengths = job.worst_lengths(length)[0]
    return StepCost(
        shortest=with_extra_passes(shortest),
        worst=with_extra_passes(parts.worst_micro_batch.seconds),
        worst_tokens=sum(worst_lengths),
        worst_token_pairs=token_pairs(worst_lengths),
        update=parts.update.seconds + reducing + on_host,
    )


def update_on_host(job: Job, model: ModelSize, rates: Rates) -> Seconds:
    """Return the time of an offloaded optimizer, whose tensors a rehearsal cannot tell apart.

    The gradients go to the host, its CPU steps them, and the new weights come back.
    """
    if not job.execution.layout.offload_optimizer:
        return Seconds()
    values = model.trainable_parameters / job.ranks
    copying = 2 * FP32_BYTES * values / rates.offload_gb_per_s / 1e9
    stepping = ADAMW_BYTES * values / CPU_RATES.memory_gb_per_s / 1e9
    return Seconds(memory=stepping, link=copying, link_wait=copying)


def _splits_pairs(job: Job, length: int) -> bool:
    batching = job.execution.batching
    return batching.sequences > 1 and batching.splits_pairs(length * batching.sequences)


def _with_extra_passes(job: Job, length: int, cost_of_a_micro_batch: float) -> float:
    """Return by what factor the passes without gradients raise a cost, given in forward passes."""
    splits_pairs = _splits_pairs(job, length)
    if splits_pairs:
        cost_of_a_micro_batch += FOR_A_SPLIT_PAIR
    several_passes = splits_pairs or len(_rows_per_micro_batch(job, length)) > 1
    return 1 + _extra_forward_passes(job, several_passes) / cost_of_a_micro_batch


def _extra_forward_passes(job: Job, several_passes: bool) -> float:
    """Return how often a step's rows go through the model without gradients, besides training."""
    objective = job.recipe.objective
    traits = objective.traits
    passes = 0.0
    if job.recipe.train.router_aux_loss_coef and several_passes:
        passes += 1  # to count the routes first
    if traits.has_reference:
        passes += 1  # to score the reference
    if traits.scores_other_rows:
        passes += 2  # the policy and the reference, for KTO's divergence
    if objective.has_kl_term:
        passes += 1 / objective.num_iterations  # the reference scores each set of completions
    if objective.num_iterations > 1:
        passes += 1 / objective.num_iterations  # and so does the policy that drew them
    if objective.top_entropy_quantile < 1:
        passes += 1
    return passes


def _resting(tuner: Tuner, meter: Meter) -> Resting:
    """Return what the rank holds now, after a step."""
    layout = tuner.job.execution.layout
    parameters = list(tuner.model.parameters())
    adapters = []
    if tuner.job.recipe.adapter.method != "none":
        adapters = [parameter for parameter in parameters if parameter.requires_grad]

    all_bytes = _bytes_on_device(parameters, layout.offload_params)
    adapter_bytes = _bytes_on_device(adapters, layout.offload_params)
    optimizer_bytes = 0
    if not layout.offload_optimizer:
        optimizer_bytes = _optimizer_bytes(tuner, parameters)
    return Resting(
        total=meter.live,
        weight_shard=all_bytes - adapter_bytes,
        adapters_and_optimizer=adapter_bytes + optimizer_bytes,
        offloaded=meter.host,
    )


def _bytes_on_device(parameters: Iterable[nn.Parameter], shards_offloaded: bool) -> int:
    """Return the bytes of these parameters' shards, and of those that are also held whole."""
    total = 0
    for parameter in parameters:
        tensors: list[torch.Tensor] = [parameter]
        if is_sharded(parameter) and not shards_offloaded:
            tensors.append(shard_of(parameter))
        # On one rank the shard is the whole, and counts once.
        by_address = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
        total += sum(by_address.values())
    return total


def _optimizer_bytes(tuner: Tuner, parameters: list[nn.Parameter]) -> int:
    """Return the bytes of the optimizer's state, without parameters that it steps in place."""
    storages = [tensor.untyped_storage() for tensor in host_tensors(tuner.engine)]
    by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    of_model = set(map(id, parameters))
    stepped_in_place = [
        tensor for tensor in stepped_tensors(tuner.engine) if id(tensor) in of_model
    ]
    return sum(by_address.values()) - sum(tensor.nbytes for tensor in stepped_in_place)


def _model_size(tuner: Tuner) -> ModelSize:
    model = tuner.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return ModelSize(
        total_bytes=_unsharded_bytes(model),
        adapter_bytes=tuner.sharded.adapter_bytes,
        largest_gather_bytes=max(map(_unsharded_bytes, [head_of(model), *find_blocks(model)])),
        trainable_parameters=sum(full_shape(parameter).numel() for parameter in trained),
        cached_bytes=_cached_bytes(tuner),
    )


def _cached_bytes(tuner: Tuner) -> int:
    """Return the bytes of the weights on disk that, to judge by the config, must be converted."""
    stored_dtype = tuner.job.base.config.dtype or torch.bfloat16
    is_quantized_here = tuner.recipe.model.quantize != "none"
    total = 0
    for weight in filter(disk_shard, tuner.model.parameters()):
        is_cached = weight.dtype != stored_dtype
        if weight.dtype == torch.uint8:
            is_cached = is_quantized_here
        if is_cached:
            total += full_nbytes(weight)
    return total


def _unsharded_bytes(module: nn.Module) -> int:
    return sum(full_shape(weight).numel() * weight.itemsize for weight in module.parameters())
