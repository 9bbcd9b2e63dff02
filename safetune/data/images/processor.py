"""A vision-language model's own processor, which turns images into pixel values and tokens."""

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
from safetune.data.chat.forms import ANSWER, form_of, render_trial
from safetune.data.images.media import Media
from safetune.data.images.stand_in import stand_in_processor
from safetune.data.schemas.messages import IMAGE_PLACE, Message
from safetune.data.templates import own_template
from safetune.data.tokenizer import BREAK, reading_broken_tokens
from safetune.disk import read_json, write_json
from safetune.errors import UserError, did_you_mean_key, first_line
from safetune.recipe.schema import Json, Recipe

Arrays = dict[str, np.ndarray]


@dataclass
class Processor:
    """Wraps transformers' processor. That is loaded when first used, so rows of text do without."""

    recipe: Recipe
    config: PreTrainedConfig
    folder: Path | None  # None where a recipe's `shape` stands in for the model
    load_tokenizer: Callable[[], PreTrainedTokenizerBase]

    def __call__(self, media: Sequence[Media]) -> Arrays:
        """Returns the model's inputs for some sequences, padded on the right.

        They are NumPy arrays, which count as no rank's tensors until they are used. `input_ids`
        is [sequences, tokens], and the shapes of the images' inputs are the family's own.
        """
        processor = self.wrapped
        if any(BREAK in sequence.text for sequence in media):
            processor = self._for_typed_special_tokens
        inputs = processor(
            text=[sequence.text for sequence in media],
            images=[list(sequence.images) for sequence in media],
            add_special_tokens=False,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        return {key: _as_array(value) for key, value in inputs.items()}

    @cached_property
    def wrapped(self) -> ProcessorMixin:
        """The processor of transformers, with the recipe's changes."""
        processor = self._load()
        if not (getattr(processor, "image_token", None) and hasattr(processor, "image_processor")):
            raise UserError(
                f"{self.recipe.model.path} has no processor with a token that gives an image its "
                "place in a chat."
            )
        changes = self._changes(processor)
        for key, value in changes.items():
            if key in vars(processor):
                setattr(processor, key, value)
            else:
                setattr(processor.image_processor, key, value)
        if changes:
            # An image processor converts its sizes as it is made, so it is made again.
            changed = processor.image_processor
            processor.image_processor = type(changed).from_dict(changed.to_dict())
        return processor

    @property
    def placeholder(self) -> str:
        """The token that stands for an image in a text, until the processor expands it."""
        return str(self.wrapped.image_token)

    @property
    def settings(self) -> str:
        """A text of all that decides which tokens an image becomes, for the cache's key."""
        processor = self.wrapped
        plain_values = sorted(
            (key, value)
            for key, value in vars(processor).items()
            if isinstance(value, int | float | str)
        )
        image_settings = processor.image_processor.to_json_string()
        return repr([type(processor).__name__, plain_values, image_settings])

    @property
    def template(self) -> str | None:
        """The processor's chat template, which is the one that knows images."""
        return own_template(self.wrapped)

    @property
    def template_file(self) -> str | None:
        """The template in the processor's own file. Reading it does not load the processor."""
        if self.folder is None:
            return None
        return read_json(self.folder / "chat_template.json").get("chat_template")

    def install_template(self, tokenizer: PreTrainedTokenizerBase, keep_template: bool) -> None:
        """Gives the tokenizer the processor's chat template, for data that has images.

        With `keep_template`, a template that the tokenizer has from a trained run stays. Options
        that cannot work on images are refused.
        """
        data = self.recipe.data
        if data.packing:
            raise UserError("data.packing does not work on rows with images. Remove it.")
        if data.template == "none":
            raise UserError("data.template: none does not work on rows with images. Remove it.")
        if self.template and not (keep_template and tokenizer.chat_template):
            tokenizer.chat_template = self.template

    def for_template(self, template: str, messages: list[Message]) -> list[Message]:
        """Returns the messages with the placeholder in their text, if the template needs that.

        A template that knows image parts writes the placeholder itself.
        """
        if _writes_images(template, self.placeholder):
            return messages
        return [
            message | {"content": message["content"].replace(IMAGE_PLACE, self.placeholder)}
            for message in messages
        ]

    def save(self, folder: Path) -> None:
        """Writes the base's processor files into a folder, with the settings that were changed."""
        if self.folder:
            copy_processor_files(self.folder, folder)
        if not (self.recipe.model.processor or self.recipe.data.max_pixels):
            return
        outer_path = folder / "processor_config.json"
        inner_path = folder / "preprocessor_config.json"
        outer = read_json(outer_path)
        inner = read_json(inner_path)
        # The image processor's settings are in a file of their own, or within the processor's.
        image_settings = [values for values in (inner, outer.get("image_processor")) if values]
        for key, value in self._changes(self.wrapped).items():
            if key in vars(self.wrapped):
                outer[key] = value
                continue
            for values in image_settings:
                values[key] = value
        if outer:
            write_json(outer_path, outer)
        if inner:
            write_json(inner_path, inner)

    def _load(self) -> ProcessorMixin:
        model = self.recipe.model
        try:
            if self.folder is None:
                return stand_in_processor(self.config)
            # It gets a tokenizer of its own, which it may change, and uses on another thread.
            tokenizer = self.load_tokenizer()
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return processor_without_video(self.folder, tokenizer, model.trust_remote_code)
        except ImportError as error:
            raise UserError(
                f"The processor of {model.path} needs another library ({first_line(error)}). "
                'Install safetune with the extra "vision".'
            ) from None
        except Exception as error:  # each family's processor has errors of its own
            advice = "Check its preprocessor_config.json"
            if self.folder is None:
                advice = "Set model.shape=null to use its own"
            raise UserError(
                f"The processor of {model.path} does not load ({first_line(error)}). {advice}."
            ) from None

    def _changes(self, processor: ProcessorMixin) -> Json:
        """Returns `model.processor`, with the size that `data.max_pixels` implies."""
        changes = dict(self.recipe.model.processor)
        image_settings = processor.image_processor.to_dict()
        known_keys = {*image_settings, *vars(processor), *_options_of(processor.image_processor)}
        for key in changes:
            if key not in known_keys:
                raise UserError(
                    f"model.processor: that of {self.recipe.model.path} has no {key}."
                    f"{did_you_mean_key(key, known_keys)}"
                )

        # A processor with tiles would enlarge every image to its greatest number of them again.
        max_pixels = self.recipe.data.max_pixels
        tile = (image_settings | changes).get("max_image_size")
        if max_pixels and isinstance(tile, dict) and tile.get("longest_edge"):
            tiles_on_an_edge = max(math.isqrt(max_pixels) // tile["longest_edge"], 1)
            edge = tiles_on_an_edge * tile["longest_edge"]
            if "size" not in changes:
                changes["size"] = {
                    "longest_edge": min(edge, image_settings["size"]["longest_edge"])
                }
        return changes

    @cached_property
    def _for_typed_special_tokens(self) -> ProcessorMixin:
        """A copy whose tokenizer reads a broken special token as text. See `typed_tokens.py`."""
        processor = copy.copy(self.wrapped)
        processor.tokenizer = reading_broken_tokens(self.wrapped.tokenizer)
        return processor


def copy_processor_files(source: Path, destination: Path) -> None:
    """Copies the files that say how images are prepared from one model's folder to another."""
    for path in source.glob("*processor_config.json"):
        shutil.copyfile(path, destination / path.name)


def image_token_id(config: PreTrainedConfig) -> int | None:
    """Returns the token whose embedding a model replaces with an image's, if its config says."""
    for key in ("image_token_id", "image_token_index"):
        token = getattr(config, key, None)
        if token is not None:
            return token
    return None


@lru_cache(maxsize=8)
def _writes_images(template: str, placeholder: str) -> bool:
    question = {"role": "user", "content": f"{IMAGE_PLACE}Ping"}
    messages = form_of(template).shaped([question, ANSWER])
    return render_trial(template, messages, image_token=placeholder).count(placeholder) == 1


def _as_array(value: torch.Tensor) -> np.ndarray:
    if not torch.is_tensor(value):  # some families also give lists
        return value
    if value.is_floating_point():
        value = value.float()  # NumPy has no bf16
    return np.array(value.numpy())


def _options_of(image_processor: object) -> set[str]:
    """Returns the settings that an image processor takes, even those that it was not given."""
    options = getattr(image_processor, "valid_kwargs", None)
    return set(getattr(options, "__annotations__", ()))
