"""Shows a run's steps: one progress bar on a terminal or in a notebook, and lines when piped."""

import os
import sys
from collections import deque
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from safetune.cluster.launch import NOTEBOOK
from safetune.recipe.best_by import OF_A_SOURCE
from safetune.recipe.schema import Json

RECENT_STEPS = 20  # the speed is a mean over so many
EVALUATION_PREFIXES = "base_eval", "eval", "test"
EVALUATION_METRICS = (
    "loss",
    "reward",
    "reward_accuracy",
    "reward_margin",
    "accuracy",
    "macro_f1",
    "agreement",
    "label_loss",
)
NOTEBOOK_BAR_WIDTH = 20
NOTEBOOK_LINE_WIDTH = 100


class StepDisplay:
    """Shows the steps of a run of `total` steps, of which `done` were taken before."""

    def __init__(self, total: int, done: int, best_by: str = "loss") -> None:
        self.best_by = best_by  # the name of a held-out figure to show
        self.total = total
        self.recent: deque[Json] = deque(maxlen=RECENT_STEPS)
        self.bar: Progress | None = None
        if sys.stdout.isatty():
            description = TextColumn("{task.description}", markup=False)
            self.bar = Progress(
                "step", MofNCompleteColumn(), BarColumn(None), description, expand=True
            )
            self.task = self.bar.add_task("", total=total, completed=done)
            self.bar.start()

    def show(self, line: Json) -> None:
        """Show one line of metrics.jsonl. Evaluations stay on the screen, above the bar."""
        self.recent.append(line)
        counter = f"step {line['step']}/{self.total}"
        status = self._status(line)
        evaluations = _evaluations(line, self.best_by)
        if self.bar:
            self.bar.update(self.task, completed=line["step"], description="  ".join(status))

        if NOTEBOOK in os.environ:
            # A notebook redraws a line after a carriage return, and knows no other control.
            filled = NOTEBOOK_BAR_WIDTH * line["step"] // self.total
            bar = ("█" * filled).ljust(NOTEBOOK_BAR_WIDTH, "░")
            text = "  ".join([counter, bar, *status, *evaluations]).ljust(NOTEBOOK_LINE_WIDTH)
            if evaluations or line["step"] == self.total:
                text += "\n"
            print("\r" + text, end="", flush=True)
        elif not self.bar:
            print(counter, *status, *evaluations, sep="  ", flush=True)
        elif evaluations:
            print(counter, *evaluations, sep="  ", flush=True)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()

    def _status(self, line: Json) -> list[str]:
        """Return the parts of the progress line for one line of metrics.jsonl."""
        if line.get("skipped"):
            parts = ["skipped: not finite"]
        else:
            parts = [f"loss {line['loss']:.4f}"]
        if line.get("reward") is not None:
            parts.append(f"reward {line['reward']:.3f}")
            parts.append(f"length {line['completion_length']:,.0f}")
        for key in ("reward_accuracy", "accuracy"):
            if line.get(key) is not None:
                parts.append(f"accuracy {line[key]:.0%}")

        seconds = max(sum(past["seconds"] for past in self.recent), 1e-9)
        tokens = sum(past["total_tokens"] for past in self.recent)
        parts.append(f"{tokens / seconds:,.0f} tok/s")
        if "peak_mib" in line:
            parts.append(f"peak {line['peak_mib']:,.0f} MiB")
        seconds_left = (self.total - line["step"]) * seconds / len(self.recent)
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        return parts


def _evaluations(line: Json, best_by: str) -> list[str]:
    """Return the figures that only some steps have."""
    keys = []
    for prefix in EVALUATION_PREFIXES:
        keys += [f"{prefix}_{metric}" for metric in dict.fromkeys([*EVALUATION_METRICS, best_by])]
        keys += [key for key in line if key.startswith(f"{prefix}_{OF_A_SOURCE}")]
        if f"{prefix}_reward" in line:  # whose loss is only minus that
            keys.remove(f"{prefix}_loss")
    keys.append("aggregation_error")
    return [f"{key} {line[key]:.4f}" for key in dict.fromkeys(keys) if line.get(key) is not None]
