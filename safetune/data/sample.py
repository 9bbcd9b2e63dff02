"""What training sees of a row: `Example` is one sequence, and `Sample` is one or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from safetune.data.images.media import Media
from safetune.errors import UserError

IGNORE = -100  # the label of a token that is not supervised


class Tokens(NamedTuple):
    """A sequence as an encoder gives it, before it is stored."""

    ids: list[int]
    labels: list[int]  # unshifted: the id itself where it is supervised, and IGNORE elsewhere


@dataclass(frozen=True)
class PromptRow:
    """What a reward is told of the row that a prompt came from."""

    place: int  # among the rows of its files, from 0
    prompt: str | list[dict[str, Any]]  # text or messages, as the row gave it
    # All its other columns. The row's right answer, if it has one, is also under `completion`.
    columns: dict[str, Any]


@dataclass(frozen=True)
class Example:
    """One sequence. Every array but `source` has the shape [tokens]."""

    input_ids: np.ndarray
    # Unshifted: the token itself where it is supervised, and IGNORE elsewhere.
    labels: np.ndarray
    # Only a pack has these. They restart at 0 with each of its rows.
    position_ids: np.ndarray | None = None
    # The image of a captioning model, which its encoder reads.
    image: Image.Image | None = None
    # More values for each token, which reach the loss by name.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Where it came from, for messages: `train.csv line 12`.
    origin: str = ""
    # The images of a vision-language model, whose tokens are among `input_ids`.
    media: Media | None = None
    # The ids that the encoder of an encoder-decoder model reads, of shape [source tokens].
    source: np.ndarray | None = None
    # Only a prompt whose answers are sampled has this.
    prompt_row: PromptRow | None = None

    @property
    def source_length(self) -> int:
        """The number of tokens that the encoder reads, which is 0 for a decoder-only model."""
        return 0 if self.source is None else len(self.source)


@dataclass(frozen=True)
class Sample:
    """The sequences that one term of a loss needs together, such as a chosen and a rejected answer.

    A sample is never split across ranks or micro-batches.
    """

    sequences: Sequence[Example]
    # Values that belong to the whole sample, such as a reward or a class.
    targets: Mapping[str, float] = field(default_factory=dict)

    @property
    def total_tokens(self) -> int:
        """The number of tokens in all sequences and their sources."""
        return sum(len(sequence.input_ids) + sequence.source_length for sequence in self.sequences)

    @property
    def padded_tokens(self) -> int:
        """The number of tokens once every sequence is padded to the longest sequence or source."""
        lengths = [
            max(len(sequence.input_ids), sequence.source_length) for sequence in self.sequences
        ]
        return len(self.sequences) * max(lengths)

    @property
    def has_media(self) -> bool:
        """Whether a sequence has images for a vision-language model."""
        return any(sequence.media for sequence in self.sequences)

    @property
    def origin(self) -> str:
        """Where the sample came from, for messages."""
        return self.sequences[0].origin

    @property
    def supervised_tokens(self) -> int:
        """The number of tokens that have a label."""
        return sum(int((sequence.labels != IGNORE).sum()) for sequence in self.sequences)

    def filler(self, blank: Example | None = None) -> "Sample":
        """Return a sample for a rank that has nothing to do, but must stay in step with the others.

        It has the same number of sequences, extras and targets as this one. Each sequence is
        `blank`, by default two tokens with no label.
        """
        if blank is None:
            blank = Example(np.ones(2, np.int64), np.full(2, IGNORE))
        sequences = []
        for sequence in self.sequences:
            extras = {
                name: np.zeros(len(blank.labels), values.dtype)
                for name, values in sequence.extras.items()
            }
            sequences.append(replace(blank, extras=extras))
        return Sample(sequences, self.targets)


SampleLike = Sample | Example | Mapping[str, Sequence[float]]


def pack_examples(examples: Sequence[Example]) -> Example:
    """Return one pack that holds all the examples, each of which may be a pack already."""
    positions = []
    labels = []
    for example in examples:
        if example.position_ids is None:
            positions.append(np.arange(len(example.input_ids)))
        else:
            positions.append(example.position_ids)
        # The example before must not be asked to predict this one's first token.
        labels.append(np.append(IGNORE, example.labels[1:]))
    extras = {}
    for name in examples[0].extras:
        extras[name] = np.concatenate([example.extras[name] for example in examples])
    return Example(
        input_ids=np.concatenate([example.input_ids for example in examples]),
        labels=np.concatenate(labels),
        position_ids=np.concatenate(positions),
        extras=extras,
    )


def as_sample(row: SampleLike, packing: bool, label_shift: int) -> Sample:
    """Return any kind of row as a sample. A mapping may hold a pack only with `packing`.

    The first `label_shift` tokens lose their labels: they follow nothing, so are never predicted.
    """
    if isinstance(row, Sample):
        sample = row
    elif isinstance(row, Example):
        sample = Sample([row])
    else:
        sample = Sample([_example_from_mapping(row, packing)])
    sequences = []
    for sequence in sample.sequences:
        is_unpredicted = np.arange(len(sequence.labels)) < label_shift
        labels = np.where(is_unpredicted, IGNORE, sequence.labels)
        sequences.append(replace(sequence, labels=labels))
    return Sample(sequences, sample.targets)


def _example_from_mapping(row: Mapping[str, Sequence[float]], packing: bool) -> Example:
    """Check a row from a user's own loop. The entries that we do not know become extras."""
    columns = {name: np.asarray(values) for name, values in row.items()}
    ids = columns.pop("input_ids", np.zeros(0)).astype(np.int64)
    if len(ids) == 0 or any(values.shape != ids.shape for values in columns.values()):
        raise UserError(
            "A row needs input_ids, and one value per token in each of its other entries."
        )
    attention_mask = columns.pop("attention_mask", None)
    if attention_mask is not None and not attention_mask.all():
        raise UserError("Give rows without padding: the step pads them itself.")
    labels = columns.pop("labels", ids).astype(np.int64)
    positions = columns.pop("position_ids", None)
    if positions is None or np.array_equal(positions, np.arange(len(ids))):
        return Example(ids, labels, extras=columns)

    starts_a_row = positions == 0
    counts_on = np.diff(positions) == 1
    is_a_pack = starts_a_row[0] and (counts_on | starts_a_row[1:]).all()
    if not (packing and is_a_pack):
        raise UserError(
            "position_ids mark a pack: they count from 0 in each row, and need data.packing=true."
        )
    labels = np.where(starts_a_row, IGNORE, labels)
    return Example(ids, labels, positions.astype(np.int64), extras=columns)
