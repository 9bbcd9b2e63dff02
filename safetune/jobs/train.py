"""`safetune train` on one rank: check, load, resume, loop, save, report."""

import math
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from safetune.checkpoint.files import Identity, load_checkpoint
from safetune.checkpoint.resume import drop_checkpoints_after, score_best_on_test
from safetune.checkpoint.stored_reference import score_and_store
from safetune.cluster.device import device_name
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import batches_to_come, total_steps
from safetune.errors import SIGNAL_EXIT_BASE, SafetuneError
from safetune.export.file_lists import files_of_result
from safetune.export.result import export_best
from safetune.jobs.announce import announce_result, announce_start
from safetune.jobs.attempt import Attempt, run_or_fall_back
from safetune.jobs.check import Checked, check_job
from safetune.jobs.output import RunOutput
from safetune.jobs.relay import Relay
from safetune.memory.meter import MemoryRecord, memory_record
from safetune.recipe.schema import Json, Recipe
from safetune.results.publish import publish
from safetune.results.report import write_report
from safetune.results.scores import row_counts
from safetune.results.summary import Summary
from safetune.run import EXECUTION, Run
from safetune.training import loop
from safetune.training.prepared import Prepared
from safetune.training.state import TrainState
from safetune.training.teacher_pass import run_teacher_pass


@dataclass(frozen=True)
class Outcome:
    """What a launch has done."""

    checked: Checked  # with the job and the plan that really ran, and the state at the end
    memory: MemoryRecord
    is_complete: bool  # False if a signal stopped the run first


def train(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    fresh: bool,
    callbacks: Sequence[object] = (),
    relay: str | None = None,
) -> str:
    """Train or resume the recipe's run, and return its folder. `fresh` moves an old run aside.

    A program's own callbacks are given as `callbacks` if it is this rank, or else by the address of
    its `relay`.
    """
    if relay:
        callbacks = [Relay(relay)]
    run = Run(Path(recipe.output))
    with ExitStack() as stack:
        if ranks.first:
            stack.enter_context(run.lock())
        checked = check_job(recipe, ranks, run, fresh)
        if checked:
            checked = replace(checked, callbacks=[*checked.callbacks, *callbacks])
            _carry_out(checked, ranks, watchdog, run, fresh)
    return recipe.output


def _carry_out(checked: Checked, ranks: Ranks, watchdog: Watchdog, run: Run, fresh: bool) -> None:
    """Load the model, train it, write the run's records, and publish its result."""
    announce_start(checked, ranks)
    first_step = checked.state.step
    watchdog.phase = lambda: "teacher"
    batches = partial(batches_to_come, checked.job.recipe, checked.data, first_step)
    taught = run_teacher_pass(checked.job, batches, ranks)

    @cache  # a second attempt must not move the first one's files
    def clear_folder() -> None:
        backup = run.move_to_backup() if fresh else None
        if backup:
            tell(f"Moved the old run to {backup}.")

    work = partial(_load_and_train, checked, watchdog, run, clear_folder, taught.peaks)
    job = replace(checked.unplanned_job, objective=taught.objective)
    outcome = run_or_fall_back(job, checked.plan, ranks, work)
    checked = outcome.checked
    recipe = checked.job.recipe
    state = checked.state

    # A launch that only wrote the result has measured nothing that should replace the record.
    if ranks.first and (state.step > first_step or not run.read("memory.json")):
        _write_memory_record(run, outcome.memory, checked)
        write_report([run], run.folder / "report.html")
    if not outcome.is_complete:
        raise _stopped_by_signal(ranks, watchdog, run)

    watchdog.timeout = math.inf  # an upload makes no collective, which would look like a hang
    if ranks.first:
        result = run.result(recipe)
        publish(recipe, result, files_of_result(result, checked.job.tokenizer))
        total = total_steps(recipe, len(checked.data.train))
        run.write("finished.json", {"step": state.step, "total": total})
        announce_result(checked, run, outcome.memory["peak_mib"])


def _load_and_train(
    checked: Checked,
    watchdog: Watchdog,
    run: Run,
    clear_folder: Callable[[], None],
    earlier_peaks: dict[str, int],
    attempt: Attempt,
) -> Outcome:
    """Train in the attempt's layout. Until its first step is logged, it may be called again.

    `earlier_peaks` are the bytes of the phases that came before the model was loaded.
    """
    checked = replace(checked, job=attempt.job, plan=attempt.plan, state=deepcopy(checked.state))
    ranks = attempt.ranks
    meter = attempt.meter
    meter.peaks |= earlier_peaks
    watchdog.can_save = False
    watchdog.phase = lambda: meter.phase

    tuner = attempt.load(checked.data)
    identity = checked.wait_for_identity()
    if checked.checkpoint:
        _resume(tuner, checked.checkpoint, checked.state, run)
    # Only now, so that a job that cannot start leaves the folder as it was.
    if ranks.first:
        clear_folder()
        _begin_folder(run, checked, identity)
    if not checked.checkpoint:
        score_and_store(tuner, run, 0)

    with RunOutput(
        tuner, run, identity, watchdog, attempt.commit, checked.held_out_score, checked.callbacks
    ) as output:
        if checked.state.step == 0:
            output.evaluated(0)
        watchdog.can_save = True
        is_complete = loop.train(tuner, checked.state, output)
    if is_complete:
        _save_result(tuner, run, checked.state)
        output.evaluated(checked.state.step)

    memory = memory_record(ranks.gather(meter.summary()), device_name(ranks.device))
    attempt.commit()
    tuner.close()
    return Outcome(checked, memory, is_complete)


def _resume(tuner: Prepared, checkpoint: Path, state: TrainState, run: Run) -> None:
    score_and_store(tuner, run, state.step)  # while the model is still as it started
    score_best_on_test(tuner, run, state)
    load_checkpoint(tuner, checkpoint, state)
    tell(f"Resuming from {checkpoint}.")


def _begin_folder(run: Run, checked: Checked, identity: Identity) -> None:
    """Write what a launch knows before its first step."""
    drop_checkpoints_after(run, checked.state.step)
    recipe = checked.job.recipe
    if checked.unplanned_job.recipe.memory.budget is None:
        # The planner chose for these GPUs, and the recipe may be read on others.
        recipe = checked.unplanned_job.recipe
    original = run.begin(recipe, checked.state.step, identity)
    if original:
        resolved = run.folder / "recipe.yaml"
        tell(f"{resolved} now has every key resolved. Yours is kept as {original}.")
    run.write(EXECUTION, checked.job.execution.to_json())

    data = checked.data
    longest_row = int(data.train.row_lengths.max()) + data.answer_room
    if data.stream:
        longest_row = data.longest
    run.add_evaluations({"longest_row": longest_row})
    if data.eval:
        digest = data.eval.content_hash().hex()
        run.add_evaluations({"held_out": row_counts(data.eval) | {"digest": digest}})
    if data.test:
        run.add_evaluations({"test": row_counts(data.test)})
    if data.trained.prompts is not None:
        run.keep_prompts(data.trained.prompts.tobytes())


def _save_result(tuner: Prepared, run: Run, state: TrainState) -> None:
    result = run.result(tuner.recipe)
    ends_on_best = state.ends_on_best(tuner.recipe.train.patience)
    if ends_on_best:
        tuner.ranks.first_only(lambda: export_best(run.folder / "best", result, tuner.tokenizer))
    else:
        tuner.save(result, ours=True)
    if tuner.ranks.first:
        result_step = state.step
        if ends_on_best:
            result_step = Summary.of(run).best_step or state.step
        run.add_evaluations({"result_step": result_step})


def _write_memory_record(run: Run, memory: MemoryRecord, checked: Checked) -> None:
    record: Json = dict(memory)
    if not checked.job.recipe.memory.meter:
        record = {"device": memory["device"], "versions": memory["versions"]}
    run.write("memory.json", record | {"plan": checked.plan or {}})


def _stopped_by_signal(ranks: Ranks, watchdog: Watchdog, run: Run) -> SafetuneError:
    number = next(number for number in ranks.gather(watchdog.signal) if number)
    checkpoints = ranks.first_only(lambda: [path.name for path in run.checkpoints()])
    message = f"Stopped by {signal.Signals(number).name}. "
    if checkpoints:
        message += f"Saved {checkpoints[0]}; the same command resumes from it."
    else:
        message += "There was nothing to save yet."
    return SafetuneError.of(message, SIGNAL_EXIT_BASE + number)
