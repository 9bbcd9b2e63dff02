"""Draws the fractions that `data.eval` and `data.test` hold out of the training rows."""

import numpy as np

from safetune.data.held_out import question_keys
from safetune.data.selection import number_in_order
from safetune.errors import UserError
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules

# A prompt is too common to hold out if it has more than a few rows, and their share overshoots the
# fraction by both this factor and this difference.
FEW_ROWS = 4
OVERSHOOT_FACTOR = 2
OVERSHOOT_SHARE = 0.05


def held_out_sizes(data: DataSection) -> dict[str, float]:
    """Return the fraction or number of rows of `eval` and `test`, for those that are drawn."""
    values = {"eval": data.eval, "test": data.test}
    return {split: value for split, value in values.items() if isinstance(value, float)}


def draw_splits(rows: np.ndarray, recipe: Recipe, rules: Rules) -> dict[str, np.ndarray]:
    """Return the indices into a store's `rows` of each drawn split, and of the rest as `train`."""
    sizes = held_out_sizes(recipe.data)
    if not sizes:
        return {"train": np.arange(len(rows))}
    fractions = {}
    for split, size in sizes.items():
        fractions[split] = size / len(rows) if size > 1 else size

    seed = recipe.data.split_seed
    if seed is None:
        seed = 0 if rules is Rules.CURRENT else recipe.train.seed
    # A group is a value of `data.group_by`, or else all the samples of one row of a file.
    groups = rows["group"]
    if rules < Rules.CURRENT or recipe.data.group_by:
        return _draw_groups(groups, fractions, seed)
    questions = question_keys(rows)
    if questions.min() == questions.max():
        return _draw_groups(groups, fractions, seed)  # Copies of one row are drawn one by one.

    # A row's first sample stands for it, so that the samples of one row stay together.
    _, first_samples, file_rows = np.unique(groups, return_index=True, return_inverse=True)
    prompts = number_in_order(questions[first_samples][file_rows])
    too_common = _too_common(prompts[first_samples], min(fractions.values()))
    return _draw_groups(prompts, fractions, seed, stay_in_training=np.flatnonzero(too_common))


def _too_common(prompts: np.ndarray, fraction: float) -> np.ndarray:
    """Return whether each prompt has far more rows than `fraction` asks for.

    `prompts` has the number of the prompt for each row of a file, so a long text counts once.
    """
    share = max(OVERSHOOT_FACTOR * fraction, fraction + OVERSHOOT_SHARE)
    return np.bincount(prompts) > max(FEW_ROWS, share * len(prompts))


def _draw_groups(
    groups: np.ndarray,
    fractions: dict[str, float],
    seed: int,
    stay_in_training: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Give each split whole groups, in a seeded order, until it is nearest to its fraction."""
    groups = number_in_order(groups)
    group_sizes = np.bincount(groups)
    candidates = np.random.default_rng([seed, 0]).permutation(len(group_sizes))
    if stay_in_training is not None:
        candidates = candidates[~np.isin(candidates, stay_in_training)]
    _refuse_impossible_draw(group_sizes, candidates, fractions)

    # Each later split needs a group, and so does `train` unless it has the common prompts.
    reserved = len(fractions) - 1
    if len(candidates) == len(group_sizes):
        reserved += 1
    splits = {}
    for split, fraction in fractions.items():
        miss = np.abs(np.cumsum(group_sizes[candidates]) - fraction * len(groups))
        count = min(int(miss.argmin()) + 1, len(candidates) - reserved)
        splits[split] = np.flatnonzero(np.isin(groups, candidates[:count]))
        candidates = candidates[count:]
        reserved -= 1
    held_out = np.concatenate(list(splits.values()))
    splits["train"] = np.setdiff1d(np.arange(len(groups)), held_out)
    return splits


def _refuse_impossible_draw(
    group_sizes: np.ndarray, candidates: np.ndarray, fractions: dict[str, float]
) -> None:
    """Raise a `UserError` unless the groups in `candidates` can roughly fill the fractions."""
    keys = " and ".join(f"data.{split}" for split in fractions)
    share = sum(fractions.values())
    if share >= 1:
        raise UserError(f"{keys}: together they hold out every row. Lower them.")
    if len(group_sizes) <= len(fractions):
        raise UserError(
            f"{keys}: data.train has only {len(group_sizes)} row(s), prompt(s) or group(s), too "
            "few to hold any out. Add data, change data.group_by, or name a separate file."
        )
    wanted_rows = share * group_sizes.sum()
    if len(candidates) < len(fractions) or group_sizes[candidates].sum() < wanted_rows / 2:
        raise UserError(
            f"{keys}: rows that ask the same are held out together, and data.train has "
            f"{len(group_sizes):,} prompts, most of its rows in ones too common for so small a "
            "part. To measure on prompts that are also trained on, set data.group_by to a column "
            "that tells their rows apart, such as the answer's. Or name a separate file."
        )
