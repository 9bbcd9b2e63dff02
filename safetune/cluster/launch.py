"""Starts a job's processes on this machine and waits for them. Several nodes go through DeepSpeed's launcher."""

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
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from safetune.cluster.environment import threads_for_each
from safetune.cluster.topology import VARIABLES, Topology
from safetune.errors import SafetuneError

OUTCOME = "SAFETUNE_OUTCOME"  # names the file in which a child leaves its result, or the cause of its failure
STORE = "SAFETUNE_STORE"
NOTEBOOK = "SAFETUNE_NOTEBOOK"  # set where the children's output goes to a cell
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


def start_as_child() -> Any:
    """Children call this first, so that even a killed launcher leaves none behind. Returns the request."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback while libraries load
    if hasattr(libc := ctypes.CDLL(None), "prctl"):
        libc.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        if os.getppid() != int(os.environ["SAFETUNE_LAUNCHER"]):
            os._exit(1)
    return json.loads(Path(sys.argv[1]).read_text())


def leave_outcome(outcome: Mapping[str, object]) -> None:
    Path(os.environ[OUTCOME]).write_text(json.dumps(outcome))


def run_children(
    module: str, request: Mapping[str, object], count: int, env: dict[str, str]
) -> Any:
    """Run `python -m module REQUEST_FILE` as `count` ranks. Returns their result, or raises their first error."""
    with tempfile.TemporaryDirectory(prefix="safetune-") as scratch:
        folder = Path(scratch)
        (folder / "request").write_text(json.dumps(request, default=os.fspath))
        shared = {"OMP_NUM_THREADS": threads_for_each(count)}
        shared |= {key: value for key, value in os.environ.items() if key not in VARIABLES} | env
        shared |= {OUTCOME: str(folder / "outcome"), STORE: str(folder / "store")}
        shared["SAFETUNE_LAUNCHER"] = str(os.getpid())
        # -P: a user's datasets/ or tokenizers.py in the working folder must not shadow a library.
        command = [sys.executable, "-P", "-m", module, str(folder / "request")]
        children: list[subprocess.Popen] = []
        try:
            with _forwarding_signals(children), _relayed(folder / "output") as (output, relay):
                shared |= (
                    {NOTEBOOK: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
                    if output
                    else {}
                )
                for rank in range(count):
                    # A session of its own, so that a rank hears Ctrl-C once: from us.
                    own = shared | Topology(rank, rank, count).variables()
                    child = subprocess.Popen(
                        command,
                        env=own,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                    children.append(child)
                while not any(codes := [child.poll() for child in children]) and None in codes:
                    time.sleep(0.05)
                    relay()
        finally:
            for child in children:
                child.kill()
                child.wait()
        outcome = {}
        with suppress(FileNotFoundError, ValueError):
            outcome = json.loads((folder / "outcome").read_text())
    if "error" in outcome:
        raise SafetuneError.of(outcome["error"], outcome["code"])
    for index, code in enumerate(codes):
        if code and -code in STOP_SIGNALS:
            raise SafetuneError.of("Stopped by a signal.", 128 - code)
        if code:
            how = (
                f"was killed by {signal.Signals(-code).name}"
                if code < 0
                else f"exited with code {code}"
            )
            hint = " Often that means a lack of RAM." if code == -signal.SIGKILL else ""
            raise SafetuneError(f"Rank {index} {how}.{hint}")
    return outcome.get("result")


@contextmanager
def _relayed(path: Path) -> Iterator[tuple[IO | None, Callable[[], object]]]:
    """A notebook shows what its kernel prints, and not what other processes do. Elsewhere they write themselves."""
    if not type(sys.stdout).__module__.startswith("ipykernel"):
        yield None, lambda: None
        return
    with path.open("ab") as output, path.open("rb") as written:
        text = codecs.getincrementaldecoder("utf-8")("replace")
        relay = lambda: print(text.decode(written.read()), end="")  # noqa: E731
        yield output, relay
        relay()


@contextmanager
def _forwarding_signals(children: list[subprocess.Popen]) -> Iterator[None]:
    heard: list[int] = []

    def forward(number: int, frame: object) -> None:
        heard.append(number)
        if heard.count(signal.SIGINT) > 1:
            raise SafetuneError.of("Stopped at once, without saving.", 128 + number)
        for child in children:
            child.send_signal(number)

    main = threading.current_thread() is threading.main_thread()  # only it may handle signals
    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS if main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
