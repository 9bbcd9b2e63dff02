"""How many completions the local sampler draws at once.

A token takes nearly as long for one row as for many, so the time falls with the batch. But each
row has its own cache. Training holds none of that, so the batch may have all the memory that is not
at rest.
"""

import math

from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes
from safetune.sizing.fastest import default_room_mib
from safetune.sizing.records import MIB
from safetune.sizing.search import MARGIN, Search
from safetune.sizing.variants import may_change

ROWS = "objective.sampler_rows"
MOST_ROWS = 256  # by then the arithmetic takes longer than reading the weights


def smaller_sampler_batch(search: Search) -> Changes:
    """Return the change to a batch that fits, if the default does not and the key is left open."""
    if not _may_choose(search) or _peak_mib(search, {}) <= search.room_mib:
        return {}
    rows = most_sampler_rows(search, MARGIN * search.room_mib, search.job.execution.sampler_rows)
    return {ROWS: rows or 1}


def larger_sampler_batch(search: Search, chosen: Changes) -> Changes:
    """Return the change to the largest batch that the budget allows beside the `chosen` keys."""
    if not _may_choose(search):
        return {}
    memory = search.recipe.memory
    room_mib = MARGIN * search.room_mib
    most = min(_share_of_a_rank(search), MOST_ROWS)
    if memory.budget == LEAN:
        most = search.job.execution.sampler_rows
    elif not memory.has_limit:
        room_mib = default_room_mib(search.target)

    variant = search.changed(chosen)
    rows = variant.job.execution.sampler_rows
    if rows >= most:
        return {}
    most_that_fit = most_sampler_rows(variant, room_mib, most)
    if _batches(search, most_that_fit or 1) >= _batches(search, rows):
        return {}
    return {ROWS: most_that_fit}


def most_sampler_rows(search: Search, room_mib: float, most: int) -> int:
    """Return the largest batch up to `most` whose sampling fits the room, or 0 if none does."""
    rows = _evened(search, most)
    peak_mib = _peak_mib(search, {ROWS: rows})
    if peak_mib <= room_mib:
        return rows
    one_row_mib = _peak_mib(search, {ROWS: 1})
    if one_row_mib > room_mib:
        return 0
    # The peak grows nearly in a straight line, so the first guess seldom fails.
    while peak_mib > room_mib:
        share = (room_mib - one_row_mib) / (peak_mib - one_row_mib)
        rows = _evened(search, 1 + int(share * (rows - 1)))
        peak_mib = _peak_mib(search, {ROWS: rows})
    return rows


def _may_choose(search: Search) -> bool:
    return bool(search.job.execution.sampler_rows) and may_change(search.recipe, ROWS)


def _peak_mib(search: Search, changes: Changes) -> float:
    footprint = search.footprint(changes)
    peak_mib = footprint.sampling_peak.total / MIB
    if not search.target.gpu:  # on a CPU, what is offloaded takes the same memory as the rest
        peak_mib += footprint.offloaded_mib
    return peak_mib


def _evened(search: Search, rows: int) -> int:
    """Return the fewest rows that take no more batches than so many do."""
    return math.ceil(_share_of_a_rank(search) / _batches(search, rows))


def _batches(search: Search, rows: int) -> int:
    return math.ceil(_share_of_a_rank(search) / rows)


def _share_of_a_rank(search: Search) -> int:
    return math.ceil(search.recipe.samples_per_step / search.target.ranks)
