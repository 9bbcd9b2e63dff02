"""Sends metrics to TensorBoard, Weights & Biases and MLflow.

Each of them reads its own environment variables.
"""

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from safetune.cluster.topology import tell
from safetune.errors import UserError, first_line
from safetune.recipe.schema import Recipe

# Sends one step's metrics.
Track = Callable[[int, dict[str, float]], object]


def check_trackers(recipe: Recipe) -> None:
    """Refuse a tracker whose package, key or server is missing, before the model loads."""
    for name in recipe.trackers:
        if find_spec(name) is None:
            raise UserError(f"trackers: {name} is not installed. Run `pip install {name}`.")
    if "wandb" in recipe.trackers:
        _check_wandb()
    if "mlflow" in recipe.trackers and "MLFLOW_TRACKING_URI" in os.environ:
        _check_mlflow_server()


def _check_wandb() -> None:
    with _refusing_on_failure(
        "wandb", "Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
    ):
        import wandb

        is_online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if is_online and not wandb.login(verify=True):
            raise ValueError("no API key")


def _check_mlflow_server() -> None:
    with _refusing_on_failure(
        "mlflow", "Check MLFLOW_TRACKING_URI, or unset it to log into the run's folder."
    ):
        import mlflow

        # MLflow's own 7 retries would hold up a step for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        mlflow.MlflowClient().search_experiments(max_results=1)


@contextmanager
def _refusing_on_failure(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has errors of its own
        raise UserError(
            f"trackers: {name} cannot be used ({first_line(error)}). {remedy}"
        ) from None


@contextmanager
def open_tracker(name: str, recipe: Recipe, step: int) -> Iterator[Track]:
    """Open a tracker for a run that has taken `step` steps, and yield the function that logs.

    A tracker that fails is dropped with a warning, and the run goes on.
    """
    opener = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}[name]
    stack = ExitStack()
    working: list[Track] = []  # the tracker, until it fails

    @contextmanager
    def dropped_on_failure() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            working.clear()
            tell(
                f"Warning: {name} failed ({first_line(error)}), and gets no more metrics. "
                "metrics.jsonl has them all."
            )

    def track(step: int, values: dict[str, float]) -> None:
        with dropped_on_failure():
            for send in working:
                send(step, values)

    with dropped_on_failure():
        working.append(stack.enter_context(opener(recipe, Path(recipe.output), step)))
    try:
        yield track
    finally:
        with dropped_on_failure():
            stack.__exit__(*sys.exc_info())  # so that the tracker marks a failed run as failed


@contextmanager
def _tensorboard(recipe: Recipe, folder: Path, done: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:
        yield track


def _run_id(folder: Path, done: int, name: str, make: Callable[[], str]) -> str:
    """Return the tracker's id for this run. A resumed run keeps the one that it began with."""
    path = folder / f".{name}-id"
    if not (done and path.exists()):
        path.write_text(make())
    return path.read_text()


@contextmanager
def _wandb(recipe: Recipe, folder: Path, done: int) -> Iterator[Track]:
    """Yield a function that logs to the folder's W&B run. `done` steps were taken before."""
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "safetune"),
        id=_run_id(folder, done, "wandb", lambda: secrets.token_hex(6)),
        resume="allow",
        name=folder.name,
        dir=folder,
        config=recipe.model_dump(),
    )
    with run:
        yield lambda step, values: run.log(values, step=step)


@contextmanager
def _mlflow(recipe: Recipe, folder: Path, done: int) -> Iterator[Track]:
    """Yield a function that logs to the folder's MLflow run. `done` steps were taken before."""
    import mlflow

    if "MLFLOW_TRACKING_URI" not in os.environ:
        mlflow.set_tracking_uri(f"sqlite:///{folder.absolute() / 'mlflow.db'}")

    def make() -> str:
        with mlflow.start_run(run_name=folder.name) as run:
            mlflow.log_params(recipe.model_dump())
        return run.info.run_id

    with mlflow.start_run(_run_id(folder, done, "mlflow", make)):
        yield lambda step, values: mlflow.log_metrics(values, step=step)
