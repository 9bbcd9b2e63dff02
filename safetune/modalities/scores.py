"""Reward models and classifiers: a row of text in, a few scores out."""

from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.encoder import Draft, Encoder, Tokens
from safetune.data.encode.preferences import PairEncoder
from safetune.data.encode.questions import Question
from safetune.data.rows import Rules, field, filled_text
from safetune.data.sample import Example
from safetune.data.schemas.labels import read_label
from safetune.data.schemas.layouts import Layout
from safetune.data.schemas.messages import Chat
from safetune.data.tokenizer import plain_ids, with_start
from safetune.errors import UserError
from safetune.modalities.text import Inputs, Modality, padded
from safetune.recipe.objective import ObjectiveSection
from safetune.recipe.schema import Json, Recipe

REWARD, CLASSES = "regression", "single_label_classification"  # a config's `problem_type`


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether every token sees every other, as in BERT."""
    if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not getattr(config, "is_decoder", False)
    known = config.model_type in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return known and config.get_text_config(decoder=True).model_type not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


class RewardEncoder(PairEncoder):
    """Each side is tokenized whole, as a server will be given it. Every token counts for the score."""

    label_shift, needs_an_answer, ends_text = 0, False, True

    def rendered(self, chat: Chat) -> tuple[Draft, Set[str]]:
        return super().rendered(replace(chat, supervised=[]))

    def encode(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        rows = plain_ids(self.tokenizer, [draft.text + draft.completion for draft in drafts])
        if kind != "chat":
            end = self.tokenizer("a")["input_ids"][len(self.start + plain_ids(self.tokenizer, ["a"])[0]) :]
            end = end or [self.end] * self.ends_text
            rows = [with_start(ids, self.start) + (end if ids[len(ids) - len(end) :] != end else []) for ids in rows]
        # transformers scores a decoder's last token that is not padding, and the end token may stand for padding.
        for ids in rows:
            while ids[1:] and ids[-1] == self.tokenizer.pad_token_id:
                ids.pop()
        return [(ids, ids) for ids in rows]

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        """BERT's closing token stays, as in its tokenizer's own truncation."""
        ids = tokens[0]
        ids = [*ids[: limit - 1], ids[-1]] if ids[limit:] and ids[-1] == self.tokenizer.sep_token_id else ids[:limit]
        return ids, ids


class ClassEncoder(RewardEncoder):
    ends_text = False  # as a pipeline gives it

    def rows(self, values: Json, layout: Layout, path: str, kind: str) -> tuple[list[Draft], Set[str]]:
        columns, events = layout.columns, frozenset[str]()
        label = read_label(field(values, columns["label"]), columns["label"])
        if kind == "text":
            return [Draft(filled_text(field(values, columns["text"]), columns["text"]), label=label)], events
        drafts, found = self.answers(values, layout, kind, ["completion"] if "completion" in columns else [])
        return [replace(drafts[0], label=label)], found


class Scores(Modality):
    peft_task, servable, generates = "SEQ_CLS", False, False

    def __init__(self, config: PreTrainedConfig, folder: Path | None = None) -> None:
        super().__init__(config, folder)
        self.row_encoder = self.encoder = RewardEncoder if config.problem_type == REWARD else ClassEncoder
        self.causal, self.padding = not is_encoder(config), config.get_text_config(decoder=True).pad_token_id

    def auto_class(self) -> type[PreTrainedModel]:
        if self.config.is_encoder_decoder:
            raise ValueError(f"{self.config.model_type} is an encoder-decoder model, which gets no head here.")
        return auto.AutoModelForSequenceClassification

    def encoder_for(self, objective: ObjectiveSection) -> type[Encoder]:
        return self.row_encoder

    def collate(self, examples: Sequence[Example]) -> Inputs:
        if self.causal:
            return super().collate(examples)
        ids = [example.input_ids for example in examples]
        return {"input_ids": padded(ids, self.padding), "attention_mask": padded(list(map(np.ones_like, ids)), 0)}

    def scored_token(self, example: Example) -> int:
        """Of a decoder's row."""
        return int(np.flatnonzero(example.input_ids != self.padding).max(initial=0))

    def read_question(self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, question: Question) -> Example:
        """A text to score, with any answer that it has, laid out as the training rows were."""
        if question.images:
            raise UserError("This model reads only text, so --image cannot work.")
        kind = "chat" if tokenizer.chat_template else "prompted"
        values = {"prompt": question.messages if kind == "chat" else question.text}
        values |= {
            key: value for key, value in {"completion": question.reference, "tools": question.tools}.items() if value
        }
        encoder = self.encoder(tokenizer, recipe.data.model_copy(update={"prompt_template": None}), [], Rules.CURRENT)
        layout, roles = Layout("prompted", {role: role for role in values}), ["completion"] * ("completion" in values)
        drafts, _ = encoder.answers(encoder.as_typed(values), layout, kind, roles)
        ids = np.array(encoder.encode(drafts, kind)[0][0], np.int64)
        return Example(ids, ids)

    def loading_options(self) -> Json:
        return {"id2label": self.config.id2label, "pad_token_id": self.padding}

    def described(self, scores: torch.Tensor) -> str:
        """A reward, or the likeliest label."""
        return f"{scores.item():.6f}" if len(scores) == 1 else self.config.id2label[int(scores.argmax())]
