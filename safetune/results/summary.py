"""What a run's folder says of whether it worked, for the report and for a sweep's table."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from safetune.errors import UserError
from safetune.recipe.files import map_text, read_recipe_file
from safetune.recipe.load import KEYS
from safetune.recipe.schema import Json
from safetune.run import EVALUATIONS, GIVEN_ROWS, Run

NOT_SETTINGS = "output", "samples", "trackers", "push_to_hub", "model.shape"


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
            f"{name}.{key}": v for name, part in values.items() if isinstance(part, dict) for key, v in part.items()
        }
        # A key that a run lacks is newer than it, and had its default then.
        defaults = {
            key: field.default
            for key, field in KEYS.items()
            if not (field.is_required() or key.startswith("federated"))
        }
        settings = {key: (defaults | flat).get(key) for key in KEYS if values and key not in NOT_SETTINGS}
        return Summary(run, settings, run.metrics(), run.read("memory.json"), run.read(EVALUATIONS))

    def values(self, key: str) -> list[float]:
        return [line[key] for line in self.lines if isinstance(line.get(key), int | float)]

    @property
    def figures(self) -> dict[str, float]:
        """Those that it has."""
        last = {key: self.values(key)[-1:] for key in ("step", "loss", "base_eval_loss", "eval_loss")}
        found = last | {"best_eval_loss": sorted(self.values("eval_loss"))[:1]}
        found |= {key: self.values(key)[-1:] for key in ("eval_accuracy", "eval_macro_f1", "eval_reward_accuracy")}
        peak = self.memory.get("peak_mib")
        return {key: own[0] for key, own in found.items() if own} | ({"peak_mib": peak} if peak else {})


def _without_its_place(text: str) -> str:
    """Each run keeps a copy of the rows that it was given from memory."""
    return re.sub(rf"^/.*/{GIVEN_ROWS}/(\w{{8}})\w*\.jsonl$", r"rows from memory (\1)", text)


def ranked(runs: Sequence[Summary]) -> list[Summary]:
    """By the best held-out loss, and those with none by their last loss."""
    return sorted(runs, key=lambda each: [each.figures.get(key, math.inf) for key in ("best_eval_loss", "loss")])


def differing(runs: Sequence[Summary]) -> list[str]:
    known = [each.settings for each in runs if each.settings]
    return [key for key in KEYS if any(settings.get(key) != known[0].get(key) for settings in known)]
