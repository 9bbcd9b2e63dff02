"""Work on all of a node's cores, with its results in order and only a few of them in memory."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from safetune.errors import SafetuneError

Batch = TypeVar("Batch")
Result = TypeVar("Result")
MOST_WORKERS = 16  # one process reads and writes for them all, and keeps up with no more
LEAST_BATCHES = 8  # fewer are done sooner than workers have started
_work: Callable[[Any], Any]  # of a worker


def usable_cores() -> int:
    """Workers are forked, since importing the libraries again takes longer than most data. Only Linux forks safely."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def map_in_order(
    work: Callable[[Batch], Result], batches: Iterable[Batch], workers: int
) -> Generator[Result, None, None]:
    batches = iter(batches)
    first = list(itertools.islice(batches, LEAST_BATCHES))
    if workers == 1 or len(first) < LEAST_BATCHES:
        yield from map(work, itertools.chain(first, batches))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (work,))
    waiting: deque[Future[Result]] = deque()
    try:
        for batch in itertools.chain(first, batches):
            waiting.append(pool.submit(_do, batch))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise SafetuneError(
            "A process that tokenizes was killed, as happens when memory runs out."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads are not here
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what a signal means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """Else a worker of a killed job would hold the locks of the cache and of the run for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _do(batch: Any) -> Any:
    return _work(batch)
