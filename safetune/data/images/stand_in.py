"""For a plan from a recipe's `shape`, which reads no file: the family's processor at its defaults."""

import re

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast, ProcessorMixin

from safetune.compat.transformers import NO_VIDEO, parts_unchecked


def stand_in_processor(config: PreTrainedConfig) -> ProcessorMixin:
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    kind, backends = (
        PROCESSOR_MAPPING[type(config)],
        IMAGE_PROCESSOR_MAPPING_NAMES[config.model_type],
    )
    images = getattr(transformers, backends.get("pil") or backends["torchvision"])()
    given = {"image_processor": images, "tokenizer": _tokenizer(config)}
    with parts_unchecked():
        return kind(**{name: given.get(name, NO_VIDEO) for name in kind.get_attributes()})


def _tokenizer(config: PreTrainedConfig) -> PreTrainedTokenizerFast:
    """It knows only the tokens that the config names. Each other word is one unknown token."""
    named = (
        (re.fullmatch(r"(\w+)_token_(id|index)", key), value)
        for key, value in config.to_dict().items()
    )
    ids = {match[1]: value for match, value in named if match and type(value) is int}
    ids = {name: value for name, value in ids.items() if name not in ("bos", "eos", "pad")}
    core = Tokenizer(
        models.WordLevel(
            {"<unk>": 0} | {f"<{name}>": value for name, value in ids.items()}, "<unk>"
        )
    )
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": f"<{name}>" for name in ids}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<unk>", extra_special_tokens=special
    )
