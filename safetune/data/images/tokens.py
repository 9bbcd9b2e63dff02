"""Puts the tokens that the processor makes of a chat's images among those of its text, whose labels are known."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from PIL import Image

from safetune.data.chat.turns import ChatText, TurnFinder
from safetune.data.images.media import Media, StoredMedia
from safetune.data.images.pixels import read_image, within
from safetune.data.images.processor import Processor
from safetune.data.images.rows import RowImages, take_images
from safetune.data.rows import BadRow, plain_name
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.layouts import Layout, placeholders
from safetune.data.schemas.messages import IMAGE_PLACE, Chat
from safetune.errors import first_line
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json

MOST_THREADS = 8
MARGIN = 2  # tokens beside a placeholder, which may merge with the white space that the processor writes there


@dataclass(frozen=True)
class Shown:
    """A sequence's images, before they are read."""

    row: RowImages
    numbers: Sequence[int]
    table: str

    def read(self, number: int, data: DataSection) -> tuple[bytes, bytes, Image.Image]:
        column = self.row.names.get(number, self.row.column)
        reference, digest, image = read_image(self.row.sources[number], column, self.table, data.fetch_urls)
        return reference, digest, within(image, data.max_pixels)


class ImagePlacer:
    """Takes a row's images out before its text is read, and puts their places back once it is a chat."""

    def __init__(self, processor: Processor, data: DataSection) -> None:
        self.processor, self.most, self.ignore = processor, data.max_images, set(map(plain_name, data.ignore))
        self.slots = placeholders(data.prompt_template or "")

    def begin_row(self, values: Json, layout: Layout, table: str) -> Json:
        self.table = table
        values, self.row = take_images(values, layout, self.ignore, self.slots)
        return values

    def find_turns(self, chat: Chat, turns: TurnFinder) -> tuple[list[tuple[ChatText, Shown]], set[str]]:
        chat, numbers = self.row.placed(chat)
        if self.most is not None and len(numbers) > self.most:
            raise BadRow(f"has {len(numbers)} images, and data.max_images is {self.most}. Raise that")
        counts = [0, *accumulate(message["content"].count(IMAGE_PLACE) for message in chat.messages)]
        samples, events = turns.find(replace(chat, messages=self.processor.readable(turns.template, chat.messages)))
        return [(each, Shown(self.row, numbers[: counts[each.messages]], self.table)) for each in samples], events


@dataclass(frozen=True)
class Expanded:
    ids: list[int]
    labels: list[int]
    texts: list[tuple[int, int, int]]  # each stretch of text: its start, its end, and how many images come before it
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
        return StoredMedia("".join(self.pieces), self.references, hashlib.sha256(b"".join(self.hashes)).hexdigest())


def expand(processor: Processor, shown: Shown, text: str, ids: list[int], labels: list[int]) -> Expanded:
    """It reads and processes the images as training will, so that none can fail then."""
    placeholder, data = processor.placeholder, processor.recipe.data
    first, *rest = text.split(placeholder)
    places = np.flatnonzero(np.array(ids) == processor.own.tokenizer.convert_tokens_to_ids(placeholder)).tolist()
    if not len(rest) == len(places) == len(shown.numbers):
        counts = f"has {len(shown.numbers)} image(s), and {len(places)} of the token {placeholder} once it is laid out"
        raise BadRow(f"{counts}. Remove that token from its text, or give data.template a file that writes each image")
    plain = Expanded(ids, labels, [(0, len(ids), 0)], [text], [], [])
    if not places:
        return plain
    read = [shown.read(number, data) for number in shown.numbers]
    references, hashes, images = map(list, zip(*read, strict=True))
    try:
        whole = processor([Media(text, images)])["input_ids"][0]
    except Exception as error:  # such as for an image that is too narrow
        sizes = ", ".join(f"{image.width}×{image.height}" for image in images)
        raise BadRow(
            f"the model's processor fails on its images of {sizes} ({first_line(error)}). Replace them"
        ) from None
    new_labels, texts = _aligned(ids, labels, places, whole)
    pieces = [first, *(placeholder + piece for piece in rest)]
    return replace(
        plain, ids=whole.tolist(), labels=new_labels, texts=texts, pieces=pieces, references=references, hashes=hashes
    )


def expand_rows(
    processor: Processor, rows: Sequence[Sequence[tuple[Shown | None, str, Tokens]]]
) -> list[list[Expanded] | BadRow]:
    """For each row its sides, or why it cannot be used. Decoding and resizing leave Python's lock, so threads help."""

    def of_row(sides: Sequence[tuple[Shown | None, str, Tokens]]) -> list[Expanded] | BadRow:
        try:
            return [expand(processor, shown, text, *tokens) for shown, text, tokens in sides if shown]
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
        windows = np.lib.stride_tricks.sliding_window_view(whole[at:], min(stop - start, len(whole) - at))
        starts = np.flatnonzero(windows[:, 0] == ids[start])
        found = next((at + int(place) for place in starts if windows[place].tolist() == ids[start:stop]), None)
        if found is None:
            raise BadRow(
                "the model's processor rewrites its text, so the answers cannot be found in it. Correct the row"
            )
        at = found + stop - start
        new_labels[found:at] = labels[start:stop]
        texts.append((found, at, count))
    return new_labels, texts
