"""The search for settings that spend a job's spare memory on speed.

The cost model ranks all variants, and only the winner is rehearsed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from safetune.cluster.device import DTYPES
from safetune.cluster.gpus import Target
from safetune.recipe.schema import Changes
from safetune.sizing.cost_model import CostModel, Forecast
from safetune.sizing.estimator import depth_of
from safetune.sizing.records import MIB
from safetune.sizing.search import MARGIN, Search, new_in, offload_room_mib
from safetune.sizing.variants import (
    OFFLOADED_WEIGHTS,
    UNTILED,
    may_have_plain_blocks,
    may_offload_weights,
    may_untile,
    micro_batch_sizes,
    variants,
)

DEFAULT_SHARE_OF_MEMORY = 0.85  # that an unset budget may fill, with all that is not a tensor
DEFAULT_SLOWDOWN = 1.07  # that it accepts for a smaller layout, against the fastest in that memory
DEFAULT_SLOWDOWN_AGAINST_AUTO = 1.1  # and against the fastest in all of the memory
WORTH_OFFLOADING = 1.15  # the least speed-up for which it moves the weights to host memory
TIE = 1.005  # times that are closer than this count as the same
WORTH_A_REHEARSAL = 1.02  # a variant must promise this much more speed than those rehearsed
LEAST_HIDDEN_STATES = 6  # that a plain block keeps for a token, in any family
MOST_TRIES = 8  # forecasts that are checked by a rehearsal
MOST_VARIANTS = 3  # among those, besides the anchor


@dataclass(frozen=True)
class Goal:
    """The smallest variant that fits in `room_mib`, and is nearly as fast as any that does."""

    room_mib: float
    slowdown: float  # what "nearly" allows
    all_room_mib: float  # on the whole device
    host_room_mib: float | None

    def fits(self, forecast: Forecast) -> bool:
        """Return whether the variant fits. One that changes nothing may take all the room."""
        room_mib = self.room_mib
        if not forecast.changes:
            room_mib = max(room_mib, self.all_room_mib)
        return forecast.peak_mib <= room_mib and self._fits_host(forecast)

    def time_limit(self, forecasts: Sequence[Forecast]) -> float:
        """Return the most seconds that count as nearly the fastest among these."""
        fitting = [forecast for forecast in forecasts if self.fits(forecast)]
        fastest = min((forecast.seconds for forecast in fitting), default=math.inf)
        against_auto = DEFAULT_SLOWDOWN_AGAINST_AUTO * self.least_seconds_in_all_room(forecasts)
        return max(min(self.slowdown * fastest, against_auto), TIE * fastest)

    def least_seconds_in_all_room(self, forecasts: Sequence[Forecast]) -> float:
        """Return the time of the fastest among these that fits on the whole device."""
        least = math.inf
        for forecast in forecasts:
            if forecast.peak_mib <= self.all_room_mib and self._fits_host(forecast):
                least = min(least, forecast.seconds)
        return least

    def winner(self, forecasts: Sequence[Forecast], limit: float | None = None) -> Forecast | None:
        """Return the smallest that fits and keeps to the time limit, or else the fastest that fits.

        The `limit` is by default that among these forecasts. None means that none of them fits.
        """
        limit = limit or self.time_limit(forecasts)
        fitting = [forecast for forecast in forecasts if self.fits(forecast)]
        quick_enough = [forecast for forecast in fitting if forecast.seconds <= limit]
        if quick_enough:
            return min(quick_enough, key=_size)
        return min(fitting, key=lambda forecast: forecast.seconds, default=None)

    def _fits_host(self, forecast: Forecast) -> bool:
        return self.host_room_mib is None or forecast.offloaded_mib <= self.host_room_mib


def faster_settings(search: Search) -> Changes | None:
    """Return the changes that meet the goal of the job's budget, or None if no variant fits."""
    goal = _goal_of(search)
    anchor = _anchor(search, goal)
    forecasts = _forecasts(search, goal, anchor)
    winner = _rehearsed_winner(search, goal, anchor, forecasts)
    if winner is None:
        return None

    lacks_room = winner.seconds > WORTH_OFFLOADING * goal.least_seconds_in_all_room(forecasts)
    if lacks_room and may_offload_weights(search):
        # The weights leave too little of the default's share, so see what their room would buy.
        offloaded = search.changed(OFFLOADED_WEIGHTS)
        faster = faster_settings(offloaded)
        worthwhile_seconds = winner.seconds / WORTH_OFFLOADING
        if faster is not None and offloaded.timing(faster).seconds < worthwhile_seconds:
            return OFFLOADED_WEIGHTS | faster
    return new_in(winner.changes, search.recipe)


def _rehearsed_winner(
    search: Search, goal: Goal, anchor: Changes, forecasts: Sequence[Forecast]
) -> Forecast | None:
    """Rehearse the best forecast and correct the others by it, until a rehearsed one wins."""
    rehearsed: list[Forecast] = []
    for _ in range(MOST_TRIES):
        candidate = _next_candidate(goal, forecasts, rehearsed, anchor)
        if candidate is None:
            break
        if candidate in rehearsed:
            return candidate
        rehearsed.append(_rehearse(search, candidate))
        forecasts = _corrected(forecasts, candidate, rehearsed)
    return goal.winner(rehearsed)


def _forecasts(search: Search, goal: Goal, anchor: Changes) -> list[Forecast]:
    """Return the cost model's forecast for every variant and number of plain blocks."""
    plain_blocks = _plain_blocks_to_rehearse(search, goal, anchor)
    largest = anchor
    if plain_blocks:
        largest = anchor | {"memory.plain_blocks": plain_blocks}
    is_short_of_room = search.peak_mib(largest) > goal.room_mib
    sizes = micro_batch_sizes(search, smaller_too=is_short_of_room)

    model = CostModel(search, anchor, plain_blocks, other_size=sizes[0] if sizes else {})
    forecasts = []
    for variant in variants(search, anchor, is_short_of_room):
        forecasts += model.forecasts(variant)
    return forecasts


def _next_candidate(
    goal: Goal, forecasts: Sequence[Forecast], rehearsed: Sequence[Forecast], anchor: Changes
) -> Forecast | None:
    """Return the winner by what is known so far.

    A variant that has been rehearsed is preferred, since its other numbers of plain blocks cost no
    further rehearsal.
    """
    if not rehearsed:
        return goal.winner(forecasts)
    known_variants = [anchor]
    for forecast in rehearsed:
        if forecast.variant not in known_variants:
            known_variants.append(forecast.variant)
    known = [forecast for forecast in forecasts if forecast.variant in known_variants]

    limit = goal.time_limit(forecasts)
    best_known = goal.winner(known, limit)
    if len(known_variants) > MOST_VARIANTS:
        return best_known
    if best_known and best_known.seconds <= WORTH_A_REHEARSAL * limit:
        return best_known
    return goal.winner(forecasts, limit)


def _goal_of(search: Search) -> Goal:
    all_room_mib = MARGIN * search.room_mib
    host_room_mib = offload_room_mib(search.target)
    if search.recipe.memory.has_limit:
        return Goal(all_room_mib, TIE, all_room_mib, host_room_mib)
    return Goal(default_room_mib(search.target), DEFAULT_SLOWDOWN, all_room_mib, host_room_mib)


def default_room_mib(target: Target) -> float:
    """Return the MiB of tensors that an unset budget may fill for the sake of speed."""
    return target.tensor_room_mib(DEFAULT_SHARE_OF_MEMORY * target.capacity_mib)


def _anchor(search: Search, goal: Goal) -> Changes:
    """Return the variant to rehearse first. With memory to spare, the winner is untiled too."""
    if may_untile(search) and search.peak_mib(UNTILED) <= goal.room_mib:
        return UNTILED
    return {}


def _plain_blocks_to_rehearse(search: Search, goal: Goal, anchor: Changes) -> int:
    """Return a number of plain blocks that is no less than would fit, or 0 if none can."""
    if not may_have_plain_blocks(search):
        return 0
    job = search.job
    depth = depth_of(job)
    if not depth:
        return 0
    hidden_bytes = job.checkpointed_values.inputs / depth * DTYPES[job.recipe.model.dtype].itemsize
    least_block_mib = LEAST_HIDDEN_STATES * hidden_bytes * search.estimator.length / MIB
    spare_mib = goal.all_room_mib - search.peak_mib(anchor)
    return min(max(int(spare_mib / least_block_mib), 0), depth)


def _size(forecast: Forecast) -> tuple[float, int]:
    """Rank by the memory on the device and the host together, and then by the fewest changes."""
    return round(forecast.peak_mib + forecast.offloaded_mib), len(forecast.changes)


def _rehearse(search: Search, forecast: Forecast) -> Forecast:
    """Return the forecast with the figures that a rehearsal finds."""
    changes = forecast.changes
    offloaded_mib = 0.0
    if search.target.gpu:
        offloaded_mib = search.footprint(changes).offloaded_mib
    return replace(
        forecast,
        peak_mib=search.peak_mib(changes),
        offloaded_mib=offloaded_mib,
        seconds=search.timing(changes).seconds,
    )


def _corrected(
    forecasts: Sequence[Forecast], predicted: Forecast, rehearsed: Sequence[Forecast]
) -> list[Forecast]:
    """Correct the forecasts of a variant by the error that its latest rehearsal has shown."""
    found = rehearsed[-1]
    corrected = []
    for forecast in forecasts:
        if forecast == predicted:
            corrected.append(found)
        elif forecast.variant != found.variant or forecast in rehearsed:
            corrected.append(forecast)
        else:
            peak_mib = forecast.peak_mib + found.peak_mib - predicted.peak_mib
            seconds = forecast.seconds * found.seconds / predicted.seconds
            corrected.append(replace(forecast, peak_mib=peak_mib, seconds=seconds))
    return corrected
