"""Small vision-language models with their processors, which are made by rule.

Also chats with images, and plain transformers' loss on one.
"""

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
from models import byte_tokenizer, write_rows
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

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
# Where a processor has one of these, it is the config's image token, and not the placeholder.
PATCH_TOKENS = "img_patch_token", "patch_token"
SIZES = [(70, 50), (40, 90), (120, 64), (64, 64), (150, 110)]


class NoVideo(dict):
    """Nothing here is a video, whose processor would need torchvision."""

    model_input_names = ()

    def __getattr__(self, name):
        if name.startswith(("_", "to_")):
            raise AttributeError(name)


def unchecked():
    """Return a context in which a processor accepts `NoVideo` as one of its parts."""
    return patch.object(hf.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)


def with_small_images(config):
    """Shrink the config's vocabulary, and its images where their size is fixed."""
    vision = getattr(config, "vision_config", None)
    side = getattr(vision, "image_size", None)
    patch_size = getattr(vision, "patch_size", None)
    if config.model_type == "aria":
        vision.image_size = 980
    elif type(side) is int and type(patch_size) is int and "sam" not in vision.model_type:
        side = 4 * patch_size
        vision.image_size = side
        sizes = {
            "mm_tokens_per_image": 4,
            "image_seq_length": 4 if hasattr(config, "downsample_ratio") else 16,
            "image_grid_pinpoints": [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]],
        }
        for key in sizes.keys() & vars(config).keys():
            setattr(config, key, sizes[key])
    text = config.get_text_config(decoder=True)
    for part in config, text:
        for key in {"vocab_size", "vocab_size_per_layer_input"} & vars(part).keys():
            setattr(part, key, VOCABULARY)
    text.max_position_embeddings = 2048
    return config


def _image_processor_class(family, config):
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type)
    if not names:
        names = IMAGE_PROCESSOR_MAPPING_NAMES[family]
    backend = "torchvision" if hf.utils.is_torchvision_available() else "pil"
    return getattr(hf, names.get(backend) or min(names.values()))


def _image_processor(family, config):
    """Return the family's image processor, with the sizes that the config has."""
    processor_class = _image_processor_class(family, config)
    defaults = processor_class().to_dict()
    vision = vars(config) | vars(getattr(config, "vision_config", None) or config)
    values = {}
    for key in "patch_size", "temporal_patch_size", "image_grid_pinpoints":
        if key in vision and type(defaults.get(key)) is type(vision[key]):
            values[key] = vision[key]
    if "merge_size" in defaults:
        values["merge_size"] = vision.get("spatial_merge_size", defaults["merge_size"])
        return processor_class(**values)

    side = vision.get("image_size")
    if isinstance(side, list | tuple):
        side = side[0]
    for key in "size", "crop_size", "max_image_size", "pad_size":
        if side and isinstance(defaults.get(key), dict):
            in_tiles = key == "size" and "max_image_size" in defaults
            values[key] = dict.fromkeys(defaults[key], 2 * side if in_tiles else side)
    return processor_class(**values | IMAGE_PROCESSORS.get(family, {}))


def _tokenizer(source, names):
    """Return a tokenizer with the tokens that the processor's source asks for or spells out."""
    asked_for = re.findall(r"tokenizer\.(?!add_|convert_)(\w+_token)(?:_id)?\b", source)
    names = {*names, *asked_for} - USUAL_TOKENS
    special = {name: f"<|{name.removesuffix('_token')}|>" for name in sorted(names)}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        extra_special_tokens=special,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
    )
    spelt_out = set(re.findall(r'"(<[^"\s{}]+>|\[IMG\w*\])"', source))
    tokenizer.add_tokens(sorted(spelt_out)[:40], special_tokens=True)
    return tokenizer


def _settings(processor_class, config):
    """Return the arguments of the processor that follow from the config."""
    vision = getattr(config, "vision_config", None) or config
    known = vars(config) | {"patch_size": getattr(vision, "patch_size", None)}
    known["image_seq_length"] = known.get("mm_tokens_per_image") or known.get("image_seq_length")
    known["num_additional_image_tokens"] = 1 if vision.model_type == "clip_vision_model" else 0
    known["image_seq_len"] = None
    if "scale_factor" in known:
        known["image_seq_len"] = 16 // config.scale_factor**2
    settings = {}
    for key in inspect.signature(processor_class.__init__).parameters:
        if known.get(key) is not None and "token_i" not in key:
            settings[key] = known[key]
    return settings | PROCESSORS.get(config.model_type, {})


def _token_keys(config):
    """Map the name of each token that the config has an id for to the key of that id."""
    keys = {}
    for key in vars(config):
        match = re.fullmatch(r"(\w+_token)_(id|index)", key)
        if match:
            keys[match[1]] = key
    return keys


def _token_text(name, processor, tokenizer):
    """Return the processor's own spelling of a token, or else the tokenizer's."""
    attributes = [name]
    if name == "image_token":
        attributes = [*PATCH_TOKENS, name]
        if hasattr(processor, "full_image_sequence"):
            attributes = []
    for attribute in attributes:
        if getattr(processor, attribute, None):
            return str(getattr(processor, attribute))
    return str(getattr(tokenizer, name))


def _chat_template(processor, tokenizer, source):
    image = str(getattr(processor, "image_token", ""))
    if "grid_thw" in source:
        start = getattr(tokenizer, "vision_start_token", "")
        end = getattr(tokenizer, "vision_end_token", "")
        image = f"{start}{image}{end}"
    return TEMPLATE.replace("IMAGE", repr(image))


def write_processor(config, folder):
    """Write a processor that suits `config`, and give `config` the ids of its tokens."""
    family = BORROWED.get(config.model_type, config.model_type)
    processor_class = getattr(hf, PROCESSOR_MAPPING_NAMES[family])
    source = inspect.getsource(importlib.import_module(processor_class.__module__))
    token_keys = _token_keys(config)
    tokenizer = _tokenizer(source, token_keys)
    settings = _settings(processor_class, config)
    known_parts = {"image_processor": _image_processor(family, config), "tokenizer": tokenizer}
    parts = {name: known_parts.get(name, NoVideo()) for name in processor_class.get_attributes()}
    with unchecked():
        processor = processor_class(**settings | parts)

    for name, key in token_keys.items():
        if name not in USUAL_TOKENS:
            text = _token_text(name, processor, tokenizer)
            setattr(config, key, tokenizer.convert_tokens_to_ids(text))
    config.bos_token_id = 1
    config.eos_token_id = 2

    template = _chat_template(processor, tokenizer, source)
    if "chat_template" in inspect.signature(processor_class.__init__).parameters:
        Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    else:
        tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    saved_settings = settings | {"processor_class": processor_class.__name__}
    Path(folder, "processor_config.json").write_text(json.dumps(saved_settings))


@cache
def load_processor(folder):
    with unchecked():
        return hf.AutoProcessor.from_pretrained(
            folder, video_processor=NoVideo(), feature_extractor=NoVideo()
        )


def picture(index, size=None):
    """Return a random image that is smooth, as a photograph is."""
    coarse = np.random.RandomState(index).randint(0, 255, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(
        size or SIZES[index % len(SIZES)], Image.Resampling.BILINEAR
    )


def _question(text, images):
    content = [{"type": "image"} for _ in range(images)]
    return {"role": "user", "content": [*content, {"type": "text", "text": text}]}


def _answer(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def chat(index, images):
    """Return a chat with this many images. All but the first come in a second turn."""
    messages = [
        _question("What" + "?" * (index % 3), min(images, 1)),
        _answer(f"It is {index}" + "!" * (index % 4)),
    ]
    if images > 1:
        messages += [_question("And?", images - 1), _answer("More")]
    files = [f"{2 * index + number}.png" for number in range(images)]
    return {"messages": messages, "images": files}


def write_chats(path, counts, first=0):
    """Write a chat for each count of images, with the images beside the file. Return the rows."""
    folder = Path(path).parent
    rows = [chat(first + index, count) for index, count in enumerate(counts)]
    for row in rows:
        for name in row["images"]:
            picture(int(Path(name).stem)).save(folder / name)
    write_rows(path, rows)
    return [row | {"folder": str(folder)} for row in rows]


def inputs_of(processor, messages, images, **options):
    """Return the model's inputs for these messages, with as many images as they show."""
    tokenizer = processor.tokenizer
    template = processor.chat_template or tokenizer.chat_template
    text = tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )
    part_types = [part["type"] for message in messages for part in message["content"]]
    images = images[: part_types.count("image")]
    if not images:
        return {
            "input_ids": tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        }
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    return dict(inputs.to(torch.float32))


def _labels_of_answers(ids, tokenizer, only_last):
    """An answer runs from just after its header to its end token."""
    header = tokenizer("assistant:\n", add_special_tokens=False).input_ids
    tokens = ids.tolist()
    starts = [
        position
        for position in range(len(header), len(tokens))
        if tokens[position - len(header) : position] == header
    ]
    if only_last:
        starts = starts[-1:]
    labels = torch.full_like(ids, -100)
    for start in starts:
        stop = tokens.index(tokenizer.eos_token_id, start) + 1
        labels[start:stop] = ids[start:stop]
    return labels


def summed_loss(model, row, only_last=False):
    """Return the loss summed over the answers of a chat, and their number of tokens."""
    processor = load_processor(model.config.name_or_path)
    images = [Image.open(Path(row["folder"], name)) for name in row["images"]]
    inputs = inputs_of(processor, row["messages"], images)
    inputs.pop("labels", None)
    ids = inputs["input_ids"][0]
    labels = _labels_of_answers(ids, processor.tokenizer, only_last)
    logits = model(**inputs, use_cache=False).logits[0, -len(ids) : -1]
    loss = torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
    return loss, int((labels != -100).sum())
