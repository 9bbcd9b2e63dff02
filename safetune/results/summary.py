"""What a run's folder says about whether it worked, for the report and for a sweep's table."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from safetune.errors import UserError
from safetune.recipe.best_by import Criterion, criterion_of
from safetune.recipe.files import map_text, read_recipe_file
from safetune.recipe.load import KEYS
from safetune.recipe.objective import TRAITS
from safetune.recipe.schema import Json
from safetune.run import EVALUATIONS, GIVEN_ROWS, Run

NOT_SETTINGS = "output", "samples", "trackers", "push_to_hub", "push_to_hub_public", "model.shape"
# The metrics whose last value is one of a run's `figures`.
LAST_FIGURES = (
    "step",
    "loss",
    "base_eval_loss",
    "eval_loss",
    "eval_accuracy",
    "eval_macro_f1",
    "eval_reward_accuracy",
    "eval_kl",
    "eval_agreement",
    "eval_label_loss",
    "base_eval_reward",
    "eval_reward",
)
KEYS_OF_HELD_OUT_REWARDS = (
    "objective.rewards",
    "objective.reward_weights",
    "objective.max_new_tokens",
    "objective.temperature",
    "objective.top_p",
)
GROUPS = (
    "Losses compare only within a group: "
    "the groups differ in their evaluation rows, tokens, objective or train.best_by."
)


@dataclass(frozen=True)
class Summary:
    """A run's recipe, metrics.jsonl, memory.json and evaluations.json."""

    run: Run
    settings: Json  # by dotted key. Empty for a rehearsal
    lines: list[Json]
    memory: Json
    evaluations: Json

    @staticmethod
    def of(run: Run) -> "Summary":
        memory = run.read("memory.json")
        return Summary(run, _settings_of(run), run.metrics(), memory, run.read(EVALUATIONS))

    def values(self, key: str) -> list[float]:
        """Return a metric's values, for the steps that have one."""
        return [line[key] for line in self.lines if isinstance(line.get(key), int | float)]

    @property
    def result_step(self) -> int:
        """The step whose weights are the result: the last, or the best if the run stopped early."""
        return self.evaluations.get("result_step") or int(self.figures.get("step", 0))

    @property
    def has_rewards(self) -> bool:
        """Whether it is judged by rewards. Its training loss then says nothing of its progress."""
        return bool(self.settings.get("objective.rewards"))

    @property
    def criterion(self) -> Criterion:
        """The held-out figure by which the run chose its best/."""
        return criterion_of(
            str(self.settings.get("train.best_by") or "loss"), self.settings.get("objective.kind")
        )

    @property
    def best_by(self) -> str:
        """That figure's field in the metrics."""
        return self.criterion.key

    @property
    def best_value(self) -> float | None:
        """That figure at its best, or None if the run has not been evaluated."""
        return min(self.values(self.best_by), key=self.criterion.as_loss, default=None)

    @property
    def best_step(self) -> int | None:
        """The step whose weights are in best/, or None if the run has not been evaluated."""
        best = self.best_value
        if best is None:
            return None
        return next(line["step"] for line in self.lines if line.get(self.best_by) == best)

    def of_result(self, key: str) -> float | None:
        """Return a metric's last value up to `result_step`."""
        result_step = self.result_step
        for line in reversed(self.lines):
            if line["step"] <= result_step and line.get(key) is not None:
                return line[key]
        return None

    @cached_property
    def comparison_key(self) -> str:
        """Two runs have the same key if their losses measure the same thing."""
        settings = self.settings
        keys = [key for key in settings if key.startswith("objective.")]
        keys = [key for key in keys if key != "objective.disable_dropout"]
        if self.has_rewards:  # held-out rewards do not depend on the loss that was trained with
            keys = list(KEYS_OF_HELD_OUT_REWARDS)
        traits = TRAITS.get(str(settings.get("objective.kind")))
        if traits and traits.has_reference:  # the loss is relative to the starting model
            keys += ["model.path", "model.quantize", "adapter.init_from"]

        digest = self.evaluations.get("held_out", {}).get("digest")
        if not digest:  # then only equal settings show that the rows and their tokens are the same
            keys.append("model.path")
            keys += [key for key in settings if key.startswith("data.")]
            if isinstance(settings.get("data.eval"), float):
                keys.append("train.seed")
        return repr([digest, self.eval_rows_trained_on, self.best_by, *map(settings.get, keys)])

    @property
    def eval_rows_trained_on(self) -> int:
        """How many evaluation rows have a prompt that was trained on. Held-out rows have none."""
        return self.evaluations.get("held_out", {}).get("rows_trained_on", 0)

    @property
    def eval_title(self) -> str:
        """What to call its evaluation figures, which are held out only if there is no overlap."""
        return "Evaluation" if self.eval_rows_trained_on else "Held-out"

    @cached_property
    def figures(self) -> dict[str, float]:
        """The headline figures, by name. Those that the run does not have are left out."""
        figures = {}
        for key in LAST_FIGURES:
            values = self.values(key)
            if values:
                figures[key] = values[-1]
                if key == "eval_loss":
                    figures["best_eval_loss"] = min(values)
        if self.best_value is not None:
            figures[f"best_{self.best_by}"] = self.best_value
        if self.memory.get("peak_mib"):
            figures["peak_mib"] = self.memory["peak_mib"]
        return figures


def ranked(runs: Sequence[Summary]) -> list[Summary]:
    """Sort runs by their `train.best_by`, and those with no evaluation by their last training loss.

    Runs whose losses compare stay together, and the group of the best run comes first.
    """

    def losses(run: Summary) -> tuple[float, float]:
        last_loss = run.figures.get("loss", math.inf)
        if run.values("reward"):
            last_loss = -run.values("reward")[-1]
        return run.criterion.as_loss(run.best_value), last_loss

    by_loss = sorted(runs, key=losses)
    keys = [run.comparison_key for run in by_loss]
    return sorted(by_loss, key=lambda run: keys.index(run.comparison_key))


def group_names(runs: Sequence[Summary]) -> list[str]:
    """Return each run's group, such as "Group 2". All are "" if all the runs' losses compare."""
    keys = list(dict.fromkeys(run.comparison_key for run in runs))
    if len(keys) < 2:
        return [""] * len(runs)
    return [f"Group {keys.index(run.comparison_key) + 1}" for run in runs]


def places(groups: Sequence[str]) -> list[str]:
    """Return each ranked run's place within its group, such as "2." or "Group 1, 2."."""
    counts = Counter[str]()
    labels = []
    for group in groups:
        counts[group] += 1
        if group:
            labels.append(f"{group}, {counts[group]}.")
        else:
            labels.append(f"{counts[group]}.")
    return labels


def differing(runs: Sequence[Summary]) -> list[str]:
    """Return the recipe keys on which the runs do not all agree."""
    all_settings = [run.settings for run in runs if run.settings]

    def differs(key: str) -> bool:
        return any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)

    return [key for key in KEYS if differs(key)]


def _settings_of(run: Run) -> Json:
    """Return a run's settings by dotted key, or none if its recipe cannot be read."""
    try:
        sections = map_text(read_recipe_file(run.folder / "recipe.yaml"), _name_given_rows)
    except UserError:
        return {}
    if not sections:
        return {}

    # A key that a run lacks is newer than the run, which then behaved as its default does.
    values = {}
    for key, field in KEYS.items():
        if not (field.is_required() or key.startswith("federated")):
            values[key] = field.default
    for name, section in sections.items():
        if isinstance(section, dict):
            values |= {f"{name}.{key}": value for key, value in section.items()}
    return {key: values.get(key) for key in KEYS if key not in NOT_SETTINGS}


def _name_given_rows(text: str) -> str:
    """Each run keeps its own copy of rows that came from memory, so name them by their content."""
    return re.sub(rf"^/.*/{GIVEN_ROWS}/(\w{{8}})\w*\.jsonl$", r"rows from memory (\1)", text)
