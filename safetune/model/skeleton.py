"""A transformers model with every shape and no weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from safetune.compat.transformers import kept_in_fp32
from safetune.errors import UserError, did_you_mean
from safetune.modalities import modality_of
from safetune.recipe.schema import ModelSection
from safetune.zero.storage import is_placeholder, placeholder

LARGE = 2**18  # elements


def load_config(model: ModelSection, folder: Path | None) -> PreTrainedConfig:
    """The model's config with the recipe's changes. Without a folder, from `model.shape`."""
    if folder and not (folder / "config.json").is_file():
        hint = (
            " It is an adapter: give it as adapter.init_from."
            if (folder / "adapter_config.json").exists()
            else ""
        )
        raise UserError(f"model.path: {model.path} has no config.json.{hint}")
    try:
        if folder is None:
            config = AutoConfig.for_model(
                **{key: value for key, value in (model.shape or {}).items() if key != "of"}
            )
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        if "trust_remote_code" in str(error):
            cure = "Read it, then set model.trust_remote_code=true."
            raise UserError(f"{model.path} comes with code of its own. {cure}") from None
        raise UserError(
            f"The config of {model.path} cannot be read: {str(error).splitlines()[0]}"
        ) from None
    for key in model.config:
        if not hasattr(config, key):
            raise UserError(
                f"model.config: {model.path} has no {key}.{did_you_mean(key, config.to_dict())}"
            )
    changes = {config.attribute_map.get(key, key): value for key, value in model.config.items()}
    return type(config).from_dict(config.to_dict() | changes) if changes else config


def position_limit(config: PreTrainedConfig) -> int | None:
    """The size of a learned position table. Rotary models have no hard limit."""
    text = config.get_text_config(decoder=True)
    size = getattr(text, "max_position_embeddings", None) or 0
    if config.problem_type and size % 64 == 2:  # RoBERTa and its kin count positions from 2
        size -= 2
    return size if size > 0 and not getattr(text, "rope_parameters", None) else None


class _EmptyWithoutStorage(TorchFunctionMode):
    """accelerate drops a parameter's storage only after the module has allocated it, be it the whole embedding."""

    def __torch_function__(
        self, call: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if (
            call is torch.empty
            and (like := call(*args, **(kwargs or {}) | {"device": "meta"})).numel() > LARGE
        ):
            return placeholder(like.shape, like.dtype)
        return call(*args, **kwargs or {})


def build_skeleton(
    model: ModelSection, config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    """Parameters are placeholders. Buffers, such as rotary tables, are real and keep their own dtype."""
    options: dict[str, object] = {"dtype": dtype, "trust_remote_code": model.trust_remote_code}
    if model.attn_implementation != "auto":
        options["attn_implementation"] = model.attn_implementation
    try:
        with init_empty_weights(include_buffers=False), _EmptyWithoutStorage():
            skeleton = modality_of(config).auto_class().from_config(config, **options)
    except (ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        if cause.startswith("Unrecognized configuration"):
            cause = f"{config.model_type} is not a causal language model."
            cause = (
                f"transformers has no {config.model_type} with a head for scores."
                if config.problem_type
                else cause
            )
        raise UserError(f"{model.path} cannot be built: {cause}") from None
    if head_of(skeleton) is None:
        raise UserError(
            f"{model.path} cannot be trained: {type(skeleton).__name__} does not name its head."
        )
    skeleton.tie_weights()
    if modality_of(config).has_its_own_head():
        head = head_of(skeleton)
        head.weight = nn.Parameter(placeholder(head.weight.shape, head.weight.dtype))
    for buffer in filter(is_placeholder, skeleton.buffers()):
        buffer.data = buffer.data.contiguous()
    for name, module in list(skeleton.named_modules()):
        if (
            type(module) is NewGELUActivation
        ):  # the same function in one kernel, where GPT-2 spells out eight
            skeleton.set_submodule(name, nn.GELU(approximate="tanh"))
    in_fp32 = kept_in_fp32(skeleton, dtype)
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for name, parameter in list(skeleton.named_parameters(remove_duplicate=False)):
        if parameter not in replaced:
            own = torch.float32 if any(part in name for part in in_fp32) else parameter.dtype
            replaced[parameter] = nn.Parameter(
                placeholder(parameter.shape, own), parameter.requires_grad
            )
        owner, _, attribute = name.rpartition(".")
        setattr(skeleton.get_submodule(owner), attribute, replaced[parameter])
    return skeleton


def head_of(model: nn.Module) -> nn.Module:
    """The layer that gives the logits: of the vocabulary, or a classifier's."""
    if not model.config.problem_type:
        return model.get_output_embeddings()
    return getattr(model, "score", None) or getattr(model, "classifier", None)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers, in order: those that transformers marks, else the largest list of modules."""
    marked = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    inner = {child for block in marked for child in list(block.modules())[1:]}
    if marked:
        return [block for block in marked if block not in inner]
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of repeated blocks to shard by.")
    return list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters())))
