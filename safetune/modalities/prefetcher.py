"""Decodes and processes a rank's images on a thread of their own, a few micro-batches before they are needed."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Key = tuple[int, ...]
DEPTH = 2


class MediaPrefetcher(Generic[T, R]):
    """Items are known by their identity."""

    def __init__(self, process: Callable[[Sequence[T]], R]) -> None:
        self.process, self.thread = process, ThreadPoolExecutor(1)
        self.coming: dict[Key, Sequence[T]] = {}
        self.started: dict[Key, Future[R]] = {}

    def expect(self, micro_batches: Iterable[Sequence[T]]) -> None:
        self.coming = {tuple(map(id, items)): items for items in micro_batches if items}
        self._start(0)

    def take(self, items: Sequence[T]) -> R:
        if (key := tuple(map(id, items))) not in self.coming:
            return self.thread.submit(self.process, items).result()
        self._start(list(self.coming).index(key))
        return self.started[key].result()

    def _start(self, now: int) -> None:
        """The one before is kept too, since the two sides of a pair take turns."""
        wanted = list(self.coming)[max(now - 1, 0) : now + DEPTH + 1]
        self.started = {
            key: self.started.get(key) or self.thread.submit(self.process, self.coming[key])
            for key in wanted
        }
