"""Reads the saved adapter that `adapter.init_from` names, and checks that it can be trained on."""

from itertools import chain
from pathlib import Path

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from pydantic import ValidationError
from torch import nn
from transformers import PreTrainedModel

from safetune.data.tokenizer import has_tokenizer, open_tokenizer
from safetune.errors import UserError
from safetune.modalities import modality_of
from safetune.model.adapters import pissa
from safetune.model.adapters.targets import ADAPTABLE, EXPERT_LAYERS, HEADS, check_names, matches
from safetune.model.adapters.tensors import Placed, Placement, place_saved, saved_tensors
from safetune.model.base import Base, in_label_order, new_parts, output_tensors
from safetune.model.experts.stacks import expert_modules
from safetune.model.skeleton import head_of
from safetune.recipe.adapter_folder import trained_with
from safetune.recipe.schema import AdapterSection, Json, Recipe

SCORING_TASK = "SEQ_CLS"  # PEFT's task type for a head that gives rewards or classes
SUPPORTED_CONFIGS = (
    peft.LoraConfig,
    peft.IA3Config,
    peft.PromptTuningConfig,
    peft.PrefixTuningConfig,
)
UNSUPPORTED_KEYS = (
    "layer_replication",
    "alora_invocation_tokens",
    "prefix_projection",
    "megatron_config",
)
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")


def saved_config(folder: Path) -> peft.PeftConfig:
    """Return the config of the adapter in `folder`, set up for training, or refuse the adapter."""
    config = _read_config(folder)
    if isinstance(config, peft.PromptEncoderConfig):
        # Its file holds the prompt, and not the encoder that made the prompt.
        config = peft.PromptTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=config.num_virtual_tokens
        )
    if type(config) not in SUPPORTED_CONFIGS:
        kind = getattr(config.peft_type, "value", "nameless")
        raise UserError(f"adapter.init_from: {folder} is a {kind} adapter, which is not supported.")
    if getattr(config, "init_lora_weights", True) not in INITS_THAT_KEEP_THE_BASE:
        raise UserError(
            f"adapter.init_from: {folder} belongs on weights that {config.init_lora_weights} "
            "rewrote. Convert it to plain LoRA with PEFT's "
            "path_initial_model_for_weight_conversion."
        )
    for key in UNSUPPORTED_KEYS:
        if getattr(config, key, None):
            raise UserError(f"adapter.init_from: {folder} uses {key}, which is not supported.")
    config.inference_mode = False
    return config


def _read_config(folder: Path) -> peft.PeftConfig:
    path = folder / "adapter_config.json"
    if not path.is_file():
        message = f"adapter.init_from: {folder} has no adapter_config.json."
        if (folder / "adapter").is_dir():
            message += f" Did you mean {folder / 'adapter'}?"
        raise UserError(message)
    try:
        return peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None


def adopt_adapter(recipe: Recipe) -> Recipe:
    """Return the recipe with the saved adapter's settings in its `adapter` section.

    All that depends on those keys then sees what is really trained.
    """
    if not recipe.adapter.init_from:
        return recipe
    keys = _adapter_keys(Path(recipe.adapter.init_from), recipe)
    try:
        return recipe.changed({"adapter": keys | {"init_from": recipe.adapter.init_from}})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"adapter.init_from is a {keys['method']} adapter, and {cause}.") from None


def _adapter_keys(folder: Path, recipe: Recipe) -> Json:
    """Return the keys of the recipe's `adapter` section that describe the adapter in `folder`."""
    config = saved_config(folder)
    if isinstance(config, peft.PrefixTuningConfig):
        return {"method": "prefix", "virtual_tokens": config.num_virtual_tokens}
    if isinstance(config, peft.PromptTuningConfig):
        return {"method": "prompt", "virtual_tokens": config.num_virtual_tokens}
    if isinstance(config, peft.IA3Config):
        return {"method": "ia3"}
    keys = {
        "method": "dora" if config.use_dora else "lora",
        "r": config.r,
        "alpha": config.lora_alpha,
        "dropout": config.lora_dropout,
        "rslora": config.use_rslora,
        "lr_ratio": recipe.adapter.lr_ratio,
    }
    first_init = trained_with(folder).get("adapter.init", recipe.adapter.init)
    if first_init == "pissa" and recipe.model.quantize != "none":
        rank, alpha = pissa.rank_and_alpha(config)
        keys |= {"init": "pissa", "r": rank, "alpha": alpha}
    return keys


def continued_config(
    adapter: AdapterSection, base: Base, model: PreTrainedModel
) -> peft.PeftConfig:
    """Return the saved adapter's config for training on the skeleton `model`, or refuse it."""
    folder = Path(str(adapter.init_from))
    config = saved_config(folder)
    if modality_of(model.config).peft_task == SCORING_TASK:
        config.task_type = SCORING_TASK  # a language model's adapter gets a head
    elif config.task_type == SCORING_TASK:
        raise UserError(
            f"adapter.init_from: {adapter.init_from} has a head that gives scores. "
            "Set objective.kind to reward or classify."
        )
    if adapter.init == "pissa":
        config.r, config.lora_alpha = pissa.rank_and_alpha(config)
    config.base_model_name_or_path = None  # or PEFT warns that the folder is not the hub id

    if not _trains_new_tokens(config, folder, base):
        raise UserError(
            f"model.new_tokens: {adapter.init_from} has no rows for them, so they would not be "
            "trained. Merge that adapter, and train a new one on the result."
        )
    _check_saved_names(config, model)
    if _has_tied_adapters(config, model):
        # PEFT ties them as transposed views of one another, which cannot be sharded.
        raise UserError(
            f"adapter.init_from: {adapter.init_from} has tied adapters on embedding and head: "
            "not supported."
        )
    return config


def _trains_new_tokens(config: peft.PeftConfig, folder: Path, base: Base) -> bool:
    """Return whether the saved adapter has rows for all of the recipe's new tokens."""
    trained = getattr(config, "trainable_token_indices", None) or []
    if isinstance(trained, dict):
        trained = chain.from_iterable(trained.values())
    if set(base.new_tokens) <= set(trained) or base.shape_only:
        return True

    # PEFT saves an embedding whole when it was grown, but also under any adapter on it.
    # So the tokenizer must show that it was grown for these tokens.
    vocab_size = base.text_config.vocab_size
    has_whole_embedding = any(
        stored.shape[:1] == (vocab_size,) and "lora_" not in name
        for name, stored in saved_tensors(folder).items()
    )
    if not has_whole_embedding or not has_tokenizer(folder):
        return False
    tokenizer = open_tokenizer(str(folder), base.section.trust_remote_code)
    return max(base.new_tokens) < len(tokenizer)


def _check_saved_names(config: peft.PeftConfig, model: PreTrainedModel) -> None:
    """Refuse a config that lists a layer which this model lacks."""
    for key, kinds in ("target_modules", ADAPTABLE), ("modules_to_save", nn.Module):
        names = getattr(config, key, None) or ()
        if isinstance(names, str):  # a pattern
            continue
        unchecked = list(HEADS)
        if key == "target_modules" and expert_modules(model):
            # PEFT takes these for parameters. `place_saved` refuses a tensor that has no place.
            unchecked += [*EXPERT_LAYERS, "gate"]
        checked = [name for name in names if not matches(name, unchecked)]
        check_names(checked, model, kinds=kinds, key=f"adapter.init_from: its {key}")


def _has_tied_adapters(config: peft.PeftConfig, model: PreTrainedModel) -> bool:
    embedding = model.get_input_embeddings()
    head = head_of(model)
    if not getattr(config, "ensure_weight_tying", False):
        return False
    if embedding.weight is not getattr(head, "weight", None):
        return False
    paths = [path for path, module in model.named_modules() if module in (embedding, head)]
    return any(check_target_module_exists(config, path) for path in paths)


def labels_at_start(adapter: AdapterSection, base: Base) -> list[str]:
    """Return the classes that the head has learnt already, in the order of its outputs.

    The list is empty for a new head.
    """
    if adapter.init_from:
        folder = Path(adapter.init_from)
        if saved_config(folder).task_type == SCORING_TASK:
            return trained_with(folder).get("objective.labels", [])
    return list(base.stored_labels)


def place_adapter(recipe: Recipe, base: Base, model: peft.PeftModel) -> Placed:
    """Return each tensor of the saved adapter as `model` holds it, with its place there."""
    folder = Path(str(recipe.adapter.init_from))
    inner = model.get_base_model()
    saved = saved_tensors(folder)
    if recipe.adapter.init == "pissa":
        saved = pissa.from_plain_lora(model, saved)
    new_modules = []
    if saved_config(folder).task_type != SCORING_TASK:  # a language model's adapter has no head
        new_modules = list(new_parts(inner))
    placed = place_saved(saved, model, str(folder), optional=new_modules)

    with_a_row_per_label = set(output_tensors(inner))
    for name, (tensor, source) in placed.items():
        if tensor in with_a_row_per_label:
            learnt_labels = labels_at_start(recipe.adapter, base)
            reordered = in_label_order(source, learnt_labels, recipe.objective.labels)
            placed[name] = Placement(tensor, reordered)
    return placed
