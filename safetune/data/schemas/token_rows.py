"""Rows that were tokenized beforehand."""

from itertools import compress

from safetune.data.rows import BadRow, as_list, field, is_blank
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.layouts import LOSS_MASKS
from safetune.recipe.schema import Json


def read_tokens(values: Json, columns: dict[str, str], masked: bool) -> Tokens:
    def whole_numbers(column: str, also: int | None = None) -> list[int]:
        items = as_list(field(values, column), column)
        for item in items:
            if type(item) is not int or (item < 0 and item != also):
                raise BadRow(
                    f"field {column}: {str(item)[:40]} is not a token id. Write whole numbers from 0"
                )
        return items

    def given(role: str) -> bool:
        return role in columns and (role == "labels" or not is_blank(field(values, columns[role])))

    def mask(role: str) -> list:
        flags = as_list(field(values, columns[role]), columns[role])
        if len(flags) != len(ids) or not all(flag in (0, 1) for flag in flags):
            raise BadRow(
                f"field {columns[role]}: must have a 0 or 1 for each of the {len(ids)} ids. Correct it"
            )
        return flags

    ids = whole_numbers(columns["input_ids"])
    if not ids:
        raise BadRow(f"field {columns['input_ids']}: is empty. Fill it in")
    labels = whole_numbers(columns["labels"], also=IGNORE) if given("labels") else ids
    if len(labels) != len(ids):
        cure = f"Give one for each id, unshifted, and {IGNORE} to ignore it"
        raise BadRow(
            f"field {columns['labels']}: has {len(labels)} labels for {len(ids)} ids. {cure}"
        )
    for role in filter(given, LOSS_MASKS if masked else ()):
        labels = [label if flag else IGNORE for label, flag in zip(labels, mask(role), strict=True)]
    if masked and given("attention_mask"):  # what is not attended to is padding
        real = mask("attention_mask")
        ids, labels = list(compress(ids, real)), list(compress(labels, real))
        if not ids:
            raise BadRow(f"field {columns['attention_mask']}: leaves no token. Correct it")
    return ids, labels
