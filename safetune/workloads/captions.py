"""Image to text with a `VisionEncoderDecoderModel`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedConfig

from safetune.data.example import Example
from safetune.errors import UserError
from safetune.workloads.text import padded


def caption_start(config: PreTrainedConfig) -> int:
    starts = (getattr(part, "decoder_start_token_id", None) for part in (config, config.decoder))
    return next((token for token in starts if token is not None), config.decoder.bos_token_id)


class ImageToText:
    def __init__(self, config: PreTrainedConfig, folder: Path | None, dtype: torch.dtype) -> None:
        """`folder` holds the image processor. Without one, as in a rehearsal, every image is blank."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        size = config.encoder.image_size
        self.shape, self.dtype = (size, size) if isinstance(size, int) else tuple(size), dtype
        self.start = caption_start(config)
        try:
            self.processor = AutoImageProcessor.from_pretrained(folder) if folder else None
        except OSError:
            raise UserError(f"{folder} has no preprocessor_config.json to say how images are prepared.") from None

    def _pixels(self, images: list[Any]) -> torch.Tensor:
        if self.processor is None:
            return torch.zeros(len(images), 3, *self.shape, dtype=self.dtype)
        return self.processor(images, return_tensors="pt")["pixel_values"].to(self.dtype)

    def collate(self, examples: Sequence[Example]) -> tuple[dict[str, torch.Tensor], int]:
        # The decoder's inputs are shifted here, so the labels are not shifted again.
        shifted = padded([np.append(self.start, example.input_ids[:-1]) for example in examples], 0)
        return {"pixel_values": self._pixels([e.image for e in examples]), "decoder_input_ids": shifted}, 0

    def blank(self, length: int) -> Example:
        ids = np.ones(length, np.int64)
        return Example(ids, ids, image=Image.new("RGB", self.shape))

    def prompt(self, ids: list[int], image: Any) -> dict[str, torch.Tensor]:
        return {"pixel_values": self._pixels([image]), "decoder_input_ids": torch.tensor([[self.start, *ids]])}

    def save(self, folder: Path) -> None:
        if self.processor is not None:
            self.processor.save_pretrained(folder)
