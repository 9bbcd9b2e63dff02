"""Expands the placeholders of a chat's images into the tokens that the processor makes of them.

The chat is first tokenized and labelled as text, with one placeholder for each image. The
processor's ids then replace those, and the labels are carried over.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from safetune.data.images.media import Media, StoredMedia
from safetune.data.images.pixels import CheckedImage, scaled_down
from safetune.data.images.processor import Arrays, Processor, image_token_id
from safetune.data.images.rows import RowImages
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Tokens
from safetune.errors import first_line
from safetune.recipe.versions import Rules

MOST_THREADS = 8
# So many tokens beside a placeholder may merge with white space that the processor writes there.
MARGIN_TOKENS = 2

# These families give boxes in pixels of the scaled image. Others count in thousandths of it.
BOXES_IN_PIXELS = {"qwen2_5_vl"}
BOX_TOLERANCE = 28  # pixels, to a multiple of which their processor rounds each side
_BOX_OR_POINT = re.compile(r"""(?:bbox|point)_2d["']?\s*:\s*\[([\d.,\s]+)\]""")


@dataclass(frozen=True)
class SequenceImages:
    """Which of a row's images one of its sequences has, in order. They are not read yet."""

    row: RowImages
    numbers: Sequence[int]


@dataclass(frozen=True)
class UnexpandedSequence:
    """A chat that is tokenized as text, with one placeholder for each image."""

    text: str
    tokens: Tokens
    images: SequenceImages
    is_scored: bool  # a head scores it, so the model writes none of it


@dataclass(frozen=True)
class Stretch:
    """Tokens of text in an expanded sequence, within which that may be truncated."""

    start: int
    end: int
    images_before: int


@dataclass(frozen=True)
class ExpandedSequence:
    """A chat with the processor's tokens for its images, and what the store keeps of those."""

    tokens: Tokens
    stretches: list[Stretch]
    texts: list[str]  # the chat's text, split before each placeholder
    references: list[bytes] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    def truncated(self, limit: int) -> "ExpandedSequence":
        """Returns its beginning. An image that would be cut goes whole, with all that follows."""
        last = Stretch(start=0, end=0, images_before=0)
        for stretch in self.stretches:
            if stretch.start < limit:
                last = stretch
        length = min(last.end, limit)
        return replace(
            self,
            tokens=Tokens(self.tokens.ids[:length], self.tokens.labels[:length]),
            texts=self.texts[: last.images_before + 1],
            references=self.references[: last.images_before],
            digests=self.digests[: last.images_before],
        )

    def stored(self) -> StoredMedia:
        """Returns what the store keeps, to give the processor again in training."""
        digest = hashlib.sha256(b"".join(self.digests)).hexdigest()
        return StoredMedia("".join(self.texts), self.references, digest)


def expand_samples(
    processor: Processor, samples: Sequence[Sequence[UnexpandedSequence]]
) -> list[list[ExpandedSequence] | BadRow]:
    """Returns for each sample its expanded sequences, or the reason why it cannot be used."""

    def expand_sample(sequences: Sequence[UnexpandedSequence]) -> list[ExpandedSequence] | BadRow:
        try:
            return [expand(processor, sequence) for sequence in sequences]
        except BadRow as problem:
            return problem

    # Decoding and resizing release Python's lock, so threads help.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        return list(threads.map(expand_sample, samples))


def expand(processor: Processor, sequence: UnexpandedSequence) -> ExpandedSequence:
    """Reads and processes a sequence's images as training will, so that none can fail then."""
    row = sequence.images.row
    places = _placeholder_positions(processor, sequence)
    if not places:
        everything = Stretch(start=0, end=len(sequence.tokens.ids), images_before=0)
        return ExpandedSequence(sequence.tokens, [everything], [sequence.text])

    fetch = processor.recipe.data.fetch_urls
    images = [row.read(number, fetch) for number in sequence.images.numbers]
    inputs = _process(processor, sequence.text, images)
    if processor.config.model_type in BOXES_IN_PIXELS and row.rules is Rules.CURRENT:
        _refuse_boxes_outside(processor, sequence.text, inputs)

    ids = inputs["input_ids"][0]
    if sequence.is_scored:
        # Every token counts for the score. Without one of its images a row would say another
        # thing than its label is for, so it may be cut only after the last.
        labels = ids.tolist()
        stretches = [Stretch(last_image_token(processor, ids), len(ids), len(images))]
    else:
        labels, stretches = _carry_labels_over(sequence.tokens, places, ids, row.rules)

    first_text, *later_texts = sequence.text.split(processor.placeholder)
    return ExpandedSequence(
        Tokens(ids.tolist(), labels),
        stretches,
        texts=[first_text, *(processor.placeholder + text for text in later_texts)],
        references=[image.reference for image in images],
        digests=[image.digest for image in images],
    )


def last_image_token(processor: Processor, ids: np.ndarray) -> int:
    """Returns the position of the last token of the last image among the processor's ids."""
    return int(np.flatnonzero(ids == image_token_id(processor.config))[-1])


def _placeholder_positions(processor: Processor, sequence: UnexpandedSequence) -> list[int]:
    placeholder = processor.placeholder
    placeholder_id = processor.wrapped.tokenizer.convert_tokens_to_ids(placeholder)
    ids = sequence.tokens.ids
    places = [position for position, token in enumerate(ids) if token == placeholder_id]
    image_count = len(sequence.images.numbers)
    if len(places) != image_count or sequence.text.count(placeholder) != image_count:
        raise BadRow(
            f"has {image_count} image(s), and {len(places)} of the token {placeholder} once it is "
            "laid out. Remove that token from its text, or give data.template a file that writes "
            "each image"
        )
    return places


def _process(processor: Processor, text: str, images: list[CheckedImage]) -> Arrays:
    scaled = [scaled_down(image.pixels, processor.recipe.data.max_pixels) for image in images]
    try:
        return processor([Media(text, scaled)])
    except Exception as error:  # such as for an image that is too narrow
        sizes = ", ".join(f"{image.width}×{image.height}" for image in scaled)
        raise BadRow(
            f"the model's processor fails on its images of {sizes} ({first_line(error)}). "
            "Replace them"
        ) from None


def _refuse_boxes_outside(processor: Processor, text: str, inputs: Arrays) -> None:
    """Raises BadRow if a box or a point in the text lies outside the scaled images."""
    largest_grid = inputs["image_grid_thw"].max(axis=0)  # [frames, rows, columns] of patches
    _, height, width = largest_grid * processor.wrapped.image_processor.patch_size
    for match in _BOX_OR_POINT.finditer(text):
        numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", match[1])]
        rightmost = max(numbers[::2], default=0)
        lowest = max(numbers[1::2], default=0)
        if rightmost > width + BOX_TOLERANCE or lowest > height + BOX_TOLERANCE:
            raise BadRow(
                f"has the box or point [{match[1]}], and the model sees its image at "
                f"{width}×{height}. This family counts in the pixels of the scaled image. "
                "Scale the numbers to that, or raise data.max_pixels"
            )


def _carry_labels_over(
    tokens: Tokens, places: list[int], expanded_ids: np.ndarray, rules: Rules
) -> tuple[list[int], list[Stretch]]:
    """Finds the text between the placeholders at `places` among the processor's ids.

    Returns a label for each of those ids, and the stretches of text that have supervised tokens.
    There is no reason to end a truncated row in any other.
    """
    ids, labels = tokens
    expanded_labels = [IGNORE] * len(expanded_ids)
    stretches = []
    cursor = 0
    for images_before, (before, after) in enumerate(pairwise([-1, *places, len(ids)])):
        start = before + 1
        end = after
        supervised = [position for position in range(start, end) if labels[position] != IGNORE]
        if images_before > 0:
            start += MARGIN_TOKENS
        if images_before < len(places):
            end -= MARGIN_TOKENS

        if not supervised:
            # Pass over it, since a later turn may repeat this one word for word.
            if start < end and rules is Rules.CURRENT:
                position = _find(ids[start:end], expanded_ids, cursor)
                if position is not None:
                    cursor = position + end - start
            continue

        start = min(start, supervised[0])
        end = max(end, supervised[-1] + 1)
        position = _find(ids[start:end], expanded_ids, cursor)
        if position is None:
            raise BadRow(
                "the model's processor rewrites its text, so the answers cannot be found in it. "
                "Correct the row"
            )
        cursor = position + end - start
        expanded_labels[position:cursor] = labels[start:end]
        stretches.append(Stretch(position, cursor, images_before))
    return expanded_labels, stretches


def _find(wanted: list[int], ids: np.ndarray, first: int) -> int | None:
    """Returns the earliest position from `first` on at which the wanted tokens stand."""
    for position in first + np.flatnonzero(ids[first:] == wanted[0]):
        if np.array_equal(ids[position : position + len(wanted)], wanted):
            return int(position)
    return None
