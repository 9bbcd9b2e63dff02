"""The few things that the training code does differently in a rehearsal.

A rehearsal runs the real training code on a CPU, as rank 0 of other hardware, and skips its
arithmetic (see `safetune/sizing/`). Operators and collectives are caught below that code, as a
device would catch them. What cannot be seen from there goes through this module:

- `current_rehearsal` names the hardware, and tells code that depends on values that it has none.
- `report_gather` says which tensors are about to receive gathered weights.
- `report_disk` says how many bytes a run would read or write, where a rehearsal has no files.
- `overlapping` marks the transfers that run beside compute, and tells when compute waits for them.
- `report_less_work` says that later passes will skip some of what the running one does.
- `as_one_kernel` marks operations that the target would run as one compiled kernel.
- `equal_rounds` and `growing_rounds` mark the loops that a plan may cut short.

In a real run they do nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch

from safetune.cluster.gpus import Target

T = TypeVar("T")
ROUNDS_RUN = 3  # from the second on, a round also holds what the one before it left


@dataclass
class Rehearsal:
    """The state of a running rehearsal."""

    target: Target  # the hardware that this process stands for
    shortens_loops: bool
    on_gather: Callable[[Sequence[torch.Tensor], int], None]  # is called by `report_gather`
    on_overlap: Callable[[list], AbstractContextManager[None]]  # is called by `overlapping`
    on_kernel: Callable[[tuple], None]  # is given all that `as_one_kernel` reads and writes
    on_disk: Callable[[int, bool], None]  # is called by `report_disk`
    repeats: int = 1  # how many rounds of a shortened loop the running round stands for
    later_passes_do_less: bool = False  # is set by `report_less_work`


_current: Rehearsal | None = None


def current_rehearsal() -> Rehearsal | None:
    """Return the rehearsal that this process is running, or None in a real run."""
    return _current


@contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    """Make `rehearsal` the current one inside the block."""
    global _current
    _current = rehearsal
    try:
        yield
    finally:
        _current = None


def report_gather(buffers: Sequence[torch.Tensor], group_size: int) -> None:
    """Tell a rehearsal that `buffers` are about to be filled from `group_size` ranks' shards.

    The collectives alone would not show it: a group of one rank makes none, and a broadcast may
    carry activations as well as weights.
    """
    if _current is not None:
        _current.on_gather(buffers, group_size)


def report_less_work() -> None:
    """Tell a rehearsal that this pass has found work to skip, so it does not stand for the rest."""
    if _current is not None:
        _current.later_passes_do_less = True


def report_disk(size: int, *, is_spill: bool = False) -> None:
    """Tell a rehearsal of bytes of weights from disk, or of activations that spill there."""
    if _current is not None:
        _current.on_disk(size, is_spill)


def overlapping(waits: list[Callable[[], object]]) -> AbstractContextManager[None]:
    """Mark a block whose collectives and copies to or from the host run beside compute.

    A rehearsal adds a call to `waits`, by which it learns when compute waits for them. It takes
    every other transfer to hold compute up.
    """
    if _current is None:
        return nullcontext()
    return _current.on_overlap(waits)


def as_one_kernel(run: Callable[[], T], inputs: Sequence[torch.Tensor]) -> T:
    """Return `run()`. A rehearsal counts it as one operation, which moves its inputs and result.

    Its temporaries still count as memory, so that a plan also holds if the kernel steps aside.
    """
    if _current is None:
        return run()
    repeats = _current.repeats
    _current.repeats = 0
    result = run()
    _current.repeats = repeats
    _current.on_kernel((inputs, result))
    return result


def equal_rounds(rounds: Iterable[T], rounds_run: int = ROUNDS_RUN) -> Iterable[T]:
    """Mark a loop whose rounds all take the same memory and work, or whose largest come first.

    A real run gets all of `rounds`. A plan gets only the first `rounds_run`, which show the peak of
    any number, and counts the work of the last of them for all that it skips.
    """
    if _current is None or not _current.shortens_loops:
        return rounds
    rounds = list(rounds)
    repeats = [1] * min(len(rounds), rounds_run)
    if len(rounds) > rounds_run:
        repeats[-1] += len(rounds) - rounds_run
    return _repeated(_current, rounds[:rounds_run], repeats)


def growing_rounds(tiles: Sequence[T], tokens_of: Callable[[T], int]) -> Iterable[T]:
    """Mark a loop over the tiles of a long row, along which attention's work grows evenly.

    A real run gets all of `tiles`. A plan gets only the first and the last of full size, and counts
    each for half of the row. `tokens_of` gives the number of tokens in a tile.
    """
    if _current is None or not _current.shortens_loops or not tiles:
        return tiles
    full_size = max(map(tokens_of, tiles))
    # An even split leaves some tiles one token shorter than the others.
    full_tiles = [tile for tile in tiles if tokens_of(tile) >= full_size - 1]
    if len(full_tiles) <= ROUNDS_RUN:
        return tiles
    count = round(sum(map(tokens_of, tiles)) / full_size)
    return _repeated(_current, [full_tiles[0], full_tiles[-1]], [count // 2, count - count // 2])


def _repeated(rehearsal: Rehearsal, rounds: Sequence[T], repeats: Sequence[int]) -> Iterator[T]:
    """Yield each round, and while it runs have its work counted as often as `repeats` says."""
    outer_repeats = rehearsal.repeats
    for round_, count in zip(rounds, repeats, strict=True):
        rehearsal.repeats = outer_repeats * count
        yield round_
    rehearsal.repeats = outer_repeats
