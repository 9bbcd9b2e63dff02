"""A run's folder. Only the first rank touches it, so nodes need no shared disk."""

import json
import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from safetune.disk import (
    DRAFT,
    draft_of,
    explaining_a_failed_write,
    is_empty,
    write_json,
    write_text,
)
from safetune.errors import UserError
from safetune.recipe.files import to_yaml
from safetune.recipe.schema import Json, Recipe

EVALUATIONS = "evaluations.json"  # the answers to `samples`, and the scores of `eval`
EXECUTION = "execution.json"  # the `ExecutionPlan` of the newest launch
GIVEN_ROWS = "given_rows"  # the folder for rows that a program gave from memory
PROMPTS = "trained_prompts.bin"  # hashes, by which `eval` knows a prompt that was trained on
ROLLOUTS = "rollouts.jsonl"  # a line for each completion that training drew
RESULT_FOLDERS = ("adapter", "model", "best")
REHEARSAL_FILES = ("metrics.jsonl", "memory.json", "report.html")
# Everything that a run writes, replaces, and moves aside for --fresh.
ENTRIES = (
    *RESULT_FOLDERS,
    *REHEARSAL_FILES,
    "checkpoints",
    "recipe.yaml",
    "identity.json",
    "finished.json",
    "reference_scores.json",
    EVALUATIONS,
    EXECUTION,
    PROMPTS,
    ROLLOUTS,
)
TRACKER_ENTRIES = ("tensorboard", "wandb", "mlruns", "mlflow.db")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MODEL_FILES = ("config.json", "model*.safetensors")
DATA_KEYS = ("data.train", "data.eval", "data.test")
INPUT_KEYS = (
    "model.path",
    "model.encoder",
    "adapter.init_from",
    "objective.teacher",
    "data.template",
    *DATA_KEYS,
)
LOCK_TIMEOUT_SECONDS = 3
# A whole line of rollouts.jsonl. That file can be too large to hold, or to parse in good time.
ROLLOUT_LINE = re.compile(rb'\{"step": (\d+),.*\}\n')


@dataclass(frozen=True)
class Run:
    """The folder that a run writes to, which need not exist yet."""

    folder: Path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other jobs out of the folder. The system releases the lock however this job ends."""
        lock = FileLock(self.folder / ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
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
        """Refuse a model, adapter or data file that this run would replace or move aside."""
        entries = [(self.folder / name).resolve() for name in ENTRIES]
        for key in INPUT_KEYS:
            for given in paths_in(recipe.value(key)):
                path = Path(given).resolve()
                is_inside = any(path.is_relative_to(entry) for entry in entries)
                if is_inside and path.exists():
                    raise UserError(f"{key}: {given} is where this run writes. Set another output.")

    def is_begun(self) -> bool:
        """Whether training has written here. Other programs give their files the same names."""
        if "settings" in self.read("identity.json"):
            return True
        if any(self.folder.glob("checkpoints/step-*/exp_avg.safetensors")):
            return True
        # A run of format 1 may have no identity.json, so it is known by its recipe and its log.
        log = self.folder / "metrics.jsonl"
        if not log.is_file() or not _is_resolved_recipe(self.folder / "recipe.yaml"):
            return False
        complete_lines = log.read_bytes().split(b"\n")[:-1]
        return all(b'"total_tokens"' in line for line in complete_lines)

    def is_rehearsed(self) -> bool:
        """Whether the `REHEARSAL_FILES` here are from a rehearsal."""
        return bool(self.read("memory.json").get("rehearsal"))

    def foreign_entries(self) -> list[str]:
        """Return the names that a run would overwrite here, and that no run wrote.

        A recipe.yaml is not among them, since `begin` keeps a copy of it.
        """
        if self.is_begun():
            identity = self.read("identity.json")
            if identity and "settings" not in identity:
                return ["identity.json"]
            return []

        replaceable = ["recipe.yaml"]
        if self.is_rehearsed():
            replaceable += REHEARSAL_FILES
        foreign = []
        for name in ENTRIES:
            path = self.folder / name
            if name in replaceable or not os.path.lexists(path):
                continue
            if not (path.is_dir() and is_empty(path)):
                foreign.append(name)
        return foreign

    def refuse_to_overwrite(self, fresh: bool) -> None:
        """Refuse to replace what no run wrote, unless --fresh is about to move it aside."""
        if fresh:
            return
        foreign = self.foreign_entries()
        if foreign:
            raise UserError(
                f"output: {self.folder} holds {', '.join(foreign)}, which no run wrote and this "
                "one would replace. Set another output, or pass --fresh to move them aside."
            )
        for name in (*RESULT_FOLDERS, "checkpoints"):
            path = self.folder / name
            if os.path.lexists(path) and not path.is_dir():
                raise UserError(
                    f"output: {path} is no folder, and this run must write there. Move it away."
                )

    def move_to_backup(self) -> Path | None:
        """Move the run's entries to a new folder beside it, and return that folder.

        Whatever else the user keeps here stays. Returns None if there was nothing to move.
        """
        present = [self.folder / name for name in ENTRIES if (self.folder / name).exists()]
        if not present:
            return None
        folder = self.folder.resolve()
        number = 1
        while folder.with_name(f"{folder.name}.old{number}").exists():
            number += 1
        backup = folder.with_name(f"{folder.name}.old{number}")
        backup.mkdir()
        for path in present:
            shutil.move(path, backup / path.name)
        return backup

    def checkpoints(self) -> list[Path]:
        """Return the folders of the run's checkpoints, newest first."""
        folders = [path for path in self.folder.glob("checkpoints/*") if is_checkpoint(path)]
        return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)

    def checkpoint_at(self, step: int) -> Path:
        """Return the folder for the checkpoint of a step."""
        return self.folder / "checkpoints" / f"step-{step}"

    def result(self, recipe: Recipe) -> Path:
        """Return the folder for the trained adapter, or for the model after full fine-tuning."""
        if recipe.adapter.method == "none":
            return self.folder / "model"
        return self.folder / "adapter"

    def has_results(self) -> bool:
        """Whether anything has been saved as a trained adapter or model."""
        return not (is_empty(self.folder / "adapter") and is_empty(self.folder / "model"))

    def is_saved(self, recipe: Recipe) -> bool:
        """Whether the result's folder has both its config and its weights."""
        patterns = ADAPTER_FILES
        if recipe.adapter.method == "none":
            patterns = MODEL_FILES
        return all(any(self.result(recipe).glob(pattern)) for pattern in patterns)

    def begin(self, recipe: Recipe, step: int, identity: Mapping[str, object]) -> Path | None:
        """Prepare the folder for training on from `step`, and drop what was logged after it.

        If the user's own recipe.yaml was in the way, this returns the path of its copy.
        """
        (self.folder / "finished.json").unlink(missing_ok=True)
        drafts = [draft_of(self.folder / name) for name in RESULT_FOLDERS]
        drafts += self.folder.glob(f"checkpoints/.step-*{DRAFT}")
        for draft in drafts:
            shutil.rmtree(draft, ignore_errors=True)
        recipe_copy = self._keep_users_recipe()

        kept_metrics = [line for line in self.metrics() if line["step"] <= step]
        evaluations = self.read(EVALUATIONS)
        if evaluations:
            # Only the samples stay, since the scores were those of another step.
            samples = evaluations.get("samples", ())
            kept_samples = [sample for sample in samples if sample["step"] <= step]
            self.write(EVALUATIONS, {"samples": kept_samples})
        self.write("identity.json", identity)
        write_text(self.folder / "recipe.yaml", to_yaml(recipe.model_dump()))
        log_text = "".join(json.dumps(line) + "\n" for line in kept_metrics)
        write_text(self.folder / "metrics.jsonl", log_text)
        self._drop_rollouts_after(step)
        return recipe_copy

    def _drop_rollouts_after(self, step: int) -> None:
        path = self.folder / ROLLOUTS
        if not path.is_file():
            return
        with explaining_a_failed_write(path), path.open("r+b") as file:
            kept_bytes = 0
            for line in file:
                whole = ROLLOUT_LINE.fullmatch(line)
                if whole and int(whole[1]) > step:
                    break
                if whole:
                    kept_bytes = file.tell()
            file.truncate(kept_bytes)

    def _keep_users_recipe(self) -> Path | None:
        """Copy a recipe.yaml that no run wrote, and return the copy's path."""
        path = self.folder / "recipe.yaml"
        if not path.exists():
            return None
        if self.is_begun() and _is_resolved_recipe(path):
            return None
        copy = self.folder / "recipe.original.yaml"
        number = 1
        while copy.exists() and copy.read_bytes() != path.read_bytes():
            number += 1
            copy = self.folder / f"recipe.original{number}.yaml"
        shutil.copy(path, copy)
        return copy

    def keep_prompts(self, hashes: bytes) -> None:
        """Store the hashes of the training prompts."""
        path = self.folder / PROMPTS
        draft = draft_of(path)
        with explaining_a_failed_write(draft):
            draft.write_bytes(hashes)
            draft.replace(path)

    def prompts(self) -> bytes | None:
        """Return the hashes of the training prompts, or None for a run of version 1 or older."""
        path = self.folder / PROMPTS
        if not path.is_file():
            return None
        return path.read_bytes()

    def keep_answers(self, step: int, prompts: Sequence[object], answers: Sequence[Json]) -> None:
        """Store the answers to `samples` at `step`, in place of any earlier ones for that step."""
        stored = self.read(EVALUATIONS).get("samples", ())
        samples = [sample for sample in stored if sample["step"] != step]
        for prompt, answer in zip(prompts, answers, strict=True):
            samples.append({"step": step, "prompt": prompt, **answer})
        self.add_evaluations({"samples": samples})

    def add_evaluations(self, values: Json) -> None:
        """Add or replace top-level entries of evaluations.json."""
        self.write(EVALUATIONS, self.read(EVALUATIONS) | values)

    def log(self, line: Json) -> None:
        """Append one line to metrics.jsonl."""
        path = self.folder / "metrics.jsonl"
        with explaining_a_failed_write(path), path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def log_rollouts(self, lines: Iterable[Json]) -> None:
        """Append to rollouts.jsonl. The first key of each line is its `step`."""
        path = self.folder / ROLLOUTS
        with explaining_a_failed_write(path), path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def rollouts(self, steps: Container[int]) -> Iterator[Json]:
        """Yield the lines of rollouts.jsonl that are of these steps, and are not damaged."""
        path = self.folder / ROLLOUTS
        if not path.is_file():
            return
        with path.open("rb") as file:
            for line in file:
                whole = ROLLOUT_LINE.fullmatch(line)
                if whole and int(whole[1]) in steps:
                    yield _parse_object(line)

    def sync_log(self) -> None:
        """Wait until metrics.jsonl, and any rollouts.jsonl, are on the disk."""
        paths = [self.folder / "metrics.jsonl", *self.folder.glob(ROLLOUTS)]
        for path in paths:
            with explaining_a_failed_write(path), path.open("a") as file:
                os.fsync(file.fileno())

    def metrics(self) -> list[Json]:
        """Return the lines of metrics.jsonl.

        Lines that a kill, a full disk or an editor damaged are skipped. That is safe, since nothing
        is resumed from them.
        """
        path = self.folder / "metrics.jsonl"
        if not path.is_file():
            return []
        # A crash can leave zero bytes in place of a line and its line break.
        raw_lines = path.read_bytes().replace(b"\0", b"\n").splitlines()
        lines = [_parse_object(raw_line) for raw_line in raw_lines]
        return [line for line in lines if type(line.get("step")) is int]

    def read(self, name: str) -> Json:
        """Return the object in one of the run's JSON files, or {} if it is absent or damaged."""
        path = self.folder / name
        if not path.is_file():
            return {}
        return _parse_object(path.read_bytes())

    def write(self, name: str, values: Mapping[str, object]) -> None:
        """Replace one of the run's JSON files atomically."""
        write_json(self.folder / name, values)


def _parse_object(text: bytes) -> Json:
    try:
        values = json.loads(text)
    except ValueError:
        return {}
    if not isinstance(values, dict):
        return {}
    return values


def _is_resolved_recipe(path: Path) -> bool:
    """Whether a recipe file is as a run writes it: with every key, and with no comment."""
    if not path.is_file():
        return False
    text = path.read_bytes()
    has_first_and_last_key = text.startswith(b"output: ") and b"\nfederated:" in text
    return has_first_and_last_key and not re.search(rb"(?m)^ *#", text)


def paths_in(value: object) -> list[str]:
    """Return the paths in a key's value, which may be a path, a source, or a list of those."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return paths_in(value["path"])
    paths = []
    if isinstance(value, list):
        for item in value:
            paths += paths_in(item)
    return paths


def written_by_runs(files: Iterable[Path]) -> set[Path]:
    """Return those of `files` that a run wrote, as when its output lies in a folder of data."""
    run_entries = {*ENTRIES, *TRACKER_ENTRIES, GIVEN_ROWS}

    @cache
    def is_run(folder: Path) -> bool:
        run = Run(folder)
        return run.is_begun() or run.is_rehearsed()

    written = set()
    for file in files:
        if any(path.name in run_entries and is_run(path.parent) for path in (file, *file.parents)):
            written.add(file)
    return written


def is_checkpoint(folder: Path) -> bool:
    """Whether a path has the form `checkpoints/step-N`."""
    if folder.parent.name != "checkpoints":
        return False
    return re.fullmatch(r"step-\d+", folder.name) is not None


def open_run(path: str | Path) -> tuple[Run, Path | None]:
    """Return the run that a command's RUN argument names.

    The argument may be a folder inside the run, such as a checkpoint or `best`. That folder is then
    the second value, which is otherwise None.
    """
    given = Path(path).expanduser().absolute()
    if (given / "recipe.yaml").is_file():
        return Run(given), None

    run_folder = None
    if is_checkpoint(given):
        run_folder = given.parent.parent
    elif given.name in RESULT_FOLDERS:
        run_folder = given.parent
    if run_folder is not None and given.is_dir() and (run_folder / "recipe.yaml").is_file():
        return Run(run_folder), given
    raise UserError(
        f"{path} is not a run's folder (one with a recipe.yaml), one of its checkpoints, a PEFT "
        "adapter or a model's folder."
    )
