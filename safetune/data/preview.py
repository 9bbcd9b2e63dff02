"""Showing rows as the model sees them."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from safetune.data.corpus import Corpus, Data
from safetune.data.images.pixels import describe
from safetune.data.sample import IGNORE, Example, Sample

DEFAULT_ROWS = 3
REPEATED = re.compile(r"(<[^<>\s]+>|\[\w+\])\1{3,}")  # as the tokens of an image are


def preview(
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    rows: int | None,
    as_json: bool,
    label_shift: int = 1,
) -> None:
    """Prints the first `rows` training sequences: by default a few, or all of them as JSON."""
    count = min(
        len(data.train), (len(data.train) if as_json else DEFAULT_ROWS) if rows is None else rows
    )
    if as_json:
        for index in range(count):
            print(_json_line(data.train[index], data.labels))
        for note in data.notes:
            print(note, file=sys.stderr)
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print("Supervised tokens are between ⟦ and ⟧.\n")
    for index in range(count):
        for side, example in _sides(data.train[index], data.labels):
            supervised = np.count_nonzero(example.labels[label_shift:] != IGNORE)
            shown = getattr(example.media, "images", ())
            size = f"{len(example.input_ids)} tokens, {supervised} supervised{describe(example.image, *shown)}"
            console.print(f"{example.origin}{side}: {size}", style="bold")
            if example.source is not None:
                console.print(
                    _marked(
                        Example(example.source, np.full_like(example.source, IGNORE)), tokenizer
                    )
                )
            console.print(_marked(example, tokenizer), end="\n\n")
    for name, corpus in ("train", data.train), ("eval", data.eval), ("test", data.test):
        if corpus is not None:
            console.print(f"{name}: {_statistics(corpus)}")
    for note in data.notes:
        console.print(note)


def _sides(row: Example | Sample, labels: Sequence[str]) -> Iterable[tuple[str, Example]]:
    if isinstance(row, Example):
        return [("", row)]
    names = (
        [f", label {labels[int(row.targets['label'])]!r}"]
        if row.targets
        else [", chosen", ", rejected"]
    )
    return zip(names, row.sequences, strict=True)


def _json_line(row: Example | Sample, labels: Sequence[str]) -> str:
    def arrays(example: Example) -> dict[str, list[int]]:
        named = {
            "input_ids": example.input_ids,
            "labels": example.labels,
            "position_ids": example.position_ids,
        }
        if example.source is not None:  # as transformers names them
            named |= {"input_ids": example.source}
        return {name: values.tolist() for name, values in named.items() if values is not None}

    if isinstance(row, Example):
        return json.dumps(arrays(row))
    if row.targets:
        return json.dumps(arrays(row.sequences[0]) | {"label": labels[int(row.targets["label"])]})
    return json.dumps(dict(zip(("chosen", "rejected"), map(arrays, row.sequences), strict=True)))


def _marked(example: Example, tokenizer: PreTrainedTokenizerBase) -> Text:
    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    marked, ids, start = Text(), example.input_ids.tolist(), 0
    for supervised, run in itertools.groupby(example.labels != IGNORE):
        end = start + len(list(run))
        # Decoded alone, a run would lose its leading space with SentencePiece.
        before, text = decode(ids[max(0, start - 1) : start]), decode(ids[max(0, start - 1) : end])
        text = text[len(before) :] if text.startswith(before) else decode(ids[start:end])
        # Control characters are shown, not sent to the terminal.
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
        marked.append(
            f"⟦{text}⟧" if supervised else REPEATED.sub(_counted, text),
            "green" if supervised else "dim",
        )
        start = end
    return marked


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}×{len(run[0]) // len(run[1])}"


def _statistics(corpus: Corpus) -> str:
    lengths = corpus.lengths
    median, high = np.percentile(lengths, [50, 95])
    spread = (
        f"min {lengths.min():,}, median {median:,.0f}, mean {lengths.mean():,.1f}, p95 {high:,.0f}"
    )
    is_pair = isinstance(first := corpus[0], Sample) and len(first.sequences) > 1
    size = "pairs, each by its longer side" if is_pair else f"sequences, {lengths.sum():,} tokens"
    return f"{len(corpus):,} {size}. Length: {spread}, max {lengths.max():,}"
