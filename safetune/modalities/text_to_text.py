"""Encoder-decoder text models, such as T5 and BART: the encoder reads the prompt, and the decoder writes the answer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.encoder import Draft, DraftSample, Encoder
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Example, Sample, Tokens
from safetune.data.schemas.messages import REASONING_KEYS
from safetune.data.schemas.record import RowRecord, said
from safetune.errors import UserError, first_line
from safetune.modalities.text import Inputs, Modality, padded
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules


def is_text_to_text(config: PreTrainedConfig) -> bool:
    decoder_alone = any("CausalLM" in name for name in config.architectures or ())
    listed = config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return bool(config.is_encoder_decoder) and listed and not decoder_alone


class SourceEncoder(Encoder):
    label_shift, has_source = 0, True  # `collate` shifts the decoder's inputs instead

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        if not kinds <= {"prompted", "chat"}:
            cause = "is an encoder-decoder model, so the data needs the roles prompt and completion, or messages"
            raise UserError(f"{recipe.model.path} {cause}. Name them in data.columns.")
        if recipe.data.packing:
            raise UserError(
                "data.packing: the rows of an encoder-decoder model cannot be packed. Set it to false."
            )

    def samples(self, record: RowRecord, events: set[str]) -> list[DraftSample]:
        """One for each answer, with all that comes before it as its source."""
        chat = self.supervised_chat(record)
        samples = []
        for at in chat.supervised:
            answer = chat.messages[at]
            if answer.keys() & {"tool_calls", *REASONING_KEYS}:
                raise BadRow(
                    f"message {at + 1}: an encoder-decoder model writes only text. Give its answer as text"
                )
            source = self._source(replace(record, prompt=chat.messages[:at]))
            samples.append(
                DraftSample(
                    [Draft("answer", completion=answer["content"], parsed=record.parsed), source]
                )
            )
        if not samples:
            raise BadRow("has no answer that carries loss. Add one")
        return samples

    def _source(self, record: RowRecord) -> Draft:
        if not self.is_chat(record):
            return Draft("source", self.plain_draft(record, []).text)
        if self.rules < Rules.CURRENT:  # which joined the system prompt to the question first
            record = replace(record, prompt=[said("user", self.plain_draft(record, []).text)])
        return Draft("templated source", self.prompt_text(record, self.tokenizer.chat_template))

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """A long one is cut if the training rows were."""
        [tokens] = self.encode([self._source(self.as_typed(record, set()))])
        return (
            self.truncated(tokens, self.encoding.max_length)[0]
            if self.encoding.truncates
            else tokens[0]
        )

    def encode_kind(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        if kind != "answer":
            sources = self.typed.tokenized(
                [draft.text for draft in drafts], add_special_tokens=kind == "source"
            )
            return [(ids, [IGNORE] * len(ids)) for ids in sources["input_ids"]]
        texts = [draft.completion for draft in drafts]
        if (
            self.rules is Rules.CURRENT
        ):  # the tokenizer adds the end token, so a typed one would be there twice
            texts = [text.removesuffix(self.tokenizer.eos_token or "") for text in texts]
        try:
            answers = self.typed.tokenized(texts, "text_target")["input_ids"]
        except Exception as error:  # as for a missing language, each in its own way
            cure = (
                "For a translation model, set src_lang and tgt_lang in its tokenizer_config.json."
            )
            raise UserError(
                f"model.path: the tokenizer fails on the answers ({first_line(error)}). {cure}"
            ) from None
        answers = [
            ids if self.end in ids[-2:] else [*ids, self.end] for ids in answers
        ]  # mBART's language is last
        return [(ids, ids) for ids in answers]

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        """The closing token stays, as in the tokenizer's own truncation."""
        ids, labels = tokens
        closing = next((count for count in (1, 2) if ids[limit:] and ids[-count] == self.end), 0)
        return ids[: limit - closing] + ids[len(ids) - closing :], labels[
            : limit - closing
        ] + labels[len(ids) - closing :]


class TextToText(Modality):
    row_encoder, peft_task, servable, decoder_only = SourceEncoder, "SEQ_2_SEQ_LM", False, False

    def auto_class(self) -> type[PreTrainedModel]:
        if getattr(self.config, "num_experts", None):
            raise ValueError(
                "its experts are separate modules, which ranks that route differently cannot train in step."
            )
        return auto.AutoModelForSeq2SeqLM

    def has_its_own_head(self) -> bool:
        """Since T5 1.1. transformers ties it anyway, and parts the two again if the checkpoint has both."""
        return self.config.model_type == "mt5" or not getattr(
            self.config, "scale_decoder_outputs", True
        )

    def towers(self) -> list[str]:
        return []

    @property
    def start(self) -> int | None:
        """The decoder's first input. None where that is the answer's last token, which names its language."""
        decoder = self.config.get_text_config(decoder=True)
        start = getattr(self.config, "decoder_start_token_id", None)
        return decoder.bos_token_id if start is None and self.config.sub_configs else start

    def collate(self, examples: Sequence[Example]) -> Inputs:
        if any(example.source is None for example in examples):
            raise UserError(
                "An encoder-decoder model's rows need the prompt's ids as `source`, beside the answer's."
            )
        sources = [example.source for example in examples if example.source is not None]
        answers = [example.input_ids for example in examples]
        shifted = [
            np.append(ids[-1] if self.start is None else self.start, ids[:-1]) for ids in answers
        ]
        return self._sources(sources) | {"decoder_input_ids": padded(shifted, self._padding)}

    @property
    def _padding(self) -> int:
        return (
            getattr(self.config, "pad_token_id", None) or 0
        )  # some families count positions by it

    def _sources(self, ids: list[np.ndarray]) -> Inputs:
        return {
            "input_ids": padded(ids, self._padding),
            "attention_mask": padded(list(map(np.ones_like, ids)), 0),
        }

    def blank(self, length: int) -> Example:
        return replace(super().blank(length), source=np.full(length, 3))

    def filler(self, sample: Sample, with_media: bool = False) -> Sample:
        return sample.filler(replace(self.blank(2), labels=np.full(2, IGNORE)))

    def prompt(self, examples: Sequence[Example]) -> Inputs:
        """With a cache that grows as it is used. T5's own has as many blocks as its encoder."""
        cache = {"past_key_values": EncoderDecoderCache(DynamicCache(), DynamicCache())}
        return self._sources([example.input_ids for example in examples]) | cache

    def answer_start(self, prompt_tokens: int) -> int:
        return 1

    def generation_values(self) -> dict[str, int]:
        return {} if self.start is None else {"decoder_start_token_id": self.start}
