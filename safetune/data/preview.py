"""`safetune preview`: prints rows as the model sees them."""

import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from safetune.data.corpus import Corpus, Data
from safetune.data.images.pixels import describe
from safetune.data.sample import IGNORE, Example, Sample
from safetune.recipe.schema import Json

DEFAULT_ROWS = 3
# One token four times or more, as the tokens of an image are.
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]+>|\[\w+\])\1{3,}")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview(
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    rows: int | None,
    as_json: bool,
    label_shift: int = 1,
) -> None:
    """Print the first `rows` training sequences: by default a few, or all of them as JSON.

    The labels of a sequence's first `label_shift` tokens do not count as supervised.
    """
    if rows is None and not as_json:
        rows = DEFAULT_ROWS
    shown = itertools.islice(_training_rows(data), rows)
    if as_json:
        for row in shown:
            print(json.dumps(_row_as_json(row, data.labels)))
        for note in data.notes:
            print(note, file=sys.stderr)
        return

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print("Supervised tokens are between ⟦ and ⟧.\n")
    for row in shown:
        for title, example in _titled_sequences(row, data.labels).items():
            console.print(f"{title}: {_size_of(example, label_shift)}", style="bold")
            if example.source is not None:
                source = Example(example.source, np.full_like(example.source, IGNORE))
                console.print(_marked_text(source, tokenizer))
            console.print(_marked_text(example, tokenizer), end="\n\n")
    for split, corpus in data.splits.items():
        console.print(f"{split}: {_statistics(corpus)}")
    for note in data.notes:
        console.print(note)


def _training_rows(data: Data) -> Iterator[Example | Sample]:
    """Yield the rows of an epoch, or those that the whole run takes from a stream."""
    if data.stream is None:
        for index in range(len(data.train)):
            yield data.train[index]
        return
    for number in range(1, data.stream.batch_count + 1):
        yield from data.stream.batch(number)


def _titled_sequences(row: Example | Sample, labels: Sequence[str]) -> dict[str, Example]:
    if isinstance(row, Example):
        return {row.origin: row}
    if row.targets:
        label = labels[int(row.targets["label"])]
        return {f"{row.origin}, label {label!r}": row.sequences[0]}
    chosen, rejected = row.sequences
    return {f"{row.origin}, chosen": chosen, f"{row.origin}, rejected": rejected}


def _size_of(example: Example, label_shift: int) -> str:
    supervised = np.count_nonzero(example.labels[label_shift:] != IGNORE)
    images = describe(example.image, *getattr(example.media, "images", ()))
    return f"{len(example.input_ids)} tokens, {supervised} supervised{images}"


def _row_as_json(row: Example | Sample, labels: Sequence[str]) -> Json:
    if isinstance(row, Example):
        return _example_as_json(row)
    if row.targets:
        label = labels[int(row.targets["label"])]
        return _example_as_json(row.sequences[0]) | {"label": label}
    chosen, rejected = row.sequences
    return {"chosen": _example_as_json(chosen), "rejected": _example_as_json(rejected)}


def _example_as_json(example: Example) -> Json:
    # For an encoder-decoder model, transformers calls the encoder's ids `input_ids`.
    input_ids = example.input_ids if example.source is None else example.source
    values = {"input_ids": input_ids.tolist(), "labels": example.labels.tolist()}
    if example.position_ids is not None:
        values["position_ids"] = example.position_ids.tolist()
    return values


def _marked_text(example: Example, tokenizer: PreTrainedTokenizerBase) -> Text:
    """Return the decoded sequence, with each run of supervised tokens in brackets."""
    marked = Text()
    ids = example.input_ids.tolist()
    start = 0
    for is_supervised, run in itertools.groupby(example.labels != IGNORE):
        end = start + len(list(run))
        text = _decode_run(tokenizer, ids, start, end)
        # Control characters are shown, not sent to the terminal.
        text = _CONTROL_CHARACTER.sub(lambda match: repr(match[0]).strip("'"), text)
        if is_supervised:
            marked.append(f"⟦{text}⟧", "green")
        else:
            marked.append(_REPEATED_TOKEN.sub(_token_and_count, text), "dim")
        start = end
    return marked


def _decode_run(tokenizer: PreTrainedTokenizerBase, ids: list[int], start: int, end: int) -> str:
    """Decode `ids[start:end]` after the token before it, or SentencePiece would drop its space."""

    def decode(first: int, last: int) -> str:
        return tokenizer.decode(ids[first:last], clean_up_tokenization_spaces=False)

    previous = max(0, start - 1)
    prefix = decode(previous, start)
    text = decode(previous, end)
    if text.startswith(prefix):
        return text.removeprefix(prefix)
    return decode(start, end)


def _token_and_count(run: re.Match[str]) -> str:
    token = run[1]
    return f"{token}×{len(run[0]) // len(token)}"


def _statistics(corpus: Corpus) -> str:
    lengths = corpus.lengths
    first = corpus[0]
    if isinstance(first, Sample) and len(first.sequences) > 1:
        size = f"{len(corpus):,} pairs, each by its longer side"
    else:
        size = f"{len(corpus):,} sequences, {lengths.sum():,} tokens"
    median, p95 = np.percentile(lengths, [50, 95])
    return (
        f"{size}. Length: min {lengths.min():,}, median {median:,.0f}, "
        f"mean {lengths.mean():,.1f}, p95 {p95:,.0f}, max {lengths.max():,}"
    )
