"""Runs the callbacks that a program gave to `safetune.train` in that program, not in its ranks.

They can then keep what they see, draw in a notebook, or use a file that the program has open. The
first rank sends each call as JSON over a socket in a private folder, and waits for the reply.
"""

import json
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

from safetune.errors import SafetuneError
from safetune.recipe.schema import Json, Recipe
from safetune.training.callbacks import LiveRun, call_hook


@contextmanager
def serving_callbacks(callbacks: Sequence[object], recipe: Recipe) -> Iterator[str]:
    """Answer a `Relay`'s calls on a thread while the block runs. Yields the address to give it."""
    with tempfile.TemporaryDirectory(prefix="safetune-") as folder:
        address = str(Path(folder, "callbacks"))
        with Listener(address, "AF_UNIX") as listener:
            thread = threading.Thread(
                target=_serve, args=(listener, callbacks, recipe), daemon=True
            )
            thread.start()
            try:
                yield address
            finally:
                Client(address).close()  # an empty call ends the thread


def _serve(listener: Listener, callbacks: Sequence[object], recipe: Recipe) -> None:
    with suppress(EOFError, OSError):  # the job has ended
        while True:
            with listener.accept() as connection:
                reply = _answer(json.loads(connection.recv_bytes()), callbacks, recipe)
                connection.send_bytes(json.dumps(reply).encode())


def _answer(call: Json, callbacks: Sequence[object], recipe: Recipe) -> Json:
    run = LiveRun(Path(recipe.output), recipe, call["step"])
    given = call["given"]
    if isinstance(given, str):
        given = Path(given)
    try:
        call_hook(callbacks, call["hook"], run, given)
    except SafetuneError as error:
        return {"error": str(error)}
    return {"stop": run.wants_to_stop, "logged": run.logged}


class Relay:
    """A callback that passes the first rank's calls on to the program at `address`."""

    def __init__(self, address: str) -> None:
        self._address = address

    def on_step(self, run: LiveRun, metrics: Json) -> None:
        self._pass_on("on_step", run, metrics)

    def on_eval(self, run: LiveRun, metrics: Json) -> None:
        self._pass_on("on_eval", run, metrics)

    def on_save(self, run: LiveRun, folder: Path) -> None:
        self._pass_on("on_save", run, str(folder))

    def _pass_on(self, hook: str, run: LiveRun, given: Json | str) -> None:
        if run.rank != 0:
            return
        with Client(self._address) as connection:
            call = {"hook": hook, "step": run.step, "given": given}
            connection.send_bytes(json.dumps(call).encode())
            reply = json.loads(connection.recv_bytes())
        if "error" in reply:
            raise SafetuneError(reply["error"])
        run.logged |= reply["logged"]
        if reply["stop"]:
            run.stop()
