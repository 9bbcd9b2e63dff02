"""The chat formats that the tools know by name."""

import re

from safetune.recipe.convert.base_model import ModelInfo
from safetune.recipe.convert.source_file import SourceFile

# These two formats are often put on a model that has another or none, so we have their Jinja.
JINJA_TEMPLATES = {
    "chatml": (
        r"{% for turn in messages %}"
        r"{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}"
        r"{% endfor %}"
        r"{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
    "llama3": (
        r"{{ bos_token }}{% for turn in messages %}"
        r"{{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' }}"
        r"{{ turn.content | trim }}<|eot_id|>"
        r"{% endfor %}"
        r"{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"
    ),
}
# Each pattern matches the names of one maker's models, and of that maker's formats.
MAKERS = (
    r"llama",
    r"qwen|qwq",
    r"gemma",
    r"m[ia]\w*stral|[mp]ixtral",
    r"phi",
    r"deepseek",
    r"falcon",
    r"glm",
    r"granite",
)
# For other makers, a format is the model's own if this many of its first letters are in its name.
NAME_PREFIX_LENGTH = 4


def convert_named_format(file: SourceFile, model: ModelInfo, key: str, name: str) -> None:
    """Set `data.template` for the chat format `name`, which the file gives under `key`.

    A format is named after the models that it was made for, whose tokenizers have it too.
    """
    model_makers = [maker for maker in MAKERS if re.search(maker, model.name)]
    has_same_maker = any(re.search(maker, name) for maker in model_makers)
    is_models_own = has_same_maker or name[:NAME_PREFIX_LENGTH] in model.name
    tokenizer_has_it = is_models_own and "instruct" in model.name

    if name in JINJA_TEMPLATES and not tokenizer_has_it:
        file.recipe["data.template"] = JINJA_TEMPLATES[name]
    elif model_makers and not is_models_own:
        file.refuse(
            f"{key} {name}",
            "it is not this model's own format. data.template takes Jinja, or `chat` for the "
            "model's own",
            settled_by="data.template",
        )
    else:
        file.recipe["data.template"] = "chat"
        file.remarks.append(
            f"{key} {name} is taken from the tokenizer. One that has no template gets a plain one."
        )
