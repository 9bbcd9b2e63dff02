"""Where a real run's loop reports: its folder, the screen and the trackers. Only the first rank writes."""

from contextlib import ExitStack, closing

from safetune.checkpoint.files import Identity, save_checkpoint
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import total_steps
from safetune.recipe.schema import Json
from safetune.results.answers import answer_samples
from safetune.run import Run
from safetune.training import trackers
from safetune.training.prepared import Prepared
from safetune.training.progress import StepDisplay
from safetune.training.state import TrainState


class RunOutput(ExitStack):
    def __init__(self, tuner: Prepared, run: Run, identity: Identity, watchdog: Watchdog) -> None:
        super().__init__()
        self.tuner, self.run, self.identity, self.watchdog = tuner, run, identity, watchdog
        self.answered: int | None = None
        recipe, done = tuner.recipe, tuner.steps
        if tuner.ranks.first:
            self.tracks = [
                self.enter_context(trackers.open_tracker(name, recipe, done))
                for name in recipe.trackers
            ]
            self.display = self.enter_context(
                closing(StepDisplay(total_steps(recipe, len(tuner.data.train)), done))
            )

    def log(self, line: Json) -> None:
        if self.tuner.ranks.first:
            self.run.log(line)
            self.display.show(line)
            for track in self.tracks:
                track(
                    line["step"],
                    {k: v for k, v in line.items() if k != "step" and isinstance(v, int | float)},
                )

    def save_checkpoint(self, state: TrainState) -> None:
        with self.tuner.meter.during("save"):
            save_checkpoint(self.tuner, self.run, state, self.identity)

    def save_best(self) -> None:
        self.tuner.save(self.run.folder / "best", ours=True)

    def evaluated(self, step: int) -> None:
        """The samples are answered, unless they have been at this step."""
        if self.tuner.recipe.samples and step != self.answered:
            self.answered, answers = step, answer_samples(self.tuner)
            if self.tuner.ranks.first:
                self.run.keep_answers(
                    step, self.tuner.recipe.samples, [answer.as_record() for answer in answers]
                )

    def stop_requested(self) -> bool:
        return self.watchdog.signal is not None
