"""A processor for a plan from a recipe's `shape`, which reads no file."""

import re

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast, ProcessorMixin

from safetune.compat.transformers import NO_VIDEO, parts_unchecked

UNKNOWN = "<unk>"


def stand_in_processor(config: PreTrainedConfig) -> ProcessorMixin:
    """Returns the processor of the config's family, with its default settings."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    processor_class = PROCESSOR_MAPPING[type(config)]
    backends = IMAGE_PROCESSOR_MAPPING_NAMES[config.model_type]
    image_processor_class = getattr(transformers, backends.get("pil") or backends["torchvision"])
    known_parts = {"image_processor": image_processor_class(), "tokenizer": _tokenizer(config)}
    parts = {name: known_parts.get(name, NO_VIDEO) for name in processor_class.get_attributes()}
    with parts_unchecked():
        return processor_class(**parts)


def _tokenizer(config: PreTrainedConfig) -> PreTrainedTokenizerFast:
    """It knows only the tokens that the config names. Each other word is one unknown token."""
    vocabulary = {UNKNOWN: 0}
    special_tokens = {}
    for key, value in config.to_dict().items():
        match = re.fullmatch(r"(\w+)_token_(id|index)", key)
        if not match or type(value) is not int or match[1] in ("bos", "eos", "pad"):
            continue
        name = match[1]
        vocabulary[f"<{name}>"] = value
        special_tokens[f"{name}_token"] = f"<{name}>"

    backend = Tokenizer(models.WordLevel(vocabulary, UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=UNKNOWN, extra_special_tokens=special_tokens
    )
