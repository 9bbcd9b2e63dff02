"""transformers' `generate`, taken one token at a time.

`generate` prepares a family's inputs, positions, cache and penalties, and then calls a decoding
loop, which a caller may supply. A `Decoder` gives such a loop the private steps of the usual one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList, masking_utils
from transformers.utils import ModelOutput

from safetune.compat.kv_cache import select_cache_rows
from safetune.compat.transformers import temporarily_replaced

T = TypeVar("T")


@dataclass
class Decoder:
    """A batch in the middle of generation. All logits are [rows, vocabulary], in fp32."""

    model: nn.Module
    input_ids: Tensor  # [rows, tokens so far]
    penalties: LogitsProcessorList  # those of the generation config, for the first rows
    config: GenerationConfig
    model_kwargs: dict[str, Any]  # the cache, the mask, the positions and the like
    has_begun: bool = False

    def read_prompts(self) -> Tensor:
        """Run the model on the prompts, and return the logits of each answer's first token."""
        self.has_begun = True
        return self._logits_of(self.model._prefill(self.input_ids, self.config, self.model_kwargs))

    def advance(self, tokens: Tensor) -> Tensor:
        """Run the model on one more token of each row, and return the logits of the next."""
        self.input_ids = torch.cat([self.input_ids, tokens[:, None]], dim=1)
        new_tokens = 1 if self.model_kwargs["use_cache"] else None
        inputs = self.model.prepare_inputs_for_generation(
            self.input_ids, next_sequence_length=new_tokens, **self.model_kwargs
        )
        return self._logits_of(self.model(**inputs, return_dict=True))

    def select_rows(self, rows: Tensor) -> None:
        """Go on with only these rows, which may repeat. Some families keep state that it misses."""
        self.input_ids = self.input_ids[rows]
        for name, value in self.model_kwargs.items():
            if isinstance(value, Cache):
                if self.has_begun:
                    select_cache_rows(value, rows)
            elif torch.is_tensor(value) and value.dim() > 1:
                # Positions may have an axis for time, height and width before that of the rows.
                axis = -2 if name == "position_ids" else 0
                self.model_kwargs[name] = value.index_select(axis, rows)

    def _logits_of(self, outputs: ModelOutput) -> Tensor:
        self.model_kwargs = self.model._update_model_kwargs_for_generation(
            outputs, self.model_kwargs, is_encoder_decoder=self.model.config.is_encoder_decoder
        )
        # A view would keep the logits of all the prompts' tokens.
        return outputs.logits[:, -1].to(torch.float32, copy=True)


def generate_with(loop: Callable[[Decoder], T], model: nn.Module, **arguments: Any) -> T:
    """Call `model.generate(**arguments)` with `loop` to decode, and return what that returns."""
    results = []

    def decode(
        model: nn.Module,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: object,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        decoder = Decoder(model, input_ids, logits_processor, generation_config, model_kwargs)
        results.append(loop(decoder))
        return input_ids

    model.generate(
        **arguments,
        custom_generate=decode,
        # These overrule the model's generation config, whose sampling we do not use.
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        use_cache=True,
        # With a static cache, transformers would compile a model whose weights come and go.
        disable_compile=True,
    )
    return results[0]


@contextmanager
def padding_not_looked_for() -> Iterator[None]:
    """Inside, a padding mask is taken to hide something. To check would wait for the device."""
    can_do_without_mask = masking_utils._ignore_causal_mask_sdpa

    def without_looking(padding_mask: Tensor | None, *args: Any, **kwargs: Any) -> bool:
        return padding_mask is None and can_do_without_mask(None, *args, **kwargs)

    with temporarily_replaced(masking_utils, "_ignore_causal_mask_sdpa", without_looking):
        yield
