"""Image-text-to-text models, through their own processors. On data with no image they are language models."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.questions import Question
from safetune.data.images.count import images_to_plan_for
from safetune.data.images.media import Media
from safetune.data.images.pixels import undecoded
from safetune.data.images.places import has_places
from safetune.data.images.processor import Arrays, Processor
from safetune.data.images.rows import TYPED
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Example, Sample
from safetune.data.schemas.messages import IMAGE_PLACE
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.errors import UserError
from safetune.modalities.blank_images import LEAST_SIDE, BlankImages, weight_of
from safetune.modalities.prefetcher import MediaPrefetcher
from safetune.modalities.text import Inputs, Modality
from safetune.recipe.schema import PROMPT_METHODS, Recipe

# Of a processor's outputs, those with a value for each token.
PER_TOKEN = re.compile("token_type_ids$|^(cross|image)_attention_mask$|position_mask$")
SMALLEST = [(LEAST_SIDE, LEAST_SIDE)]


class VisionLanguage(Modality):
    processor: Processor
    takes_media = True

    def for_recipe(
        self, recipe: Recipe, folder: Path | None, tokenizer: Callable[[], PreTrainedTokenizerBase]
    ) -> Modality:
        self.processor = Processor(recipe, self.config, folder, tokenizer)
        self.blanks, self.ahead = (
            BlankImages(self.processor),
            MediaPrefetcher[Media, Arrays](self.processor),
        )
        return self

    def media_to_plan_for(self, recipe: Recipe) -> int:
        return images_to_plan_for(recipe)

    def with_media(self, recipe: Recipe, count: int) -> Modality:
        if not count:
            return self
        refused = {
            f"objective.kind: {recipe.objective.kind}": recipe.objective.kind in ("kto", "orpo"),
            f"adapter.method: {recipe.adapter.method}": recipe.adapter.method in PROMPT_METHODS,
            "zero.sequence_parallel": recipe.zero.sequence_parallel > 1,
        }
        for option in filter(refused.get, refused):
            raise UserError(f"{option} does not work on rows with images.")
        changed = copy.copy(self)
        changed.most_media, changed.decodes_ahead = max(count, recipe.data.max_images or 0), True
        # An image that takes a token or two is read by cross-attention, and a row's length says nothing of its size.
        changed.sized_by_tokens = self.blanks.cost((512, 512)).tokens > 2
        return changed

    def expect(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        self.ahead.expect(
            [each.media for each in examples if each.media] for examples in micro_batches
        )

    def collate(self, examples: Sequence[Example]) -> Inputs:
        inputs, media = super().collate(examples), [each.media for each in examples if each.media]
        if media and len(media) < len(examples):
            raise UserError("Either all the sequences of a sample have images, or none has.")
        processed = self.ahead.take(media) if media else {}
        for key in processed.keys() - {"input_ids", "attention_mask", "labels"}:
            value = processed[key]
            if PER_TOKEN.search(
                key
            ):  # a truncated row is shorter than its text, and a blank one longer
                value = value[
                    :, np.minimum(np.arange(inputs["input_ids"].shape[1]), value.shape[1] - 1)
                ]
            inputs[key] = (
                torch.from_numpy(value).clone() if isinstance(value, np.ndarray) else value
            )
        return inputs

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        """Where the others have images it has one too, so that all ranks gather the tower together."""
        if not (with_media or sample.has_media):
            return sample.filler()
        row = self.blanks.row(SMALLEST)
        return sample.filler(replace(row, labels=np.full_like(row.labels, IGNORE)))

    def heaviest(self, length: int) -> Example:
        images = self.blanks.heaviest(length, self.most_media) if self.most_media else []
        if not images:
            return self.blank(length)
        row = self.blanks.row([image.size for image in images], length)
        # Its own few words between the images may not fit.
        return (
            row
            if len(row.input_ids) <= length
            else self._lighter(len(row.input_ids) - length, length)
        )

    def _lighter(self, excess: int, length: int) -> Example:
        images = self.blanks.heaviest(length - excess, self.most_media)
        return (
            self.blanks.row([image.size for image in images], length)
            if images
            else self.blank(length)
        )

    def more_worst_cases(self, lengths: list[int], most_rows: int) -> list[list[int]]:
        """The same tokens in more rows may hold more images."""
        if not (self.most_media and (images := self.blanks.heaviest(lengths[0], 1))):
            return []
        total, least = sum(lengths), self.blanks.cost(SMALLEST[0]).tokens

        def weight(rows: int) -> int:
            return rows * weight_of(self.blanks.heaviest(total // rows, self.most_media))

        many = total // (images[0].tokens + 2)
        counts = {min(count, most_rows) for count in (many, many + 1, total // (least + 2))}
        rows = max(
            [len(lengths), *sorted(count for count in counts if count > len(lengths))], key=weight
        )
        return [[total // rows] * rows] if rows > len(lengths) else []

    def trial_rows(self) -> list[list[Example]]:
        """Micro-batches that differ in the number and the shape of their images."""
        wide, tall = (2 * LEAST_SIDE, LEAST_SIDE), (LEAST_SIDE, 3 * LEAST_SIDE)
        batches = [[wide, tall], SMALLEST], [SMALLEST]
        return [
            [self._with_text(self.blanks.row(sizes), 3 + len(sizes)) for sizes in rows]
            for rows in batches
        ]

    def _with_text(self, row: Example, tokens: int) -> Example:
        assert row.media is not None
        return self.blanks.row(
            [image.size for image in row.media.images], len(row.input_ids) + tokens
        )

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        if not question.images:
            return super().read_question(encoder, question)
        *earlier, last = question.messages
        if not any(map(has_places, question.messages)):  # as `generate --prompt` gives it
            text = last["content"].replace(TYPED, IMAGE_PLACE)
            if (places := text.count(IMAGE_PLACE)) not in (0, len(question.images)):
                raise BadRow(f"has {places} of {TYPED}, for {len(question.images)} of --image")
            last = last | {"content": text if places else IMAGE_PLACE * len(question.images) + text}
        template = encoder.tokenizer.chat_template or self.processor.template or DEFAULT_TEMPLATE
        text = encoder.prompt_text(
            encoder.as_typed(replace(question.record, prompt=[*earlier, last]), set()), template
        )
        ids = self.ahead.take([Media(text, list(map(undecoded, question.images)))])["input_ids"][0]
        return Example(ids, ids, media=Media(text, question.images))

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """One with images comes alone."""
        first = examples[0]
        if first.image is not None:
            raise UserError(
                "This model's images have their places in the text: give `media`, not `image`."
            )
        media = first.media and replace(
            first.media, images=list(map(undecoded, first.media.images))
        )
        return (self.collate([replace(first, media=media)]) if media else {}) | super().prompt(
            examples
        )

    def save(self, folder: Path) -> None:
        self.processor.save(folder)
