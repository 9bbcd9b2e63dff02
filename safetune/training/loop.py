"""The training loop. Real runs, federated rounds and rehearsals are all this one."""

import math
import time
from dataclasses import asdict
from typing import NamedTuple, Protocol

from safetune.checkpoint.files import TrainState
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import loss_scaler
from safetune.data.corpus import Corpus
from safetune.data.sample import Example, Sample
from safetune.errors import SafetuneError
from safetune.recipe.schema import Json, Recipe
from safetune.training.epochs import Epochs
from safetune.training.federated import Rounds
from safetune.training.prepared import Prepared
from safetune.training.tuner import Interrupted, StepResult, Tuner

SAVE_SECONDS = 15 * 60
MAX_FAILURES = 5


class Output(Protocol):
    """Where the loop's results go: a run's folder, or a rehearsal's figures. Every rank calls each method."""

    def log(self, line: Json) -> None: ...
    def save_checkpoint(self, state: TrainState) -> None: ...
    def save_best(self) -> None: ...
    def evaluated(self, step: int) -> None: ...
    def stop_requested(self) -> bool: ...


class Status(NamedTuple):
    """What the ranks tell each other after a step, so that all decide alike."""

    memory: dict[str, float]
    leak: str | None
    seconds_unsaved: float
    stop: bool


def train(tuner: Prepared, state: TrainState, output: Output) -> bool:
    """Train from `state` to the end, moving it along. Returns False if a signal stopped it before."""
    recipe, data, ranks = tuner.recipe, tuner.data, tuner.ranks
    order = (Rounds if recipe.federated else Epochs)(tuner, data.train)
    first = saved = evaluated = state.step
    saved_at, leak = time.monotonic(), None

    def is_finished() -> bool:
        return state.step == order.total or state.is_out_of_patience(recipe.train.patience)

    def is_due(last_time: int, every: int) -> bool:
        return order.is_global(state.step) and state.step // every > last_time // every

    before = (
        _finite(tuner.measure(data.eval)[0], "base_eval_") if data.eval and not state.step else {}
    )
    while not is_finished():
        began = time.monotonic()
        batch, lr = order.begin(state.step + 1)
        if state.step == first:
            _try_the_longest_rows(tuner, batch)
        try:
            result = tuner.step(
                batch,
                lr=lr,
                stopping=lambda: any(ranks.gather(output.stop_requested())),
                following=order.following(state.step + 1),
            )
        except Interrupted:
            break
        state.step, state.updates = state.step + 1, tuner.updates
        memory, alarm = tuner.meter.step_figures(), tuner.guard.check(state.step)
        line = _line(state.step, result, time.monotonic() - began) | order.end(state.step)
        line, before = line | before, {}
        _count_failures(tuner, state, result, batch)
        mine = Status(memory, alarm, time.monotonic() - saved_at, output.stop_requested())
        every_rank = [Status(*status) for status in ranks.gather(mine)]

        if data.eval and (
            is_finished() or is_due(evaluated, recipe.train.eval_every or order.period)
        ):
            line, evaluated = line | _evaluate(tuner, data.eval, state, output), state.step
            output.evaluated(state.step)
        if state.ends_on_best(recipe.train.patience):
            line |= state.test_at_best
        elif data.test and is_finished():
            line |= _finite(tuner.measure(data.test)[0], "test_")
        output.log(line | _worst_rank([status.memory for status in every_rank]))

        every = recipe.train.save_every or (order.period if recipe.federated else None)
        if is_due(saved, every) if every else every_rank[0].seconds_unsaved > SAVE_SECONDS:
            output.save_checkpoint(state)
            saved, saved_at = state.step, time.monotonic()

        leak = _fatal_leak(recipe, every_rank)
        if leak or any(status.stop for status in every_rank):
            break

    if is_due(saved, 1):
        output.save_checkpoint(state)
        saved = state.step
    if leak:
        raise SafetuneError(
            f"{leak}\nStopped, since memory.on_leak is stop. Step {saved} is saved."
        )
    if is_finished() and state.step < order.total:
        tell(f"Stopped early: {recipe.train.patience} evaluations in a row did not improve.")
    return is_finished()


def _try_the_longest_rows(tuner: Prepared, first_batch: list[Example | Sample]) -> None:
    """A job that cannot hold them fails now, not hours in. Nothing is learnt from this."""
    lengths = [
        min(len(each.input_ids) for each in sample.sequences)
        for sample in tuner.as_samples(first_batch)
    ]
    longest, (worst, *others) = (
        tuner.data.longest,
        tuner.job.worst_lengths(tuner.data.longest),
    )
    sizes = [length * tuner.batching.sequences for length in lengths]
    micro_batches = tuner.batching.split(sizes, tuner.ranks.size)
    # Below stage 3 a step's first micro-batch takes less than the others, since no gradient is held yet.
    later = micro_batches[1:] or micro_batches
    parts = [[lengths[index] for index in part] for by_rank in later for part in by_rank]
    by_tokens_alone = not (
        tuner.job.modality.most_media or tuner.job.modality.row_encoder.has_source
    )
    if others or worst not in parts or not by_tokens_alone:
        tell(
            f"Trying a micro-batch of the longest rows ({longest:,} tokens) first. It may set the peak."
        )
        tuner.try_longest(longest)


def _line(step: int, result: StepResult, seconds: float) -> Json:
    line = {"step": step, **asdict(result), "seconds": round(seconds, 4)}
    line |= _finite(line.pop("metrics") | {"loss": result.loss})
    return line | ({"skipped": True} if result.grad_norm is None else {})


def _finite(values: dict[str, float], prefix: str = "") -> Json:
    """JSON has no other numbers."""
    return {
        prefix + name: value if math.isfinite(value) else None for name, value in values.items()
    }


def _worst_rank(figures: list[dict[str, float]]) -> Json:
    worst = {key: max(rank.get(key, 0) for rank in figures) for key in figures[0]}
    return worst | {
        f"rank_{key}": [rank[key] for rank in figures]
        for key in ("peak_mib", "resting_mib")
        if worst
    }


def _count_failures(
    tuner: Tuner, state: TrainState, result: StepResult, batch: list[Example | Sample]
) -> None:
    scaler = loss_scaler(tuner.engine)
    searching = (scaler.get("dynamic") or scaler.get("dynamic_loss_scale")) and scaler[
        "cur_scale"
    ] > 64
    if result.grad_norm is not None:
        state.failures = 0
    elif not (
        searching and math.isfinite(result.loss)
    ):  # fp16 overflows until its scale is low enough
        state.failures += 1
    if state.failures >= MAX_FAILURES:
        culprits = [e for e in batch if not math.isfinite(tuner.evaluate([e])[0])] or batch
        raise SafetuneError(
            f"The loss or its gradient was not finite in {MAX_FAILURES} steps in a row, up to step {state.step}. "
            f"They changed no weight. The last had these rows: {'; '.join(e.origin for e in culprits[:16])}. "
            "Check them, lower train.lr, or use bf16 in place of fp16."
        )


def _evaluate(tuner: Prepared, rows: Corpus, state: TrainState, output: Output) -> Json:
    means = tuner.measure(rows)[0]
    state.stale_evaluations += 1
    if (loss := means["loss"]) < (math.inf if state.best_loss is None else state.best_loss):
        state.best_loss, state.stale_evaluations = loss, 0
        output.save_best()
        if (
            tuner.data.test and tuner.recipe.train.patience
        ):  # when the run stops, these weights are gone
            state.test_at_best = _finite(tuner.measure(tuner.data.test)[0], "test_")
    return _finite(means, "eval_")


def _fatal_leak(recipe: Recipe, every_rank: list[Status]) -> str | None:
    leak = next((status.leak for status in every_rank if status.leak), None)
    if leak and recipe.memory.on_leak == "warn":
        tell(f"Warning: {leak}")
        return None
    return leak
