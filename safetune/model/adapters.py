"""Puts PEFT's adapters on a skeleton. PEFT stays the authority on their config, targets and file format."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, get_peft_model_state_dict
from pydantic import ValidationError
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.errors import UserError, did_you_mean
from safetune.model.skeleton import reads_images
from safetune.model.weights import Stored, open_file
from safetune.recipe.schema import PROMPT_METHODS, AdapterSection, Recipe

ADAPTER_FILE = "adapter_model.safetensors"
KINDS = peft.LoraConfig, peft.IA3Config, peft.PromptTuningConfig, peft.PrefixTuningConfig
VIT_NAMES_NOW = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "attention.output.dense": "o_proj",
    "intermediate.dense": "fc1",
    "output.dense": "o_proj and fc2",
    "dense": "o_proj, fc1 and fc2",
}


def adapter_config(
    adapter: AdapterSection, model: PreTrainedModel, new_tokens: Sequence[int], new_modules: Sequence[str]
) -> peft.PeftConfig:
    """`new_tokens` and `new_modules` have no pretrained weights, so they are trained and saved too."""
    if adapter.init_from:
        saved = saved_config(Path(adapter.init_from))
        rows = getattr(saved, "trainable_token_indices", None) or []
        if not set(new_tokens) <= set(chain(*rows.values()) if isinstance(rows, dict) else rows):
            raise UserError(
                f"model.new_tokens: {adapter.init_from} has no rows for them, so they would not be trained. "
                "Merge that adapter, and train a new one on the result."
            )
        return _checked(saved, model, "adapter.init_from")
    task = None if reads_images(model.config) else "CAUSAL_LM"
    if adapter.method in PROMPT_METHODS:
        if task is None:
            raise UserError(f"adapter.method: {adapter.method} works on text models only.")
        kinds = peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig
        kind = dict(zip(PROMPT_METHODS, kinds, strict=True))[adapter.method]
        return kind(task_type=task, num_virtual_tokens=adapter.virtual_tokens)
    targets = _linear_names(model) if adapter.targets == "all-linear" else list(adapter.targets)
    shared = {
        "task_type": task,
        "target_modules": targets,
        "modules_to_save": [*adapter.modules_to_save, *new_modules] or None,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
    }
    if adapter.method == "ia3":  # it scales the input of an MLP's last layer, and the output of the others
        last = [name for name in targets if re.search(r"(down_proj|fc2|mlp\.c_proj|4h_to_h)$", name)]
        return _checked(peft.IA3Config(**shared, feedforward_modules=last), model, "adapter")
    config = peft.LoraConfig(
        **shared,
        r=adapter.r,
        lora_alpha=int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        lora_dropout=adapter.dropout,
        use_dora=adapter.method == "dora",
        use_rslora=adapter.rslora,
        trainable_token_indices=_token_rows(model, new_tokens) if new_tokens else None,
    )
    return _checked(config, model, "adapter")


def _linear_names(model: PreTrainedModel) -> list[str]:
    """PEFT's "all-linear", as short names where those match nothing else."""
    head = model.get_output_embeddings()
    kinds = {name: isinstance(m, nn.Linear | Conv1D) and m is not head for name, m in model.named_modules()}
    others = {name.rpartition(".")[2] for name, linear in kinds.items() if not linear}
    short = {name: name.rpartition(".")[2] for name, linear in kinds.items() if linear and ".pooler." not in name}
    return sorted(
        {name if end in others or end.isdigit() or ".pooler." in name else end for name, end in short.items()}
    )


def _token_rows(model: PreTrainedModel, ids: Sequence[int]) -> list[int] | dict[str, list[int]]:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[0].weight is ends[1].weight:
        return list(ids)  # PEFT follows the tie
    return {name: list(ids) for name, module in model.named_modules() if module in ends}


def _checked(config: peft.PeftConfig, model: PreTrainedModel, where: str) -> peft.PeftConfig:
    """PEFT ignores a name that matches nothing as long as another one matches."""
    modules = dict(model.named_modules())
    for key, label in ("target_modules", "targets"), ("modules_to_save", "modules_to_save"):
        wanted = getattr(config, key, None) or ()
        kinds = (nn.Linear, Conv1D, nn.Embedding) if label == "targets" else nn.Module
        fit = [name for name, m in modules.items() if name and isinstance(m, kinds) and list(m.parameters())]
        for target in () if isinstance(wanted, str) else wanted:
            if not any(name == target or name.endswith(f".{target}") for name in fit):
                known = sorted({end for name in fit if not (end := name.rpartition(".")[2]).isdigit()})
                renamed = reads_images(model.config) and VIT_NAMES_NOW.get(target)
                hint = f" In ViT it is now called {renamed}." if renamed else did_you_mean(target, known)
                raise UserError(f"{where}.{label}: no layer is called {target}.{hint} There are: {', '.join(known)}.")
    return config


def saved_config(folder: Path) -> peft.PeftConfig:
    if not (folder / "adapter_config.json").is_file():
        hint = f" Did you mean {folder / 'adapter'}?" * (folder / "adapter").is_dir()
        raise UserError(f"adapter.init_from: {folder} has no adapter_config.json.{hint}")
    config = peft.PeftConfig.from_pretrained(str(folder))
    if isinstance(config, peft.PromptEncoderConfig):  # its file holds the prompt, not the encoder that made it
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=config.num_virtual_tokens)
    if type(config) not in KINDS:
        raise UserError(f"adapter.init_from: {folder} is a {config.peft_type.value} adapter, which is not supported.")
    if getattr(config, "init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva"):
        raise UserError(
            f"adapter.init_from: {folder} belongs on weights that {config.init_lora_weights} rewrote. "
            "Convert it to plain LoRA with PEFT's path_initial_model_for_weight_conversion."
        )
    for key in "target_parameters", "layer_replication", "alora_invocation_tokens", "prefix_projection":
        if getattr(config, key, None):
            raise UserError(f"adapter.init_from: {folder} uses {key}, which is not supported.")
    config.inference_mode = False
    return config


def adopt_adapter(recipe: Recipe) -> Recipe:
    """The adapter in `adapter.init_from` sets the recipe's keys, so that what depends on them sees the truth."""
    if not recipe.adapter.init_from:
        return recipe
    config = saved_config(Path(recipe.adapter.init_from))
    if isinstance(config, peft.LoraConfig):
        own = {"method": "dora" if config.use_dora else "lora", "r": config.r, "alpha": config.lora_alpha}
        own |= {"dropout": config.lora_dropout, "rslora": config.use_rslora, "lr_ratio": recipe.adapter.lr_ratio}
    elif config.is_prompt_learning:
        method = "prefix" if isinstance(config, peft.PrefixTuningConfig) else "prompt"
        own = {"method": method, "virtual_tokens": config.num_virtual_tokens}
    else:
        own = {"method": "ia3"}
    try:
        return recipe.changed({"adapter": own | {"init_from": recipe.adapter.init_from}})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"adapter.init_from is a {own['method']} adapter, and {cause}.") from None


def saved_tensors(folder: Path) -> dict[str, Stored]:
    older = folder / "adapter_model.bin"
    return open_file(older if older.exists() and not (folder / ADAPTER_FILE).exists() else folder / ADAPTER_FILE)


def add_adapters(model: PreTrainedModel, config: peft.PeftConfig) -> tuple[nn.Module, dict]:
    """The PEFT model, and for each parameter that PEFT copied to train whole, its original."""
    try:
        adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"adapter: {str(error).splitlines()[0]}") from None
    originals: dict[nn.Parameter, nn.Parameter] = {}
    for wrapper in [module for module in adapted.modules() if isinstance(module, ModulesToSaveWrapper)]:
        copied = wrapper.modules_to_save["default"]
        originals.update(zip(copied.parameters(), wrapper.original_module.parameters(), strict=True))
        wrapper.original_module = nn.Identity()  # never called again, so it needs no storage
    return adapted, originals


def adapted_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def trainable_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Trainable parameters under the names that they have in the saved file."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not isinstance(model, peft.PeftModel) or isinstance(model.active_peft_config, peft.PromptEncoderConfig):
        return trainable
    if model.active_peft_config.is_prompt_learning:
        return {"prompt_embeddings": model.prompt_encoder["default"].embedding.weight}
    every = dict(model.named_parameters(remove_duplicate=False))
    saved = get_peft_model_state_dict(model, every, save_embedding_layers=False)
    if len({id(p) for p in saved.values() if p.requires_grad}) != len(trainable):
        raise UserError("adapter: PEFT would not save all that these settings train.")
    return {name: p for name, p in saved.items() if p.requires_grad}
