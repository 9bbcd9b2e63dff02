"""Puts the tokens that the processor makes of a chat's images among those of its text, whose labels are known."""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from safetune.data.images.media import Media, StoredMedia
from safetune.data.images.pixels import within
from safetune.data.images.processor import Processor
from safetune.data.images.rows import RowImages
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Tokens
from safetune.errors import first_line
from safetune.recipe.versions import Rules

MOST_THREADS = 8
BOXES_IN_PIXELS = {"qwen2_5_vl"}  # other families count in thousandths of the image
ROUNDING = 28  # pixels, to a multiple of which that family's processor rounds each side
_BOX_OR_POINT = re.compile(r"""(?:bbox|point)_2d["']?\s*:\s*\[([\d.,\s]+)\]""")
MARGIN = 2  # tokens beside a placeholder, which may merge with the white space that the processor writes there


@dataclass(frozen=True)
class Shown:
    """A sequence's images, before they are read."""

    row: RowImages
    numbers: Sequence[int]


@dataclass(frozen=True)
class Expanded:
    ids: list[int]
    labels: list[int]
    texts: list[
        tuple[int, int, int]
    ]  # each stretch of text: its start, its end, and how many images come before it
    pieces: list[str]  # the text, split before each placeholder
    references: list[bytes]
    hashes: list[bytes]

    def truncated(self, limit: int) -> "Expanded":
        """An image that would be cut goes whole."""
        _, end, count = next((text for text in reversed(self.texts) if text[0] < limit), (0, 0, 0))
        size = min(end, limit)
        kept = self.pieces[: count + 1], self.references[:count], self.hashes[:count]
        return Expanded(self.ids[:size], self.labels[:size], self.texts, *kept)

    def stored(self) -> StoredMedia:
        return StoredMedia(
            "".join(self.pieces), self.references, hashlib.sha256(b"".join(self.hashes)).hexdigest()
        )


def expand(
    processor: Processor, shown: Shown, text: str, ids: list[int], labels: list[int]
) -> Expanded:
    """It reads and processes the images as training will, so that none can fail then."""
    placeholder, data = processor.placeholder, processor.recipe.data
    first, *rest = text.split(placeholder)
    places = np.flatnonzero(
        np.array(ids) == processor.own.tokenizer.convert_tokens_to_ids(placeholder)
    ).tolist()
    if not len(rest) == len(places) == len(shown.numbers):
        counts = f"has {len(shown.numbers)} image(s), and {len(places)} of the token {placeholder} once it is laid out"
        raise BadRow(
            f"{counts}. Remove that token from its text, or give data.template a file that writes each image"
        )
    plain = Expanded(ids, labels, [(0, len(ids), 0)], [text], [], [])
    if not places:
        return plain
    read = [shown.row.read(number, data.fetch_urls) for number in shown.numbers]
    references = [reference for reference, _, _ in read]
    hashes = [digest for _, digest, _ in read]
    images = [within(image, data.max_pixels) for _, _, image in read]
    try:
        processed = processor([Media(text, images)])
    except Exception as error:  # such as for an image that is too narrow
        sizes = ", ".join(f"{image.width}×{image.height}" for image in images)
        raise BadRow(
            f"the model's processor fails on its images of {sizes} ({first_line(error)}). Replace them"
        ) from None
    if processor.config.model_type in BOXES_IN_PIXELS and shown.row.rules is Rules.CURRENT:
        _, height, width = (
            processed["image_grid_thw"].max(axis=0) * processor.own.image_processor.patch_size
        )
        _refuse_boxes_outside(text, width, height)
    whole = processed["input_ids"][0]
    new_labels, texts = _aligned(ids, labels, places, whole)
    pieces = [first, *(placeholder + piece for piece in rest)]
    return replace(
        plain,
        ids=whole.tolist(),
        labels=new_labels,
        texts=texts,
        pieces=pieces,
        references=references,
        hashes=hashes,
    )


def _refuse_boxes_outside(text: str, width: int, height: int) -> None:
    for match in _BOX_OR_POINT.finditer(text):
        numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", match[1])]
        if (
            max(numbers[::2], default=0) > width + ROUNDING
            or max(numbers[1::2], default=0) > height + ROUNDING
        ):
            raise BadRow(
                f"has the box or point [{match[1]}], and the model sees its image at {width}×{height}. This family "
                "counts in the pixels of the scaled image. Scale the numbers to that, or raise data.max_pixels"
            )


def expand_rows(
    processor: Processor, rows: Sequence[Sequence[tuple[Shown | None, str, Tokens]]]
) -> list[list[Expanded] | BadRow]:
    """For each row its sides, or why it cannot be used. Decoding and resizing leave Python's lock, so threads help."""

    def of_row(sides: Sequence[tuple[Shown | None, str, Tokens]]) -> list[Expanded] | BadRow:
        try:
            return [
                expand(processor, shown, text, *tokens) for shown, text, tokens in sides if shown
            ]
        except BadRow as problem:
            return problem

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        return list(threads.map(of_row, rows))


def _aligned(
    ids: list[int], labels: list[int], places: list[int], whole: np.ndarray
) -> tuple[list[int], list[tuple[int, int, int]]]:
    """Finds the text between the placeholders in the processor's ids."""
    new_labels, texts, at = [IGNORE] * len(whole), [], 0
    for count, (before, after) in enumerate(pairwise([-1, *places, len(ids)])):
        supervised = [place for place in range(before + 1, after) if labels[place] != IGNORE]
        start = min([before + 1 + MARGIN * bool(count), *supervised[:1]])
        stop = max([after - MARGIN * (after < len(ids)), *(place + 1 for place in supervised[-1:])])
        if not supervised:  # nothing to label, and no reason to end a row here
            continue
        windows = np.lib.stride_tricks.sliding_window_view(
            whole[at:], min(stop - start, len(whole) - at)
        )
        starts = np.flatnonzero(windows[:, 0] == ids[start])
        found = next(
            (at + int(place) for place in starts if windows[place].tolist() == ids[start:stop]),
            None,
        )
        if found is None:
            raise BadRow(
                "the model's processor rewrites its text, so the answers cannot be found in it. Correct the row"
            )
        at = found + stop - start
        new_labels[found:at] = labels[start:stop]
        texts.append((found, at, count))
    return new_labels, texts
