"""One progress bar on a terminal, and plain lines when piped."""

import os
import sys
from collections import deque
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from safetune.cluster.launch import NOTEBOOK
from safetune.recipe.schema import Json

SHOWN = "loss", "reward_accuracy", "reward_margin", "accuracy", "macro_f1"
RARE = [
    *(f"{part}_{name}" for part in ("base_eval", "eval", "test") for name in SHOWN),
    "aggregation_error",
]


class StepDisplay:
    def __init__(self, total: int, done: int) -> None:
        self.total = total
        self.recent: deque[Json] = deque(maxlen=20)
        columns = (
            "step",
            MofNCompleteColumn(),
            BarColumn(None),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = Progress(*columns, expand=True) if sys.stdout.isatty() else None
        if self.bar:
            self.task = self.bar.add_task("", total=total, completed=done)
            self.bar.start()

    def show(self, line: Json) -> None:
        self.recent.append(line)
        seconds = max(sum(past["seconds"] for past in self.recent), 1e-9)
        left = timedelta(seconds=round((self.total - line["step"]) * seconds / len(self.recent)))
        speed = sum(past["total_tokens"] for past in self.recent) / seconds
        loss = "skipped: not finite" if line.get("skipped") else f"loss {line['loss']:.4f}"
        peak = [f"peak {line['peak_mib']:,.0f} MiB"] if "peak_mib" in line else []
        right = [
            f"accuracy {line[key]:.0%}"
            for key in ("reward_accuracy", "accuracy")
            if line.get(key) is not None
        ]
        parts = [loss, *right, f"{speed:,.0f} tok/s", *peak, f"{left} left"]
        rare = [f"{key} {line[key]:.4f}" for key in RARE if line.get(key) is not None]
        if self.bar:
            self.bar.update(self.task, completed=line["step"], description="  ".join(parts))
        step, kept = f"step {line['step']}/{self.total}", rare or line["step"] == self.total
        if (
            NOTEBOOK in os.environ
        ):  # which draws a line anew after a carriage return, and knows no other control
            bar = ("█" * (20 * line["step"] // self.total)).ljust(20, "░")
            print(
                "\r" + "  ".join([step, bar, *parts, *rare]).ljust(100),
                end="\n" if kept else "",
                flush=True,
            )
        elif rare or not self.bar:
            print(step, *([] if self.bar else parts), *rare, sep="  ", flush=True)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
