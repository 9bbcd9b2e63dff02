"""Rows of token ids that tell their file and their number, to follow the order of a run."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from safetune.data.batches import rows_of_step, total_steps
from safetune.data.encode.encoder import Encoder
from safetune.data.load import DataRequest, load_data
from safetune.recipe.schema import Recipe

BASE = 40  # a row's number is spelt in three such digits
MAX_LENGTH = 40


def numbered_rows(letter, count, first=0, padding=0):
    """Return rows of 5 to 8 tokens, which `names_in` calls `a0`, `a1` and so on."""
    rows = []
    for number in range(first, first + count):
        digits = [number // BASE**2, number // BASE % BASE, number % BASE]
        rest = [7] * (1 + number % 4 + padding)
        rows.append({"input_ids": [ord(letter) - ord("a") + 3, *digits, *rest]})
    return rows


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_source(path, count, first=0, padding=0):
    """Write rows that are named after the file's first letter, and return its path."""
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(as_lines(numbered_rows(path.name[0], count, first, padding)))
    return str(path)


def names_in(batches):
    """Return the name of each row in the batches, in order, whether or not they are packed."""
    names = []
    for batch in batches:
        for example in batch:
            assert len(example.input_ids) <= MAX_LENGTH
            starts = [0]
            if example.position_ids is not None:
                starts = np.flatnonzero(example.position_ids == 0)
            for start in starts:
                letter, high, middle, low = example.input_ids[start : start + 4]
                names.append(f"{chr(ord('a') + letter - 3)}{(high * BASE + middle) * BASE + low}")
    return names


@cache
def _tokenizer():
    vocabulary = {f"t{number}": number for number in range(BASE)}
    backend = Tokenizer(models.WordLevel(vocabulary, "t0"))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="t1")


def load(train, steps=None, epochs=1, objective=None, encoder=Encoder, **data):
    """Return a recipe with batches of 16, and its data."""
    recipe = Recipe.model_validate(
        {
            "objective": objective or {},
            "model": {"path": "unused"},
            "data": {"train": train, "max_length": MAX_LENGTH, **data},
            "train": {"steps": steps, "epochs": epochs},
        }
    )
    return recipe, load_data(DataRequest(recipe, _tokenizer(), BASE, encoder=encoder))


def run_of(recipe, data, after=0):
    """Return the global batches of the steps after this one."""
    steps = range(after + 1, total_steps(recipe, len(data.train)) + 1)
    return [rows_of_step(recipe, data, step) for step in steps]
