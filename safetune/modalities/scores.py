"""Reward models and classifiers, which read a row of text and give a few scores."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.drafts import Draft, DraftKind
from safetune.data.encode.encoder import Encoder
from safetune.data.encode.preferences import PairEncoder
from safetune.data.sample import Example, Tokens
from safetune.data.schemas.record import RowRecord
from safetune.data.tokenizer import with_start
from safetune.errors import UserError
from safetune.modalities.text import (
    Inputs,
    LoadTokenizer,
    Modality,
    padded,
    padded_with_mask,
)
from safetune.recipe.objective import ObjectiveSection
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.versions import Rules

# The values of a config's `problem_type`.
REWARD = "regression"
CLASSES = "single_label_classification"
SEGMENT_IDS = "token_type_ids"  # the input that tells BERT which of two texts a token is in


def is_encoder(config: PreTrainedConfig) -> bool:
    """Returns whether every token sees every other, as in BERT."""
    if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not getattr(config, "is_decoder", False)
    if config.model_type not in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return False
    text_type = config.get_text_config(decoder=True).model_type
    return text_type not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


class RewardEncoder(PairEncoder):
    """Tokenizes each side whole, as a server will be given it. Every token counts for the score."""

    label_shift = 0
    writes_answers = False
    adds_end_token = True  # to plain text, where the tokenizer does not close it itself

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """Returns the ids of the prompt with its answer. They are cut if the training rows were."""
        record = self.resolve_special_tokens(record, set())
        [tokens] = self.encode(self.sides(record, set()))
        if self.encoding.truncates:
            tokens = self.truncated(tokens, self.encoding.max_length)
        return tokens.ids

    def encode_kind(self, drafts: list[Draft], kind: DraftKind) -> list[Tokens]:
        rows = self.typed.plain_ids([self.whole_text(draft) for draft in drafts])
        if kind is not DraftKind.CHAT:
            rows = [self._framed(ids, draft) for ids, draft in zip(rows, drafts, strict=True)]

        answered = [index for index, draft in enumerate(drafts) if draft.completion]
        if kind is DraftKind.PROMPTED and answered and self._takes_text_pairs:
            pairs = self.typed.tokenize(
                text=[drafts[index].text for index in answered],
                text_pair=[drafts[index].completion for index in answered],
            )
            for index, ids in zip(answered, pairs["input_ids"], strict=True):
                rows[index] = ids

        # transformers scores a decoder's last token that is not padding, and the end token may
        # stand for padding.
        for ids in rows:
            while len(ids) > 1 and ids[-1] == self.tokenizer.pad_token_id:
                ids.pop()
        return [Tokens(ids, ids) for ids in rows]

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        """Cuts as the tokenizer would: BERT's closing token stays, and the longer text is cut."""
        ids = tokens.ids
        separator = self.tokenizer.sep_token_id
        if len(ids) <= limit or ids[-1] != separator:
            return Tokens(ids[:limit], ids[:limit])
        first_separator = ids.index(separator)
        if self._takes_text_pairs and first_separator < len(ids) - 1:
            second_text = ids[first_separator:]
            room_for_first = max(limit // 2, limit - len(second_text))
            ids = ids[: min(first_separator, room_for_first)] + second_text
        ids = [*ids[: min(len(ids), limit) - 1], separator]
        return Tokens(ids, ids)

    def extras(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Returns BERT's segment ids, which are 1 after the first separator."""
        if not self._has_segments:
            return {}
        segments = np.zeros(len(ids), np.int64)
        separators = np.flatnonzero(ids == self.tokenizer.sep_token_id)
        if len(separators):
            segments[separators[0] + 1 :] = 1
        return {SEGMENT_IDS: segments}

    def _framed(self, ids: list[int], draft: Draft) -> list[int]:
        """Returns the ids with the tokens that the tokenizer puts around a text."""
        ids = with_start(ids, self.start_ids)
        closing = self._closing_ids
        if closing and ids[-len(closing) :] != closing:
            return ids + closing
        if not closing and self.adds_end_token:
            return self.with_end(ids, draft)
        return ids

    @cached_property
    def _closing_ids(self) -> list[int]:
        """What the tokenizer puts after a text."""
        [bare] = self.typed.plain_ids(["a"])
        return self.tokenizer("a")["input_ids"][len(self.start_ids) + len(bare) :]

    @cached_property
    def _takes_text_pairs(self) -> bool:
        """Whether the tokenizer puts a separator after each of two texts, as BERT's does."""
        separators = self.tokenizer("a", "b")["input_ids"].count(self.tokenizer.sep_token_id)
        return separators > 1 and self.rules is Rules.CURRENT

    @cached_property
    def _has_segments(self) -> bool:
        return self._takes_text_pairs and any(self.tokenizer("a", "b").get(SEGMENT_IDS, ()))


class ClassEncoder(RewardEncoder):
    """Tokenizes a classifier's text as transformers' pipeline does."""

    adds_end_token = False


class Scores(Modality):
    """A decoder or an encoder with a sequence-classification head."""

    peft_task = "SEQ_CLS"
    servable = False
    generates = False

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        super().__init__(config, folder)
        self.row_encoder = RewardEncoder if config.problem_type == REWARD else ClassEncoder
        self.causal = not is_encoder(config)
        self.pad_id = config.get_text_config(decoder=True).pad_token_id

    def auto_class(self) -> type[PreTrainedModel]:
        if self.config.is_encoder_decoder:
            raise ValueError(
                f"{self.config.model_type} is an encoder-decoder model, which gets no head here."
            )
        return auto.AutoModelForSequenceClassification

    def for_recipe(
        self, recipe: Recipe, folder: Path | None, load_tokenizer: LoadTokenizer
    ) -> Modality:
        """Refuses a vision-language family with no head now, before its rows' images are blamed."""
        family = self.config.model_type
        reads_images = family in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        has_head = family in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        if reads_images and not (has_head or recipe.model.trust_remote_code):
            raise UserError(
                f"objective.kind: {recipe.objective.kind} needs a head for scores, and "
                f"transformers has no {family} with one. Set model.path to a family that has, "
                "such as Gemma 3 or Qwen3.5, whose heads read images too."
            )
        return super().for_recipe(recipe, folder, load_tokenizer)

    def encoder_for(self, objective: ObjectiveSection) -> type[Encoder]:
        return self.row_encoder

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """An encoder's tokens would see the padding, so it also gets an attention mask."""
        if self.causal:
            return super().collate(examples)
        inputs = padded_with_mask([example.input_ids for example in examples], self.pad_id)
        if any(SEGMENT_IDS in example.extras for example in examples):
            segments = [
                example.extras.get(SEGMENT_IDS, np.zeros_like(example.input_ids))
                for example in examples
            ]
            inputs[SEGMENT_IDS] = padded(segments, 0)
        return inputs

    def scored_token(self, example: Example) -> int:
        """Returns the position at which a decoder is scored: its last token that is not padding."""
        return int(np.flatnonzero(example.input_ids != self.pad_id).max(initial=0))

    def loading_options(self) -> Json:
        padding = {"pad_token_id": self.pad_id}
        if "text_config" in self.config.sub_configs:  # the outer config has no such key
            return {"id2label": self.config.id2label, "text_config": padding}
        return {"id2label": self.config.id2label} | padding

    def described(self, scores: torch.Tensor) -> str:
        """Returns a row's scores, of shape [outputs], as a reward or as the likeliest label."""
        if len(scores) == 1:
            return f"{scores.item():.6f}"
        return self.config.id2label[int(scores.argmax())]
