"""Causal language models. This is the default modality, and the base class of the others."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode import Encoder
from safetune.data.preferences import PairEncoder, UnpairedEncoder
from safetune.data.sample import Example
from safetune.data.tokenizer import prompt_ids
from safetune.errors import UserError
from safetune.recipe.objective import ObjectiveSection
from safetune.recipe.schema import Json, Recipe

Inputs = dict[str, torch.Tensor]
Given = str | None  # an option of `generate`


def padded(rows: Sequence[np.ndarray], value: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.result_type(*rows))
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


class Modality:
    row_encoder: type[Encoder] = Encoder
    peft_task: str | None = "CAUSAL_LM"
    renamed_layers: Mapping[str, str] = {}  # a hint for each name that older recipes use as a target
    sized_by_tokens = True  # whether a row's tokens say how much memory it takes
    servable = True  # by vLLM
    generates = True  # else it gives scores for a whole row
    causal = True
    prompt_tokens_added = 0  # by `prompt`, before the ids that it is given

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        """`folder` holds the files of a processor. A job from a shape alone has none."""
        self.config, self.folder = config, folder

    def auto_class(self) -> type[PreTrainedModel]:
        """The one that gives the class which the checkpoint names. A text-only class has other names for its layers."""
        config, named = self.config, self.config.architectures or []
        if config.is_encoder_decoder and not any("CausalLM" in name for name in named):
            raise ValueError(f"{config.model_type} is an encoder-decoder model, not a causal language model.")
        whole = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
        text = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        is_whole = whole and whole != text and (text is None or whole in named)
        return auto.AutoModelForImageTextToText if is_whole else auto.AutoModelForCausalLM

    def encoder_for(self, objective: ObjectiveSection) -> type[Encoder]:
        return {"sft": self.row_encoder, "kto": UnpairedEncoder}.get(objective.kind, PairEncoder)

    def towers(self) -> list[str]:
        """The keys, in the config, of the parts that these rows never reach."""
        config, text = self.config, self.config.get_text_config(decoder=True)
        others = [key for key in config.sub_configs if getattr(config, key, None) not in (None, text)]
        return [key for key in others if text is not config or re.search("vision|image|audio", key)]

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """The model's inputs on the host, each [sequences, tokens]."""
        # No mask: padding comes after every real token, so causality hides it, and attention stays fused.
        inputs = {"input_ids": padded([example.input_ids for example in examples], 0)}
        if any(example.position_ids is not None for example in examples):
            packs = [np.arange(len(e.input_ids)) if e.position_ids is None else e.position_ids for e in examples]
            width = inputs["input_ids"].shape[1]  # the padding is one more row of the pack
            inputs["position_ids"] = padded([np.append(ids, np.arange(width - len(ids))) for ids in packs], 0)
        return inputs

    def blank(self, length: int) -> Example:
        """A fully supervised example with no meaning, for trials and rehearsals."""
        return Example(np.ones(length, np.int64), np.ones(length, np.int64))

    def read_prompt(self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, text: Given, image: Given) -> Example:
        """From what the user gives `generate`, laid out as the training rows were."""
        if image:
            raise UserError("This model reads only text, so --image cannot work.")
        if text is None:
            raise UserError("Give --prompt TEXT.")
        ids = np.array(prompt_ids(tokenizer, text, recipe), np.int64)
        return Example(ids, ids)

    def prompt(self, ids: list[int], image: Image.Image | None) -> Inputs:
        """The inputs to generate from."""
        return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}

    def loading_options(self) -> Json:
        """What `from_pretrained` must be told of the base, to load an adapter on it."""
        return {}

    def generation_values(self) -> dict[str, int]:
        """For a result's generation_config.json."""
        return {}

    def save(self, folder: Path) -> None:
        """Write what a server needs besides the tokenizer."""
