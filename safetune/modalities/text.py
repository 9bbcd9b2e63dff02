"""Causal language models. This is the default modality, and the base class of the others."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.preferences import PairEncoder, UnpairedEncoder
from safetune.data.encode.prompts import PromptEncoder
from safetune.data.encode.questions import Question
from safetune.data.images.processor import Processor
from safetune.data.sample import Example, Sample
from safetune.errors import UserError
from safetune.recipe.objective import ObjectiveSection, RowKind
from safetune.recipe.schema import Json, Recipe

Inputs = dict[str, torch.Tensor]  # the keyword arguments of a model's forward pass
LoadTokenizer = Callable[[], PreTrainedTokenizerBase]


def padded(rows: Sequence[np.ndarray], value: int) -> torch.Tensor:
    """Returns the rows as one tensor of [rows, longest], padded on the right with `value`."""
    width = max(len(row) for row in rows)
    table = np.full((len(rows), width), value, dtype=np.result_type(*rows))
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


def padded_with_mask(rows: Sequence[np.ndarray], pad_id: int) -> Inputs:
    """Returns `input_ids` and `attention_mask`, both [rows, longest] and padded on the right."""
    return {
        "input_ids": padded(rows, pad_id),
        "attention_mask": padded([np.ones_like(row) for row in rows], 0),
    }


def names_a_causal_model(config: PreTrainedConfig) -> bool:
    """Returns whether the checkpoint was saved from a decoder alone, whatever its family is."""
    return any("CausalLM" in name for name in config.architectures or ())


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Returns whether the model is to be built as its family's class with towers.

    Where a family also has a class for text alone, the checkpoint decides, since the two classes
    have other names for their layers.
    """
    with_towers = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if not with_towers:
        return False
    text_only = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return text_only in (None, with_towers) or with_towers in (config.architectures or ())


class Modality:
    """All that the rest of the package needs to know of a kind of model."""

    # The encoder of its supervised rows.
    row_encoder: type[Encoder] = Encoder
    peft_task: str | None = "CAUSAL_LM"
    # A hint for each layer name that older recipes use as a target.
    renamed_layers: Mapping[str, str] = {}
    # Whether a row's number of tokens says how much memory it takes.
    sized_by_tokens = True
    # Whether vLLM can serve it.
    servable = True
    # Whether it writes text. Otherwise it gives scores for a whole row.
    generates = True
    # Whether a token sees only those before it.
    causal = True
    # Whether prompt and answer are one sequence.
    decoder_only = True
    # Whether its rows may have images.
    takes_media = False
    # Whether this job's images are decoded ahead of their micro-batch. See `expect`.
    decodes_ahead = False
    # The most images that one of this job's rows has in its chat.
    most_media = 0
    # Only a model that reads images in chats has one.
    processor: Processor | None = None

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        """`folder` holds the files of a processor. A job from a shape alone has none."""
        self.config = config
        self.folder = folder

    # The model.

    def auto_class(self) -> type[PreTrainedModel]:
        """Returns the auto class of transformers that builds the model, or raises `ValueError`."""
        if self.config.is_encoder_decoder and not names_a_causal_model(self.config):
            raise ValueError(
                f"{self.config.model_type} is an encoder-decoder model for other inputs than text "
                "alone."
            )
        if is_multimodal(self.config):
            return auto.AutoModelForImageTextToText
        return auto.AutoModelForCausalLM

    def has_its_own_head(self) -> bool:
        """Returns whether the head has its own weight, although the config says that it is tied."""
        return False

    def towers(self) -> list[str]:
        """Returns the keys, in the config, of the parts that rows of text never reach."""
        config = self.config
        text_config = config.get_text_config(decoder=True)
        keys = [
            key
            for key in config.sub_configs
            if getattr(config, key, None) not in (None, text_config)
        ]
        if text_config is config:  # then its other sub-configs may be parts of the language model
            return [key for key in keys if re.search("vision|image|audio", key)]
        return keys

    # The job.

    def for_recipe(
        self, recipe: Recipe, folder: Path | None, load_tokenizer: LoadTokenizer
    ) -> "Modality":
        """Returns the modality for a recipe, and refuses the keys that it cannot honour.

        `folder` has the model's files, even in a plan, unless the recipe's `shape` stands in.
        """
        if recipe.data.image_folder and not self.takes_media:
            raise UserError(
                "data.image_folder is for a model that reads images, which this job's is not. "
                "Remove it."
            )
        idle_keys = recipe.keys_for_images()
        if recipe.data.max_images:
            idle_keys.append("data.max_images")
        if idle_keys:
            raise UserError(
                f"{idle_keys[0]} is for a vision-language model, which this job's is not. "
                "Remove it."
            )
        return self

    def with_config(self, config: PreTrainedConfig) -> "Modality":
        """Returns the modality for the same model, once the data has given its head the labels."""
        changed = copy.copy(self)
        changed.config = config
        return changed

    def media_to_plan_for(self, recipe: Recipe) -> int:
        """Returns how many images a plan gives a row, before any data is tokenized."""
        return 0

    def with_media(self, recipe: Recipe, count: int) -> "Modality":
        """Returns the modality for data whose rows have up to `count` images."""
        return self

    def encoder_for(self, objective: ObjectiveSection) -> type[Encoder]:
        """Returns the class that turns this objective's rows into tokens."""
        if objective.is_supervised:
            return self.row_encoder
        if objective.rows is RowKind.UNPAIRED:
            return UnpairedEncoder
        if objective.rows is RowKind.PROMPTS:
            return PromptEncoder
        return PairEncoder

    # Micro-batches.

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """Returns the model's inputs for a micro-batch, on the host, each [sequences, tokens]."""
        # There is no attention mask. Padding follows every real token, so causality hides it, and
        # attention stays fused.
        inputs = {"input_ids": padded([example.input_ids for example in examples], 0)}
        if any(example.position_ids is not None for example in examples):
            width = inputs["input_ids"].shape[1]
            positions = [_pack_positions(example, width) for example in examples]
            inputs["position_ids"] = padded(positions, 0)
        return inputs

    def expect(self, micro_batches: Iterable[Sequence[Example]]) -> None:
        """Announces what `collate` will be given, in order, so that media can be made ready."""

    # Examples with no meaning.

    def blank(self, length: int) -> Example:
        """Returns a fully supervised example of this length, for trials and rehearsals."""
        return Example(np.ones(length, np.int64), np.ones(length, np.int64))

    def heaviest(self, length: int) -> Example:
        """Returns the example of this length that takes the most memory."""
        return self.blank(length)

    def more_worst_cases(self, lengths: list[int], most_rows: int) -> list[list[int]]:
        """Returns other micro-batches that may take more memory than one with these row lengths.

        Each is a list of at most `most_rows` lengths, with no more tokens in all.
        """
        return []

    def trial_rows(self) -> list[list[Example]]:
        """Returns micro-batches with media, for the start-up proof."""
        return []

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        """Returns a sample with no label, for a rank that is idle while another takes `sample`."""
        return sample.filler()

    # Generation.

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        """Returns the prompt of a question, laid out as the training rows were."""
        if question.images:
            raise UserError("This model reads only text, so --image cannot work.")
        ids = np.array(encoder.prompt_ids(question.record), np.int64)
        return Example(ids, ids, extras=encoder.extras(ids))

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """Returns the inputs to generate from, each [prompts, longest] and padded on the left."""
        rows = [example.input_ids for example in examples]
        width = max(len(row) for row in rows)
        # A penalty on repetition counts the padding too, so it is a token that the row has.
        left_padded = [np.append(np.repeat(row[:1], width - len(row)), row) for row in rows]
        mask = padded([np.ones_like(row) for row in rows], 0).flip(1)
        return {"input_ids": padded(left_padded, 0), "attention_mask": mask}

    def answer_start(self, prompt_tokens: int) -> int:
        """Returns where the answer starts in the sequence that the model generates."""
        return prompt_tokens

    # The result's folder.

    def loading_options(self) -> Json:
        """Returns what `from_pretrained` must be told of the base, to load an adapter on it."""
        return {}

    def generation_values(self) -> dict[str, int]:
        """Returns more values for the result's generation_config.json."""
        return {}

    def save(self, folder: Path) -> None:
        """Writes what a server needs besides the weights and the tokenizer."""


def _pack_positions(example: Example, width: int) -> np.ndarray:
    """Returns [width] position ids, in which the padding is one more row of the pack."""
    positions = example.position_ids
    if positions is None:
        positions = np.arange(len(example.input_ids))
    return np.append(positions, np.arange(width - len(positions)))
