"""The training loop. Real runs, federated rounds and rehearsals all go through it."""

import math
import time
from contextlib import closing
from dataclasses import asdict
from typing import NamedTuple, Protocol

from safetune.cluster.topology import tell
from safetune.compat.deepspeed import loss_scaler
from safetune.data.corpus import Corpus
from safetune.errors import SafetuneError
from safetune.recipe.schema import Json
from safetune.training.epochs import Batch, Epochs
from safetune.training.prepared import Prepared
from safetune.training.rollouts import GradingFailed
from safetune.training.server_sampler import ServerFailed
from safetune.training.state import TrainState
from safetune.training.tuner import Interrupted, StepResult, Tuner

SAVE_SECONDS = 15 * 60  # between checkpoints, unless the recipe gives a number of steps
MAX_FAILURES = 5  # steps in a row that are not finite
MAX_ROWS_NAMED = 16  # in the error about those steps
SETTLED_LOSS_SCALE = 64  # above it, an overflow in fp16 only means that the scale is still too high


class Output(Protocol):
    """Where the loop reports: a run's folder, or a rehearsal. Every rank calls each method."""

    def log(self, line: Json) -> None: ...
    def log_rollouts(self, lines: list[Json]) -> None: ...
    def save_checkpoint(self, state: TrainState) -> None: ...
    def save_best(self) -> None: ...
    def evaluated(self, step: int) -> None: ...
    def stop_requested(self) -> bool: ...

    def score(self, means: dict[str, float]) -> dict[str, float]:
        """Return the figure of `train.best_by` by its name, if the held-out `means` lack it."""

    def call_back(self, hook: str, step: int, line: Json) -> bool:
        """Call a hook of the callbacks, which may add to `line`. Returns whether one says stop."""


class RankStatus(NamedTuple):
    """What the ranks tell each other after a step, so that all decide alike."""

    memory: dict[str, float]
    leak: str | None
    seconds_unsaved: float
    stop_requested: bool


def train(tuner: Prepared, state: TrainState, output: Output) -> bool:
    """Train from `state` to the end, and update `state` on the way.

    Returns False if a signal stopped the run first. Either way the last whole step is saved,
    unless it lies inside a federated round, or among the steps on one set of completions.
    """
    with closing(tuner.order()) as order:
        return _Loop(tuner, order, state, output).run()


def finite_metrics(tuner: Tuner, rows: Corpus, prefix: str) -> Json:
    """Evaluate the rows, and return the metrics as a line of metrics.jsonl holds them."""
    means, _ = tuner.measure(rows)
    return _as_json(means, prefix)


class _Loop:
    def __init__(self, tuner: Prepared, order: Epochs, state: TrainState, output: Output) -> None:
        self.tuner = tuner
        self.state = state
        self.output = output
        self.recipe = tuner.recipe
        self.data = tuner.data
        self.order = order
        self.is_told_to_stop = False  # by a callback
        self.first_step = state.step
        self.evaluated_step = state.step
        self.saved_step = state.step
        self.saved_time = time.monotonic()

    def run(self) -> bool:
        state = self.state
        leak = None
        # The loss before training goes in the first step's line.
        base_metrics = {}
        if self.data.eval and state.step == 0:
            base_metrics = _as_json(self._held_out_figures(self.data.eval), "base_eval_")

        while not self._is_finished():
            try:
                line, statuses = self._step(base_metrics)
            except Interrupted:
                break
            except (GradingFailed, ServerFailed):
                self._save_if_unsaved()
                raise
            base_metrics = {}

            line |= _worst_rank([status.memory for status in statuses])
            self._call_back("on_step", line)
            held_out = self._evaluate_if_due()
            if held_out:
                line |= held_out
                self._call_back("on_eval", line)
            line |= self._test_if_finished()
            self.output.log_rollouts(self.order.drawn_at(state.step))
            self.output.log(line)
            if self._is_save_due(statuses[0].seconds_unsaved):
                self._save()

            leak = self._fatal_leak(statuses)
            is_stopping = any(status.stop_requested for status in statuses)
            if leak or (is_stopping and self.order.can_stop_after(state.step)):
                break

        self._save_if_unsaved()
        if leak:
            raise SafetuneError(
                f"{leak}\nStopped, since memory.on_leak is stop. Step {self.saved_step} is saved."
            )
        if self._is_finished() and state.step < self.order.total:
            cause = f"{self.recipe.train.patience} evaluations in a row did not improve"
            if self.is_told_to_stop:
                cause = "a callback asked for it"
            tell(f"Stopped early: {cause}.")
        return self._is_finished()

    def _step(self, base_metrics: Json) -> tuple[Json, list[RankStatus]]:
        """Take the next step. Returns its line of metrics, and every rank's status after it."""
        tuner = self.tuner
        state = self.state
        step = state.step + 1
        began = time.monotonic()

        batch, lr = self.order.begin(step)
        if state.step == self.first_step:
            _try_longest_rows(tuner, batch)
        result = tuner.step(
            batch, lr=lr, stopping=self._any_rank_is_stopping, following=self.order.following(step)
        )
        state.step = step
        state.updates = tuner.updates

        memory = tuner.meter.step_figures()
        leak = tuner.guard.check(step)
        line = _step_line(step, result, time.monotonic() - began)
        line |= self.order.end(step)
        line |= base_metrics
        self._count_failures(result, batch)

        seconds_unsaved = time.monotonic() - self.saved_time
        status = RankStatus(memory, leak, seconds_unsaved, self.output.stop_requested())
        return line, [RankStatus(*values) for values in tuner.ranks.gather(status)]

    def _is_finished(self) -> bool:
        if self.is_told_to_stop and self.order.is_global(self.state.step):
            return True
        is_last_step = self.state.step == self.order.total
        return is_last_step or self.state.is_out_of_patience(self.recipe.train.patience)

    def _call_back(self, hook: str, line: Json) -> None:
        if self.output.call_back(hook, self.state.step, line):
            self.is_told_to_stop = True

    def _held_out_figures(self, rows: Corpus) -> dict[str, float]:
        means, _ = self.tuner.measure(rows)
        return means | self.output.score(means)

    def _any_rank_is_stopping(self) -> bool:
        if not self.order.can_stop_after(self.state.step):
            return False
        return any(self.tuner.ranks.gather(self.output.stop_requested()))

    def _has_passed_a_multiple(self, every: int, last_time: int) -> bool:
        """Whether something that happens `every` so many steps is due.

        In a federated run, nothing is due before the round ends.
        """
        step = self.state.step
        return self.order.is_global(step) and step // every > last_time // every

    def _evaluate_if_due(self) -> Json:
        """Return the held-out metrics, or none if they are not due. It saves the best weights."""
        state = self.state
        every = self.recipe.train.eval_every or self.order.period
        is_due = self._is_finished() or self._has_passed_a_multiple(every, self.evaluated_step)
        if not (self.data.eval and is_due):
            return {}

        means = self._held_out_figures(self.data.eval)
        criterion = self.recipe.criterion
        loss = criterion.as_loss(means.get(criterion.name))
        loss_to_beat = math.inf if state.best_loss is None else state.best_loss
        if loss < loss_to_beat:
            state.best_loss = loss
            state.stale_evaluations = 0
            self.output.save_best()
            if self.data.test and self.recipe.train.patience:
                # These weights may become the result, and will be gone when the run stops.
                state.test_at_best = finite_metrics(self.tuner, self.data.test, "test_")
        else:
            state.stale_evaluations += 1
        self.evaluated_step = state.step
        self.output.evaluated(state.step)
        return _as_json(means, "eval_")

    def _test_if_finished(self) -> Json:
        if self.state.ends_on_best(self.recipe.train.patience):
            return self.state.test_at_best
        if self.data.test and self._is_finished():
            return finite_metrics(self.tuner, self.data.test, "test_")
        return {}

    def _is_save_due(self, seconds_unsaved: float) -> bool:
        if self.recipe.train.save_every:
            return self._has_passed_a_multiple(self.recipe.train.save_every, self.saved_step)
        if self.recipe.federated:
            return self._has_passed_a_multiple(self.order.period, self.saved_step)
        return seconds_unsaved > SAVE_SECONDS and self.order.is_global(self.state.step)

    def _save_if_unsaved(self) -> None:
        if self._has_passed_a_multiple(1, self.saved_step):
            self._save()

    def _save(self) -> None:
        self.output.save_checkpoint(self.state)
        self.saved_step = self.state.step
        self.saved_time = time.monotonic()
        self._call_back("on_save", {})

    def _count_failures(self, result: StepResult, batch: Batch) -> None:
        """Stop a run whose steps keep being skipped, and name the rows that may be the cause."""
        state = self.state
        if result.grad_norm is not None:
            state.failures = 0
        elif not (_is_lowering_loss_scale(self.tuner) and math.isfinite(result.loss)):
            state.failures += 1
        if state.failures < MAX_FAILURES:
            return

        not_finite = [row for row in batch if not math.isfinite(self.tuner.evaluate([row])[0])]
        suspects = not_finite or batch
        origins = "; ".join(row.origin for row in suspects[:MAX_ROWS_NAMED])
        raise SafetuneError(
            f"The loss or its gradient was not finite in {MAX_FAILURES} steps in a row, up to step "
            f"{state.step}. They changed no weight. The last had these rows: {origins}. "
            "Check them, lower train.lr, or use bf16 in place of fp16."
        )

    def _fatal_leak(self, statuses: list[RankStatus]) -> str | None:
        """Return the leak that any rank has found, unless the recipe only wants a warning."""
        leaks = [status.leak for status in statuses if status.leak]
        if not leaks:
            return None
        if self.recipe.memory.on_leak == "warn":
            tell(f"Warning: {leaks[0]}")
            return None
        return leaks[0]


def _try_longest_rows(tuner: Prepared, first_batch: Batch) -> None:
    """Run the worst micro-batch, so that a job that cannot hold it fails now and not hours in."""
    if _reaches_worst_case(tuner, first_batch):
        return
    longest = tuner.data.longest
    tell(
        f"Trying a micro-batch of the longest rows ({longest:,} tokens) first. It may set the peak."
    )
    tuner.try_longest(longest)
    tuner.try_longest_text(longest)
    tuner.sampler.try_longest_rollouts(longest)


def _reaches_worst_case(tuner: Prepared, batch: Batch) -> bool:
    """Whether this global batch has the worst micro-batch already, so that no trial is needed."""
    modality = tuner.job.modality
    worst_cases = tuner.job.worst_lengths(tuner.data.longest)
    if modality.most_media or modality.row_encoder.has_source or len(worst_cases) > 1:
        return False  # then the rows' lengths alone do not tell
    if tuner.rollouts:
        return False  # the step may not run its longest completions

    lengths = []
    for sample in tuner.as_samples(batch):
        lengths.append(min(len(sequence.input_ids) for sequence in sample.sequences))
    sizes = [length * tuner.batching.sequences for length in lengths]
    steps = tuner.batching.split(sizes, tuner.ranks.size)
    if len(steps) > 1:
        # Below stage 3 the first micro-batch takes less than the others: no gradient is held yet.
        steps = steps[1:]
    for micro_batches in steps:
        for indices in micro_batches:
            if [lengths[index] for index in indices] == worst_cases[0]:
                return True
    return False


def _is_lowering_loss_scale(tuner: Tuner) -> bool:
    """Whether fp16's loss scale is still so high that gradients are expected to overflow."""
    scaler = loss_scaler(tuner.engine)
    is_dynamic = scaler.get("dynamic") or scaler.get("dynamic_loss_scale")
    return bool(is_dynamic) and scaler["cur_scale"] > SETTLED_LOSS_SCALE


def _step_line(step: int, result: StepResult, seconds: float) -> Json:
    line = {"step": step, **asdict(result), "seconds": round(seconds, 4)}
    metrics = line.pop("metrics")
    line |= _as_json(metrics | {"loss": result.loss})
    if result.grad_norm is None:
        line["skipped"] = True
    return line


def _as_json(metrics: dict[str, float], prefix: str = "") -> Json:
    """JSON has no infinity and no NaN, so those become null."""
    return {
        prefix + name: value if math.isfinite(value) else None for name, value in metrics.items()
    }


def _worst_rank(memory_by_rank: list[dict[str, float]]) -> Json:
    """Return each memory figure's maximum over the ranks, and two of them for every rank."""
    line: Json = {}
    for key in memory_by_rank[0]:
        line[key] = max(figures.get(key, 0) for figures in memory_by_rank)
    if line:  # else the meter is off
        for key in ("peak_mib", "resting_mib"):
            line[f"rank_{key}"] = [figures[key] for figures in memory_by_rank]
    return line
