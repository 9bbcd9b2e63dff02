"""How to use a result, in words: for the model card and for the end of a run."""

import json
import shlex
from pathlib import Path

import yaml

from safetune.export.vllm_command import how_to_serve
from safetune.modalities.text import Modality
from safetune.model.weights.formats.supported import released_format
from safetune.recipe.files import to_yaml
from safetune.recipe.schema import PROMPT_METHODS, Json, Recipe

REMINDERS = {
    "prompt_template": "Write each prompt as training did: {}",
    "max_pixels": "Training scaled each image down to at most {} pixels.",
}
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def loading_code(
    recipe: Recipe,
    folder: str,
    kind: str = "AutoModelForCausalLM",
    more: Json | None = None,
    reader: str = "Tokenizer",
) -> str:
    model = recipe.model
    imports, options = [kind, f"Auto{reader}"], [repr(model.path)]
    if recipe.adapter.method == "none":
        trust = ", trust_remote_code=True" if model.trust_remote_code else ""
        return f"from transformers import {kind}\nmodel = {kind}.from_pretrained({folder!r}{trust})"
    dtype = TORCH_DTYPES.get(model.dtype)
    options += [f"dtype={dtype!r}"] if dtype else []
    options += [f"revision={model.revision!r}"] if model.revision else []
    options += ["trust_remote_code=True"] if model.trust_remote_code else []
    options += [f"{key}={value!r}" for key, value in (model.config | (more or {})).items()]
    if model.quantize != "none":
        imports.append("BitsAndBytesConfig")
        bits = f"bnb_4bit_quant_type={model.quantize!r}, bnb_4bit_use_double_quant={model.double_quant}"
        bits += f", bnb_4bit_compute_dtype={dtype!r}" if dtype else ""
        options.append(f"quantization_config=BitsAndBytesConfig(load_in_4bit=True, {bits})")
    base = f"{kind}.from_pretrained({', '.join(options)})"
    if model.encoder:
        imports[:1] = ["AutoModel", "AutoModelForCausalLM", "VisionEncoderDecoderModel"]
        decoder = (
            f"AutoModelForCausalLM.from_pretrained({', '.join(options)}, add_cross_attention=True)"
        )
        base = f"VisionEncoderDecoderModel(encoder=AutoModel.from_pretrained({model.encoder!r}), decoder={decoder})"
    lines = ["from peft import PeftModel", f"from transformers import {', '.join(imports)}"]
    lines += [f"{reader.lower()} = Auto{reader}.from_pretrained({folder!r})", f"base = {base}"]
    if model.new_tokens:
        lines += ["tokenizer = processor.tokenizer"] * (reader != "Tokenizer")
        lines.append(
            "base.resize_token_embeddings(max(len(tokenizer), base.get_input_embeddings().num_embeddings))"
        )
    return "\n".join([*lines, f"model = PeftModel.from_pretrained(base, {folder!r})"])


def how_to_use(recipe: Recipe, folder: Path, modality: Modality) -> str:
    if not _peft_gives_the_trained_model(recipe, modality):
        command = shlex.join(["safetune", "merge", str(folder), "merged"])
        advice = f"transformers would round the base otherwise. To load or serve it, merge it first:\n    {command}"
        return "\n".join(filter(None, [advice, _prompt_reminder(recipe)]))
    reader = "Processor" if modality.most_media else "Tokenizer"
    code = loading_code(
        recipe, str(folder), modality.auto_class().__name__, modality.loading_options(), reader
    )
    code = "\n".join(f"    {line}" for line in code.splitlines())
    serve = how_to_serve(recipe, folder, modality)
    return "\n".join(filter(None, [f"Load it:\n{code}", serve, _prompt_reminder(recipe)]))


def _peft_gives_the_trained_model(recipe: Recipe, modality: Modality) -> bool:
    """With a base that transformers holds in 4 bits, which must then be the bits that training had."""
    model = recipe.model
    if (
        model.quantize == "none" or recipe.adapter.method in PROMPT_METHODS
    ):  # a prompt cannot be merged
        return True
    if recipe.adapter.init == "pissa":  # training rounded what PiSSA left of each weight
        return False
    if released_format(modality.config):  # transformers keeps those as they are
        return False
    # It leaves stacked experts dense, and rounds layers that training kept dense: new ones, and those trained whole.
    text = vars(modality.config.get_text_config(decoder=True))
    has_experts = any("experts" in key and value for key, value in text.items())
    trained_whole = set(recipe.adapter.modules_to_save) - {"lm_head", "embed_tokens"}
    new_layers = (
        model.encoder
        or recipe.adapter.train_projector
        or (recipe.objective.has_head and not modality.causal)
    )
    return not ((has_experts and model.quantize_experts) or trained_whole or new_layers)


def _prompt_reminder(recipe: Recipe) -> str:
    settings = _serving_settings(recipe).items()
    return "\n".join(
        REMINDERS[key].format(json.dumps(value, ensure_ascii=False)) for key, value in settings
    )


def _serving_settings(recipe: Recipe) -> Json:
    """Those of `data` that a server's inputs must follow too."""
    return {key: value for key in REMINDERS if (value := getattr(recipe.data, key))}


def model_card(recipe: Recipe, steps: int) -> str:
    adapted, local = recipe.adapter.method != "none", Path(recipe.model.path).is_dir()
    front = {"library_name": "peft" if adapted else "transformers", "tags": ["safetune"]}
    front |= {} if local else {"base_model": recipe.model.path}
    # The card may be published, so it names no folders and no data.
    settings = recipe.model_dump(include={"adapter", "train"}, exclude={"adapter": {"init_from"}})
    if recipe.objective.kind != "sft":
        settings["objective"] = recipe.objective.model_dump(
            include={"kind", *recipe.objective.traits.keys}
        )
    settings |= {"data": data} if (data := _serving_settings(recipe)) else {}
    name = Path(recipe.model.path).name if local else recipe.model.path
    what = f"A {recipe.adapter.method} adapter for" if adapted else "A fine-tuned"
    on_base = f" on a {recipe.model.quantize} base" if recipe.model.quantize != "none" else ""
    text = f"Trained with safetune for {steps} steps, in {recipe.model.dtype}{on_base}. It loads with plain "
    text += f"{'PEFT' if adapted else 'transformers'}. This folder's tokenizer gives the ids that training saw."
    if on_base:
        text += " Its base is the weights as 4 bits rounded them: `safetune merge` gives the model that was trained."
    return f"---\n{yaml.safe_dump(front)}---\n\n# {what} {name}\n\n{text}\n\n```yaml\n{to_yaml(settings)}```\n"
