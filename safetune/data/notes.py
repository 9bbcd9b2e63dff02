"""What `preview` and a run's start say about the training rows: labels, packs and sources."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from safetune.data.batches import steps_per_epoch, total_steps
from safetune.data.corpus import Corpus
from safetune.data.sources import source_names
from safetune.errors import UserError, counted
from safetune.recipe.schema import Recipe

LABELS_IN_A_NOTE = 20


def note_on_packs(row_count: int, packs: Corpus, capacity: int) -> str:
    """Return how many packs of up to `capacity` tokens the rows fill, and how well."""
    waste = 1 - packs.lengths.sum() / (len(packs) * capacity)
    return (
        f"data.train: packing puts {row_count:,} rows in {len(packs):,} packs of up to "
        f"{capacity} tokens, and wastes {waste:.1%}."
    )


def note_on_labels(train: Corpus, labels: Sequence[str]) -> str:
    """Return how many rows have each label, or raise `UserError` if there is only one."""
    if len(labels) < 2:
        raise UserError(
            f"data.train: every row has the label {labels[0][:40]}, and a classifier needs two or "
            "more."
        )
    counts = list(zip_longest(labels, train.label_counts(), fillvalue=0))
    listed = ", ".join(f"{name!s:.40} {count:,}" for name, count in counts[:LABELS_IN_A_NOTE])
    if len(counts) > LABELS_IN_A_NOTE:
        listed += f" and {len(counts) - LABELS_IN_A_NOTE:,} more"
    return f"data.train: rows by label: {listed}."


def notes_on_sources(recipe: Recipe, rows: Corpus, epoch_items: int) -> list[str]:
    """Return a line for each source: its size, its part of the run, and how often it is repeated.

    `rows` are the training rows before packing, each as often as its weight says. An epoch has
    `epoch_items` rows or packs.
    """
    names = source_names(recipe.data.train)
    if len(names) < 2 or recipe.federated:
        return []
    sources = rows.sources()
    shares = recipe.data.shares
    if not shares:
        shares = (np.bincount(sources, minlength=len(names)) / len(sources)).tolist()
    rows_of_run = _epochs_of_run(recipe, epoch_items) * len(sources)

    notes = []
    for source, (name, share) in enumerate(zip(names, shares, strict=True)):
        row_count, tokens = rows.distinct_size(sources == source)
        note = f"data.train: {name} has {counted(row_count, 'row')} and {counted(tokens, 'token')}."
        if row_count:
            repeats = share * rows_of_run / row_count
            note += (
                f" It gives {share:.1%} of the run's rows, so each is seen {repeats:,.2f} times."
            )
        notes.append(note)
    return notes


def notes_on_stream(recipe: Recipe, first_rows: Corpus) -> list[str]:
    """Return the same for streamed sources, of which only the `first_rows` have been read."""
    notes = [
        "data.train is streamed. The checks and figures above are of its first rows, and any "
        "held-out part is drawn from those."
    ]
    names = source_names(recipe.data.train)
    sources = first_rows.sources()
    for source, share in enumerate(recipe.data.shares):
        mean_length = first_rows.row_lengths[sources == source].mean()
        notes.append(
            f"data.train: {names[source]} gives {share:.1%} of the run's rows. Its first ones have "
            f"{mean_length:,.0f} tokens on average."
        )
    return notes


def _epochs_of_run(recipe: Recipe, epoch_items: int) -> float:
    steps = total_steps(recipe, epoch_items)
    whole_epochs, more_steps = divmod(steps, steps_per_epoch(recipe, epoch_items))
    return whole_epochs + more_steps * recipe.train.global_batch / epoch_items
