"""Captioners: an image in and text out, with a `VisionEncoderDecoderModel`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel, VisionEncoderDecoderConfig
from transformers.models.auto.modeling_auto import AutoModelForImageTextToText

from safetune.data.encode.drafts import Draft, DraftKind, DraftSample
from safetune.data.encode.encoder import Encoder
from safetune.data.encode.questions import Question
from safetune.data.encode.tally import Event
from safetune.data.images.media_names import IMAGE_KIND
from safetune.data.images.pixels import undecoded
from safetune.data.images.processor import copy_processor_files
from safetune.data.sample import IGNORE, Example, Sample, Tokens
from safetune.data.schemas.messages import IMAGE_PLACE
from safetune.data.schemas.record import RowRecord
from safetune.errors import UserError
from safetune.modalities.prefetcher import MediaPrefetcher
from safetune.modalities.text import Inputs, Modality, padded
from safetune.recipe.schema import Recipe

# What ViT's layers were called in older releases of transformers, and what they are called now.
RENAMED_VIT_LAYERS = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "attention.output.dense": "o_proj",
    "intermediate.dense": "fc1",
    "output.dense": "o_proj and fc2",
    "dense": "o_proj, fc1 and fc2",
}


def join_configs(encoder: PreTrainedConfig, decoder: PreTrainedConfig) -> PreTrainedConfig:
    """Returns the config of a captioner that is made of an image encoder and a language model."""
    config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id = config.decoder.bos_token_id
    config.pad_token_id = config.decoder.eos_token_id
    return config


class CaptionEncoder(Encoder):
    """Gives samples whose tokens are a caption, with a reference to its image."""

    label_shift = 0  # `collate` shifts the decoder's inputs instead

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        if kinds != {IMAGE_KIND}:
            raise UserError(
                f"{recipe.model.path} captions images, so the data needs the roles image and "
                "completion."
            )
        if recipe.data.packing:
            raise UserError("data.packing: rows with an image cannot be packed. Set it to false.")
        if recipe.samples:
            raise UserError(
                "samples are text, and this model captions images. Use `safetune generate --image`."
            )

    def samples(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        assert record.media is not None
        image = record.media.read(0, fetch=False)
        [[answer]] = record.answers
        caption = Draft(DraftKind.TARGET, completion=answer["content"], parsed=record.parsed)
        return [DraftSample([caption], media=image.reference, media_hash=image.digest)]

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """Returns the ids of the prompt's text, with which the caption is to begin."""
        text = self.plain_draft(self.resolve_special_tokens(record, set()), []).text
        [ids] = self.typed.plain_ids([text.replace(IMAGE_PLACE, "")])
        return ids

    def encode_kind(self, drafts: list[Draft], kind: DraftKind) -> list[Tokens]:
        captions = self.typed.plain_ids([draft.completion for draft in drafts])
        ended = [self.with_end(ids, draft) for ids, draft in zip(captions, drafts, strict=True)]
        return [Tokens(ids, ids) for ids in ended]


class Captions(Modality):
    """A decoder that attends to an image encoder. Each example has one `image`."""

    row_encoder = CaptionEncoder
    peft_task = None
    servable = False
    sized_by_tokens = False
    decoder_only = False
    takes_media = True
    decodes_ahead = True
    renamed_layers = {
        old: f" In ViT it is now called {new}." for old, new in RENAMED_VIT_LAYERS.items()
    }

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        super().__init__(config, folder)
        size = config.encoder.image_size
        self.image_size = (size, size) if isinstance(size, int) else tuple(size)
        self.decoder_start_id = _decoder_start_id(config)
        self.image_processor = _load_image_processor(folder) if folder else None
        self.prefetcher = MediaPrefetcher(self._process)
        self.black_image = Image.new("RGB", self.image_size)

    def auto_class(self) -> type[PreTrainedModel]:
        return AutoModelForImageTextToText

    def towers(self) -> list[str]:
        """Every row reaches the image encoder, so it is no tower."""
        return []

    def expect(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        self.prefetcher.expect(_images_of(examples) for examples in micro_batches)

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """Returns the images' pixel values, and the captions shifted right as decoder inputs."""
        return self._inputs(_images_of(examples), [example.input_ids[:-1] for example in examples])

    def blank(self, length: int) -> Example:
        return replace(super().blank(length), image=self.black_image)

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        return sample.filler(replace(self.blank(2), labels=np.full(2, IGNORE)))

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        if len(question.images) != 1:
            raise UserError(
                "This model captions images: give --image FILE, or rows with one image each."
            )
        ids = np.array(encoder.prompt_ids(question.record), np.int64)
        return Example(ids, ids, image=question.images[0])

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """The prompts must all have one length, since nothing masks their padding."""
        return self._inputs(_images_of(examples), [example.input_ids for example in examples])

    def answer_start(self, prompt_tokens: int) -> int:
        return 1 + prompt_tokens

    def generation_values(self) -> dict[str, int]:
        return {"decoder_start_token_id": self.decoder_start_id}

    def save(self, folder: Path) -> None:
        if self.folder:
            copy_processor_files(self.folder, folder)

    def _inputs(self, images: list[Image.Image | None], texts: list[np.ndarray]) -> Inputs:
        decoder_inputs = [np.append(self.decoder_start_id, ids) for ids in texts]
        return {
            "pixel_values": torch.from_numpy(self.prefetcher.take(images)).clone(),
            "decoder_input_ids": padded(decoder_inputs, 0),
        }

    def _process(self, images: Sequence[Image.Image | None]) -> np.ndarray:
        """Returns the pixel values, of shape [images, 3, height, width]."""
        if self.image_processor is None:  # in a plan
            return np.zeros((len(images), 3, *self.image_size), np.float32)
        copies = []
        for image in images:
            if image is None:
                raise UserError("This model captions images, so each of its rows needs an `image`.")
            copies.append(undecoded(image))
        return np.array(self.image_processor(copies, return_tensors="pt")["pixel_values"].numpy())


def _images_of(examples: Sequence[Example]) -> list[Image.Image | None]:
    return [example.image for example in examples]


def _decoder_start_id(config: PreTrainedConfig) -> int:
    for part in (config, config.decoder):
        start = getattr(part, "decoder_start_token_id", None)
        if start is not None:
            return start
    return config.decoder.bos_token_id


def _load_image_processor(folder: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(folder)
    except OSError:
        raise UserError(
            f"{folder} has no preprocessor_config.json to say how images are prepared."
        ) from None
