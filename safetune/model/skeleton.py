"""Builds a skeleton, which is a transformers model with every shape and no weights."""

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
from safetune.errors import UserError, did_you_mean_key
from safetune.modalities import modality_of
from safetune.model.quantization_files import add_older_settings
from safetune.recipe.schema import ModelSection
from safetune.zero.storage import is_placeholder, placeholder

LARGEST_ALLOCATED = 2**18  # elements of a tensor that may have storage while a skeleton is built


def load_config(model: ModelSection, folder: Path | None) -> PreTrainedConfig:
    """Return the model's config, changed as `model.config` says.

    It is read from `folder`, or without one from `model.shape`.
    """
    config = _read_config(model, folder)
    if folder:
        add_older_settings(config, folder)
    if not model.config:
        return config
    values = config.to_dict()
    changes = {}
    for key, value in model.config.items():
        if not hasattr(config, key):
            raise UserError(
                f"model.config: {model.path} has no {key}.{did_you_mean_key(key, values)}"
            )
        changes[config.attribute_map.get(key, key)] = value
    return type(config).from_dict(values | changes)


def _read_config(model: ModelSection, folder: Path | None) -> PreTrainedConfig:
    if folder and not (folder / "config.json").is_file():
        message = f"model.path: {model.path} has no config.json."
        if (folder / "adapter_config.json").exists():
            message += " It is an adapter: give it as adapter.init_from."
        raise UserError(message)
    try:
        if folder:
            return AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        values = dict(model.shape or {})
        values.pop("of", None)  # says which model this is the shape of
        return AutoConfig.for_model(**values)
    except (OSError, ValueError, TypeError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{model.path} comes with code of its own. "
                "Read it, then set model.trust_remote_code=true."
            ) from None
        cause = str(error).splitlines()[0]
        raise UserError(f"The config of {model.path} cannot be read: {cause}") from None


def position_limit(config: PreTrainedConfig) -> int | None:
    """Return the size of a learnt table of positions. A rotary model has no hard limit."""
    text_config = config.get_text_config(decoder=True)
    if getattr(text_config, "rope_parameters", None):
        return None
    size = getattr(text_config, "max_position_embeddings", None) or 0
    if config.problem_type and size % 64 == 2:  # RoBERTa and its kin count positions from 2
        size -= 2
    if size <= 0:
        return None
    return size


def build_skeleton(
    model: ModelSection, config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    """Return the model with placeholders for its parameters, each in the dtype that it will have.

    Buffers, such as rotary tables, are real and keep their own dtype.
    """
    skeleton = _construct(model, config, dtype)
    if head_of(skeleton) is None:
        raise UserError(
            f"{model.path} cannot be trained: {type(skeleton).__name__} does not name its head."
        )
    skeleton.tie_weights()
    if modality_of(config).has_its_own_head():
        head = head_of(skeleton)
        head.weight = nn.Parameter(placeholder(head.weight.shape, head.weight.dtype))
    for buffer in skeleton.buffers():
        if is_placeholder(buffer):
            buffer.data = buffer.data.contiguous()
    _use_fused_gelu(skeleton)
    _use_placeholders(skeleton, dtype)
    return skeleton


class _EmptyWithoutStorage(TorchFunctionMode):
    """Makes a large `torch.empty` a placeholder, and draws no values for a tensor with no storage.

    accelerate drops a parameter's storage only after its module has allocated it, even if it is
    the whole embedding.
    """

    def __torch_function__(
        self, call: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if call is torch.empty:
            on_meta = call(*args, **(kwargs | {"device": "meta"}))
            if on_meta.numel() > LARGEST_ALLOCATED:
                return placeholder(on_meta.shape, on_meta.dtype)
        if getattr(call, "__name__", None) == "normal_":
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:  # torch does nothing here, in Python, for most of a build's time
                return tensor
        return call(*args, **kwargs)


def _construct(
    model: ModelSection, config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    """Build the model with empty weights, or raise a `UserError` that says why it cannot be."""
    options: dict[str, object] = {"dtype": dtype, "trust_remote_code": model.trust_remote_code}
    if model.attn_implementation != "auto":
        options["attn_implementation"] = model.attn_implementation
    try:
        with init_empty_weights(include_buffers=False), _EmptyWithoutStorage():
            return modality_of(config).auto_class().from_config(config, **options)
    except (ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        if cause.startswith("Unrecognized configuration"):
            if config.problem_type:
                cause = f"transformers has no {config.model_type} with a head for scores."
            else:
                cause = f"{config.model_type} is not a causal language model."
        raise UserError(f"{model.path} cannot be built: {cause}") from None


def _use_fused_gelu(skeleton: PreTrainedModel) -> None:
    """Compute the same function in one kernel, where GPT-2 spells it out in eight."""
    for path, module in list(skeleton.named_modules()):
        if type(module) is NewGELUActivation:
            skeleton.set_submodule(path, nn.GELU(approximate="tanh"))


def _use_placeholders(skeleton: PreTrainedModel, dtype: torch.dtype) -> None:
    """Replace each parameter by a placeholder. Tied parameters stay tied."""
    parts_in_fp32 = kept_in_fp32(skeleton, dtype)
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for name, parameter in list(skeleton.named_parameters(remove_duplicate=False)):
        if parameter not in replacements:
            stays_in_fp32 = any(part in name for part in parts_in_fp32)
            data = placeholder(parameter.shape, torch.float32 if stays_in_fp32 else parameter.dtype)
            replacements[parameter] = nn.Parameter(data, parameter.requires_grad)
        path, _, attribute = name.rpartition(".")
        setattr(skeleton.get_submodule(path), attribute, replacements[parameter])


def head_of(model: nn.Module) -> nn.Module:
    """Return the layer that gives the logits: those of the vocabulary, or a classifier's."""
    if not model.config.problem_type:
        return model.get_output_embeddings()
    return getattr(model, "score", None) or getattr(model, "classifier", None)


def has_parameters(module: nn.Module) -> bool:
    """Return whether the module, or any module inside it, has a parameter."""
    return next(module.parameters(), None) is not None


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the repeated layers, in order.

    They are the outermost that transformers marks as such, or else the largest list of modules.
    """
    marked = [item for item in model.modules() if isinstance(item, GradientCheckpointingLayer)]
    if marked:
        inside_others: set[nn.Module] = set()
        for block in marked:
            inside_others.update(module for module in block.modules() if module is not block)
        return [block for block in marked if block not in inside_others]
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of repeated blocks to shard by.")
    return list(max(lists, key=_parameter_count))


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
