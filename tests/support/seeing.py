"""Small vision-language models with their processors, made by rule, and plain transformers' loss on a chat."""

import importlib
import inspect
import json
import re
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from support.models import byte_tokenizer, write_rows

VOCABULARY = 401
TEMPLATE = """{{ bos_token }}{% for message in messages %}{{ message.role }}:
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}{% endif %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}assistant:
{% endif %}"""
# Those that transformers gives no processor of their own borrow one.
BORROWED = {"glm_ocr": "glm46v", "glmga": "glm46v", "fast_vlm": "llava", "cosmos3_omni": "qwen3_vl"}
BORROWED |= {"glm4v_moe": "glm4v", "qwen3_vl_moe": "qwen3_vl"}
USUAL_TOKENS = {
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
    "sep_token",
    "decoder_start_token",
}
# What a checkpoint's files would say, for an image or a tile of 4 × 4 patches.
CONFIGS = {
    "aria": {
        "projector_patch_to_query_dict": {900: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "mllama": {
        "vision_config": {
            "intermediate_layers_indices": [0],
            "num_global_layers": 1,
            "vision_output_dim": 2560,
        }
    },
    "vipllava": {"vision_feature_layer": [-2, -1]},
}
PROCESSORS = {
    "aria": {"size_conversion": {490: 4, 980: 4}},
    "deepseek_vl": {"num_image_tokens": 16},
    "granite_docling": {"image_seq_len": 1},
    "llava_onevision": {"num_image_tokens": 16},
    "vipllava": {"vision_feature_select_strategy": "default"},
}
IMAGE_PROCESSORS = {
    "cohere2_vision": {"max_patches": 3, "patch_size": 2},
    "internvl": {"max_patches": 3},
    "gemma4": {"max_soft_tokens": 70},
}
PATCH_TOKENS = (
    "img_patch_token",
    "patch_token",
)  # where the config's image token is not the placeholder
SIZES = [(70, 50), (40, 90), (120, 64), (64, 64), (150, 110)]


class NoVideo(dict):
    """Nothing here is a video, whose processor would need torchvision."""

    model_input_names = ()

    def __getattr__(self, name):
        if name.startswith(("_", "to_")):
            raise AttributeError(name)


def unchecked():
    return patch.object(hf.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)


def with_small_images(config):
    """Where their size is fixed."""
    vision, text = getattr(config, "vision_config", None), config.get_text_config(decoder=True)
    side, patch_size = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if config.model_type == "aria":
        vision.image_size = 980
    elif type(side) is int and type(patch_size) is int and "sam" not in vision.model_type:
        vision.image_size = side = 4 * patch_size
        sizes = {
            "mm_tokens_per_image": 4,
            "image_seq_length": 4 if hasattr(config, "downsample_ratio") else 16,
        }
        sizes["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]
        for key in sizes.keys() & vars(config).keys():
            setattr(config, key, sizes[key])
    for part in config, text:
        for key in {"vocab_size", "vocab_size_per_layer_input"} & vars(part).keys():
            setattr(part, key, VOCABULARY)
    text.max_position_embeddings = 2048
    return config


def _image_processor(family, config):
    backends = (
        IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type)
        or IMAGE_PROCESSOR_MAPPING_NAMES[family]
    )
    backend = "torchvision" if hf.utils.is_torchvision_available() else "pil"
    kind = getattr(hf, backends.get(backend) or min(backends.values()))
    defaults, vision = (
        kind().to_dict(),
        vars(config) | vars(getattr(config, "vision_config", None) or config),
    )
    side = vision.get("image_size")
    side = side[0] if isinstance(side, list | tuple) else side
    keys = "patch_size", "temporal_patch_size", "image_grid_pinpoints"
    values = {
        key: vision[key]
        for key in keys
        if key in vision and type(defaults.get(key)) is type(vision[key])
    }
    if "merge_size" in defaults:
        return kind(
            **values | {"merge_size": vision.get("spatial_merge_size", defaults["merge_size"])}
        )
    for key in "size", "crop_size", "max_image_size", "pad_size":
        if side and isinstance(defaults.get(key), dict):
            in_tiles = key == "size" and "max_image_size" in defaults
            values[key] = dict.fromkeys(defaults[key], 2 * side if in_tiles else side)
    return kind(**values | IMAGE_PROCESSORS.get(family, {}))


def _tokenizer(source, names):
    """With the tokens that the processor's source asks it for, or spells out."""
    names = {
        *names,
        *re.findall(r"tokenizer\.(?!add_|convert_)(\w+_token)(?:_id)?\b", source),
    } - USUAL_TOKENS
    special = {name: f"<|{name.removesuffix('_token')}|>" for name in sorted(names)}
    usual = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    core = byte_tokenizer().backend_tokenizer
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=special, **usual
    )
    tokenizer.add_tokens(
        sorted(set(re.findall(r'"(<[^"\s{}]+>|\[IMG\w*\])"', source)))[:40], special_tokens=True
    )
    return tokenizer


def _settings(kind, config):
    vision = getattr(config, "vision_config", None) or config
    known = vars(config) | {"patch_size": getattr(vision, "patch_size", None)}
    known["image_seq_length"] = known.get("mm_tokens_per_image") or known.get("image_seq_length")
    known["num_additional_image_tokens"] = int(vision.model_type == "clip_vision_model")
    known["image_seq_len"] = 16 // config.scale_factor**2 if "scale_factor" in known else None
    asked = inspect.signature(kind.__init__).parameters
    given = {
        key: known[key] for key in asked if known.get(key) is not None and "token_i" not in key
    }
    return given | PROCESSORS.get(config.model_type, {})


def write_processor(config, folder):
    """It also gives `config` the ids of its tokens."""
    family = BORROWED.get(config.model_type, config.model_type)
    kind = getattr(hf, PROCESSOR_MAPPING_NAMES[family])
    source = inspect.getsource(importlib.import_module(kind.__module__))
    keys = {
        match[1]: key
        for key in vars(config)
        if (match := re.fullmatch(r"(\w+_token)_(id|index)", key))
    }
    tokenizer, settings = _tokenizer(source, keys), _settings(kind, config)
    parts = {"image_processor": _image_processor(family, config), "tokenizer": tokenizer}
    with unchecked():
        processor = kind(
            **settings | {name: parts.get(name, NoVideo()) for name in kind.get_attributes()}
        )
    placeholder = str(getattr(processor, "image_token", ""))
    for name, key in keys.items():
        own = (
            getattr(processor, each, None)
            for each in (*PATCH_TOKENS * (name == "image_token"), name)
        )
        own = (
            None
            if name == "image_token" and hasattr(processor, "full_image_sequence")
            else next(filter(None, own), None)
        )
        if name not in USUAL_TOKENS:
            setattr(
                config, key, tokenizer.convert_tokens_to_ids(str(own or getattr(tokenizer, name)))
            )
    config.bos_token_id, config.eos_token_id = 1, 2
    around = [
        getattr(tokenizer, f"vision_{edge}_token", "") * ("grid_thw" in source)
        for edge in ("start", "end")
    ]
    template = TEMPLATE.replace("IMAGE", repr(placeholder.join(around)))
    if "chat_template" in inspect.signature(kind.__init__).parameters:
        Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    else:
        tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(
        json.dumps(settings | {"processor_class": kind.__name__})
    )


@cache
def load_processor(folder):
    with unchecked():
        return hf.AutoProcessor.from_pretrained(
            folder, video_processor=NoVideo(), feature_extractor=NoVideo()
        )


def picture(index, size=None):
    """Smooth, as a photograph is."""
    coarse = np.random.RandomState(index).randint(0, 255, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(
        size or SIZES[index % len(SIZES)], Image.Resampling.BILINEAR
    )


def chat(index, images):
    """A second image comes in a second turn."""

    def asked(text, shown):
        return {
            "role": "user",
            "content": [*[{"type": "image"}] * shown, {"type": "text", "text": text}],
        }

    def answered(text):
        return {"role": "assistant", "content": [{"type": "text", "text": text}]}

    messages = [
        asked("What" + "?" * (index % 3), min(images, 1)),
        answered(f"It is {index}" + "!" * (index % 4)),
    ]
    messages += [asked("And?", images - 1), answered("More")] if images > 1 else []
    return {"messages": messages, "images": [f"{2 * index + at}.png" for at in range(images)]}


def write_chats(path, counts, first=0):
    rows = [chat(first + index, count) for index, count in enumerate(counts)]
    for name in (name for row in rows for name in row["images"]):
        picture(int(Path(name).stem)).save(Path(path).parent / name)
    write_rows(path, rows)
    return [row | {"folder": str(Path(path).parent)} for row in rows]


def inputs_of(processor, messages, images, **options):
    template = processor.chat_template or processor.tokenizer.chat_template
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )
    images = images[
        : sum(part["type"] == "image" for message in messages for part in message["content"])
    ]
    if not images:
        return {
            "input_ids": processor.tokenizer(
                text, add_special_tokens=False, return_tensors="pt"
            ).input_ids
        }
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    return dict(inputs.to(torch.float32))


def summed_loss(model, row, only_last=False):
    """Each answer runs from its header to its end token."""
    processor, messages = load_processor(model.config.name_or_path), row["messages"]
    images = [Image.open(Path(row["folder"], name)) for name in row["images"]]
    inputs = inputs_of(processor, messages, images)
    inputs.pop("labels", None)
    ids = inputs["input_ids"][0]
    labels = torch.full_like(ids, -100)
    header = processor.tokenizer("assistant:\n", add_special_tokens=False).input_ids
    starts = [at for at in range(len(ids)) if ids[max(at - len(header), 0) : at].tolist() == header]
    for start in starts[-1:] if only_last else starts:
        stop = start + ids[start:].tolist().index(processor.tokenizer.eos_token_id) + 1
        labels[start:stop] = ids[start:stop]
    logits = model(**inputs, use_cache=False).logits[0, -len(ids) : -1]
    return torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum"), int(
        (labels != -100).sum()
    )
