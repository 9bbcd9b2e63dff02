"""A run's folder. Only the first rank touches it, so nodes need no shared disk."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from safetune.disk import explaining_a_failed_write, write_text
from safetune.errors import UserError
from safetune.recipe.files import to_yaml
from safetune.recipe.schema import Recipe

RESULTS = "adapter", "model", "best"
ENTRIES = (*RESULTS, "checkpoints", "recipe.yaml", "metrics.jsonl", "memory.json", "finished.json", "report.html")


@dataclass(frozen=True)
class Run:
    folder: Path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Held while a job lives. The system releases it however the job ends."""
        lock = FileLock(self.folder / ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=3)
        except Timeout:
            raise UserError(f"Another job is using {self.folder}. End it, or set another output.") from None
        except OSError as error:
            raise UserError(f"output: {self.folder} cannot be written ({error.strerror}). Set another.") from None
        try:
            yield
        finally:
            lock.release()

    def refuse_inputs_inside(self, recipe: Recipe) -> None:
        """A run replaces its entries, and --fresh moves them."""
        for key in "model.path", "model.encoder", "adapter.init_from":
            path = Path(recipe.value(key) or "/").resolve()
            if path.exists() and any(path.is_relative_to((self.folder / name).resolve()) for name in ENTRIES):
                raise UserError(f"{key}: {recipe.value(key)} is where this run writes. Set another output.")

    def move_aside(self) -> Path | None:
        """Move the run's own entries to a folder beside it. Whatever else the user keeps here stays."""
        present = [self.folder / name for name in ENTRIES if (self.folder / name).exists()]
        if not present:
            return None
        here = self.folder.resolve()
        aside = next(path for n in count(1) if not (path := here.with_name(f"{here.name}.old{n}")).exists())
        aside.mkdir()
        for path in present:
            shutil.move(path, aside / path.name)
        return aside

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = filter(is_checkpoint, self.folder.glob("checkpoints/*"))
        return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))

    def result(self, recipe: Recipe) -> Path:
        return self.folder / ("model" if recipe.adapter.method == "none" else "adapter")

    def has_results(self) -> bool:
        return any((self.folder / name).exists() for name in ("adapter", "model"))

    def begin(self, recipe: Recipe, step: int) -> None:
        """Make the folder that of a run which has taken `step` steps."""
        (self.folder / "finished.json").unlink(missing_ok=True)
        for draft in [*self.folder.glob(".*.partial"), *self.folder.glob("checkpoints/.*.partial")]:
            shutil.rmtree(draft, ignore_errors=True)
        own, original = self.folder / "recipe.yaml", self.folder / "recipe.original.yaml"
        if own.exists() and not (self.folder / "metrics.jsonl").exists() and not original.exists():
            shutil.copy(own, original)  # no run wrote it, so it is the user's
        write_text(own, to_yaml(recipe.model_dump()))
        kept = [line for line in self.metrics() if line["step"] <= step]
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))

    def log(self, line: dict[str, Any], sync: bool = False) -> None:
        path = self.folder / "metrics.jsonl"
        with explaining_a_failed_write(path), path.open("a") as file:
            file.write(json.dumps(line) + "\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, Any]]:
        """Without a last line that a kill cut short."""
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return json.loads(path.read_text()) if path.exists() else {}

    def write(self, name: str, values: dict[str, Any]) -> None:
        write_text(self.folder / name, json.dumps(values, indent=2) + "\n")


def is_checkpoint(folder: Path) -> bool:
    return folder.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", folder.name) is not None


def open_run(path: str | Path) -> tuple[Run, Path | None]:
    """The run for a RUN argument, and the folder inside it, if one was meant: a checkpoint, or `best`."""
    given = Path(path).expanduser().absolute()
    if (given / "recipe.yaml").is_file():
        return Run(given), None
    above = given.parent.parent if is_checkpoint(given) else given.parent
    if given.is_dir() and (above / "recipe.yaml").is_file() and (given.name in RESULTS or above != given.parent):
        return Run(above), given
    raise UserError(f"{path} is not a run's folder (one with a recipe.yaml), nor one of its checkpoints.")
