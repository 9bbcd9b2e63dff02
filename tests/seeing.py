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
NO_VIDEO = type("NoVideo", (dict,), {"model_input_names": []})()
SIZES = [(70, 50), (40, 90), (120, 64), (64, 64), (150, 110)]


def unchecked():
    """Nothing here is a video, whose processor would need torchvision."""
    return patch.object(hf.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)


def with_small_images(config):
    """A few patches to an image, where its size is fixed."""
    vision = getattr(config, "vision_config", None)
    side, patch_size = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if type(side) is int and type(patch_size) is int and "sam" not in vision.model_type:
        vision.image_size = 4 * patch_size
        sizes = {"mm_tokens_per_image": 4, "image_seq_length": 4 if hasattr(config, "downsample_ratio") else 16}
        sizes["image_grid_pinpoints"] = [
            [a * vision.image_size, b * vision.image_size] for a, b in [(1, 2), (2, 1), (2, 2)]
        ]
        for key in sizes.keys() & vars(config).keys():
            setattr(config, key, sizes[key])
    config.get_text_config(decoder=True).vocab_size = VOCABULARY
    if hasattr(config, "vocab_size"):
        config.vocab_size = VOCABULARY
    text = config.get_text_config(decoder=True)
    text.max_position_embeddings = 2048
    return config


def _image_processor(family, config):
    backends = IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or IMAGE_PROCESSOR_MAPPING_NAMES[family]
    kind = getattr(
        hf, backends.get("torchvision" if hf.utils.is_torchvision_available() else "pil") or min(backends.values())
    )
    defaults, vision = kind().to_dict(), vars(config) | vars(getattr(config, "vision_config", None) or config)
    side = vision.get("image_size")
    side = side[0] if isinstance(side, list | tuple) else side
    values = {
        key: vision[key] for key in ("patch_size", "temporal_patch_size", "image_grid_pinpoints") if key in vision
    }
    values = {key: value for key, value in values.items() if type(defaults.get(key)) is type(value)}
    if "merge_size" in defaults:
        return kind(**values | {"merge_size": vision.get("spatial_merge_size", defaults["merge_size"])})
    for key in "size", "crop_size", "max_image_size", "pad_size":
        if side and isinstance(defaults.get(key), dict):
            values[key] = dict.fromkeys(
                defaults[key], 2 * side if key == "size" and "max_image_size" in defaults else side
            )
    return kind(**values)


def write_processor(config, folder):
    """It also gives `config` the ids of its tokens."""
    family = BORROWED.get(config.model_type, config.model_type)
    kind = getattr(hf, PROCESSOR_MAPPING_NAMES[family])
    source, tokenizer = inspect.getsource(importlib.import_module(kind.__module__)), byte_tokenizer()
    keys = {match[1]: key for key in vars(config) if (match := re.fullmatch(r"(\w+_token)_(id|index)", key))}
    usual = {"bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "decoder_start_token"}
    names = (set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) | set(keys)) - usual
    special = {name: f"<|{name.removesuffix('_token')}|>" for name in sorted(names)}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
        extra_special_tokens=special,
    )
    tokenizer.add_tokens(sorted(set(re.findall(r'"(<[^"\s{}]+>|\[IMG\w*\])"', source)))[:40], special_tokens=True)

    vision, options = (
        vars(getattr(config, "vision_config", None) or config),
        inspect.signature(kind.__init__).parameters,
    )
    known = vars(config) | {
        "patch_size": vision.get("patch_size"),
        "image_seq_length": getattr(config, "mm_tokens_per_image", getattr(config, "image_seq_length", None)),
    }
    known |= {
        "num_additional_image_tokens": int(
            "clip" in str(getattr(getattr(config, "vision_config", None), "model_type", ""))
            and "siglip" not in config.vision_config.model_type
        )
    }
    if hasattr(config, "scale_factor"):
        known["image_seq_len"] = 16 // config.scale_factor**2
    given = {key: known[key] for key in options if known.get(key) is not None and "token_i" not in key}
    parts = {"image_processor": _image_processor(family, config), "tokenizer": tokenizer}
    with unchecked():
        processor = kind(**given | {name: parts.get(name, NO_VIDEO) for name in kind.get_attributes()})
    for name, key in keys.items():
        if name not in usual:
            own = (
                getattr(processor, name, None)
                if name != "image_token"
                or "boi_token" not in keys
                or hasattr(processor, "full_image_sequence") is False
                else None
            )
            setattr(config, key, tokenizer.convert_tokens_to_ids(str(own or special[name])))
    config.bos_token_id, config.eos_token_id = 1, 2
    around = [special.get(f"vision_{edge}_token", "") if "grid_thw" in source else "" for edge in ("start", "end")]
    processor.chat_template = TEMPLATE.replace("IMAGE", repr(str(processor.image_token).join(around)))
    tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
    Path(folder, "processor_config.json").write_text(json.dumps(given | {"processor_class": kind.__name__}))


@cache
def load_processor(folder):
    with unchecked():
        return hf.AutoProcessor.from_pretrained(folder, video_processor=NO_VIDEO, feature_extractor=NO_VIDEO)


def picture(index, size=None):
    """Smooth, as a photograph is."""
    coarse = np.random.RandomState(index).randint(0, 255, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size or SIZES[index % len(SIZES)], Image.Resampling.BILINEAR)


def chat(index, images):
    """A second image comes in a second turn."""

    def asked(text, shown):
        return {"role": "user", "content": [*[{"type": "image"}] * shown, {"type": "text", "text": text}]}

    def answered(text):
        return {"role": "assistant", "content": [{"type": "text", "text": text}]}

    messages = [asked("What" + "?" * (index % 3), min(images, 1)), answered(f"It is {index}" + "!" * (index % 4))]
    messages += [asked("And?", images - 1), answered("More")] if images > 1 else []
    return {"messages": messages, "images": [f"{2 * index + at}.png" for at in range(images)]}


def write_chats(path, counts, first=0):
    rows = [chat(first + index, count) for index, count in enumerate(counts)]
    for name in (name for row in rows for name in row["images"]):
        picture(int(Path(name).stem)).save(Path(path).parent / name)
    write_rows(path, rows)
    return [row | {"folder": str(Path(path).parent)} for row in rows]


def inputs_of(processor, messages, images, **options):
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    images = images[: sum(part["type"] == "image" for message in messages for part in message["content"])]
    if not images:
        return {"input_ids": processor.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids}
    return dict(processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))


def summed_loss(model, row, only_last=False):
    """Each answer runs from the end of the prompt that a server would send to its end token."""
    processor, messages = load_processor(model.config.name_or_path), row["messages"]
    images = [Image.open(Path(row["folder"], name)) for name in row["images"]]
    inputs = inputs_of(processor, messages, images)
    inputs.pop("labels", None)
    ids = inputs["input_ids"][0]
    labels = torch.full_like(ids, -100)
    for at in [len(messages) - 1] if only_last else range(1, len(messages), 2):
        start = inputs_of(processor, messages[:at], images, add_generation_prompt=True)["input_ids"].shape[1]
        stop = start + ids[start:].tolist().index(processor.tokenizer.eos_token_id) + 1
        labels[start:stop] = ids[start:stop]
    logits = model(**inputs, use_cache=False).logits[0, -len(ids) : -1]
    return torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum"), int((labels != -100).sum())
