"""From rewards to advantages, as TRL defines them. A NaN is a reward that does not apply."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from safetune.recipe.objective import ObjectiveSection

EPSILON = 1e-4  # added to a standard deviation that is divided by


def total_rewards(rewards: np.ndarray, settings: ObjectiveSection) -> np.ndarray:
    """Return the weighted sums [...] of `rewards` [..., rewards]. A sum of only NaNs is NaN."""
    weights = np.array(settings.reward_weights or [1.0] * rewards.shape[-1])
    totals = np.nansum(rewards * weights, axis=-1)
    return np.where(np.isnan(rewards).all(axis=-1), np.nan, totals)


def advantages_of(rewards: np.ndarray, settings: ObjectiveSection) -> np.ndarray:
    """Return [groups, generations] for `rewards` [groups, generations, rewards].

    A completion that no reward applies to has an advantage of 0.
    """
    if settings.multi_objective_aggregation == "normalize_then_sum":
        normalized = _centered(rewards, axis=1) / (spread(rewards, axis=1) + EPSILON)
        totals = total_rewards(np.nan_to_num(normalized), settings)
        totals[np.isnan(rewards).all(axis=-1)] = np.nan
        # Their mean is 0 already, as that of each group is.
        return np.nan_to_num(totals / (spread(totals) + EPSILON))

    totals = total_rewards(rewards, settings)
    advantages = _centered(totals, axis=1)
    if settings.scale_rewards == "group":
        advantages /= spread(totals, axis=1) + EPSILON
    elif settings.scale_rewards == "batch":
        advantages /= spread(totals) + EPSILON
    return np.nan_to_num(advantages)


def spread(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Return the unbiased standard deviation, keeping the axes. It is NaN for under two values."""
    with _allowing_no_values():
        return np.nanstd(values, axis=axis, ddof=1, keepdims=True)


def _centered(values: np.ndarray, axis: int) -> np.ndarray:
    """Equal values give exact zeros, which their mean's rounding would not."""
    with _allowing_no_values():
        above_lowest = values - np.nanmin(values, axis=axis, keepdims=True)
        return above_lowest - np.nanmean(above_lowest, axis=axis, keepdims=True)


@contextmanager
def _allowing_no_values() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
