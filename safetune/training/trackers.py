"""Sends metrics to TensorBoard, Weights & Biases and MLflow. Each reads its own environment variables."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.schema import Recipe

Track = Callable[[int, dict[str, float]], object]


def check_installed(recipe: Recipe) -> None:
    for name in recipe.trackers:
        if find_spec(name) is None:
            raise UserError(f"trackers: {name} is not installed. Run `pip install {name}`.")


def open_tracker(name: str, recipe: Recipe, step: int) -> AbstractContextManager[Track]:
    """`step` is the one that the run resumes after."""
    return {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}[name](recipe, Path(recipe.output), step)


@contextmanager
def _tensorboard(recipe: Recipe, folder: Path, done: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:
        yield track


def _run_id(folder: Path, done: int, name: str, make: Callable[[], str]) -> str:
    """A resumed run continues under the id that it began with."""
    path = folder / f".{name}-id"
    if not (done and path.exists()):
        path.write_text(make())
    return path.read_text()


@contextmanager
def _wandb(recipe: Recipe, folder: Path, done: int) -> Iterator[Track]:
    import wandb

    key = _run_id(folder, done, "wandb", lambda: hashlib.sha256(os.urandom(16)).hexdigest()[:12])
    project = os.environ.get("WANDB_PROJECT", "safetune")
    options = {"id": key, "resume": "allow", "name": folder.name, "dir": folder, "config": recipe.model_dump()}
    with wandb.init(project=project, **options) as run:  # type: ignore[arg-type, unused-ignore]
        yield lambda step, values: run.log(values, step=step)


@contextmanager
def _mlflow(recipe: Recipe, folder: Path, done: int) -> Iterator[Track]:
    import mlflow

    if "MLFLOW_TRACKING_URI" not in os.environ:
        mlflow.set_tracking_uri(f"sqlite:///{folder.absolute() / 'mlflow.db'}")

    def make() -> str:
        with mlflow.start_run(run_name=folder.name) as run:
            mlflow.log_params(recipe.model_dump())
        return run.info.run_id

    with mlflow.start_run(_run_id(folder, done, "mlflow", make)):
        yield lambda step, values: mlflow.log_metrics(values, step=step)
