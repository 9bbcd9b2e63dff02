"""How to use a result, in words, for the end of a run."""

import json
import shlex
import textwrap
from pathlib import Path

from safetune.export.vllm_command import how_to_serve
from safetune.modalities.text import Modality
from safetune.model.weights.formats.supported import released_format
from safetune.recipe.schema import PROMPT_METHODS, Json, ModelSection, Recipe

# The keys of `data` that a server's inputs must follow too.
REMINDERS = {
    "prompt_template": "Write each prompt as training did: {}",
    "max_pixels": "Training scaled each image down to at most {} pixels.",
}
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def how_to_use(recipe: Recipe, folder: Path, modality: Modality) -> str:
    """Return the lines that tell a user how to load and serve the result in `folder`."""
    obstacle = _why_to_merge_first(recipe, modality)
    if obstacle is None:
        reader = "Processor" if modality.most_media else "Tokenizer"
        model_class = modality.auto_class().__name__
        code = loading_code(recipe, str(folder), model_class, modality.loading_options(), reader)
        lines = ["Load it:", textwrap.indent(code, "    ")]
        serving = how_to_serve(recipe, folder, modality)
        if serving:
            lines.append(serving)
    else:
        lines = [
            f"{obstacle} To load or serve it, merge it first:",
            "    " + shlex.join(["safetune", "merge", str(folder), "merged"]),
        ]
    for key, value in _serving_settings(recipe).items():
        lines.append(REMINDERS[key].format(json.dumps(value, ensure_ascii=False)))
    return "\n".join(lines)


def loading_code(
    recipe: Recipe,
    folder: str,
    model_class: str = "AutoModelForCausalLM",
    config_values: Json | None = None,
    reader: str = "Tokenizer",
) -> str:
    """Return Python that loads the result with plain transformers and PEFT.

    `config_values` are passed to the base beside the recipe's. `reader` is Tokenizer or Processor.
    """
    model = recipe.model
    folder_arguments = repr(folder)
    if model.trust_remote_code:
        folder_arguments += ", trust_remote_code=True"
    if recipe.adapter.method == "none":
        return (
            f"from transformers import {model_class}\n"
            f"model = {model_class}.from_pretrained({folder_arguments})"
        )

    arguments = _base_arguments(model, config_values or {})
    if model.encoder:
        imports = ["AutoModel", "AutoModelForCausalLM", "VisionEncoderDecoderModel"]
        encoder = f"AutoModel.from_pretrained({model.encoder!r})"
        decoder = f"AutoModelForCausalLM.from_pretrained({arguments}, add_cross_attention=True)"
        base = f"VisionEncoderDecoderModel(encoder={encoder}, decoder={decoder})"
    else:
        imports = [model_class]
        base = f"{model_class}.from_pretrained({arguments})"
    imports.append(f"Auto{reader}")
    if model.quantize != "none":
        imports.append("BitsAndBytesConfig")

    lines = [
        "from peft import PeftModel",
        f"from transformers import {', '.join(imports)}",
        f"{reader.lower()} = Auto{reader}.from_pretrained({folder_arguments})",
        f"base = {base}",
    ]
    if model.new_tokens:
        if reader == "Processor":
            lines.append("tokenizer = processor.tokenizer")
        size = "max(len(tokenizer), base.get_input_embeddings().num_embeddings)"
        lines.append(f"base.resize_token_embeddings({size})")
    lines.append(f"model = PeftModel.from_pretrained(base, {folder!r})")
    return "\n".join(lines)


def _serving_settings(recipe: Recipe) -> Json:
    values = {key: getattr(recipe.data, key) for key in REMINDERS}
    return {key: value for key, value in values.items() if value}


def _base_arguments(model: ModelSection, config_values: Json) -> str:
    """Return the arguments of `from_pretrained` that give the base as training had it."""
    dtype = TORCH_DTYPES.get(model.dtype)
    arguments = [repr(model.path)]
    if dtype:
        arguments.append(f"dtype={dtype!r}")
    if model.revision:
        arguments.append(f"revision={model.revision!r}")
    if model.trust_remote_code:
        arguments.append("trust_remote_code=True")
    for key, value in (model.config | config_values).items():
        arguments.append(f"{key}={value!r}")

    if model.quantize != "none":
        four_bit = [
            "load_in_4bit=True",
            f"bnb_4bit_quant_type={model.quantize!r}",
            f"bnb_4bit_use_double_quant={model.double_quant}",
        ]
        if dtype:
            four_bit.append(f"bnb_4bit_compute_dtype={dtype!r}")
        arguments.append(f"quantization_config=BitsAndBytesConfig({', '.join(four_bit)})")
    return ", ".join(arguments)


def _why_to_merge_first(recipe: Recipe, modality: Modality) -> str | None:
    """Return why plain PEFT would not give the trained model, or None if it would."""
    if not _peft_gives_the_trained_model(recipe, modality):
        return "transformers would round the base otherwise."
    released = released_format(modality.config)
    can_be_merged = recipe.adapter.method not in ("none", *PROMPT_METHODS)
    if released and can_be_merged and not released.takes_adapter(recipe.adapter):
        return f"PEFT cannot put this adapter on this base in {released.name}."
    return None


def _peft_gives_the_trained_model(recipe: Recipe, modality: Modality) -> bool:
    """Whether transformers, asked for 4 bits, rounds exactly the weights that training rounded."""
    model = recipe.model
    adapter = recipe.adapter
    if model.quantize == "none":
        return True
    if adapter.method in PROMPT_METHODS:  # a prompt cannot be merged, so there is no better way
        return True
    if adapter.init == "pissa":  # training rounded what PiSSA left of each weight
        return False
    if released_format(modality.config):
        return False  # transformers keeps such a checkpoint in its own format

    # transformers leaves stacked experts dense.
    text_config = vars(modality.config.get_text_config(decoder=True))
    has_experts = any("experts" in key and value for key, value in text_config.items())
    if has_experts and model.quantize_experts:
        return False

    # It also rounds layers that training kept dense: new ones, and those that were trained whole.
    trained_whole = set(adapter.modules_to_save) - {"lm_head", "embed_tokens"}
    has_new_pooler = recipe.objective.has_head and not modality.causal
    return not (trained_whole or model.encoder or adapter.train_projector or has_new_pooler)
