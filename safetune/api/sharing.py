"""The verbs that make something to pass on: a combined adapter, or a repository on the hub."""

import math
from collections.abc import Sequence
from pathlib import Path

from safetune.api.arguments import Overrides, PathLike
from safetune.api.consent import with_consent
from safetune.api.saved_weights import find_saved_weights
from safetune.errors import UserError, counted


def combine(
    runs: Sequence[PathLike],
    output: PathLike,
    weights: Sequence[float] | None = None,
    rank: int | None = None,
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> Path:
    """Write a PEFT adapter whose update is the weighted sum of the runs' updates.

    The weights default to equal ones that add up to 1. The sum is exact, at the sum of the runs'
    ranks. With a lower `rank`, the result is its best approximation.
    """
    if isinstance(runs, str | Path):
        runs = [runs]
    _check_combination(len(runs), weights, rank)
    if weights is None:
        weights = [1 / len(runs)] * len(runs)
    sources = []
    for run in runs:
        recipe, folder = find_saved_weights(run, overrides, announce=True)
        sources.append((with_consent(recipe, folder, trust_remote_code), folder))
    from safetune.results.combine import combine as combine_into

    print(combine_into(sources, weights, rank, Path(output).expanduser().absolute()))
    return Path(output)


def push(
    run: PathLike,
    repository: str,
    public: bool = False,
    merged: bool = False,
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> None:
    """Upload a finished run's result to a repository on the hub, such as `name/model`.

    A new repository is private unless `public` is set. With `merged`, the adapter is merged into
    its base first.
    """
    recipe, folder = find_saved_weights(run, overrides, announce=True, finished_only=True)
    recipe = with_consent(recipe, folder, trust_remote_code)
    from safetune.results.push import push as push_folder

    push_folder(recipe, folder, repository, public, merged)


def _check_combination(run_count: int, weights: Sequence[float] | None, rank: int | None) -> None:
    changes_one = run_count == 1 and (rank or weights)
    if run_count < 2 and not changes_one:
        raise UserError("Give two or more runs to combine, or one with --rank or --weights.")
    if rank is not None and rank < 1:
        raise UserError("--rank must be 1 or more.")
    if weights is None:
        return
    if len(weights) != run_count:
        raise UserError(
            f"--weights has {counted(len(weights), 'number')}, for {counted(run_count, 'run')}. "
            "Give one for each."
        )
    if not all(map(math.isfinite, weights)):
        raise UserError("--weights must be finite numbers.")
