"""Reads rows that were tokenized beforehand."""

from itertools import compress

from safetune.data.rows import BadRow, as_list, field, is_blank
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.known_layouts import LOSS_MASKS
from safetune.data.schemas.layouts import Layout
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules


def read_tokens(values: Json, layout: Layout) -> Tokens:
    """Return a row's ids and labels, with its masks applied and its padding taken out."""
    columns = layout.columns
    ids = _read_ids(values, columns["input_ids"])
    if not ids:
        raise BadRow(f"field {columns['input_ids']}: is empty. Fill it in")
    labels = ids
    if "labels" in columns:
        labels = _read_ids(values, columns["labels"], may_ignore=True)
    if len(labels) != len(ids):
        raise BadRow(
            f"field {columns['labels']}: has {len(labels)} labels for {len(ids)} ids. "
            f"Give one for each id, unshifted, and {IGNORE} to ignore it"
        )
    if layout.rules is Rules.FORMAT_1:
        return Tokens(ids, labels)  # It knew no masks.

    for role in LOSS_MASKS:
        if not is_blank(layout.value(values, role)):
            mask = _read_mask(values, columns[role], len(ids))
            labels = [label if flag else IGNORE for label, flag in zip(labels, mask, strict=True)]
    if not is_blank(layout.value(values, "attention_mask")):
        # What is not attended to is padding.
        is_real = _read_mask(values, columns["attention_mask"], len(ids))
        ids = list(compress(ids, is_real))
        labels = list(compress(labels, is_real))
        if not ids:
            raise BadRow(f"field {columns['attention_mask']}: leaves no token. Correct it")
    return Tokens(ids, labels)


def _read_ids(values: Json, column: str, may_ignore: bool = False) -> list[int]:
    items = as_list(field(values, column), column)
    for item in items:
        if type(item) is int and (item >= 0 or (may_ignore and item == IGNORE)):
            continue
        raise BadRow(
            f"field {column}: {str(item)[:40]} is not a token id. Write whole numbers from 0"
        )
    return items


def _read_mask(values: Json, column: str, length: int) -> list:
    flags = as_list(field(values, column), column)
    if len(flags) != length or not all(flag in (0, 1) for flag in flags):
        raise BadRow(f"field {column}: must have a 0 or 1 for each of the {length} ids. Correct it")
    return flags
