"""Puts PEFT's adapters on a skeleton. PEFT stays the authority on their config, targets and file format."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import peft
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils import ModulesToSaveWrapper
from pydantic import ValidationError
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.data.tokenizer import has_tokenizer, open_tokenizer
from safetune.errors import UserError
from safetune.modalities import modality_of
from safetune.model.adapters import pissa, token_rows
from safetune.model.adapters.targets import (
    ADAPTABLE,
    EXPERT_LAYERS,
    check_names,
    choose_targets,
    expert_targets,
    matches,
)
from safetune.model.adapters.tensors import Placed, place_saved, saved_tensors
from safetune.model.base import (
    Base,
    Seeded,
    in_label_order,
    joining_modules,
    new_parts,
    output_tensors,
)
from safetune.model.experts.stacks import expert_modules
from safetune.model.skeleton import head_of
from safetune.model.towers import is_within, projectors
from safetune.model.weights.stored import Stored
from safetune.recipe.adapter_folder import trained_with
from safetune.recipe.schema import PROMPT_METHODS, AdapterSection, Recipe

PEFT_CONFIGS = peft.LoraConfig, peft.IA3Config, peft.PromptTuningConfig, peft.PrefixTuningConfig
HEADS = (
    "classifier",
    "score",
    "pre_classifier",
)  # PEFT lists them all, and trains those that a model has
UNSUPPORTED_KEYS = (
    "layer_replication",
    "alora_invocation_tokens",
    "prefix_projection",
    "megatron_config",
)


def adapter_config(adapter: AdapterSection, base: Base, model: PreTrainedModel) -> peft.PeftConfig:
    """New tokens, and modules that have no pretrained weights, are trained and saved too."""
    new_tokens, task = base.new_tokens, modality_of(model.config).peft_task
    if adapter.init_from:
        saved = saved_config(Path(adapter.init_from))
        if saved.task_type == "SEQ_CLS" and task != "SEQ_CLS":
            cure = "Set objective.kind to reward or classify."
            raise UserError(
                f"adapter.init_from: {adapter.init_from} has a head that gives scores. {cure}"
            )
        saved.task_type = (
            task if task == "SEQ_CLS" else saved.task_type
        )  # a language model's adapter gets a head
        if adapter.init == "pissa":
            saved.r, saved.lora_alpha = pissa.rank_and_alpha(saved)
        saved.base_model_name_or_path = None  # or PEFT warns that the folder is not the hub id
        rows = getattr(saved, "trainable_token_indices", None) or []
        lacking = not set(new_tokens) <= set(
            chain(*rows.values()) if isinstance(rows, dict) else rows
        )
        if lacking and not (base.shape_only or _grew_its_embedding(Path(adapter.init_from), base)):
            raise UserError(
                f"model.new_tokens: {adapter.init_from} has no rows for them, so they would not be trained. "
                "Merge that adapter, and train a new one on the result."
            )
        modules = dict(model.named_modules())
        for key, kinds in ("target_modules", ADAPTABLE), ("modules_to_save", nn.Module):
            if not isinstance(names := getattr(saved, key, None) or (), str):
                # PEFT takes these for parameters. `place_saved` refuses a tensor that then has no place.
                fused = (
                    (*EXPERT_LAYERS, "gate")
                    if key == "target_modules" and expert_modules(model)
                    else ()
                )
                names = [name for name in names if not matches(name, [*fused, *HEADS])]
                check_names(names, modules, kinds, f"adapter.init_from: its {key}", model)
        _refuse_tied_adapters(saved, model, adapter.init_from)
        return saved
    if adapter.method in PROMPT_METHODS:
        if task != "CAUSAL_LM":
            raise UserError(
                f"adapter.method: {adapter.method} works on decoder-only text models only."
            )
        kinds = peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig
        kind = dict(zip(PROMPT_METHODS, kinds, strict=True))[adapter.method]
        return kind(task_type=task, num_virtual_tokens=adapter.virtual_tokens)
    check_names(
        adapter.modules_to_save,
        dict(model.named_modules()),
        nn.Module,
        "adapter.modules_to_save",
        model,
    )
    targets, excluded = choose_targets(adapter, model, base.adapted)
    whole = projectors(model) if adapter.train_projector else []
    shared = {
        "task_type": task,
        "target_modules": targets,
        "exclude_modules": excluded,
        "modules_to_save": [*adapter.modules_to_save, *joining_modules(base, model), *whole]
        or None,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
    }
    if (
        adapter.method == "ia3"
    ):  # it scales the input of an MLP's last layer, and the output of the others
        last = [
            name for name in targets if re.search(r"(down_proj|fc2|mlp\.c_proj|4h_to_h)$", name)
        ]
        return peft.IA3Config(**shared, feedforward_modules=last)
    alpha = int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha
    lora = {
        "r": adapter.r,
        "lora_alpha": alpha,
        "lora_dropout": adapter.dropout,
        "use_rslora": adapter.rslora,
    }
    lora |= expert_targets(adapter, model)
    rows = token_rows.indices(model, new_tokens) if new_tokens else None
    return peft.LoraConfig(
        **shared, **lora, use_dora=adapter.method == "dora", trainable_token_indices=rows
    )


def labels_at_start(adapter: AdapterSection, base: Base) -> list[str]:
    """The classes that the head has learnt already, in the order of its outputs. Empty for a new head."""
    if adapter.init_from and saved_config(Path(adapter.init_from)).task_type == "SEQ_CLS":
        return trained_with(Path(adapter.init_from)).get("objective.labels", [])
    return list(base.stored_labels)


def _grew_its_embedding(folder: Path, base: Base) -> bool:
    """For these new tokens. PEFT then saves it whole, but so it does under any adapter on it: the tokenizer tells."""
    rows = base.text_config.vocab_size
    return (
        any(
            stored.shape[:1] == (rows,) and "lora_" not in name
            for name, stored in saved_tensors(folder).items()
        )
        and has_tokenizer(folder)
        and max(base.new_tokens) < len(open_tokenizer(str(folder), base.section.trust_remote_code))
    )


def save_seeded_parts(
    config: peft.PeftConfig, model: PreTrainedModel, sources: Mapping[str, Stored]
) -> None:
    """A pooler that the checkpoint lacks is trained and saved as the head is, or loading would draw another."""
    seeded = [name for name, source in sources.items() if isinstance(source, Seeded)]
    paths = [path for path in new_parts(model) if any(is_within(name, [path]) for name in seeded)]
    if more := [
        path for path in paths if not matches(path, [*HEADS, *(config.modules_to_save or ())])
    ]:
        config.modules_to_save = [*(config.modules_to_save or ()), *more]


def place_adapter(recipe: Recipe, base: Base, model: peft.PeftModel) -> Placed:
    """The tensors of `adapter.init_from`, as this model holds them."""
    folder, inner = Path(str(recipe.adapter.init_from)), model.get_base_model()
    saved = saved_tensors(folder)
    if recipe.adapter.init == "pissa":
        saved = pissa.from_plain_lora(model, saved)
    placed = place_saved(saved, model, str(folder), _parts_added_to(folder, inner))
    by_label = set(output_tensors(inner))
    for name, (tensor, stored) in placed.items():
        if tensor in by_label:
            learnt = labels_at_start(recipe.adapter, base)
            placed[name] = tensor, in_label_order(stored, learnt, recipe.objective.labels)
    return placed


def _parts_added_to(folder: Path, model: PreTrainedModel) -> list[str]:
    """The paths of the modules that are new to the adapter in this folder, if it is a language model's."""
    return list(new_parts(model)) if saved_config(folder).task_type != "SEQ_CLS" else []


def _refuse_tied_adapters(saved: peft.PeftConfig, model: PreTrainedModel, folder: str) -> None:
    """PEFT ties them by transposed views of one another, which cannot be sharded."""
    ends = model.get_input_embeddings(), head_of(model)
    if getattr(saved, "ensure_weight_tying", False) and ends[0].weight is getattr(
        ends[1], "weight", None
    ):
        names = [name for name, module in model.named_modules() if module in ends]
        if any(check_target_module_exists(saved, name) for name in names):
            raise UserError(
                f"adapter.init_from: {folder} has tied adapters on embedding and head: not supported."
            )


def saved_config(folder: Path) -> peft.PeftConfig:
    if not (folder / "adapter_config.json").is_file():
        hint = f" Did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
        raise UserError(f"adapter.init_from: {folder} has no adapter_config.json.{hint}")
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{folder / 'adapter_config.json'} is damaged ({error}). Copy it again."
        ) from None
    if isinstance(
        config, peft.PromptEncoderConfig
    ):  # its file holds the prompt, not the encoder that made it
        config = peft.PromptTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=config.num_virtual_tokens
        )
    if type(config) not in PEFT_CONFIGS:
        kind = getattr(config.peft_type, "value", "nameless")
        raise UserError(f"adapter.init_from: {folder} is a {kind} adapter, which is not supported.")
    if getattr(config, "init_lora_weights", True) not in (
        True,
        False,
        "gaussian",
        "orthogonal",
        "eva",
    ):
        raise UserError(
            f"adapter.init_from: {folder} belongs on weights that {config.init_lora_weights} rewrote. "
            "Convert it to plain LoRA with PEFT's path_initial_model_for_weight_conversion."
        )
    for key in UNSUPPORTED_KEYS:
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
        own = {
            "method": "dora" if config.use_dora else "lora",
            "r": config.r,
            "alpha": config.lora_alpha,
        }
        own |= {
            "dropout": config.lora_dropout,
            "rslora": config.use_rslora,
            "lr_ratio": recipe.adapter.lr_ratio,
        }
        began_as = trained_with(Path(recipe.adapter.init_from)).get(
            "adapter.init", recipe.adapter.init
        )
        if began_as == "pissa" and recipe.model.quantize != "none":
            rank, alpha = pissa.rank_and_alpha(config)
            own |= {"init": "pissa", "r": rank, "alpha": alpha}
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


class _NotKept(nn.Module):
    """Stands for the original of a module that is trained whole, which would double its storage."""

    def forward(self, *inputs: object, **options: object) -> None:
        raise UserError(
            "The adapter cannot be switched off: of adapter.modules_to_save, only trained copies are held."
        )


def add_adapters(
    model: PreTrainedModel, config: peft.PeftConfig
) -> tuple[nn.Module, dict[nn.Parameter, nn.Parameter]]:
    """The PEFT model, and for each parameter that PEFT copied to train whole, its original."""
    try:
        adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"adapter: {_one_line(error)}") from None
    originals: dict[nn.Parameter, nn.Parameter] = {}
    for wrapper in [
        module for module in adapted.modules() if isinstance(module, ModulesToSaveWrapper)
    ]:
        copied = wrapper.modules_to_save["default"]
        originals.update(
            zip(copied.parameters(), wrapper.original_module.parameters(), strict=True)
        )
        wrapper.original_module = _NotKept()
    return adapted, originals


def freeze_idle_poolers(model: nn.Module) -> None:
    """No loss depends on a pooler with no head after it."""
    for name, parameter in () if model.config.problem_type else model.named_parameters():
        parameter.requires_grad &= ".pooler." not in name


def _one_line(error: Exception) -> str:
    """PEFT prints a module that it cannot adapt in full, over many lines."""
    return re.sub(r"(?s)\(\n.*?\n\)", "", str(error)).splitlines()[0]


def adapted_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
