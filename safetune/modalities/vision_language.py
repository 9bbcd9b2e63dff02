"""Image-text-to-text models, through their own processors.

On data with no image they are language models.
"""

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.questions import Question
from safetune.data.images.count import images_to_plan_for
from safetune.data.images.media import Media
from safetune.data.images.pixels import undecoded
from safetune.data.images.places import has_media
from safetune.data.images.processor import Arrays, Processor
from safetune.data.images.rows import IMAGE_TAG
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Example, Sample
from safetune.data.schemas.messages import IMAGE_PLACE
from safetune.data.schemas.record import RowRecord
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.errors import UserError
from safetune.modalities.blank_images import (
    LEAST_SIDE,
    LEAST_TEXT_TOKENS,
    BlankImages,
    Size,
    total_pixel_values,
)
from safetune.modalities.prefetcher import MediaPrefetcher
from safetune.modalities.text import Inputs, LoadTokenizer, Modality
from safetune.recipe.schema import PROMPT_METHODS, Recipe

# Among a processor's outputs, those that the examples give instead, and those that have a value
# for each token.
TEXT_INPUTS = {"input_ids", "attention_mask", "labels"}
PER_TOKEN_INPUT = re.compile("token_type_ids$|^(cross|image)_attention_mask$|position_mask$")

SMALL_IMAGE = (LEAST_SIDE, LEAST_SIDE)
WIDE_IMAGE = (2 * LEAST_SIDE, LEAST_SIDE)
TALL_IMAGE = (LEAST_SIDE, 3 * LEAST_SIDE)
USUAL_IMAGE = (512, 512)
# An image that takes no more tokens than this is read by cross-attention.
MOST_TOKENS_OF_ATTENDED_IMAGE = 2


class VisionLanguage(Modality):
    """A language model with a vision tower, whose chats may have any number of images."""

    processor: Processor
    takes_media = True

    def for_recipe(
        self, recipe: Recipe, folder: Path | None, load_tokenizer: LoadTokenizer
    ) -> Modality:
        self.processor = Processor(recipe, self.config, folder, load_tokenizer)
        self.blanks = BlankImages(self.processor)
        self.prefetcher = MediaPrefetcher(self._process)
        return self

    def media_to_plan_for(self, recipe: Recipe) -> int:
        return images_to_plan_for(recipe)

    def with_media(self, recipe: Recipe, count: int) -> Modality:
        if not count:
            return self
        if recipe.adapter.method in PROMPT_METHODS:
            raise UserError(
                f"adapter.method: {recipe.adapter.method} does not work on rows with images."
            )
        if recipe.zero.sequence_parallel > 1:
            raise UserError("zero.sequence_parallel does not work on rows with images.")
        changed = copy.copy(self)
        changed.most_media = max(count, recipe.data.max_images or 0)
        changed.decodes_ahead = True
        # A row's length says nothing of the size of images that cross-attention reads.
        image_tokens = self.blanks.cost(USUAL_IMAGE).tokens
        changed.sized_by_tokens = image_tokens > MOST_TOKENS_OF_ATTENDED_IMAGE
        return changed

    def save(self, folder: Path) -> None:
        self.processor.save(folder)

    # Micro-batches.

    def expect(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        self.prefetcher.expect(_media_of(examples) for examples in micro_batches)

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """Adds what the processor makes of the images, such as `pixel_values`."""
        inputs = super().collate(examples)
        media = _media_of(examples)
        if not media:
            return inputs
        if len(media) < len(examples):
            raise UserError("Either all the sequences of a sample have images, or none has.")

        width = inputs["input_ids"].shape[1]
        for key, value in self.prefetcher.take(media).items():
            if key in TEXT_INPUTS:
                continue
            if PER_TOKEN_INPUT.search(key):
                value = _with_width(value, width)
            if isinstance(value, np.ndarray):
                inputs[key] = torch.from_numpy(value).clone()
            else:
                inputs[key] = value
        return inputs

    def _process(self, media: Sequence[Media]) -> Arrays:
        """Decodes copies of the images, so that a long list of rows does not keep their pixels."""
        copies = []
        for sequence in media:
            copies.append(Media(sequence.text, [undecoded(image) for image in sequence.images]))
        return self.processor(copies)

    # Examples with no meaning.

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        """Where other ranks have images it has one too, so that all gather the tower together."""
        if not (with_media or sample.has_media):
            return sample.filler()
        row = self.blanks.row([SMALL_IMAGE])
        return sample.filler(replace(row, labels=np.full_like(row.labels, IGNORE)))

    def heaviest(self, length: int) -> Example:
        if not self.most_media:
            return self.blank(length)
        row = self._row_with_images(length, room=length)
        excess = len(row.input_ids) - length
        if excess > 0:  # the few words between its images did not fit
            return self._row_with_images(length, room=length - excess)
        return row

    def _row_with_images(self, length: int, room: int) -> Example:
        """Returns a row of this length with the heaviest images that fit in `room` tokens."""
        images = self.blanks.heaviest(room, self.most_media)
        if not images:
            return self.blank(length)
        return self.blanks.row([image.size for image in images], length)

    def more_worst_cases(self, lengths: list[int], most_rows: int) -> list[list[int]]:
        """The same tokens may hold more images if they are spread over more rows."""
        if not self.most_media:
            return []
        largest_images = self.blanks.heaviest(lengths[0], most_images=1)
        if not largest_images:
            return []
        total = sum(lengths)
        rows_of_large = total // (largest_images[0].tokens + LEAST_TEXT_TOKENS)
        rows_of_small = total // (self.blanks.cost(SMALL_IMAGE).tokens + LEAST_TEXT_TOKENS)
        row_counts = {len(lengths)}
        for count in (rows_of_large, rows_of_large + 1, rows_of_small):
            row_counts.add(max(min(count, most_rows), len(lengths)))

        def pixel_values(rows: int) -> int:
            return rows * total_pixel_values(self.blanks.heaviest(total // rows, self.most_media))

        rows = max(sorted(row_counts), key=pixel_values)
        if rows == len(lengths):
            return []
        return [[total // rows] * rows]

    def trial_rows(self) -> list[list[Example]]:
        """Returns two micro-batches that differ in the number and the shape of their images."""
        return [
            [self._trial_row([WIDE_IMAGE, TALL_IMAGE]), self._trial_row([SMALL_IMAGE])],
            [self._trial_row([SMALL_IMAGE])],
        ]

    def _trial_row(self, sizes: list[Size]) -> Example:
        text_tokens = 3 + len(sizes)  # so that rows differ in length, whatever their images take
        return self.blanks.row(sizes, len(self.blanks.row(sizes).input_ids) + text_tokens)

    # Generation.

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        if not question.images:
            return super().read_question(encoder, question)
        record = encoder.resolve_special_tokens(_with_places(question), set())
        media = Media(self.question_text(encoder, record), question.images)
        ids = self.prefetcher.take([media])["input_ids"][0]
        return Example(ids, ids, media=media)

    def question_text(self, encoder: Encoder, record: RowRecord) -> str:
        """Returns the text to give the processor, for a record whose images have their places."""
        template = encoder.tokenizer.chat_template or self.processor.template or DEFAULT_TEMPLATE
        return encoder.prompt_text(record, template)

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """A prompt with images comes alone."""
        first = examples[0]
        if first.image is not None:
            raise UserError(
                "This model's images have their places in the text: give `media`, not `image`."
            )
        if first.media:
            return self.collate([first]) | super().prompt(examples)
        return super().prompt(examples)


def _media_of(examples: Sequence[Example]) -> list[Media]:
    return [example.media for example in examples if example.media]


def _with_width(values: np.ndarray, width: int) -> np.ndarray:
    """Cuts [sequences, tokens, ...] to a width, or repeats its last column up to that.

    A sequence's ids need not end as its media's text does. A truncated row is shorter, a blank one
    is longer, and KTO gives a prompt another row's answer. All of them end in text.
    """
    columns = np.minimum(np.arange(width), values.shape[1] - 1)
    return values[:, columns]


def _with_places(question: Question) -> RowRecord:
    """Returns the question's record, in which each of its images has a place.

    Those of a file's row have theirs already. Those of `generate --image` stand at each `<image>`
    in the prompt, or else before it.
    """
    record = question.record
    if any(map(has_media, record.conversations[0])):
        return record
    *earlier, last = record.prompt
    image_count = len(question.images)
    text = last["content"].replace(IMAGE_TAG, IMAGE_PLACE)
    places = text.count(IMAGE_PLACE)
    if places == 0:
        text = IMAGE_PLACE * image_count + text
    elif places != image_count:
        raise BadRow(f"has {places} of {IMAGE_TAG}, for {image_count} of --image")
    return replace(record, prompt=[*earlier, last | {"content": text}])
