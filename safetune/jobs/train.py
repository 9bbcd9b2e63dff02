"""`safetune train` on one rank: check, plan, prepare, resume, loop, save, report."""

import math
import signal
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from safetune.checkpoint import resume
from safetune.checkpoint.files import Identity, load_checkpoint
from safetune.checkpoint.saved import with_targets_of
from safetune.checkpoint.stored_reference import score_and_store
from safetune.cluster.device import device_name, is_gpu, use_tf32
from safetune.cluster.ranks import Ranks, target_of
from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import total_steps
from safetune.data.corpus import Data
from safetune.errors import SafetuneError, UserError, counted
from safetune.export.card import how_to_use
from safetune.export.result import export_best
from safetune.export.side_files import files_of_result
from safetune.jobs.output import RunOutput
from safetune.memory.exhaustion import explain, is_out_of_memory, usage_now
from safetune.memory.meter import memory_record, meter_for
from safetune.model.hub import bytes_to_download
from safetune.model.kernels import check_kernels
from safetune.recipe.schema import Json, Recipe, as_overrides
from safetune.recipe.versions import as_it_began, as_recorded_then
from safetune.resolve.inputs import read_data
from safetune.resolve.job import Job, resolve
from safetune.results.answers import sample_prompts
from safetune.results.publish import check_can_publish, publish
from safetune.results.report import CUT, write_report
from safetune.results.scores import row_counts
from safetune.run import EVALUATIONS, Run
from safetune.sizing.child import Plan
from safetune.sizing.preflight import check_disk, plan_or_refuse
from safetune.training import loop, trackers
from safetune.training.federated import split_rows
from safetune.training.prepared import Prepared
from safetune.training.state import TrainState


@dataclass(frozen=True)
class Checked:
    """A job that has passed every check. Nothing large has been downloaded or loaded yet."""

    job: Job
    data: Data
    plan: Plan | None
    identity: Identity
    checkpoint: Path | None
    state: TrainState


def train(recipe: Recipe, ranks: Ranks, watchdog: Watchdog, fresh: bool) -> str:
    run = Run(Path(recipe.output))
    with run.lock() if ranks.first else nullcontext():
        if checked := _check(recipe, ranks, run, fresh):
            _carry_out(checked, ranks, watchdog, run, fresh)
    return recipe.output


def _check(recipe: Recipe, ranks: Ranks, run: Run, fresh: bool) -> Checked | None:
    """Cheapest first. None if the run is finished already."""
    check_kernels(recipe.model.kernels, ranks.device)
    checkpoint, saved, finished = ranks.first_only(lambda: _check_the_folder(recipe, run, fresh))
    before = saved.get("settings", {})
    if recipe.model.revision is None and before.get("model.path") == recipe.model.path:
        recipe = recipe.changed(
            {"model.revision": before["model.revision"]}
        )  # even if the hub has moved on
    if before:
        recipe = as_it_began(recipe, saved)
    if (
        before.get("objective.labels")
        and recipe.objective.kind == "classify"
        and not recipe.objective.labels
    ):
        recipe = recipe.changed(
            {"objective.labels": before["objective.labels"]}
        )  # in the order that it began with
    if (
        recipe.adapter.init_from and before.get("adapter.init") == "default"
    ):  # the adapter's own settings applied
        recipe = recipe.changed({"adapter.init": "default"})
    resolved = partial(
        resolve, recipe, target_of(ranks), resumed_batch=before.get("train.global_batch")
    )
    # A recipe that carries its model's shape is planned before any download, and others at their data's length.
    plan = (
        plan_or_refuse(resolved(shape_only=True).recipe_to_plan, ranks)
        if recipe.model.shape
        else None
    )
    job = resolved()
    if recipe.train.tf32:
        use_tf32(job.recipe.model.dtype, ranks.device)

    read = partial(read_data, job, ranks.first)
    data, same_data = resume.read_data_of(saved, read) if saved else (read(), True)
    if len(set(ranks.gather(data.fingerprint))) > 1:
        raise UserError(
            "The nodes have different data under the same name. Copy the same files to each."
        )
    job = job.with_data(data)
    if recipe.federated:
        split_rows(recipe.federated, len(data.train), data.train.groups, recipe.train.seed)
    total, identity = (
        total_steps(job.recipe, len(data.train)),
        ranks.first_only(lambda: resume.identity_of(job, data)),
    )
    if checkpoint:
        identity["settings"] = as_recorded_then(identity["settings"], saved)
        resume.check_same_run(run, saved, identity, total, same_data)
        job = with_targets_of(job, Path(checkpoint), ranks)
    if finished and (
        finished["total"] == total or finished["step"] < finished["total"]
    ):  # or stopped early
        tell(f"{run.folder} is finished, after {finished['step']} steps. {resume.FRESH}")
        return None
    for note in filter(None, [*data.notes, job.warning_for(data.longest)]):
        tell(note)

    job = job.proven(ranks)
    prompt_tokens = max((len(prompt.input_ids) for prompt in sample_prompts(job)), default=0)
    if not plan or job.modality.most_media:
        plan = plan_or_refuse(job.recipe_to_plan, ranks, prompt_tokens, max(data.longest, 2))
    if plan and recipe.memory.preflight and ranks.first and job.base.folder:
        check_disk(
            recipe,
            plan,
            bytes_to_download(job.recipe.model, job.base.folder) if recipe.model.pretrained else 0,
        )
    job, state = (
        job.changed(plan["chosen"] if plan else {}),
        TrainState(**saved.get("position", {})),
    )
    return Checked(job, data, plan, identity, Path(checkpoint) if checkpoint else None, state)


def _check_the_folder(recipe: Recipe, run: Run, fresh: bool) -> tuple[str, Identity, Json]:
    """The checkpoint to resume from, its record, and finished.json. Each is empty if there is none."""
    run.refuse_inputs_inside(recipe)
    run.refuse_to_overwrite(fresh)
    trackers.check_trackers(recipe)
    check_can_publish(recipe)
    if fresh or not (found := resume.newest_checkpoint(run)):
        return "", {}, {}
    return str(found[0]), found[1], run.read("finished.json") if run.is_saved(recipe) else {}


def _carry_out(checked: Checked, ranks: Ranks, watchdog: Watchdog, run: Run, fresh: bool) -> None:
    recipe, state, began_at = checked.job.recipe, checked.state, checked.state.step
    total, meter, tuner = (
        total_steps(recipe, len(checked.data.train)),
        meter_for(recipe.memory, ranks.device),
        None,
    )
    _announce(recipe, ranks, checked.plan, len(checked.data.train), total)
    watchdog.phase = lambda: meter.phase
    try:
        tuner = Prepared(checked.job, checked.data, ranks, meter)
        if checked.checkpoint:
            score_and_store(tuner, run, state.step)  # while the model is still as it started
            load_checkpoint(tuner, checked.checkpoint, state)
            tell(f"Resuming from {checked.checkpoint}.")
        if ranks.first:  # only now, so that a job that cannot start leaves the folder as it was
            _begin_run(run, checked, fresh)
        if not checked.checkpoint:
            score_and_store(tuner, run, 0)
        with RunOutput(tuner, run, checked.identity, watchdog) as output:
            if not state.step:
                output.evaluated(0)
            watchdog.can_save = True
            complete = loop.train(tuner, state, output)
        if complete:
            _save_result(tuner, run, state)
            output.evaluated(state.step)
        record = memory_record(ranks.gather(meter.summary()), device_name(ranks.device))
        tuner.close()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        planned, leak = (
            checked.plan["peak_mib"] if checked.plan else None,
            tuner.guard.alarm if tuner else None,
        )
        raise SafetuneError(
            explain(recipe, ranks.rank, meter.phase, usage_now(meter), planned, leak)
        ) from None
    finally:
        meter.gauge.close()

    if ranks.first and (
        state.step > began_at or not run.read("memory.json")
    ):  # else only the result was written
        measured = (
            record if meter.on else {"device": record["device"], "versions": record["versions"]}
        )
        run.write("memory.json", {**measured, "plan": checked.plan or {}})
        write_report([run], run.folder / "report.html")
    if not complete:
        number = next(filter(None, ranks.gather(watchdog.signal)))
        newest = ranks.first_only(lambda: [path.name for path in run.checkpoints()])
        kept = (
            f"Saved {newest[0]}; the same command resumes from it."
            if newest
            else "There was nothing to save yet."
        )
        raise SafetuneError.of(f"Stopped by {signal.Signals(number).name}. {kept}", 128 + number)
    watchdog.timeout = math.inf  # an upload makes no collective
    if ranks.first:
        publish(
            recipe, run.result(recipe), files_of_result(run.result(recipe), checked.job.tokenizer)
        )
        run.write("finished.json", {"step": state.step, "total": total})
        _print_result(checked, run, record["peak_mib"])


def _save_result(tuner: Prepared, run: Run, state: TrainState) -> None:
    result = run.result(tuner.recipe)
    if state.ends_on_best(tuner.recipe.train.patience):
        tuner.ranks.first_only(lambda: export_best(run.folder / "best", result, tuner.tokenizer))
    else:
        tuner.save(result, ours=True)
    if tuner.ranks.first:
        run.add_evaluations({"result_step": _result_step(tuner.recipe, run, state)})


def _result_step(recipe: Recipe, run: Run, state: TrainState) -> int:
    if not state.ends_on_best(recipe.train.patience):
        return state.step
    return next(
        (line["step"] for line in run.metrics() if line.get("eval_loss") == state.best_loss),
        state.step,
    )


def _begin_run(run: Run, checked: Checked, fresh: bool) -> None:
    if fresh and (backup := run.move_to_backup()):
        tell(f"Moved the old run to {backup}.")
    resume.drop_checkpoints_after(run, checked.state.step)
    if original := run.begin(checked.job.recipe, checked.state.step, checked.identity):
        tell(
            f"{run.folder / 'recipe.yaml'} now has every key resolved. Yours is kept as {original}."
        )
    data = checked.data
    run.add_evaluations({"longest_row": int(data.train.row_lengths.max())})
    if data.eval:
        run.add_evaluations(
            {"held_out": row_counts(data.eval) | {"digest": data.eval.content_hash().hex()}}
        )
    if data.trained.prompts is not None:
        run.keep_prompts(data.trained.prompts.tobytes())


def _announce(recipe: Recipe, ranks: Ranks, plan: Plan | None, count: int, total: int) -> None:
    where = counted(ranks.size, "GPU" if is_gpu(ranks.device) else "CPU rank")
    peak = f" Planned peak: {plan['peak_mib']:,.0f} MiB a rank." if plan else ""
    size = f"{count:,} {'pairs' if recipe.objective.sequences > 1 else 'sequences'}, {counted(total, 'step')}"
    tell(f"Training {recipe.model.path} in {recipe.model.dtype} on {where}: {size}.{peak}")
    if plan and recipe.memory.budget:
        tell(f"For memory.budget={recipe.memory.budget}, chose {as_overrides(plan['chosen'])}.")
    elif plan and plan["chosen"]:
        tell(f"So that it fits, chose {as_overrides(plan['chosen'])}.")
    if plan:
        each, run = (
            plan["seconds_per_step"],
            timedelta(seconds=round(total * plan["seconds_per_step"])),
        )
        rows = f"rows of {plan['length']:,} tokens"
        tell(
            f"Estimated for {rows}: {each:,.2f} s a step, {run} in all, bound by the {plan['bound_by']}."
        )
    if plan and "spare" in plan:
        tell(f"There is room to spare: {plan['spare']}")
    if (batch := recipe.train.global_batch) * recipe.zero.sequence_parallel < ranks.size:
        cure = "zero.sequence_parallel lets several share a long row."
        tell(
            f"train.global_batch is {batch}, too small to fill {ranks.size} ranks: the others idle. {cure}"
        )
    if recipe.adapter.dropout and recipe.objective.without_dropout:
        tell(
            "The adapter's dropout is off, as the model's is. objective.disable_dropout=false keeps both."
        )
    if recipe.federated:
        tell("The federated clients are simulated: they train one after another on this cluster.")


def _print_result(checked: Checked, run: Run, peak_mib: float) -> None:
    recipe, modality, state = checked.job.recipe, checked.job.modality, checked.state
    peak = f" A rank peaked at {peak_mib:,.0f} MiB." if recipe.memory.meter else ""
    print(f"\nDone.{peak} The result is in {run.result(recipe)}.")
    evaluations = run.read(EVALUATIONS)
    result_step = evaluations.get("result_step", state.step)
    if state.ends_on_best(recipe.train.patience):
        print(
            f"It is that of the best evaluation: step {result_step:,}, at a loss of {state.best_loss:.4f}."
        )
    elif state.stale_evaluations and state.best_loss is not None:
        print(
            f"An earlier evaluation was better, at a loss of {state.best_loss:.4f}: {run.folder / 'best'}."
        )
    print(how_to_use(recipe, run.result(recipe), modality))
    for prompt in recipe.samples:
        print(f"\nPrompt: {prompt.strip() if isinstance(prompt, str) else prompt!r}")
        by_step = {
            each["step"]: each
            for each in evaluations.get("samples", ())
            if each["prompt"] == prompt
        }
        for when, step in ("Before:", 0), ("After:", result_step):
            if step in by_step:
                mark = CUT if by_step[step].get("answer_cut") else ""
                print(f"{when:<8}{by_step[step]['answer']!r}{mark}")
