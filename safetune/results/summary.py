"""What a run's folder says of whether it worked, for the report and for a sweep's table."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from safetune.errors import UserError
from safetune.recipe.files import map_text, read_recipe_file
from safetune.recipe.load import KEYS
from safetune.recipe.objective import TRAITS
from safetune.recipe.schema import Json
from safetune.run import EVALUATIONS, GIVEN_ROWS, Run

NOT_SETTINGS = "output", "samples", "trackers", "push_to_hub", "push_to_hub_public", "model.shape"
GROUPS = "Losses compare only within a group: the groups differ in their evaluation rows, tokens or objective."


@dataclass(frozen=True)
class Summary:
    run: Run
    settings: Json  # by dotted key. Empty for a rehearsal
    lines: list[Json]
    memory: Json
    evaluations: Json

    @staticmethod
    def of(run: Run) -> "Summary":
        values: Json = {}
        with suppress(UserError):
            values = map_text(read_recipe_file(run.folder / "recipe.yaml"), _without_its_place)
        flat = {
            f"{name}.{key}": v
            for name, part in values.items()
            if isinstance(part, dict)
            for key, v in part.items()
        }
        # A key that a run lacks is newer than it, and had its default then.
        defaults = {
            key: field.default
            for key, field in KEYS.items()
            if not (field.is_required() or key.startswith("federated"))
        }
        settings = {
            key: (defaults | flat).get(key) for key in KEYS if values and key not in NOT_SETTINGS
        }
        return Summary(run, settings, run.metrics(), run.read("memory.json"), run.read(EVALUATIONS))

    def values(self, key: str) -> list[float]:
        return [line[key] for line in self.lines if isinstance(line.get(key), int | float)]

    @property
    def result_step(self) -> int:
        """The step whose weights are the result: the last, or the best of a run that stopped for want of progress."""
        return self.evaluations.get("result_step") or int(self.figures.get("step", 0))

    def of_result(self, key: str) -> float | None:
        """The last figure up to that step."""
        found = [
            line[key]
            for line in self.lines
            if line["step"] <= self.result_step and line.get(key) is not None
        ]
        return found[-1] if found else None

    @cached_property
    def yardstick(self) -> str:
        """Two runs have the same one if their losses measure the same thing."""
        keys = [
            key
            for key in self.settings
            if key.startswith("objective.") and key != "objective.disable_dropout"
        ]
        traits = TRAITS.get(str(self.settings.get("objective.kind")))
        if traits and traits.has_reference:  # the loss is relative to the start
            keys += ["model.path", "model.quantize", "adapter.init_from"]
        digest = self.evaluations.get("held_out", {}).get("digest")
        if not digest:  # then only equal settings show that the rows and their tokens are the same
            keys += ["model.path", *(key for key in self.settings if key.startswith("data."))]
            keys += ["train.seed"] if isinstance(self.settings.get("data.eval"), float) else []
        return repr([digest, self.eval_rows_trained_on, *(self.settings.get(key) for key in keys)])

    @property
    def eval_rows_trained_on(self) -> int:
        """How many evaluation rows have a prompt that was trained on. Held-out rows have none."""
        return self.evaluations.get("held_out", {}).get("rows_trained_on", 0)

    @property
    def figures(self) -> dict[str, float]:
        """Those that it has."""
        last = {
            key: self.values(key)[-1:] for key in ("step", "loss", "base_eval_loss", "eval_loss")
        }
        found = last | {"best_eval_loss": sorted(self.values("eval_loss"))[:1]}
        found |= {
            key: self.values(key)[-1:]
            for key in ("eval_accuracy", "eval_macro_f1", "eval_reward_accuracy")
        }
        peak = self.memory.get("peak_mib")
        return {key: own[0] for key, own in found.items() if own} | (
            {"peak_mib": peak} if peak else {}
        )


def _without_its_place(text: str) -> str:
    """Each run keeps a copy of the rows that it was given from memory."""
    return re.sub(rf"^/.*/{GIVEN_ROWS}/(\w{{8}})\w*\.jsonl$", r"rows from memory (\1)", text)


def ranked(runs: Sequence[Summary]) -> list[Summary]:
    """By the best held-out loss, and those with none by their last loss. Runs whose losses compare stay together."""
    by_loss = sorted(
        runs,
        key=lambda each: [each.figures.get(key, math.inf) for key in ("best_eval_loss", "loss")],
    )
    yardsticks = [each.yardstick for each in by_loss]
    return sorted(by_loss, key=lambda each: yardsticks.index(each.yardstick))


def group_names(runs: Sequence[Summary]) -> list[str]:
    """For each run, such as "Group 2". They are empty if all the runs' losses compare."""
    yardsticks = list(dict.fromkeys(each.yardstick for each in runs))
    if len(yardsticks) < 2:
        return [""] * len(runs)
    return [f"Group {yardsticks.index(each.yardstick) + 1}" for each in runs]


def places(groups: Sequence[str]) -> list[str]:
    """Of ranked runs, each within its group."""
    counts = Counter[str]()
    found = []
    for group in groups:
        counts[group] += 1
        found.append(f"{group}, {counts[group]}." if group else f"{counts[group]}.")
    return found


def differing(runs: Sequence[Summary]) -> list[str]:
    known = [each.settings for each in runs if each.settings]
    return [
        key for key in KEYS if any(settings.get(key) != known[0].get(key) for settings in known)
    ]
