"""Builds PEFT's config from a recipe. PEFT stays the authority on targets and on files."""

import re
from collections.abc import Mapping

import peft
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.errors import UserError
from safetune.modalities import modality_of
from safetune.model.adapters import token_rows
from safetune.model.adapters.init_from import continued_config
from safetune.model.adapters.targets import (
    HEADS,
    check_names,
    choose_targets,
    expert_targets,
    int_if_whole,
    matches,
)
from safetune.model.base import Base, joining_modules, new_parts
from safetune.model.towers import is_within, projectors
from safetune.model.weights.seeded import Seeded
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import AdapterSection, Json

PROMPT_CONFIGS = {
    "prompt": peft.PromptTuningConfig,
    "prefix": peft.PrefixTuningConfig,
    "p_tuning": peft.PromptEncoderConfig,
}
LAST_LAYER_OF_MLP = re.compile(r"(down_proj|fc2|mlp\.c_proj|4h_to_h)$")


def adapter_config(adapter: AdapterSection, base: Base, model: PreTrainedModel) -> peft.PeftConfig:
    """Return PEFT's config for the recipe's adapter on the skeleton `model`, or refuse it.

    New tokens, and modules that have no pretrained weights, are trained and saved too.
    """
    if adapter.init_from:
        return continued_config(adapter, base, model)
    if adapter.method in PROMPT_CONFIGS:
        return _prompt_config(adapter, model)
    options = _layer_options(adapter, base, model)
    if adapter.method == "ia3":
        # IA3 scales the input of an MLP's last layer, and the output of any other layer.
        last_layers = [name for name in options["target_modules"] if LAST_LAYER_OF_MLP.search(name)]
        return peft.IA3Config(**options, feedforward_modules=last_layers)

    options |= expert_targets(adapter, model)
    if base.new_tokens:
        options["trainable_token_indices"] = token_rows.indices(model, base.new_tokens)
    return peft.LoraConfig(
        **options,
        r=adapter.r,
        lora_alpha=int_if_whole(adapter.alpha),
        lora_dropout=adapter.dropout,
        use_rslora=adapter.rslora,
        use_dora=adapter.method == "dora",
    )


def _prompt_config(adapter: AdapterSection, model: PreTrainedModel) -> peft.PeftConfig:
    task = modality_of(model.config).peft_task
    if task != "CAUSAL_LM":
        raise UserError(f"adapter.method: {adapter.method} works on decoder-only text models only.")
    config_class = PROMPT_CONFIGS[adapter.method]
    return config_class(task_type=task, num_virtual_tokens=adapter.virtual_tokens)


def _layer_options(adapter: AdapterSection, base: Base, model: PreTrainedModel) -> Json:
    """Return the options that say which layers are adapted, and which are trained whole."""
    check_names(adapter.modules_to_save, model, kinds=nn.Module, key="adapter.modules_to_save")
    targets = choose_targets(adapter, model, base.adapted)
    trained_whole = [*adapter.modules_to_save, *joining_modules(base, model)]
    if adapter.train_projector:
        trained_whole += projectors(model)
    return {
        "task_type": modality_of(model.config).peft_task,
        "target_modules": targets.target_modules,
        "exclude_modules": targets.exclude_modules,
        "modules_to_save": trained_whole or None,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
    }


def save_seeded_parts(
    config: peft.PeftConfig, model: PreTrainedModel, sources: Mapping[str, Stored]
) -> None:
    """Add to `modules_to_save` the new parts that the checkpoint lacks, such as a pooler.

    They are trained and saved as the head is. Otherwise loading would draw other random values.
    """
    seeded = [name for name, source in sources.items() if isinstance(source, Seeded)]
    listed = list(config.modules_to_save or ())
    unlisted = []
    for path in new_parts(model):
        is_seeded = any(is_within(name, [path]) for name in seeded)
        if is_seeded and not matches(path, [*HEADS, *listed]):
            unlisted.append(path)
    if unlisted:
        config.modules_to_save = listed + unlisted
