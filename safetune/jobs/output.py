"""Where a real run's loop reports: its folder, the screen and the trackers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property

from safetune.checkpoint.files import Identity, save_checkpoint
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import total_steps
from safetune.jobs.best_by import HeldOutScore
from safetune.recipe.schema import Json
from safetune.results.answers import answer_samples
from safetune.run import Run
from safetune.training.callbacks import LiveRun, call_hook
from safetune.training.prepared import Prepared
from safetune.training.progress import StepDisplay
from safetune.training.state import TrainState
from safetune.training.trackers import Track, open_tracker


class RunOutput(ExitStack):
    """The loop's `Output` for `safetune train`. Every rank takes part, and the first writes."""

    def __init__(
        self,
        tuner: Prepared,
        run: Run,
        identity: Identity,
        watchdog: Watchdog,
        commit: Callable[[], None],
        held_out_score: HeldOutScore,
        callbacks: Sequence[object],
    ) -> None:
        """`commit` is called before a step is logged, after which a run cannot start again."""
        super().__init__()
        self.commit = commit
        self.held_out_score = held_out_score
        self.callbacks = callbacks
        self.tuner = tuner
        self.run = run
        self.identity = identity
        self.watchdog = watchdog
        self.answered_step: int | None = None
        if not tuner.ranks.first:
            return

        self.first_step = tuner.steps
        total = total_steps(tuner.recipe, len(tuner.data.train))
        self.display = self.enter_context(
            closing(StepDisplay(total, tuner.steps, tuner.recipe.criterion.name))
        )

    @cached_property
    def trackers(self) -> list[Track]:
        """They are opened for the first line, so that a start that is given up leaves no run."""
        recipe = self.tuner.recipe
        opening = [open_tracker(name, recipe, self.first_step) for name in recipe.trackers]
        return [self.enter_context(tracker) for tracker in opening]

    def log(self, line: Json) -> None:
        self.commit()
        if not self.tuner.ranks.first:
            return
        self.run.log(line)
        self.display.show(line)
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float)}
        del numbers["step"]
        for track in self.trackers:
            track(line["step"], numbers)

    def log_rollouts(self, lines: list[Json]) -> None:
        if lines and self.tuner.ranks.first:
            self.run.log_rollouts(lines)

    def save_checkpoint(self, state: TrainState) -> None:
        if self.tuner.data.stream:
            state.stream = self.tuner.data.stream.position()
        with self.tuner.meter.during("save"):
            save_checkpoint(self.tuner, self.run, state, self.identity)

    def save_best(self) -> None:
        self.tuner.save(self.run.folder / "best", ours=True)

    def evaluated(self, step: int) -> None:
        """Answer the recipe's `samples`, unless that was done at this step."""
        prompts = self.tuner.recipe.samples
        if not prompts or step == self.answered_step:
            return
        self.answered_step = step
        answers = answer_samples(self.tuner)
        if self.tuner.ranks.first:
            self.run.keep_answers(step, prompts, [answer.as_record() for answer in answers])

    def score(self, means: dict[str, float]) -> dict[str, float]:
        return self.held_out_score(self.tuner, means)

    def call_back(self, hook: str, step: int, line: Json) -> bool:
        if not self.callbacks:
            return False
        self.commit()  # so that no callback sees a step twice
        ranks = self.tuner.ranks
        run = LiveRun(self.run.folder, self.tuner.recipe, step, ranks.rank, self.tuner)
        if hook == "on_save":
            ranks.gather(None)  # the first rank may still be writing
            call_hook(self.callbacks, hook, run, self.run.checkpoint_at(step))
        else:
            call_hook(self.callbacks, hook, run, line)
        for name, value in run.logged.items():
            line.setdefault(name, value)
        return any(ranks.gather(run.wants_to_stop))

    def stop_requested(self) -> bool:
        return self.watchdog.signal is not None
