"""Where a real run's loop reports: its folder, the screen and the trackers."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property

from safetune.checkpoint.files import Identity, save_checkpoint
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import total_steps
from safetune.recipe.schema import Json
from safetune.results.answers import answer_samples
from safetune.run import Run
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
    ) -> None:
        """`commit` is called before a step is logged, after which a run cannot start again."""
        super().__init__()
        self.commit = commit
        self.tuner = tuner
        self.run = run
        self.identity = identity
        self.watchdog = watchdog
        self.answered_step: int | None = None
        if not tuner.ranks.first:
            return

        self.first_step = tuner.steps
        total = total_steps(tuner.recipe, len(tuner.data.train))
        self.display = self.enter_context(closing(StepDisplay(total, tuner.steps)))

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

    def save_checkpoint(self, state: TrainState) -> None:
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

    def stop_requested(self) -> bool:
        return self.watchdog.signal is not None
