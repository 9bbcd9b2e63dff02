"""Image to text with a `VisionEncoderDecoderModel`."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel, VisionEncoderDecoderConfig
from transformers.models.auto.modeling_auto import AutoModelForImageTextToText

from safetune.data.encode.encoder import Draft, DraftSample, Encoder
from safetune.data.encode.questions import Question
from safetune.data.images import pixels as images
from safetune.data.sample import IGNORE, Example, Sample, Tokens
from safetune.data.schemas.messages import IMAGE_PLACE
from safetune.data.schemas.record import RowRecord
from safetune.errors import UserError
from safetune.modalities.prefetcher import MediaPrefetcher
from safetune.modalities.text import Inputs, Modality, padded
from safetune.recipe.schema import Recipe

VIT_NAMES_NOW = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "attention.output.dense": "o_proj",
}
VIT_NAMES_NOW |= {
    "intermediate.dense": "fc1",
    "output.dense": "o_proj and fc2",
    "dense": "o_proj, fc1 and fc2",
}


def join_configs(encoder: PreTrainedConfig, decoder: PreTrainedConfig) -> PreTrainedConfig:
    config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = (
        config.decoder.bos_token_id,
        config.decoder.eos_token_id,
    )
    return config


class CaptionEncoder(Encoder):
    label_shift = 0  # `collate` shifts the decoder's inputs instead

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        if kinds != {images.KIND}:
            raise UserError(
                f"{recipe.model.path} captions images, so the data needs the roles image and completion."
            )
        if recipe.data.packing:
            raise UserError("data.packing: rows with an image cannot be packed. Set it to false.")
        if recipe.samples:
            raise UserError(
                "samples are text, and this model captions images. Use `safetune generate --image`."
            )

    def samples(self, record: RowRecord, events: set[str]) -> list[DraftSample]:
        assert record.media is not None
        reference, digest, _ = record.media.read(0, fetch=False)
        caption = Draft("caption", completion=record.answers[0][0]["content"], parsed=record.parsed)
        return [DraftSample([caption], media=reference, media_hash=digest)]

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """Any text begins the caption."""
        text = self.plain_draft(self.as_typed(record, set()), []).text
        return self.typed.plain_ids([text.replace(IMAGE_PLACE, "")])[0]

    def encode_kind(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        captions = self.typed.plain_ids([draft.completion for draft in drafts])
        return [(ids, ids) for ids in map(self.with_end, captions, drafts)]


class Captions(Modality):
    row_encoder, peft_task, servable = CaptionEncoder, None, False
    sized_by_tokens = decoder_only = False
    takes_media = decodes_ahead = True
    renamed_layers = {old: f" In ViT it is now called {new}." for old, new in VIT_NAMES_NOW.items()}

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        super().__init__(config, folder)
        size = config.encoder.image_size
        self.size = (size, size) if isinstance(size, int) else tuple(size)
        starts = (
            getattr(part, "decoder_start_token_id", None) for part in (config, config.decoder)
        )
        self.start = next(
            (token for token in starts if token is not None), config.decoder.bos_token_id
        )
        try:
            self.preprocessor = AutoImageProcessor.from_pretrained(folder) if folder else None
        except OSError:
            raise UserError(
                f"{folder} has no preprocessor_config.json to say how images are prepared."
            ) from None
        self.ahead, self.black = MediaPrefetcher(self._pixels), Image.new("RGB", self.size)

    def auto_class(self) -> type[PreTrainedModel]:
        return AutoModelForImageTextToText

    def towers(self) -> list[str]:
        return []

    def _pixels(self, pictures: Sequence[Image.Image | None]) -> np.ndarray:
        """[images, 3, height, width]"""
        if self.preprocessor is None:
            return np.zeros((len(pictures), 3, *self.size), np.float32)
        return np.array(
            self.preprocessor(list(pictures), return_tensors="pt")["pixel_values"].numpy()
        )

    def _pixel_values(self, examples: Sequence[Example]) -> Inputs:
        return {
            "pixel_values": torch.from_numpy(
                self.ahead.take([example.image for example in examples])
            ).clone()
        }

    def expect(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        self.ahead.expect([example.image for example in examples] for examples in micro_batches)

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        return sample.filler(replace(self.blank(2), labels=np.full(2, IGNORE)))

    def collate(self, examples: Sequence[Example]) -> Inputs:
        shifted = padded([np.append(self.start, example.input_ids[:-1]) for example in examples], 0)
        return self._pixel_values(examples) | {"decoder_input_ids": shifted}

    def blank(self, length: int) -> Example:
        return replace(super().blank(length), image=self.black)

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        if len(question.images) != 1:
            raise UserError(
                "This model captions images: give --image FILE, or rows with one image each."
            )
        ids = np.array(encoder.prompt_ids(question.record), np.int64)
        return Example(ids, ids, image=question.images[0])

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """Of one length."""
        shown = [
            replace(each, image=each.image and images.undecoded(each.image)) for each in examples
        ]
        return self._pixel_values(shown) | {
            "decoder_input_ids": padded(
                [np.append(self.start, each.input_ids) for each in examples], 0
            )
        }

    def answer_start(self, prompt_tokens: int) -> int:
        return 1 + prompt_tokens

    def generation_values(self) -> dict[str, int]:
        return {"decoder_start_token_id": self.start}

    def save(self, folder: Path) -> None:
        for path in self.folder.glob("*processor_config.json") if self.folder else ():
            shutil.copyfile(path, folder / path.name)
