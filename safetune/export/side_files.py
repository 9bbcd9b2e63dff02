"""The files beside a result's weights: the base's own, changed only where training changed them.

transformers would write each of them anew in its newest style, which older releases and other
servers misread or refuse.
"""

from pathlib import Path

from transformers import AutoConfig, PreTrainedTokenizerBase

from safetune.data.chat.forms import QUESTION
from safetune.data.chat.prompts import render_prompt, render_prompt_without_reasoning
from safetune.data.chat.stops import stop_tokens
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Chat
from safetune.data.templates import own_template
from safetune.disk import read_json, write_json
from safetune.export.file_lists import copy_files, supporting_files
from safetune.export.tokenizer import write_tokenizer
from safetune.modalities.text import Modality
from safetune.model.base import Base
from safetune.model.generation_config import generation_values
from safetune.model.quantization_files import OLDER_CONFIG_KEY
from safetune.model.weights.saving import TunedWeights
from safetune.recipe.adapter_folder import HAS_REASONING, SETTINGS_FILE, settings_to_keep
from safetune.recipe.schema import Json
from safetune.resolve.job import Job


def write_model(base: Base, weights: TunedWeights, folder: Path) -> None:
    """Write a whole model's weights and config, with the base's code and licence."""
    assert base.folder is not None
    copy_files(base.folder, supporting_files(base.folder), folder)
    write_json(folder / "config.json", _config_values(base, weights))
    weights.write(folder)


def write_serving_files(
    base: Base, modality: Modality, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write the tokenizer, the generation config and the processor, as training used them."""
    write_tokenizer(base, tokenizer, folder)
    modality.save(folder)
    generation_config = folder / "generation_config.json"
    if not modality.generates:
        generation_config.unlink(missing_ok=True)
        return
    values = generation_values(base) | modality.generation_values()
    values["eos_token_id"] = stop_tokens(tokenizer, values.get("eos_token_id"))
    # With this key, transformers would take the tokens of config.json instead.
    values.pop("_from_model_config", None)
    write_json(generation_config, values)


def write_settings(job: Job, folder: Path, is_adapter: bool) -> None:
    """Write what else the folder needs to answer as its run does. Most whole models need none."""
    content: Json = {"format": 1, "settings": settings_to_keep(job.recipe, is_adapter)}
    if _leaves_out_reasoning(job):
        content[HAS_REASONING] = False
    if is_adapter or content["settings"] or HAS_REASONING in content:
        write_json(folder / SETTINGS_FILE, content)


def _leaves_out_reasoning(job: Job) -> bool:
    """Whether the template ends a prompt with the start of reasoning, which training never saw."""
    template = own_template(job.tokenizer)
    if job.trained.has_reasoning or not template:
        return False
    arguments = template, Chat([QUESTION], None, []), job.tokenizer.special_tokens_map
    try:
        return render_prompt(*arguments) != render_prompt_without_reasoning(*arguments)
    except BadRow:  # a template that training did not use
        return False


def _config_values(base: Base, weights: TunedWeights) -> Json:
    """Return the config.json of a whole tuned model: the base's, with what training changed."""
    assert base.folder is not None
    if base.section.encoder:  # no file describes the two models together
        values = weights.model.config.to_diff_dict()
    else:
        values = read_json(base.folder / "config.json")
        trust = base.section.trust_remote_code
        as_loaded = AutoConfig.from_pretrained(base.folder, trust_remote_code=trust)
        _apply_changes(values, as_loaded.to_dict(), base.config.to_dict())
    values["architectures"] = [type(weights.model).__name__]

    def sections(*keys: str) -> list[Json]:
        return [values, *(values[key] for key in keys if isinstance(values.get(key), dict))]

    for section in sections(*base.config.sub_configs):
        for key in "quantization_config", OLDER_CONFIG_KEY:  # the weights are written dense
            section.pop(key, None)
    if weights.untied:
        for section in sections("text_config", "decoder"):
            section["tie_word_embeddings"] = False
    if weights.new_dtype:
        if "torch_dtype" not in values:
            values.setdefault("dtype")
        for section in sections(*base.config.sub_configs):
            for key in {"dtype", "torch_dtype"} & section.keys():
                section[key] = str(weights.new_dtype).removeprefix("torch.")
    return values


def _apply_changes(file_values: Json, as_loaded: Json, as_trained: Json) -> None:
    """Write into `file_values` what differs between the base's config and the job's."""
    for key, value in as_trained.items():
        is_bookkeeping = key.startswith("_") or key in ("dtype", "transformers_version")
        if is_bookkeeping or value == as_loaded.get(key):
            continue
        is_sub_config = isinstance(value, dict) and "model_type" in value
        if is_sub_config and isinstance(file_values.get(key), dict):
            _apply_changes(file_values[key], as_loaded[key], value)
        elif key == "rope_parameters" and key not in file_values and "rope_theta" in value:
            file_values |= _rope_in_older_style(value)
        else:
            file_values[key] = value


def _rope_in_older_style(rope_parameters: Json) -> Json:
    scaling = dict(rope_parameters)
    theta = scaling.pop("rope_theta")
    if scaling.get("rope_type", "default") == "default":
        return {"rope_theta": theta, "rope_scaling": None}
    return {"rope_theta": theta, "rope_scaling": scaling}
