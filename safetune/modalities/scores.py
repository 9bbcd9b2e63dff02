"""Reward models and classifiers: a row of text in, a few scores out."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.encoder import Draft, Encoder
from safetune.data.encode.preferences import PairEncoder
from safetune.data.sample import Example, Tokens
from safetune.data.schemas.record import RowRecord
from safetune.data.tokenizer import with_start
from safetune.modalities.text import Inputs, Modality, padded
from safetune.recipe.objective import ObjectiveSection
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

REWARD, CLASSES = "regression", "single_label_classification"  # a config's `problem_type`
SEGMENTS = "token_type_ids"


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether every token sees every other, as in BERT."""
    if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not getattr(config, "is_decoder", False)
    known = config.model_type in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return (
        known
        and config.get_text_config(decoder=True).model_type
        not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )


class RewardEncoder(PairEncoder):
    """Each side is tokenized whole, as a server will be given it. Every token counts for the score."""

    label_shift = 0
    writes_answers = False
    ends_text = True

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """With the record's answer. A long one is cut if the training rows were."""
        [(ids, _)] = self.encode(self.sides(self.as_typed(record, set()), set()))
        return (
            self.truncated((ids, ids), self.encoding.max_length)[0]
            if self.encoding.truncates
            else ids
        )

    def encode_kind(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        rows = self.typed.plain_ids([self.joined(draft) for draft in drafts])
        if kind != "chat":
            rows = [self._framed(ids, draft) for ids, draft in zip(rows, drafts, strict=True)]
        pairs = [at for at, draft in enumerate(drafts) if draft.completion]
        if kind == "prompted" and pairs and self._takes_pairs:
            answers = [drafts[at].completion for at in pairs]
            found = self.typed.tokenized([drafts[at].text for at in pairs], text_pair=answers)[
                "input_ids"
            ]
            for at, ids in zip(pairs, found, strict=True):
                rows[at] = ids
        # transformers scores a decoder's last token that is not padding, and the end token may stand for padding.
        for ids in rows:
            while ids[1:] and ids[-1] == self.tokenizer.pad_token_id:
                ids.pop()
        return [(ids, ids) for ids in rows]

    def _framed(self, ids: list[int], draft: Draft) -> list[int]:
        """With the tokens that the tokenizer puts around a text."""
        ids = with_start(ids, self.start)
        if self._closing:
            return ids if ids[-len(self._closing) :] == self._closing else ids + self._closing
        return self.with_end(ids, draft) if self.ends_text else ids

    @cached_property
    def _closing(self) -> list[int]:
        return self.tokenizer("a")["input_ids"][len(self.start + self.typed.plain_ids(["a"])[0]) :]

    @cached_property
    def _takes_pairs(self) -> bool:
        """As BERT's tokenizer does, with a separator after each text."""
        separators = self.tokenizer("a", "b")["input_ids"].count(self.tokenizer.sep_token_id)
        return separators > 1 and self.rules is Rules.CURRENT

    @cached_property
    def _has_segments(self) -> bool:
        return self._takes_pairs and any(self.tokenizer("a", "b").get("token_type_ids", ()))

    def extras(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        if not self._has_segments:
            return {}
        is_separator = ids == self.tokenizer.sep_token_id
        return {SEGMENTS: (np.cumsum(is_separator) - is_separator > 0).astype(np.int64)}

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        """As in the tokenizer's own truncation: BERT's closing token stays, and of two texts the longer is cut."""
        ids, separator = tokens[0], self.tokenizer.sep_token_id
        if len(ids) <= limit or ids[-1] != separator:
            return ids[:limit], ids[:limit]
        first = ids.index(separator)
        if self._takes_pairs and first < len(ids) - 1:
            kept = min(first, max(limit // 2, limit - (len(ids) - first)))
            ids = ids[:kept] + ids[first:]
        ids = [*ids[:-1][: limit - 1], separator]
        return ids, ids


class ClassEncoder(RewardEncoder):
    ends_text = False  # as a pipeline gives it


class Scores(Modality):
    peft_task, servable, generates = "SEQ_CLS", False, False

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        super().__init__(config, folder)
        self.row_encoder = RewardEncoder if config.problem_type == REWARD else ClassEncoder
        self.causal, self.padding = (
            not is_encoder(config),
            config.get_text_config(decoder=True).pad_token_id,
        )

    def auto_class(self) -> type[PreTrainedModel]:
        if self.config.is_encoder_decoder:
            raise ValueError(
                f"{self.config.model_type} is an encoder-decoder model, which gets no head here."
            )
        return auto.AutoModelForSequenceClassification

    def encoder_for(self, objective: ObjectiveSection) -> type[Encoder]:
        return self.row_encoder

    def collate(self, examples: Sequence[Example]) -> Inputs:
        if self.causal:
            return super().collate(examples)
        ids = [example.input_ids for example in examples]
        inputs = {
            "input_ids": padded(ids, self.padding),
            "attention_mask": padded(list(map(np.ones_like, ids)), 0),
        }
        if any(SEGMENTS in example.extras for example in examples):
            inputs[SEGMENTS] = padded(
                [each.extras.get(SEGMENTS, np.zeros_like(each.input_ids)) for each in examples], 0
            )
        return inputs

    def scored_token(self, example: Example) -> int:
        """Of a decoder's row."""
        return int(np.flatnonzero(example.input_ids != self.padding).max(initial=0))

    def loading_options(self) -> Json:
        return {"id2label": self.config.id2label, "pad_token_id": self.padding}

    def described(self, scores: torch.Tensor) -> str:
        """A reward, or the likeliest label."""
        return (
            f"{scores.item():.6f}"
            if len(scores) == 1
            else self.config.id2label[int(scores.argmax())]
        )
