"""Starts a job's processes on this machine and waits for them.

Several nodes go through DeepSpeed's launcher instead.
"""

import codecs
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from safetune.cluster.environment import threads_for_each
from safetune.cluster.topology import VARIABLES, Topology
from safetune.errors import SafetuneError

# The environment variables by which the launcher talks to its children.
OUTCOME = "SAFETUNE_OUTCOME"  # the file for a child's result, or for the cause of its failure
STORE = "SAFETUNE_STORE"  # the file in which the ranks meet
LAUNCHER = "SAFETUNE_LAUNCHER"  # the launcher's process id
NOTEBOOK = "SAFETUNE_NOTEBOOK"  # set where the children's output goes to a cell

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
PR_SET_PDEATHSIG = 1  # Linux's request for a signal when the parent dies
POLL_SECONDS = 0.05


def signal_exit_code(number: int) -> int:
    """Return the exit code by which shells report that this signal ended a process."""
    return 128 + number


def start_as_child() -> Any:
    """Tie this process's life to its launcher's, and return the request that it was given.

    Children call this first, so that even a killed launcher leaves none behind.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback while libraries load
    libc = ctypes.CDLL(None)
    if hasattr(libc, "prctl"):
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        launcher_died_already = os.getppid() != int(os.environ[LAUNCHER])
        if launcher_died_already:
            os._exit(1)
    return json.loads(Path(sys.argv[1]).read_text())


def leave_outcome(outcome: Mapping[str, object]) -> None:
    """Leave the launcher a `result`, or an `error` with its exit `code`."""
    Path(os.environ[OUTCOME]).write_text(json.dumps(outcome))


def run_children(
    module: str,
    request: Mapping[str, object],
    count: int,
    env: dict[str, str],
    reads_input: bool = False,
) -> Any:
    """Run `python -m module REQUEST_FILE` as `count` ranks, with `env` added to our environment.

    Returns the result that a rank left with `leave_outcome`, or raises the ranks' first error. With
    `reads_input`, the ranks get our standard input.
    """
    with tempfile.TemporaryDirectory(prefix="safetune-") as scratch:
        folder = Path(scratch)
        request_file = folder / "request"
        request_file.write_text(json.dumps(request, default=os.fspath))
        # -P: a user's datasets/ or tokenizers.py in the working folder must not shadow a library.
        command = [sys.executable, "-P", "-m", module, str(request_file)]
        environment = _children_environment(folder, count, env)
        exit_codes = _run_ranks(command, count, environment, folder / "output", reads_input)
        outcome = _read_outcome(Path(environment[OUTCOME]))
    if "error" in outcome:
        raise SafetuneError.of(outcome["error"], outcome["code"])
    for rank, code in enumerate(exit_codes):
        if code:
            raise _failure_of(rank, code)
    return outcome.get("result")


def _children_environment(folder: Path, count: int, added: dict[str, str]) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": threads_for_each(count)}
    for name, value in os.environ.items():
        if name not in VARIABLES:  # those of an outer launcher do not describe these ranks
            environment[name] = value
    environment.update(added)
    environment[OUTCOME] = str(folder / "outcome")
    environment[STORE] = str(folder / "store")
    environment[LAUNCHER] = str(os.getpid())
    if _in_notebook():
        environment.update({NOTEBOOK: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"})
    return environment


def _run_ranks(
    command: list[str],
    count: int,
    environment: dict[str, str],
    output_path: Path,
    reads_input: bool,
) -> list[int | None]:
    """Wait until all ranks end or one fails. The code of a rank that still ran then is None."""
    children: list[subprocess.Popen] = []
    try:
        with _forwarding_signals(children), _child_output(output_path) as output:
            for rank in range(count):
                child = subprocess.Popen(
                    command,
                    env=environment | Topology(rank=rank, local_rank=rank, size=count).variables(),
                    stdin=None if reads_input else subprocess.DEVNULL,
                    stdout=output.file,
                    stderr=output.file,
                    start_new_session=True,  # so that a rank hears Ctrl-C once: from us
                )
                children.append(child)
            while True:
                exit_codes = [child.poll() for child in children]
                if any(exit_codes) or None not in exit_codes:
                    return exit_codes
                time.sleep(POLL_SECONDS)
                output.relay()
    finally:
        for child in children:
            child.kill()
            child.wait()


def _read_outcome(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):  # no rank got that far
        return {}


def _failure_of(rank: int, code: int) -> SafetuneError:
    """Explain the exit of a rank that left no error. A negative code is a signal's number."""
    if code > 0:
        return SafetuneError(f"Rank {rank} exited with code {code}.")
    killer = signal.Signals(-code)
    if killer in STOP_SIGNALS:
        return SafetuneError.of("Stopped by a signal.", signal_exit_code(killer))
    if killer == signal.SIGKILL:
        return SafetuneError(f"Rank {rank} was killed by SIGKILL. Often that means a lack of RAM.")
    return SafetuneError(f"Rank {rank} was killed by {killer.name}.")


@dataclass(frozen=True)
class _ChildOutput:
    file: IO | None  # where the children write. None is our own stdout and stderr
    relay: Callable[[], None]  # prints what they have written there since the last call


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


@contextmanager
def _child_output(path: Path) -> Iterator[_ChildOutput]:
    """A notebook shows only what its kernel prints, so there the output goes through `path`."""
    if not _in_notebook():
        yield _ChildOutput(file=None, relay=lambda: None)
        return
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with path.open("ab") as writer, path.open("rb") as reader:

        def relay() -> None:
            print(decoder.decode(reader.read()), end="")

        yield _ChildOutput(writer, relay)
        relay()


@contextmanager
def _forwarding_signals(children: list[subprocess.Popen]) -> Iterator[None]:
    """Pass stop signals on to the children, who then save. A second Ctrl-C stops at once."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise SafetuneError.of("Stopped at once, without saving.", signal_exit_code(number))
        for child in children:
            child.send_signal(number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # only it may handle signals
        for number in STOP_SIGNALS:
            previous_handlers[number] = signal.signal(number, forward)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
