"""Ends all ranks soon after one fails, dies or hangs, with the first cause told once.

It is a thread that talks through the store, because the main thread may be stuck in a collective.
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
from typing import NoReturn

import psutil
import torch.distributed as dist

from safetune.cluster.launch import OUTCOME, STOP_SIGNALS, leave_outcome
from safetune.cluster.topology import topology
from safetune.compat.torch import collectives_entered

ROLL_CALL_SECONDS = 4
ORPHAN_SECONDS = 25
SHOW_CURSOR = "\x1b[?25h"  # which the progress bar hides


class Watchdog:
    def __init__(self, store: dist.Store, timeout: float) -> None:
        self.store, self.timeout = store.clone(), timeout
        self.rank, self.size = topology().rank, topology().size
        self.phase: Callable[[], str] = lambda: "start"
        self.can_save = (
            False  # whether the main thread will save and leave by itself after a signal
        )
        self.signal: int | None = None
        self.joined_at = math.inf
        self.roll_calls, self.done = 0, threading.Event()
        self.answering = threading.Lock()
        self.launchers = psutil.Process().parents()[: topology().launchers]
        # Python's handlers wait for the main thread. This socket hears of a signal at once.
        self.signals, self.sender = socket.socketpair()
        self.signals.settimeout(0.25)
        self.sender.setblocking(False)
        self.previous = signal.set_wakeup_fd(self.sender.fileno())
        self.handlers = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def note_joined(self) -> None:
        """Hangs are timed from the next collective on, since downloads and tokenizing come before it."""
        self.joined_at = collectives_entered(dist.group.WORLD)

    def close(self) -> None:
        self.done.set()
        self.thread.join()
        signal.set_wakeup_fd(self.previous)
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def fail(self, message: str, code: int) -> NoReturn:
        """End the job. Of all the ranks that call this, the first is heard."""
        try:
            first = self.store.compare_set("first", "", str(self.rank)) == str(self.rank).encode()
        except RuntimeError:  # the store's host has gone
            first = topology().local_rank == 0
        if first:
            if OUTCOME in os.environ:
                leave_outcome({"error": message, "code": code})
            else:
                print(f"safetune: {message}", file=sys.stderr, flush=True)
            with suppress(RuntimeError):
                self.store.set("exit", str(code))
        time.sleep(
            1 if self.size > 1 else 0
        )  # this rank may host the store, and the others must read it
        if not first:
            with suppress(RuntimeError):
                code = int(self.store.get("exit"))
        _leave(code)

    def fail_if_one_died(self) -> None:
        """A broken connection is only the effect, if the rank at its other end is dead."""
        answers = self._roll_call()
        if silent := [rank for rank in range(self.size) if rank not in answers]:
            self.fail(
                f"{_ranks(silent)} died. A rank that says nothing was killed, often for lack of RAM.",
                1,
            )

    def _watch(self) -> None:
        entered, since, interrupts, orphaned = -1, time.monotonic(), 0, None
        while not self.done.is_set():
            try:
                heard = b""
                with suppress(TimeoutError):
                    heard = self.signals.recv(16)
                interrupts += heard.count(signal.SIGINT)
                if not orphaned and not all(map(_is_alive, self.launchers)):
                    orphaned, heard = time.monotonic(), heard or bytes([signal.SIGTERM])
                if interrupts > 1 or (orphaned and time.monotonic() - orphaned > ORPHAN_SECONDS):
                    _leave(128 + (self.signal or signal.SIGINT))
                self._answer()
                if self.signal is None and (stops := [n for n in heard if n in STOP_SIGNALS]):
                    self.signal = stops[0]
                    threading.Thread(target=self._on_signal, daemon=True).start()
                started = (
                    dist.is_initialized() and collectives_entered(dist.group.WORLD) > self.joined_at
                )
                if (now := collectives_entered() if started else -1) != entered or not started:
                    entered, since = now, time.monotonic()
                elif time.monotonic() - since > self.timeout:
                    self._name_the_hung()
            except RuntimeError:
                if not self.done.wait(2):
                    self.fail("Rank 0 died, or its node cannot be reached.", 1)

    def _on_signal(self) -> None:
        with suppress(RuntimeError):
            self.fail_if_one_died()  # a launcher signals the other ranks when one dies
        if not self.can_save and not self.done.is_set():
            self.fail("Stopped by a signal.", 128 + (self.signal or 0))

    def _answer(self) -> None:
        with self.answering:
            if self.store.check(["exit"]):
                code = int(self.store.get("exit"))
                time.sleep(1 if self.rank == 0 else 0)
                _leave(code)
            while self.store.check([f"roll/{self.roll_calls}"]):
                self.store.set(
                    f"roll/{self.roll_calls}/{self.rank}",
                    json.dumps([collectives_entered(), self.phase()]),
                )
                self.roll_calls += 1

    def _roll_call(self) -> dict[int, list]:
        """Each living rank's count of collectives and its phase."""
        number, deadline = self.roll_calls, time.monotonic() + ROLL_CALL_SECONDS
        keys = {rank: f"roll/{number}/{rank}" for rank in range(self.size)}
        self.store.set(f"roll/{number}", "")
        while time.monotonic() < deadline and not self.store.check(list(keys.values())):
            if self.done.wait(0.05):
                return {rank: [0, "end"] for rank in keys}
            self._answer()
        return {
            rank: json.loads(self.store.get(key))
            for rank, key in keys.items()
            if self.store.check([key])
        }

    def _name_the_hung(self) -> None:
        answers = self._roll_call()
        hung, where = (
            [rank for rank in range(self.size) if rank not in answers],
            "and does not answer",
        )
        if not hung:
            # A hung rank has entered fewer collectives than those that wait for it.
            least = min(entered for entered, _ in answers.values())
            hung = [rank for rank, (entered, _) in answers.items() if entered == least]
            where = f"in phase {answers[hung[0]][1]}"
        self.fail(
            f"{_ranks(hung)} hung {where}: no progress for {self.timeout:g} s (train.timeout).", 1
        )


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _ranks(numbers: list[int]) -> str:
    return f"{'Ranks' if len(numbers) > 1 else 'Rank'} {', '.join(map(str, numbers))}"


def _leave(code: int) -> NoReturn:
    """At once: an ordinary exit would wait for collectives that will never end."""
    with suppress(OSError):
        print(SHOW_CURSOR if os.isatty(1) else "", end="", file=sys.__stdout__, flush=True)
    os._exit(code)
