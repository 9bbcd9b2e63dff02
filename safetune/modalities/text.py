"""Causal language models. This is the default modality, and the base class of the others."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.preferences import PairEncoder, UnpairedEncoder
from safetune.data.encode.questions import Question
from safetune.data.images.pixels import StoredImage, read_image
from safetune.data.images.processor import Processor
from safetune.data.rows import BadRow
from safetune.data.sample import Example, Sample
from safetune.errors import UserError
from safetune.recipe.objective import ObjectiveSection
from safetune.recipe.schema import Json, Recipe

Inputs = dict[str, torch.Tensor]
Given = str | None  # an option of `generate`
Files = str | Sequence[str] | None


def padded(rows: Sequence[np.ndarray], value: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.result_type(*rows))
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def opened_files(given: Files, max_pixels: int | None) -> list[StoredImage]:
    """The images of `generate`."""
    images = []
    for name in filter(None, [given] if isinstance(given, str | Path | None) else given):
        try:
            images.append(StoredImage(read_image(str(name), "", "")[0], max_pixels, "--image"))
        except BadRow:
            raise UserError(
                f"--image: {name} cannot be read. Check that it exists, and is an image."
            ) from None
    return images


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint names the class with its towers. A text-only class has other names for its layers."""
    whole = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    text = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return bool(whole) and (text in (None, whole) or whole in (config.architectures or ()))


class Modality:
    row_encoder: type[Encoder] = Encoder
    peft_task: str | None = "CAUSAL_LM"
    renamed_layers: Mapping[
        str, str
    ] = {}  # a hint for each name that older recipes use as a target
    sized_by_tokens = True  # whether a row's tokens say how much memory it takes
    servable = True  # by vLLM
    generates = True  # else it gives scores for a whole row
    causal = True
    decoder_only = True  # prompt and answer are one sequence
    processor: Processor | None = None  # of a model that reads images in chats
    takes_media = decodes_ahead = False
    most_media = 0  # images in one of this job's rows

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        """`folder` holds the files of a processor. A job from a shape alone has none."""
        self.config, self.folder = config, folder

    def auto_class(self) -> type[PreTrainedModel]:
        """The one that gives the class which the checkpoint names."""
        config, named = self.config, self.config.architectures or []
        if config.is_encoder_decoder and not any("CausalLM" in name for name in named):
            raise ValueError(
                f"{config.model_type} is an encoder-decoder model for other inputs than text alone."
            )
        return (
            auto.AutoModelForImageTextToText if is_multimodal(config) else auto.AutoModelForCausalLM
        )

    def for_recipe(
        self, recipe: Recipe, folder: Path | None, tokenizer: Callable[[], PreTrainedTokenizerBase]
    ) -> "Modality":
        """`folder` has the model's files, even in a plan, unless the recipe's `shape` stands in for them."""
        if recipe.data.image_folder and not self.takes_media:
            raise UserError(
                "data.image_folder is for a model that reads images, which this job's is not. Remove it."
            )
        for key in [
            *recipe.keys_for_images(),
            *("data.max_images",) * bool(recipe.data.max_images),
        ]:
            raise UserError(
                f"{key} is for a vision-language model that writes text, which this job's is not. Remove it."
            )
        return self

    def media_to_plan_for(self, recipe: Recipe) -> int:
        return 0

    def with_media(self, recipe: Recipe, count: int) -> "Modality":
        """For data whose rows have up to so many images."""
        return self

    def encoder_for(self, objective: ObjectiveSection) -> type[Encoder]:
        return {"sft": self.row_encoder, "kto": UnpairedEncoder}.get(objective.kind, PairEncoder)

    def has_its_own_head(self) -> bool:
        """Although its config says that the head is tied to the embedding."""
        return False

    def towers(self) -> list[str]:
        """The keys, in the config, of the parts that rows of text never reach."""
        config, text = self.config, self.config.get_text_config(decoder=True)
        others = [
            key for key in config.sub_configs if getattr(config, key, None) not in (None, text)
        ]
        return [key for key in others if text is not config or re.search("vision|image|audio", key)]

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """The model's inputs on the host, each [sequences, tokens]."""
        # No mask: padding comes after every real token, so causality hides it, and attention stays fused.
        inputs = {"input_ids": padded([example.input_ids for example in examples], 0)}
        if any(example.position_ids is not None for example in examples):
            packs = [
                np.arange(len(e.input_ids)) if e.position_ids is None else e.position_ids
                for e in examples
            ]
            width = inputs["input_ids"].shape[1]  # the padding is one more row of the pack
            inputs["position_ids"] = padded(
                [np.append(ids, np.arange(width - len(ids))) for ids in packs], 0
            )
        return inputs

    def blank(self, length: int) -> Example:
        """A fully supervised example with no meaning, for trials and rehearsals."""
        return Example(np.ones(length, np.int64), np.ones(length, np.int64))

    def heaviest(self, length: int) -> Example:
        """The blank that takes the most memory."""
        return self.blank(length)

    def more_worst_cases(self, lengths: list[int], most_rows: int) -> list[list[int]]:
        """Micro-batches of as many tokens as this one, which may take more memory."""
        return []

    def trial_rows(self) -> list[list[Example]]:
        """Micro-batches with media, for the start-up proof."""
        return []

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        """For a rank that has nothing to do while another takes this sample."""
        return sample.filler()

    def expect(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        """`collate` will be given these, in this order."""

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        """Laid out as the training rows were."""
        if question.images:
            raise UserError("This model reads only text, so --image cannot work.")
        ids = np.array(encoder.prompt_ids(question.record), np.int64)
        return Example(ids, ids, extras=encoder.extras(ids))

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """The inputs to generate from, padded on the left."""
        rows, width = (
            [each.input_ids for each in examples],
            max(len(each.input_ids) for each in examples),
        )
        # With a token that the row has anyway, since a penalty on repetition counts the padding too.
        ids = [np.append(np.repeat(row[:1], width - len(row)), row) for row in rows]
        return {
            "input_ids": padded(ids, 0),
            "attention_mask": padded(list(map(np.ones_like, rows)), 0).flip(1),
        }

    def answer_start(self, prompt_tokens: int) -> int:
        """In the sequence that the model generates."""
        return prompt_tokens

    def loading_options(self) -> Json:
        """What `from_pretrained` must be told of the base, to load an adapter on it."""
        return {}

    def generation_values(self) -> dict[str, int]:
        """For a result's generation_config.json."""
        return {}

    def save(self, folder: Path) -> None:
        """Write what a server needs besides the tokenizer."""
