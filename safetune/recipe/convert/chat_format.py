"""The chat formats that the tools know by name."""

import re

from safetune.recipe.convert.base_model import BaseModel
from safetune.recipe.convert.source_file import SourceFile

# These two are often put on a model that has another format or none, so they are written out.
WRITTEN_OUT = {
    "chatml": (
        r"{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}{% endfor %}"
        r"{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
    "llama3": (
        r"{{ bos_token }}{% for turn in messages %}{{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' }}"
        r"{{ turn.content | trim }}<|eot_id|>{% endfor %}"
        r"{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"
    ),
}
# Words in the names of models and of formats. Those of one pattern belong to one maker.
MAKERS = (
    "llama",
    "qwen|qwq",
    "gemma",
    "m[ia]\\w*stral|[mp]ixtral",
    "phi",
    "deepseek",
    "falcon",
    "glm",
    "granite",
)


def convert_named_format(file: SourceFile, model: BaseModel, key: str, name: str) -> None:
    """A format is named after the models that it was made for, whose tokenizers have it too."""
    makers = [maker for maker in MAKERS if re.search(maker, model.name)]
    is_its_own = any(re.search(maker, name) for maker in makers) or name[:4] in model.name
    if name in WRITTEN_OUT and not (is_its_own and "instruct" in model.name):
        file.recipe["data.template"] = WRITTEN_OUT[name]
    elif makers and not is_its_own:
        why = "it is not this model's own format. data.template takes Jinja, or `chat` for the model's own"
        file.refuse(f"{key} {name}", why, "data.template")
    else:
        file.recipe["data.template"] = "chat"
        file.remarks.append(
            f"{key} {name} is taken from the tokenizer. One that has no template gets a plain one."
        )
