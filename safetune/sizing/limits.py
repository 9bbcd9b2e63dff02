"""How far a job could grow on its hardware, and how few GPUs would do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safetune.model.skeleton import position_limit
from safetune.resolve.execution import host_bytes_per_token
from safetune.sizing.footprint import Footprint
from safetune.sizing.records import MIB, Limits
from safetune.sizing.search import MARGIN, Search, offload_room_mib

MOST_GPUS = 1024
MOST_ROWS = 256
POSITIONS_IF_UNKNOWN = 2**15
# Pixel values are really made, which takes time and RAM. So a job with media is tried at no more
# than this many times its size.
MOST_GROWTH_WITH_MEDIA = 2
TRIES = 2  # rehearsals for each limit, and one more for each bend that lies in the way
OVERSHOOT = 1.5  # a first try aims past the limit, so that the limit is then bracketed
GROWTH_PER_TRY = 4
SHRINK_AT_FIRST = 16
# For each trained parameter, by `train.optimizer`: its fp32 copy and Adam's two moments.
OPTIMIZER_BYTES = {"adamw": 12, "adamw_8bit": 6}
GRADIENT_BYTES = 4


@dataclass(frozen=True)
class _Point:
    """A size that has been tried, in rows or in tokens, with its peak."""

    size: int
    peak_mib: float


def find_limits(search: Search) -> Limits:
    """Return the largest micro-batch, the longest row and the fewest GPUs that fit the job."""
    rows = len(search.estimator.worst_lengths(search.job))
    if search.recipe.train.micro_batch == "auto" and rows > 1:  # it can go down to one row
        one_row = search.job.changed({"train.micro_batch": 1, "train.micro_batch_tokens": None})
        search = Search(one_row, search.target, search.estimator)
    return Limits(
        max_micro_batch=_most_rows(search),
        max_length=_longest_row(search),
        min_gpus=_fewest_gpus(search),
    )


def _most_rows(search: Search) -> int:
    """Return the most rows of the present length that fit in a micro-batch."""
    estimator = search.estimator
    rows = len(estimator.worst_lengths(search.job))
    most = MOST_ROWS
    if search.job.modality.most_media:
        most = MOST_GROWTH_WITH_MEDIA * rows

    def peak_mib_at(count: int) -> float:
        return estimator.resized_peak_mib(search.job, count, estimator.length)

    return _largest_that_fits(search, peak_mib_at, current=rows, most=most)


def _longest_row(search: Search) -> int:
    """Return the most tokens that each row of the present micro-batch can have."""
    job = search.job
    estimator = search.estimator
    rows = len(estimator.worst_lengths(job))
    offloaded_mib_per_token = 0.0  # for each token of a row's length
    if job.execution.activations.offload and not job.execution.activations.spill:
        sequences = rows * estimator.sequences_at_once(job)
        bytes_per_token = host_bytes_per_token(job.recipe, job.checkpointed_values)
        offloaded_mib_per_token = sequences * bytes_per_token / MIB

    def peak_mib_at(length: int) -> float:
        if length < 2:
            return math.inf
        peak = estimator.resized_peak_mib(job, rows, length)
        if not search.target.gpu:  # on a CPU, what is offloaded takes the same memory as the rest
            peak += length * offloaded_mib_per_token
        return peak

    most = _length_limit(search, offloaded_mib_per_token)
    batching = search.batching(estimator.changes_for_length(job, max(most, 2)))
    bends = []
    if batching.token_tile:  # the peak bends where tiles set in, and again at three of them
        first_bend = batching.token_tile * batching.context_parallel_size
        bends = [3 * first_bend, first_bend]
    return min(_largest_that_fits(search, peak_mib_at, estimator.length, most, bends), most)


def _length_limit(search: Search, offloaded_mib_per_token: float) -> int:
    """Return the longest row worth trying, by the model's positions and by the host's memory."""
    base = search.job.base
    length = search.estimator.length
    trained_positions = getattr(base.text_config, "max_position_embeddings", POSITIONS_IF_UNKNOWN)
    limit = position_limit(base.config) or trained_positions
    if search.job.modality.most_media:
        limit = min(limit, MOST_GROWTH_WITH_MEDIA * length)
    limit = max(limit, length)

    host_room = offload_room_mib(search.target)
    if offloaded_mib_per_token and host_room is not None:
        free_mib = host_room - search.footprint({}).offloaded_mib
        limit = min(limit, length + int(free_mib / offloaded_mib_per_token))
    return max(limit, 0)


def _largest_that_fits(
    search: Search,
    peak_mib_at: Callable[[int], float],
    current: int,
    most: int,
    bends: Sequence[int] = (),
) -> int:
    """Return the largest size that fits, or a little less, in a few more rehearsals.

    The search keeps one size that fits and one that is too large. Between `bends`, which are given
    in falling order, the peak is convex in the size. So the straight line between the two lies
    above it, and where that line crosses the room, the job fits.
    """
    footprint = search.footprint({})
    aim_mib = MARGIN * search.room_mib
    fitting: _Point | None = None
    too_large: _Point | None = None
    if footprint.peak_mib <= search.room_mib:
        fitting = _Point(current, footprint.peak_mib)
        size = min(_size_past_the_room(footprint, search.room_mib, current), most)
        if bends and size > bends[-1]:  # past them the peak grows far more slowly
            size = most
    else:
        too_large = _Point(current, footprint.peak_mib)
        size = max(current // SHRINK_AT_FIRST, 1)

    for tries in range(TRIES + len(bends)):
        if (fitting and size <= fitting.size) or (too_large and size >= too_large.size):
            break
        bend = _bend_between(fitting, too_large, bends)
        if bend is not None:
            size = bend
        elif tries >= TRIES:
            break

        point = _Point(size, peak_mib_at(size))
        if point.peak_mib <= aim_mib:
            fitting = point
        else:
            too_large = point

        if fitting is None:
            break
        if too_large is None:
            size = min(GROWTH_PER_TRY * size, most)
        else:
            size = _where_line_crosses(fitting, too_large, aim_mib)

    if fitting is None:
        return 0
    if too_large is None:
        return fitting.size
    return max(fitting.size, size)


def _size_past_the_room(footprint: Footprint, room_mib: float, current: int) -> int:
    """Guess a size that is a little too large, as if activations grew in proportion to it."""
    backward = footprint.peaks["backward"]
    activation_bytes = max(backward.total - footprint.resting.total - backward.gathered_weights, 1)
    growth = OVERSHOOT * (room_mib - footprint.peak_mib) / (activation_bytes / MIB)
    return int(current * (1 + growth)) + 1


def _bend_between(low: _Point | None, high: _Point | None, bends: Sequence[int]) -> int | None:
    if low is None or high is None:
        return None
    return next((bend for bend in bends if low.size < bend < high.size), None)


def _where_line_crosses(low: _Point, high: _Point, peak_mib: float) -> int:
    share = (peak_mib - low.peak_mib) / (high.peak_mib - low.peak_mib)
    return int(low.size + share * (high.size - low.size))


def _fewest_gpus(search: Search) -> int | None:
    """Return the fewest GPUs that fit the job at this micro-batch, or None if no number does.

    Shards shrink with the number of ranks, and the working set does not.
    """
    zero = search.recipe.zero  # not the layout, which is that of the present number of ranks
    target = search.target
    footprint = search.footprint({})
    most = target.per_node if zero.shard_within == "node" else MOST_GPUS

    sharded_mib = _sharded_bytes(search, footprint) / MIB
    working_mib = footprint.peak_mib - sharded_mib / min(target.ranks, most)
    if target.ranks == 1 and zero.stage == 3 and footprint.peak_mib > search.room_mib:
        # One rank gathers nothing, but the several that it would take do.
        working_mib += footprint.model.largest_gather_bytes / MIB
    room_for_shard = search.room_mib - working_mib
    if room_for_shard <= 0:
        return None
    count = max(math.ceil(sharded_mib / room_for_shard), 1)
    if count > most:
        return None
    group_size = search.job.execution.batching.context_parallel_size
    return math.ceil(count / group_size) * group_size


def _sharded_bytes(search: Search, footprint: Footprint) -> float:
    """Return the bytes that ZeRO divides among the ranks' devices, over all of them."""
    zero = search.recipe.zero
    model = footprint.model
    total = 0.0
    if zero.stage == 3 and not zero.offload_params:
        total += model.total_bytes
    if zero.stage >= 1 and not zero.offload_optimizer:
        total += OPTIMIZER_BYTES[search.recipe.train.optimizer] * model.trainable_parameters
    if zero.stage >= 2 and not zero.offload_optimizer:
        total += GRADIENT_BYTES * model.trainable_parameters
    return total
