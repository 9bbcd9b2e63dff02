"""The user's callbacks: objects with any of `on_step`, `on_eval` and `on_save`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from safetune.errors import SafetuneError, UserError, did_you_mean
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.user_code import describe_failure, load_user_object

if TYPE_CHECKING:
    from safetune.training.prepared import Prepared

HOOKS = ("on_step", "on_eval", "on_save")


@dataclass
class LiveRun:
    """A run in progress, as a callback sees it.

    Attributes:
        step: The number of steps that have been taken.
        tuner: The model, as `safetune.prepare` gives it. Every rank must make the same calls with
            it. It is None in a program that has only launched the ranks.
    """

    folder: Path
    recipe: Recipe
    step: int
    rank: int = 0
    tuner: "Prepared | None" = None
    wants_to_stop: bool = False
    logged: Json = field(default_factory=dict)

    def stop(self) -> None:
        """End the run after this step, with its result saved. One rank's word is enough."""
        self.wants_to_stop = True

    def log(self, **figures: float) -> None:
        """Add numbers to the step's line in metrics.jsonl, and so to the trackers."""
        for name, value in figures.items():
            self.logged[name] = float(value) if math.isfinite(value) else None


def checked_callback(callback: object, name: str) -> object:
    """Return a callback that has hooks and none that would go uncalled. A class is instantiated."""
    if isinstance(callback, type):
        try:
            callback = callback()
        except Exception as error:
            raise UserError(f"callbacks: {name}() failed: {describe_failure(error)}.") from None
    listed = ", ".join(HOOKS)
    for method in dir(callback):
        if method.startswith("on_") and method not in HOOKS and callable(getattr(callback, method)):
            raise UserError(
                f"callbacks: {name} has {method}, which nothing would call."
                f"{did_you_mean(method, HOOKS)} The hooks are {listed}."
            )
    if not any(callable(getattr(callback, hook, None)) for hook in HOOKS):
        raise UserError(f"callbacks: {name} must be an object or a class with any of {listed}.")
    return callback


def load_callbacks(recipe: Recipe) -> list[object]:
    """Return the callbacks that the recipe names. This runs their files."""
    return [
        checked_callback(load_user_object(name, "callbacks"), name) for name in recipe.callbacks
    ]


def call_hook(callbacks: Sequence[object], hook: str, run: LiveRun, given: Json | Path) -> None:
    """Call a hook of each callback that has it, with the metrics or the folder that is `given`."""
    for callback in callbacks:
        method = getattr(callback, hook, None)
        if method is None:
            continue
        try:
            method(run, given.copy() if isinstance(given, dict) else given)
        except SafetuneError:
            raise
        except (Exception, SystemExit) as error:
            raise SafetuneError(
                f"The callback {type(callback).__name__}.{hook} failed at step {run.step}: "
                f"{describe_failure(error)}. The run resumes from its last checkpoint."
            ) from None
