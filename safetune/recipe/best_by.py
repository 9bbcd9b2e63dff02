"""What `train.best_by` can name, and which way each figure improves."""

import math
from dataclasses import dataclass

from safetune.errors import did_you_mean
from safetune.recipe.objective import ObjectiveSection, RowKind
from safetune.recipe.rewards import reward_names
from safetune.recipe.user_code import is_reference

EVAL = "eval_"  # before a held-out figure's name in the metrics
OF_A_SOURCE = "loss/"  # before the name of one of several held-out sources
# These score the model's answers to the held-out prompts.
ANSWER_METRICS = ("exact_match", "bleu", "chrf", "rouge_l", "valid_json")
_OF_PREFERENCES = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
# What an evaluation gives besides its loss.
METRICS_BY_ROWS = {
    RowKind.SUPERVISED: ("perplexity", *ANSWER_METRICS),
    RowKind.PAIRS: (*_OF_PREFERENCES, *ANSWER_METRICS),
    RowKind.UNPAIRED: _OF_PREFERENCES,
    RowKind.SCORED_PAIRS: _OF_PREFERENCES,
    RowKind.CLASSES: ("accuracy", "macro_f1"),
    RowKind.PROMPTS: ("reward", *ANSWER_METRICS),
}
METRICS_BY_KIND = {"distill": ("kl", "agreement", "label_loss"), "on_policy_distill": ("kl",)}
LOWER_IS_BETTER = ("loss", "perplexity", "reward_rejected", "kl", "label_loss")


@dataclass(frozen=True)
class Criterion:
    """The held-out figure that chooses `best/`, stops a run early and ranks runs."""

    name: str

    @property
    def key(self) -> str:
        """Its field in metrics.jsonl."""
        return EVAL + self.name

    @property
    def is_lower_better(self) -> bool:
        return self.name.partition("/")[0] in LOWER_IS_BETTER

    def as_loss(self, value: float | None) -> float:
        """Return a number that is lower for a better value. Its own result gives the value back."""
        if value is None:
            return math.inf
        if self.is_lower_better:
            return value
        return -value


def criterion_of(best_by: str, kind: object) -> Criterion:
    """Return the criterion for these values of `train.best_by` and `objective.kind`.

    No file is opened.
    """
    if kind == "grpo" and best_by.removeprefix(EVAL) == "loss":  # which is minus the reward
        return Criterion("reward")
    if not is_reference(best_by):
        return Criterion(best_by.removeprefix(EVAL))
    name = best_by.rpartition(":")[2]
    taken = [LOWER_IS_BETTER, *METRICS_BY_ROWS.values(), *METRICS_BY_KIND.values()]
    if any(name in names for names in taken):
        return Criterion(f"own_{name}")
    return Criterion(name)


def check_best_by(best_by: str, objective: ObjectiveSection) -> None:
    """Raise `ValueError` unless an evaluation with this objective gives the figure."""
    name = best_by.removeprefix(EVAL)
    known = ["loss", *METRICS_BY_ROWS[objective.rows], *METRICS_BY_KIND.get(objective.kind, ())]
    known += [f"rewards/{each}/mean" for each in reward_names(objective.rewards)]
    is_of_a_source = name.startswith(OF_A_SOURCE) and not objective.samples_answers
    if is_reference(best_by) or name in known or is_of_a_source:
        return
    raise ValueError(
        f"train.best_by: objective.kind: {objective.kind} has no figure {name}."
        f"{did_you_mean(name, known)} Write one of {', '.join(known)}, or FILE.py:function"
    )
