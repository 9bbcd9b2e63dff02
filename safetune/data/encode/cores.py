"""Runs work on all of a node's cores, with its results in order and only a few in memory."""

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
BATCHES_A_WORKER = 2  # one to work on, and one that waits

_work: Callable[[Any], Any]  # set in each worker as it starts


def usable_cores() -> int:
    """Returns how many workers this process can use.

    Workers are forked, since importing the libraries again takes longer than most data does. Only
    Linux forks safely, and a daemon process may have no children.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def map_in_order(
    work: Callable[[Batch], Result], batches: Iterable[Batch], workers: int
) -> Generator[Result, None, None]:
    """Yields the result of `work` for each batch, like `map`. Close it to stop the workers."""
    remaining = iter(batches)
    first_batches = list(itertools.islice(remaining, LEAST_BATCHES))
    all_batches = itertools.chain(first_batches, remaining)
    if workers == 1 or len(first_batches) < LEAST_BATCHES:
        yield from map(work, all_batches)
        return

    pool = ProcessPoolExecutor(
        workers,
        mp_context=multiprocessing.get_context("fork"),
        initializer=_start_worker,
        initargs=(work,),
    )
    pending: deque[Future[Result]] = deque()
    try:
        for batch in all_batches:
            pending.append(pool.submit(_work_on, batch))
            if len(pending) > BATCHES_A_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise SafetuneError(
            "A process that tokenizes was killed, as happens when memory runs out."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of its parent's threads
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what a signal means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()


def _exit_with_the_parent() -> None:
    """Without this, a worker of a killed job would hold the locks of the cache and the run."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work_on(batch: Any) -> Any:
    return _work(batch)
