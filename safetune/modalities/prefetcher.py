"""Decodes and processes a rank's images on another thread, before their micro-batch needs them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
BatchKey = tuple[int, ...]

BATCHES_AHEAD = 2
BATCHES_BEHIND = 1  # the two sides of a pair take turns, so the previous batch may come again


class MediaPrefetcher(Generic[Item, Result]):
    """Runs `process` on the media of each micro-batch, a few micro-batches before it is taken."""

    def __init__(self, process: Callable[[Sequence[Item]], Result]) -> None:
        self._process = process
        self._thread = ThreadPoolExecutor(1)
        self._expected: dict[BatchKey, Sequence[Item]] = {}
        self._started: dict[BatchKey, Future[Result]] = {}

    def expect(self, micro_batches: Iterable[Sequence[Item]]) -> None:
        """Replaces the list of the micro-batches to come, and starts on the first ones."""
        self._expected = {_key_of(items): items for items in micro_batches if items}
        self._start_around(0)

    def take(self, items: Sequence[Item]) -> Result:
        """Returns the result for these very objects. If they were not expected, it is made now."""
        key = _key_of(items)
        if key not in self._expected:
            return self._thread.submit(self._process, items).result()
        self._start_around(list(self._expected).index(key))
        return self._started[key].result()

    def _start_around(self, current: int) -> None:
        """Starts the batches near the current one, and drops the results of all others."""
        first = max(current - BATCHES_BEHIND, 0)
        started = {}
        for key in list(self._expected)[first : current + BATCHES_AHEAD + 1]:
            if key in self._started:
                started[key] = self._started[key]
            else:
                started[key] = self._thread.submit(self._process, self._expected[key])
        self._started = started


def _key_of(items: Sequence[object]) -> BatchKey:
    """Items are known by their identity, since comparing images would decode them."""
    return tuple(id(item) for item in items)
