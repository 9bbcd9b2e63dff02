"""A run's folder. Only the first rank touches it, so nodes need no shared disk."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from safetune.disk import DRAFT, explaining_a_failed_write, is_empty, write_json, write_text
from safetune.errors import UserError
from safetune.recipe.files import to_yaml
from safetune.recipe.schema import Json, Recipe

EVALUATIONS = "evaluations.json"  # the answers to `samples`, and the scores of `eval`
GIVEN_ROWS = "given_rows"  # the folder for rows that a program gave from memory
PROMPTS = "trained_prompts.bin"  # hashes, by which `eval` knows a prompt that was trained on
RESULTS = "adapter", "model", "best"
REHEARSAL = "metrics.jsonl", "memory.json", "report.html"
ENTRIES = (
    *RESULTS,
    *REHEARSAL,
    "checkpoints",
    "recipe.yaml",
    "identity.json",
    "finished.json",
    "reference_scores.json",
    EVALUATIONS,
    PROMPTS,
)
ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
DATA_KEYS = "data.train", "data.eval", "data.test"
TRACKED = "tensorboard", "wandb", "mlruns", "mlflow.db"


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
            raise UserError(
                f"Another job is using {self.folder}. End it, or set another output."
            ) from None
        except OSError as error:
            raise UserError(
                f"output: {self.folder} cannot be written ({error.strerror}). Set another."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def refuse_inputs_inside(self, recipe: Recipe) -> None:
        """A run replaces its entries, and --fresh moves them."""
        for key in "model.path", "model.encoder", "adapter.init_from", "data.template", *DATA_KEYS:
            for given in paths_in(recipe.value(key)):
                path = Path(given).resolve()
                is_inside = any(
                    path.is_relative_to((self.folder / name).resolve()) for name in ENTRIES
                )
                if is_inside and path.exists():
                    raise UserError(f"{key}: {given} is where this run writes. Set another output.")

    def is_begun(self) -> bool:
        """Whether training has written here. Other programs use the same names for their files."""
        if "settings" in self.read("identity.json") or any(
            self.folder.glob("checkpoints/step-*/exp_avg.safetensors")
        ):
            return True
        log = self.folder / "metrics.jsonl"  # a run of format 1 need have no identity.json
        lines = log.read_bytes().split(b"\n")[:-1] if log.is_file() else [b""]
        return _is_resolved(self.folder / "recipe.yaml") and all(
            b'"total_tokens"' in line for line in lines
        )

    def foreign_entries(self) -> list[str]:
        """What stands where a run writes, and is not from one. A recipe is not among them: `begin` keeps it."""
        if self.is_begun():
            return (
                ["identity.json"]
                if "settings" not in (self.read("identity.json") or ["settings"])
                else []
            )
        ours = "recipe.yaml", *(REHEARSAL if self.read("memory.json").get("rehearsal") else ())
        paths = [self.folder / name for name in ENTRIES if name not in ours]
        return [
            path.name
            for path in paths
            if os.path.lexists(path) and not (path.is_dir() and is_empty(path))
        ]

    def refuse_to_overwrite(self, fresh: bool) -> None:
        if not fresh and (foreign := self.foreign_entries()):
            raise UserError(
                f"output: {self.folder} holds {', '.join(foreign)}, which no run wrote and this one would replace. "
                "Set another output, or pass --fresh to move them aside."
            )
        for path in () if fresh else (self.folder / name for name in (*RESULTS, "checkpoints")):
            if os.path.lexists(path) and not path.is_dir():
                raise UserError(
                    f"output: {path} is no folder, and this run must write there. Move it away."
                )

    def move_to_backup(self) -> Path | None:
        """Move the run's own entries to a folder beside it. Whatever else the user keeps here stays."""
        present = [self.folder / name for name in ENTRIES if (self.folder / name).exists()]
        if not present:
            return None
        here = self.folder.resolve()
        backup = next(
            path for n in count(1) if not (path := here.with_name(f"{here.name}.old{n}")).exists()
        )
        backup.mkdir()
        for path in present:
            shutil.move(path, backup / path.name)
        return backup

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = filter(is_checkpoint, self.folder.glob("checkpoints/*"))
        return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))

    def result(self, recipe: Recipe) -> Path:
        return self.folder / ("model" if recipe.adapter.method == "none" else "adapter")

    def has_results(self) -> bool:
        return any(not is_empty(self.folder / name) for name in ("adapter", "model"))

    def is_saved(self, recipe: Recipe) -> bool:
        names = (
            ("config.json", "model*.safetensors")
            if recipe.adapter.method == "none"
            else ADAPTER_FILES
        )
        return all(any(self.result(recipe).glob(name)) for name in names)

    def begin(self, recipe: Recipe, step: int, identity: Mapping[str, object]) -> Path | None:
        """Make the folder that of a run which has taken `step` steps. Returns where a recipe of the user's went."""
        (self.folder / "finished.json").unlink(missing_ok=True)
        drafts = [self.folder / f".{name}{DRAFT}" for name in RESULTS]
        for draft in [*drafts, *self.folder.glob(f"checkpoints/.step-*{DRAFT}")]:
            shutil.rmtree(draft, ignore_errors=True)
        own, original = self.folder / "recipe.yaml", None
        if own.exists() and not (self.is_begun() and _is_resolved(own)):
            places = (self.folder / f"recipe.original{n if n > 1 else ''}.yaml" for n in count(1))
            original = next(
                path
                for path in places
                if not path.exists() or path.read_bytes() == own.read_bytes()
            )
            shutil.copy(own, original)
        kept = [line for line in self.metrics() if line["step"] <= step]
        if before := self.read(EVALUATIONS):  # its scores were of another step
            self.write(
                EVALUATIONS,
                {"samples": [each for each in before.get("samples", ()) if each["step"] <= step]},
            )
        self.write("identity.json", identity)
        write_text(own, to_yaml(recipe.model_dump()))
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        return original

    def keep_prompts(self, hashes: bytes) -> None:
        draft = self.folder / f".{PROMPTS}{DRAFT}"
        with explaining_a_failed_write(draft):
            draft.write_bytes(hashes)
            draft.replace(self.folder / PROMPTS)

    def prompts(self) -> bytes | None:
        """None for a run of version 1 or before."""
        path = self.folder / PROMPTS
        return path.read_bytes() if path.is_file() else None

    def log(self, line: Json) -> None:
        with (
            explaining_a_failed_write(path := self.folder / "metrics.jsonl"),
            path.open("a") as file,
        ):
            file.write(json.dumps(line) + "\n")

    def keep_answers(self, step: int, prompts: Sequence[object], answers: Sequence[Json]) -> None:
        earlier = [
            each for each in self.read(EVALUATIONS).get("samples", ()) if each["step"] != step
        ]
        new = [
            {"step": step, "prompt": prompt, **answer}
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        self.add_evaluations({"samples": earlier + new})

    def add_evaluations(self, values: Json) -> None:
        self.write(EVALUATIONS, self.read(EVALUATIONS) | values)

    def sync_log(self) -> None:
        with (
            explaining_a_failed_write(path := self.folder / "metrics.jsonl"),
            path.open("a") as file,
        ):
            os.fsync(file.fileno())

    def metrics(self) -> list[Json]:
        """Without the lines that a kill, a full disk or an editor damaged. Nothing is resumed from them."""
        path = self.folder / "metrics.jsonl"
        lines = map(
            _parsed, path.read_bytes().replace(b"\0", b"\n").splitlines() if path.is_file() else ()
        )
        return [line for line in lines if type(line.get("step")) is int]

    def read(self, name: str) -> Json:
        """Empty if the file is absent or damaged."""
        path = self.folder / name
        return _parsed(path.read_bytes()) if path.is_file() else {}

    def write(self, name: str, values: Mapping[str, object]) -> None:
        write_json(self.folder / name, values)


def _parsed(text: bytes) -> Json:
    try:
        values = json.loads(text)
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def _is_resolved(recipe: Path) -> bool:
    """As a run writes it: every key, and no comment."""
    text = recipe.read_bytes() if recipe.is_file() else b""
    return (
        text.startswith(b"output: ")
        and b"\nfederated:" in text
        and not re.search(rb"(?m)^ *#", text)
    )


def paths_in(value: object) -> list[str]:
    if isinstance(value, list):
        return [path for item in value for path in paths_in(item)]
    return (
        paths_in(value["path"])
        if isinstance(value, dict)
        else [value]
        if isinstance(value, str)
        else []
    )


def written_by_runs(files: Iterable[Path]) -> set[Path]:
    """Those that are a run's own, as when its output lies in a folder of data."""
    is_run = cache(
        lambda folder: (
            Run(folder).is_begun() or bool(Run(folder).read("memory.json").get("rehearsal"))
        )
    )
    names = {*ENTRIES, *TRACKED, GIVEN_ROWS}
    return {
        f
        for f in files
        if any(part.name in names and is_run(part.parent) for part in (f, *f.parents))
    }


def is_checkpoint(folder: Path) -> bool:
    return (
        folder.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", folder.name) is not None
    )


def open_run(path: str | Path) -> tuple[Run, Path | None]:
    """The run for a RUN argument, and the folder inside it, if one was meant: a checkpoint, or `best`."""
    given = Path(path).expanduser().absolute()
    if (given / "recipe.yaml").is_file():
        return Run(given), None
    above = given.parent.parent if is_checkpoint(given) else given.parent
    if (
        given.is_dir()
        and (above / "recipe.yaml").is_file()
        and (given.name in RESULTS or above != given.parent)
    ):
        return Run(above), given
    raise UserError(
        f"{path} is not a run's folder (one with a recipe.yaml), one of its checkpoints, or a PEFT adapter."
    )
