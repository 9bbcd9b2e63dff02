"""Encoder-decoder text models, such as T5 and BART.

The encoder reads the prompt, which is called the source, and the decoder writes the answer.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.drafts import Draft, DraftKind, DraftSample
from safetune.data.encode.encoder import Encoder, is_only_text
from safetune.data.encode.tally import Event
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Example, Sample, Tokens
from safetune.data.schemas.record import RowRecord
from safetune.errors import UserError, first_line
from safetune.modalities.text import (
    Inputs,
    Modality,
    names_a_causal_model,
    padded,
    padded_with_mask,
)
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules

BLANK_SOURCE_ID = 3  # lower ids are often padding, which some families do not count positions for


def is_text_to_text(config: PreTrainedConfig) -> bool:
    """Returns whether the checkpoint is of a whole encoder-decoder model for text."""
    if not config.is_encoder_decoder or names_a_causal_model(config):
        return False
    return config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES


class SourceEncoder(Encoder):
    """Gives samples of two sides: an answer, and the source that the encoder reads for it."""

    label_shift = 0  # `collate` shifts the decoder's inputs instead
    has_source = True

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        if not kinds <= {"prompted", "chat"}:
            raise UserError(
                f"{recipe.model.path} is an encoder-decoder model, so the data needs the roles "
                "prompt and completion, or messages. Name them in data.columns."
            )
        if recipe.data.packing:
            raise UserError(
                "data.packing: the rows of an encoder-decoder model cannot be packed. "
                "Set it to false."
            )

    def samples(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        """Returns a sample for each answer, whose source is all that comes before that."""
        chat = self.supervised_chat(record)
        samples = []
        for index in chat.supervised:
            answer = chat.messages[index]
            if not is_only_text(answer):
                raise BadRow(
                    f"message {index + 1}: an encoder-decoder model writes only text. "
                    "Give its answer as text"
                )
            target = Draft(DraftKind.TARGET, completion=answer["content"], parsed=record.parsed)
            source = self._source(replace(record, prompt=chat.messages[:index]))
            samples.append(DraftSample([target, source]))
        if not samples:
            raise BadRow("has no answer that carries loss. Add one")
        return samples

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """Returns the ids of the source. They are cut if the training rows were."""
        [tokens] = self.encode([self._source(self.resolve_special_tokens(record, set()))])
        if self.encoding.truncates:
            tokens = self.truncated(tokens, self.encoding.max_length)
        return tokens.ids

    def encode_kind(self, drafts: list[Draft], kind: DraftKind) -> list[Tokens]:
        if kind is DraftKind.TARGET:
            return self._encode_targets([draft.completion for draft in drafts])
        sources = self.typed.tokenize(
            text=[draft.text for draft in drafts], add_special_tokens=kind is DraftKind.SOURCE
        )
        return [Tokens(ids, [IGNORE] * len(ids)) for ids in sources["input_ids"]]

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        """Cuts as the tokenizer would: the end token stays, with a language token after it."""
        ids, labels = tokens
        if len(ids) <= limit:
            return tokens
        closing = 0
        if ids[-1] == self.end_id:
            closing = 1
        elif ids[-2] == self.end_id:
            closing = 2
        kept = slice(limit - closing)
        tail = slice(len(ids) - closing, None)
        return Tokens(ids[kept] + ids[tail], labels[kept] + labels[tail])

    def _source(self, record: RowRecord) -> Draft:
        if not self.is_chat(record):
            return Draft(DraftKind.SOURCE, self.plain_draft(record, []).text)
        if self.rules < Rules.CURRENT:  # older runs joined the system prompt to the question first
            question = {"role": "user", "content": self.plain_draft(record, []).text}
            record = replace(record, prompt=[question])
        text = self.prompt_text(record, self.tokenizer.chat_template)
        return Draft(DraftKind.TEMPLATED_SOURCE, text)

    def _encode_targets(self, texts: list[str]) -> list[Tokens]:
        if self.rules is Rules.CURRENT:
            # The tokenizer adds the end token, so one that is typed would be there twice.
            texts = [text.removesuffix(self.tokenizer.eos_token or "") for text in texts]
        try:
            targets = self.typed.tokenize(text_target=texts)["input_ids"]
        except Exception as error:  # each tokenizer fails in its own way on a missing language
            raise UserError(
                f"model.path: the tokenizer fails on the answers ({first_line(error)}). "
                "For a translation model, set src_lang and tgt_lang in its tokenizer_config.json."
            ) from None
        for ids in targets:
            if self.end_id not in ids[-2:]:  # mBART's language token follows its end token
                ids.append(self.end_id)
        return [Tokens(ids, ids) for ids in targets]


class TextToText(Modality):
    """An encoder-decoder model. An example has an answer as `input_ids`, and its `source`."""

    row_encoder = SourceEncoder
    peft_task = "SEQ_2_SEQ_LM"
    servable = False
    decoder_only = False

    def auto_class(self) -> type[PreTrainedModel]:
        if getattr(self.config, "num_experts", None):
            raise ValueError(
                "its experts are separate modules, which ranks that route differently cannot "
                "train in step."
            )
        return auto.AutoModelForSeq2SeqLM

    def has_its_own_head(self) -> bool:
        """T5 has had one since version 1.1.

        transformers ties it anyway, and parts the two again if the checkpoint has both weights.
        """
        is_t5_1_1 = not getattr(self.config, "scale_decoder_outputs", True)
        return is_t5_1_1 or self.config.model_type == "mt5"

    def towers(self) -> list[str]:
        return []

    def collate(self, examples: Sequence[Example]) -> Inputs:
        """Returns the sources with their mask, and the answers shifted right as decoder inputs."""
        sources = []
        for example in examples:
            if example.source is None:
                raise UserError(
                    "An encoder-decoder model's rows need the prompt's ids as `source`, beside "
                    "the answer's."
                )
            sources.append(example.source)
        inputs = padded_with_mask(sources, self._pad_id)
        shifted = [self._shifted_right(example.input_ids) for example in examples]
        inputs["decoder_input_ids"] = padded(shifted, self._pad_id)
        return inputs

    def blank(self, length: int) -> Example:
        return replace(super().blank(length), source=np.full(length, BLANK_SOURCE_ID))

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        return sample.filler(replace(self.blank(2), labels=np.full(2, IGNORE)))

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        inputs = padded_with_mask([example.input_ids for example in examples], self._pad_id)
        # This cache grows as it is used. T5's own has as many blocks as its encoder.
        inputs["past_key_values"] = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return inputs

    def answer_start(self, prompt_tokens: int) -> int:
        return 1

    def generation_values(self) -> dict[str, int]:
        if self._decoder_start_id is None:
            return {}
        return {"decoder_start_token_id": self._decoder_start_id}

    def _shifted_right(self, answer: np.ndarray) -> np.ndarray:
        start = self._decoder_start_id
        if start is None:  # as in mBART, whose answers end with the token of their language
            start = answer[-1]
        return np.append(start, answer[:-1])

    @property
    def _decoder_start_id(self) -> int | None:
        start = getattr(self.config, "decoder_start_token_id", None)
        if start is None and self.config.sub_configs:
            return self.config.get_text_config(decoder=True).bos_token_id
        return start

    @property
    def _pad_id(self) -> int:
        """Some families count positions by this token, so not any other will do."""
        return getattr(self.config, "pad_token_id", None) or 0
