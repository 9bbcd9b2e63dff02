"""What training sees of a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from safetune.data.images.media import Media
from safetune.errors import UserError

IGNORE = -100
Tokens = tuple[list[int], list[int]]  # ids and their labels


@dataclass(frozen=True)
class Example:
    """One sequence. Each array has a value per token."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted: the token itself where it is supervised, else IGNORE
    position_ids: np.ndarray | None = None  # only in a pack, where they restart at 0 with each row
    image: Image.Image | None = None
    extras: Mapping[str, np.ndarray] = field(
        default_factory=dict
    )  # more fields, which reach the loss by name
    origin: str = ""  # for messages: `train.csv line 12`
    media: Media | None = (
        None  # a vision-language model's images, whose tokens are among `input_ids`
    )
    source: np.ndarray | None = None  # the ids that an encoder-decoder model's encoder reads

    @property
    def source_length(self) -> int:
        return 0 if self.source is None else len(self.source)


@dataclass(frozen=True)
class Sample:
    """What is never split across ranks or micro-batches: one sequence, or several, such as a chosen and a rejected."""

    sequences: Sequence[Example]
    targets: Mapping[str, float] = field(default_factory=dict)  # of the whole, such as a reward

    @property
    def total_tokens(self) -> int:
        return sum(len(sequence.input_ids) + sequence.source_length for sequence in self.sequences)

    @property
    def padded_tokens(self) -> int:
        return len(self.sequences) * max(
            max(len(each.input_ids), each.source_length) for each in self.sequences
        )

    @property
    def has_media(self) -> bool:
        return any(sequence.media for sequence in self.sequences)

    @property
    def origin(self) -> str:
        return self.sequences[0].origin

    @property
    def supervised_tokens(self) -> int:
        return sum(int((sequence.labels != IGNORE).sum()) for sequence in self.sequences)

    def filler(self, blank: Example | None = None) -> "Sample":
        """One of the same make with short sequences and no label, for a rank that has nothing to do."""
        least = blank or Example(np.ones(2, np.int64), np.full(2, IGNORE))

        def short(sequence: Example) -> Example:
            extras = {
                name: np.zeros(len(least.labels), values.dtype)
                for name, values in sequence.extras.items()
            }
            return replace(least, extras=extras)

        return Sample(list(map(short, self.sequences)), self.targets)


def end_to_end(examples: Sequence[Example]) -> Example:
    """One pack of them all."""
    own = (
        np.arange(len(each.input_ids)) if each.position_ids is None else each.position_ids
        for each in examples
    )
    positions = np.concatenate(list(own))
    labels = np.concatenate([np.append(IGNORE, each.labels[1:]) for each in examples])
    extras = {
        name: np.concatenate([each.extras[name] for each in examples])
        for name in examples[0].extras
    }
    return Example(
        np.concatenate([each.input_ids for each in examples]), labels, positions, extras=extras
    )


SampleLike = Sample | Example | Mapping[str, Sequence[float]]


def as_sample(row: SampleLike, packing: bool, label_shift: int) -> Sample:
    """Without the labels of the first `label_shift` tokens, which follow nothing and so are never predicted."""
    sample = (
        row
        if isinstance(row, Sample)
        else Sample([row if isinstance(row, Example) else _example(row, packing)])
    )
    predicted = (
        np.where(np.arange(len(each.labels)) < label_shift, IGNORE, each.labels)
        for each in sample.sequences
    )
    sequences = [
        replace(each, labels=labels)
        for each, labels in zip(sample.sequences, predicted, strict=True)
    ]
    return Sample(sequences, sample.targets)


def _example(row: Mapping[str, Sequence[float]], packing: bool) -> Example:
    """A row from a user's own loop."""
    columns = {name: np.asarray(values) for name, values in row.items()}
    ids = columns.pop("input_ids", np.zeros(0)).astype(np.int64)
    if not len(ids) or any(values.shape != ids.shape for values in columns.values()):
        raise UserError(
            "A row needs input_ids, and one value per token in each of its other entries."
        )
    if "attention_mask" in columns and not columns.pop("attention_mask").all():
        raise UserError("Give rows without padding: the step pads them itself.")
    labels, positions = (
        columns.pop("labels", ids).astype(np.int64),
        columns.pop("position_ids", None),
    )
    if positions is None or np.array_equal(positions, np.arange(len(ids))):
        return Example(ids, labels, extras=columns)
    if not packing or positions[0] or ((np.diff(positions) != 1) & (positions[1:] != 0)).any():
        raise UserError(
            "position_ids mark a pack: they count from 0 in each row, and need data.packing=true."
        )
    return Example(
        ids, np.where(positions == 0, IGNORE, labels), positions.astype(np.int64), extras=columns
    )
