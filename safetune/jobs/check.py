"""All that `safetune train` checks before it downloads or loads a weight, cheapest first."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetune.checkpoint import resume
from safetune.checkpoint.files import Identity
from safetune.checkpoint.identity import identity_of
from safetune.checkpoint.saved import with_targets_of
from safetune.cluster.device import use_tf32
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.batches import total_steps
from safetune.data.corpus import Data
from safetune.errors import UserError
from safetune.jobs.best_by import HeldOutScore
from safetune.model.hub import bytes_to_download
from safetune.recipe.adapter import may_train_embeddings
from safetune.recipe.objective import RowKind
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.train import NO_EMBEDDING_TRAINS
from safetune.recipe.versions import as_it_began, as_recorded_then
from safetune.resolve.inputs import read_data
from safetune.resolve.job import Job, resolve
from safetune.resolve.teacher import with_teacher
from safetune.results.answers import sample_prompts
from safetune.results.publish import check_can_publish
from safetune.rewards.grading import check_rewards
from safetune.run import Run
from safetune.sizing.preflight import check_disk, plan_or_refuse, steady_target_of
from safetune.sizing.records import Plan
from safetune.training.callbacks import load_callbacks
from safetune.training.federated import split_rows
from safetune.training.server_sampler import check_server
from safetune.training.state import TrainState
from safetune.training.teacher_grader import check_teacher_of_answers
from safetune.training.trackers import check_trackers

POLL_SECONDS = 1


@dataclass(frozen=True)
class Checked:
    """A job that has passed every check, with its data and where it starts."""

    job: Job  # with the keys that the plan has chosen
    unplanned_job: Job  # without them
    data: Data
    plan: Plan | None  # None if the pre-flight check is off and the layout is that of `min`
    wait_for_identity: Callable[[], Identity]  # every rank must call it
    checkpoint: Path | None  # to resume from
    state: TrainState
    held_out_score: HeldOutScore
    callbacks: list[object]


def check_job(recipe: Recipe, ranks: Ranks, run: Run, fresh: bool) -> Checked | None:
    """Resolve, check and plan a job on every rank. Returns None if its run is finished already."""
    checkpoint, saved, finished = ranks.first_only(lambda: _check_folder(recipe, run, fresh))
    saved_settings = saved.get("settings", {})
    if saved_settings:
        recipe = _as_resumed(recipe, saved)
    callbacks = load_callbacks(recipe)
    target = steady_target_of(ranks)
    resumed_batch = saved_settings.get("train.global_batch")

    # A recipe that carries its model's shape is planned before any download. Others are planned
    # further down, at the length of their data.
    plan = None
    if recipe.model.shape:
        from_shape = resolve(recipe, target, shape_only=True, resumed_batch=resumed_batch)
        plan = plan_or_refuse(from_shape.recipe_to_plan, ranks)

    job = with_teacher(resolve(recipe, target, resumed_batch=resumed_batch), target)
    if recipe.train.tf32:
        use_tf32(job.recipe.model.dtype, ranks.device)
    data, is_same_data = _read_data(job, ranks, saved)
    job = job.with_data(data)
    if recipe.federated:  # refuses a split that leaves too few clients
        split_rows(recipe.federated, len(data.train), data.train.groups, recipe.train.seed)

    total = total_steps(job.recipe, len(data.train))
    identity = None
    # A run from disk needs the weights' digests to load.
    if checkpoint or recipe.value("zero.offload_params") == "disk":
        identity = ranks.first_only(lambda: identity_of(job, data))
    if checkpoint and identity:
        identity["settings"] = as_recorded_then(identity["settings"], saved)
        resume.check_same_run(run, saved, identity, total, is_same_data)
        job = with_targets_of(job, Path(checkpoint), ranks)
    if finished and not _was_extended(finished, total):
        tell(f"{run.folder} is finished, after {finished['step']} steps. {resume.FRESH}")
        return None

    state = _state_at_start(saved, data)
    held_out_score = HeldOutScore(job, data)
    check_rewards(job.recipe, data.splits.values())
    ranks.first_only(lambda: check_server(job.recipe, data.longest))
    check_teacher_of_answers(job, data.longest, ranks)
    for note in data.notes:
        tell(note)
    warning = job.warning_for(data.longest)
    if warning:
        tell(warning)

    job = job.proven(ranks)
    prompt_tokens = max((len(prompt.input_ids) for prompt in sample_prompts(job)), default=0)
    prompt_tokens = max(prompt_tokens, held_out_score.tokens)
    if not recipe.model.shape or job.modality.most_media:
        plan = plan_or_refuse(job.recipe_to_plan, ranks, prompt_tokens, max(data.longest, 2))
    if plan and ranks.first:
        _check_disk(job, plan)

    return Checked(
        job=job.changed(plan["chosen"]) if plan else job,
        unplanned_job=job,
        data=data,
        plan=plan,
        wait_for_identity=_in_background(lambda: identity or identity_of(job, data), ranks),
        checkpoint=Path(checkpoint) if checkpoint else None,
        state=state,
        held_out_score=held_out_score,
        callbacks=callbacks,
    )


def _in_background(find: Callable[[], Identity], ranks: Ranks) -> Callable[[], Identity]:
    """Start `find` on the first rank, and return a function by which all wait for its result.

    The digest of a model's folder reads every weight, so it is best taken while they are loaded.
    """
    pool = ThreadPoolExecutor(1)
    future = pool.submit(find if ranks.first else Identity)
    pool.shutdown(wait=False)

    def wait_for_result() -> Identity:
        # Many short waits, since the watchdog takes collectives as a sign of progress.
        while not ranks.first_only(lambda: bool(wait([future], POLL_SECONDS).done)):
            pass
        return ranks.first_only(future.result)

    return wait_for_result


def _check_folder(recipe: Recipe, run: Run, fresh: bool) -> tuple[str, Identity, Json]:
    """Return the checkpoint to resume from, its record, and finished.json. Each may be empty."""
    run.refuse_inputs_inside(recipe)
    run.refuse_to_overwrite(fresh)
    has_embeddings = may_train_embeddings(recipe.adapter.model_dump(), recipe.model.new_tokens)
    if recipe.train.embedding_lr and not has_embeddings:
        raise UserError(NO_EMBEDDING_TRAINS)
    check_trackers(recipe)
    check_can_publish(recipe)
    if fresh:
        return "", {}, {}
    newest = resume.newest_checkpoint(run)
    if newest is None:
        return "", {}, {}
    folder, saved = newest
    finished = run.read("finished.json") if run.is_saved(recipe) else {}
    return str(folder), saved, finished


def _as_resumed(recipe: Recipe, saved: Identity) -> Recipe:
    """Fill in what the recipe leaves open with the choices that its run began with."""
    settings = saved["settings"]
    if recipe.model.revision is None and settings.get("model.path") == recipe.model.path:
        # The same revision, even if the hub has moved on.
        recipe = recipe.changed({"model.revision": settings["model.revision"]})
    teacher_revision = settings.get("objective.teacher_revision")
    is_same_teacher = settings.get("objective.teacher") == recipe.objective.teacher
    if teacher_revision and is_same_teacher and not recipe.objective.teacher_revision:
        recipe = recipe.changed({"objective.teacher_revision": teacher_revision})
    recipe = as_it_began(recipe, saved)

    labels = settings.get("objective.labels")
    if labels and recipe.objective.rows is RowKind.CLASSES and not recipe.objective.labels:
        recipe = recipe.changed({"objective.labels": labels})  # in the same order
    if recipe.adapter.init_from and settings.get("adapter.init") == "default":
        recipe = recipe.changed({"adapter.init": "default"})  # the adapter's own settings applied
    return recipe


def _read_data(job: Job, ranks: Ranks, saved: Identity) -> tuple[Data, bool]:
    """Return the job's data, and whether it is what a resumed run began with."""
    read = partial(read_data, job, ranks.first)
    if saved:
        data, is_same_data = resume.read_data_of(saved, read)
    else:
        data = read()
        is_same_data = True
    if len(set(ranks.gather(data.fingerprint))) > 1:
        raise UserError(
            "The nodes have different data under the same name. Copy the same files to each."
        )
    return data, is_same_data


def _state_at_start(saved: Identity, data: Data) -> TrainState:
    """Return where the run stands, and bring its stream there."""
    state = TrainState(**saved.get("position", {}))
    if data.stream and state.stream:
        data.stream.resume(state.stream)
    return state


def _was_extended(finished: Json, total: int) -> bool:
    """Whether a finished run goes on: its length has changed, and it had not stopped early."""
    stopped_early = finished["step"] < finished["total"]
    return finished["total"] != total and not stopped_early


def _check_disk(job: Job, plan: Plan) -> None:
    recipe = job.recipe
    if not (recipe.memory.preflight and job.base.folder):
        return
    download_bytes = 0
    if recipe.model.pretrained:
        download_bytes = bytes_to_download(recipe.model, job.base.folder)
    if job.teacher and job.teacher.base.folder:
        download_bytes += bytes_to_download(job.teacher.recipe.model, job.teacher.base.folder)
    check_disk(recipe, plan, download_bytes)
