"""Ends all ranks soon after one fails, dies or hangs, and tells the first cause once.

It is a thread that talks through the store, because the main thread may be stuck in a collective.
These are its keys there:

    first         the rank that failed first, and so gets to tell its cause
    exit          the code with which all ranks must exit now
    roll/N        some rank has opened roll call N
    roll/N/R      the answer of rank R to it
"""

import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import psutil
import torch.distributed as dist

from safetune.cluster.launch import OUTCOME, STOP_SIGNALS, leave_outcome, signal_exit_code
from safetune.cluster.topology import topology
from safetune.compat.torch import collectives_entered

WATCH_SECONDS = 0.25  # between two rounds of checks
ROLL_CALL_SECONDS = 4  # for a living rank to answer
ROLL_CALL_POLL_SECONDS = 0.05
ORPHAN_SECONDS = 25  # to save, once the launcher has died
LINGER_SECONDS = 1  # a rank that may host the store stays this long, so the others can read it
CLOSING_SECONDS = 2  # a store that is lost this soon before `close` is just the job's end
SHOW_CURSOR = "\x1b[?25h"  # which the progress bar hides

_reads_from_disk = 0


def note_read_from_disk() -> None:
    """Count a read as progress. A lone rank's forward pass from disk makes no collective."""
    global _reads_from_disk
    _reads_from_disk += 1


class RollCallAnswer(NamedTuple):
    """How far a living rank has come."""

    collectives: int  # that it has entered
    phase: str


class Watchdog:
    """Watches one rank from construction until `close`. The job may set these attributes:

    - `timeout`: the seconds without a new collective or read after which a rank counts as hung.
    - `phase`: a function that names what the rank is doing.
    - `can_save`: whether the main thread will save and leave by itself after a signal. It finds
      the signal's number in `signal`.
    """

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self.rank = topology().rank
        self.size = topology().size
        self.timeout = timeout
        self.phase: Callable[[], str] = lambda: "start"
        self.can_save = False
        self.signal: int | None = None

        self._store = store.clone()
        self._closed = threading.Event()
        self._answering = threading.Lock()
        self._roll_calls_answered = 0
        self._collectives_at_join = math.inf
        self._progress_seen: int | None = None
        self._last_progress = time.monotonic()
        self._interrupts = 0
        self._launchers = psutil.Process().parents()[: topology().launchers]
        self._orphaned_at: float | None = None

        # Python's handlers wait for the main thread. This socket hears of a signal at once.
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_reader.settimeout(WATCH_SECONDS)
        self._signal_writer.setblocking(False)
        self._previous_wakeup_fd = signal.set_wakeup_fd(self._signal_writer.fileno())
        self._previous_handlers = {
            number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS
        }
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def note_joined(self) -> None:
        """Time hangs from the next collective on. Downloads and tokenizing come before it."""
        self._collectives_at_join = collectives_entered(dist.group.WORLD)

    def note_progress(self) -> None:
        """Count this moment as progress, for a job that may go long without a collective."""
        self._last_progress = time.monotonic()

    def close(self) -> None:
        """Stop watching, and give the signals back to their earlier handlers."""
        self._closed.set()
        self._thread.join()
        signal.set_wakeup_fd(self._previous_wakeup_fd)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def fail(self, message: str, code: int) -> NoReturn:
        """End the job. Of all ranks that call this, the first gives the message and the code."""
        is_first = self._claim_first_failure()
        if is_first:
            if OUTCOME in os.environ:
                leave_outcome({"error": message, "code": code})
            else:
                print(f"safetune: {message}", file=sys.stderr, flush=True)
            with suppress(RuntimeError):
                self._store.set("exit", str(code))
        if self.size > 1:
            time.sleep(LINGER_SECONDS)
        if not is_first:
            with suppress(RuntimeError):
                code = int(self._store.get("exit"))
        _exit_at_once(code)

    def fail_if_one_died(self) -> None:
        """End the job if a rank is dead. A broken connection is then only the effect."""
        silent = self._silent_ranks(self._roll_call())
        if silent:
            self.fail(
                f"{_name_ranks(silent)} died. "
                "A rank that says nothing was killed, often for lack of RAM.",
                code=1,
            )

    def _claim_first_failure(self) -> bool:
        try:
            first_rank = self._store.compare_set("first", "", str(self.rank))
        except RuntimeError:  # the store's host has gone
            return topology().local_rank == 0
        return first_rank == str(self.rank).encode()

    def _watch(self) -> None:
        """Run on the watchdog's thread until it is closed: pass on stop signals, and find hangs."""
        while not self._closed.is_set():
            try:
                stop_signals = self._wait_for_stop_signals()
                self._exit_if_overdue()
                self._answer_the_store()
                if stop_signals and self.signal is None:
                    self.signal = stop_signals[0]
                    threading.Thread(target=self._on_signal, daemon=True).start()
                self._check_progress()
            except RuntimeError:  # from the store
                if not self._closed.wait(CLOSING_SECONDS):
                    self.fail("Rank 0 died, or its node cannot be reached.", code=1)

    def _wait_for_stop_signals(self) -> list[int]:
        """Return those that arrive within a round. The launcher's death counts as a SIGTERM."""
        try:
            received = list(self._signal_reader.recv(16))  # a byte for each signal
        except TimeoutError:
            received = []
        self._interrupts += received.count(signal.SIGINT)
        if self._orphaned_at is None and not all(map(_is_alive, self._launchers)):
            self._orphaned_at = time.monotonic()
            received.append(signal.SIGTERM)
        return [number for number in received if number in STOP_SIGNALS]

    def _exit_if_overdue(self) -> None:
        """Give up saving after a second Ctrl-C, or when the launcher has long been dead."""
        orphaned_seconds = 0.0
        if self._orphaned_at is not None:
            orphaned_seconds = time.monotonic() - self._orphaned_at
        if self._interrupts > 1 or orphaned_seconds > ORPHAN_SECONDS:
            _exit_at_once(signal_exit_code(self.signal or signal.SIGINT))

    def _on_signal(self) -> None:
        with suppress(RuntimeError):
            self.fail_if_one_died()  # a launcher signals the other ranks when one dies
        if not self.can_save and not self._closed.is_set():
            self.fail("Stopped by a signal.", signal_exit_code(self.signal or 0))

    def _check_progress(self) -> None:
        """Fail the job if this rank has made no new collective or read within the timeout."""
        has_started = (
            dist.is_initialized()
            and collectives_entered(dist.group.WORLD) > self._collectives_at_join
        )
        if not has_started:
            self._progress_seen = None
            return
        progress = collectives_entered() + _reads_from_disk
        if progress != self._progress_seen:
            self._progress_seen = progress
            self._last_progress = time.monotonic()
        elif time.monotonic() - self._last_progress > self.timeout:
            self._fail_for_hang()

    def _fail_for_hang(self) -> None:
        answers = self._roll_call()
        hung = self._silent_ranks(answers)
        where = "and does not answer"
        if not hung:
            # A hung rank has entered fewer collectives than those that wait for it.
            fewest = min(answer.collectives for answer in answers.values())
            hung = [rank for rank, answer in answers.items() if answer.collectives == fewest]
            where = f"in phase {answers[hung[0]].phase}"
        self.fail(
            f"{_name_ranks(hung)} hung {where}: "
            f"no progress for {self.timeout:g} s (train.timeout).",
            code=1,
        )

    def _answer_the_store(self) -> None:
        """Exit if another rank has ended the job, and answer all open roll calls."""
        with self._answering:
            if self._store.check(["exit"]):
                code = int(self._store.get("exit"))
                if self.rank == 0:
                    time.sleep(LINGER_SECONDS)
                _exit_at_once(code)
            while self._store.check([f"roll/{self._roll_calls_answered}"]):
                answer = RollCallAnswer(collectives_entered(), self.phase())
                self._store.set(f"roll/{self._roll_calls_answered}/{self.rank}", json.dumps(answer))
                self._roll_calls_answered += 1

    def _roll_call(self) -> dict[int, RollCallAnswer]:
        """Ask all ranks how far they have come. Returns the answers of the living, by rank."""
        number = self._roll_calls_answered
        keys = [f"roll/{number}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        self._store.set(f"roll/{number}", "")
        while time.monotonic() < deadline and not self._store.check(keys):
            if self._closed.wait(ROLL_CALL_POLL_SECONDS):
                return {rank: RollCallAnswer(0, "end") for rank in range(self.size)}
            self._answer_the_store()
        answers = {}
        for rank, key in enumerate(keys):
            if self._store.check([key]):
                answers[rank] = RollCallAnswer(*json.loads(self._store.get(key)))
        return answers

    def _silent_ranks(self, answers: dict[int, RollCallAnswer]) -> list[int]:
        return [rank for rank in range(self.size) if rank not in answers]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]}"
    return f"Ranks {', '.join(map(str, ranks))}"


def _exit_at_once(code: int) -> NoReturn:
    """An ordinary exit would wait for collectives that will never end."""
    ending = SHOW_CURSOR if os.isatty(1) else ""
    with suppress(OSError):
        print(ending, end="", file=sys.__stdout__, flush=True)
    os._exit(code)
