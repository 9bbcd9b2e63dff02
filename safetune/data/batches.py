"""Which rows a step trains on. That never depends on the ranks or on the micro-batches."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from safetune.data.corpus import Corpus, Data
from safetune.data.mixture import MixedCorpus
from safetune.data.sample import Example, Sample
from safetune.recipe.schema import Recipe


def steps_per_epoch(recipe: Recipe, row_count: int) -> int:
    """Return the number of global batches in so many rows. The last may be smaller."""
    return math.ceil(row_count / recipe.train.global_batch)


def total_steps(recipe: Recipe, row_count: int) -> int:
    """Return the number of optimizer steps of a whole run on so many rows."""
    federated = recipe.federated
    if federated:
        clients_per_round = federated.per_round or federated.clients
        return federated.rounds * clients_per_round * federated.local_steps
    if recipe.train.steps:
        return recipe.train.steps
    batches = math.ceil(recipe.train.epochs * steps_per_epoch(recipe, row_count))
    return batches * recipe.objective.num_iterations


def rows_of_step(recipe: Recipe, data: Data, step: int) -> list[Example | Sample]:
    """Return the global batch that a step trains on. Steps count from 1."""
    rows = data.train
    if data.stream:
        return data.stream.batch(step)
    if isinstance(rows, MixedCorpus):
        epoch, start, stop = _place_of_step(recipe, len(rows), step)
        return rows.items(epoch * len(rows) + start, epoch * len(rows) + stop)
    return [rows[index] for index in global_batch(recipe, len(rows), step)]


def global_batch(recipe: Recipe, row_count: int, step: int) -> list[int]:
    """Return the indices of a step's rows, where each epoch has the same `row_count` rows."""
    epoch, start, stop = _place_of_step(recipe, row_count, step)
    if recipe.data.shuffle:
        return _shuffled(row_count, recipe.train.seed, epoch)[start:stop].tolist()
    return list(range(start, stop))


def batches_to_come(recipe: Recipe, data: Data, step: int = 0) -> Iterator[list]:
    """Yield the batches of training after this step, and of its evaluations.

    These are the rows that a reference or a teacher must see before training goes on.
    """
    size = recipe.train.global_batch
    if recipe.federated:  # its clients draw from all the rows
        yield from in_batches(data.train, size)
    else:
        for later in range(step + 1, total_steps(recipe, len(data.train)) + 1):
            yield rows_of_step(recipe, data, later)
    for rows in (data.eval, data.test):
        yield from in_batches(rows or [], size)


def in_batches(rows: Sequence | Corpus, size: int) -> Iterator[list]:
    """Yield the rows in order, `size` at a time, as an evaluation takes them."""
    for start in range(0, len(rows), size):
        stop = min(start + size, len(rows))
        yield [rows[index] for index in range(start, stop)]


def _place_of_step(recipe: Recipe, row_count: int, step: int) -> tuple[int, int, int]:
    """Return a step's epoch, and where in that epoch its rows start and stop."""
    epoch, step_in_epoch = divmod(step - 1, steps_per_epoch(recipe, row_count))
    start = step_in_epoch * recipe.train.global_batch
    return epoch, start, min(start + recipe.train.global_batch, row_count)


@lru_cache(maxsize=1)
def _shuffled(row_count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, and a resumed run depends on it.
    return np.random.RandomState([seed, epoch]).permutation(row_count)
