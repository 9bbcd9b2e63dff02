"""A vision-language model's own processor, which turns images into pixel values and into tokens."""

import copy
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from safetune.compat.transformers import processor_without_video
from safetune.data.chat.forms import ANSWER, form_of, render
from safetune.data.images.media import Media
from safetune.data.images.stand_in import stand_in_processor
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import IMAGE_PLACE, Message
from safetune.data.templates import own_template
from safetune.data.tokenizer import BREAK, reading_broken_tokens
from safetune.disk import read_json, write_json
from safetune.errors import UserError, did_you_mean, first_line
from safetune.recipe.schema import Json, Recipe

EXTRA = 'Install safetune with the extra "vision".'
Arrays = dict[str, np.ndarray]


@dataclass
class Processor:
    """It is loaded when first used: rows of text do without it."""

    recipe: Recipe
    config: PreTrainedConfig
    folder: Path | None  # None where a recipe's `shape` stands in for the model
    tokenizer: Callable[[], PreTrainedTokenizerBase]

    @cached_property
    def own(self) -> ProcessorMixin:
        model = self.recipe.model
        try:
            if self.folder is None:
                own = stand_in_processor(self.config)
            else:
                tokenizer = (
                    self.tokenizer()
                )  # one of its own, which it may change, and uses on another thread
                tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
                own = processor_without_video(self.folder, tokenizer, model.trust_remote_code)
        except ImportError as error:
            raise UserError(
                f"The processor of {model.path} needs another library ({first_line(error)}). {EXTRA}"
            ) from None
        except Exception as error:  # each family's has errors of its own
            cure = (
                "Check its preprocessor_config.json"
                if self.folder
                else "Set model.shape=null to use its own"
            )
            raise UserError(
                f"The processor of {model.path} does not load ({first_line(error)}). {cure}."
            ) from None
        if not (getattr(own, "image_token", None) and hasattr(own, "image_processor")):
            raise UserError(
                f"{model.path} has no processor with a token that gives an image its place in a chat."
            )
        for key, value in (changes := self._changes(own)).items():
            setattr(own if key in vars(own) else own.image_processor, key, value)
        if changes:  # anew, since it converts its sizes as it is made
            own.image_processor = type(own.image_processor).from_dict(own.image_processor.to_dict())
        return own

    def _changes(self, own: ProcessorMixin) -> Json:
        changes, known = dict(self.recipe.model.processor), own.image_processor.to_dict()
        settings = {*known, *vars(own), *_settings_of(own.image_processor)}
        for key in changes.keys() - settings:
            raise UserError(
                f"model.processor: that of {self.recipe.model.path} has no {key}.{did_you_mean(key, settings)}"
            )
        tile, cap = ((known | changes).get("max_image_size") or {}), self.recipe.data.max_pixels
        if (
            cap
            and isinstance(tile, dict)
            and (edge := tile.get("longest_edge"))
            and "size" not in changes
        ):
            # It would enlarge every image to its greatest number of tiles again.
            changes["size"] = {
                "longest_edge": min(
                    max(math.isqrt(cap) // edge, 1) * edge, known["size"]["longest_edge"]
                )
            }
        return changes

    @property
    def placeholder(self) -> str:
        return str(self.own.image_token)

    @property
    def settings(self) -> str:
        """All that decides which tokens an image becomes."""
        plain = {
            key: value
            for key, value in vars(self.own).items()
            if isinstance(value, int | float | str)
        }
        return repr(
            [
                type(self.own).__name__,
                sorted(plain.items()),
                self.own.image_processor.to_json_string(),
            ]
        )

    @property
    def template(self) -> str | None:
        return own_template(self.own)

    @property
    def template_file(self) -> str | None:
        """The template in the processor's own file, which rows of text can have without loading the rest."""
        return (
            read_json(self.folder / "chat_template.json").get("chat_template")
            if self.folder
            else None
        )

    @cached_property
    def _keeping_text(self) -> ProcessorMixin:
        """For text with a typed special token."""
        processor = copy.copy(self.own)
        processor.tokenizer = reading_broken_tokens(self.own.tokenizer)
        return processor

    def begin(self, tokenizer: PreTrainedTokenizerBase, keeps_template: bool) -> None:
        """For data with images. The processor's chat template is the one that knows them."""
        data = self.recipe.data
        if data.packing:
            raise UserError("data.packing does not work on rows with images. Remove it.")
        if data.template == "none":
            raise UserError("data.template: none does not work on rows with images. Remove it.")
        if self.template and not (keeps_template and tokenizer.chat_template):
            tokenizer.chat_template = self.template

    def readable(self, template: str, messages: list[Message]) -> list[Message]:
        """A template that knows no image parts gets the placeholder in the text."""
        if _writes_images(template, self.placeholder):
            return messages
        return [
            each | {"content": each["content"].replace(IMAGE_PLACE, self.placeholder)}
            for each in messages
        ]

    def __call__(self, media: Sequence[Media]) -> Arrays:
        """Padded on the right. As arrays, which count as no rank's tensors until they are used."""
        options = {
            "add_special_tokens": False,
            "padding": True,
            "padding_side": "right",
            "return_tensors": "pt",
        }
        processor = self._keeping_text if any(BREAK in each.text for each in media) else self.own
        inputs = processor(
            text=[each.text for each in media],
            images=[list(each.images) for each in media],
            **options,
        )
        return {
            key: _as_array(value) if torch.is_tensor(value) else value
            for key, value in inputs.items()
        }

    def save(self, folder: Path) -> None:
        """The base's own files, with the settings that training changed."""
        for path in self.folder.glob("*processor_config.json") if self.folder else ():
            shutil.copyfile(path, folder / path.name)
        if not (self.recipe.model.processor or self.recipe.data.max_pixels):
            return
        outer, inner = (
            read_json(folder / f"{name}_config.json") for name in ("processor", "preprocessor")
        )
        for key, value in self._changes(self.own).items():
            for values in (
                [outer]
                if key in vars(self.own)
                else filter(None, (inner, outer.get("image_processor")))
            ):
                values[key] = value
        for name, values in ("processor", outer), ("preprocessor", inner):
            if values:
                write_json(folder / f"{name}_config.json", values)


@lru_cache(maxsize=8)
def _writes_images(template: str, placeholder: str) -> bool:
    asked = form_of(template).shaped([{"role": "user", "content": f"{IMAGE_PLACE}Ping"}, ANSWER])
    try:
        text = render(template, asked, bos_token="", eos_token="", image_token=placeholder)[0]
    except BadRow:
        return False
    return text.count(placeholder) == 1


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.array(
        (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    )  # NumPy has no bf16


def _settings_of(image_processor: object) -> set[str]:
    return set(getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", ()))
