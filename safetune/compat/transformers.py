"""The private and renamed parts of transformers."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import nn
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    masking_utils,
)
from transformers.core_model_loading import WeightTransform, revert_weight_conversion
from transformers.integrations import moe
from transformers.integrations.moe import _grouped_mm

GROUPED_MM_ALIGNMENT = 16  # bytes


@contextmanager
def temporarily_replaced(owner: object, name: str, replacement: Callable) -> Iterator[None]:
    """Replace a function that a class or module of transformers defines, inside the block."""
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def enable_checkpointing(model: PreTrainedModel) -> None:
    """Turn on transformers' own activation checkpointing, which newer releases have renamed."""
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    else:
        model.gradient_checkpointing_enable()


def _submodels(model: PreTrainedModel) -> list[PreTrainedModel]:
    """Return the model, and the models inside it, such as its towers."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


# Attention and masks


def attention_of(config: PreTrainedConfig) -> str:
    """Return the name of the attention implementation that this config selects."""
    return config._attn_implementation


def set_attention(config: PreTrainedConfig, name: str) -> None:
    """Select an attention implementation by its registered name, with none of the usual checks."""
    config._attn_implementation = name


def has_attention_interface(model: PreTrainedModel) -> bool:
    """Whether the language model takes its attention from transformers' registry."""
    text_config_class = type(model.config.get_text_config(decoder=True))
    return all(
        submodel._can_set_attn_implementation()
        for submodel in _submodels(model)
        if type(submodel.config) is text_config_class
    )


def mask_kind(
    function: Callable, has_media: bool
) -> Literal["causal", "sliding", "chunked"] | None:
    """Recognise the mask function that transformers hands to a mask interface.

    Returns None if the family has added to it, so that only the mask itself can say what it means.
    """
    if function is masking_utils.causal_mask_function:
        return "causal"
    if not inspect.isfunction(function):
        return None
    parts = inspect.getclosurevars(function).nonlocals.get("mask_functions", [])
    if len(parts) != 2:
        return None

    combination = _maker_of(function)
    first = _maker_of(parts[0])
    second = _maker_of(parts[1])
    if combination == "or_masks" and second == "blockwise_overlay":
        # The tokens of an image see each other. Whether there are any is known on the host, while
        # reading it from the mask would wait for the device.
        if has_media:
            return None
        return mask_kind(parts[0], has_media)
    if combination == "and_masks" and second == "causal_mask_function":
        if first == "sliding_window_overlay":
            return "sliding"
        if first == "chunked_overlay":
            return "chunked"
    return None


def _maker_of(function: Callable) -> str:
    """Return the name of the top-level function that is this one, or that made it."""
    return getattr(function, "__qualname__", "").partition(".")[0]


def packs_not_looked_for() -> AbstractContextManager[None]:
    """Inside this context, transformers does not search position ids for packed rows."""
    return temporarily_replaced(masking_utils, "find_packed_sequence_indices", lambda ids: None)


# Experts


def set_experts(module: nn.Module, name: str) -> None:
    """Select an experts implementation by its registered name, for this module alone.

    The module gets a config of its own, because `generate` swaps the choice in the model's, and
    later skeletons are built from the model's.
    """
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = name


def apply_gate(experts: nn.Module, projected: torch.Tensor) -> torch.Tensor:
    """Apply the family's gated activation: [routes, 2 × inner] gives [routes, inner]."""
    return experts._apply_gate(projected)


def post_expert_norm(
    experts: nn.Module,
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Return the norm that follows the experts, if any. It takes outputs, and each one's expert."""
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm
    return None


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Multiply rows, [rows, in], by their groups' matrices, [groups, in, out].

    Each group's rows end at its entry of `offs`, [groups]. torch's kernel needs an Ampere GPU, and
    sizes of a multiple of 16 bytes.
    """
    sizes = *matrices.shape[1:], matrices.storage_offset()
    if any(size * matrices.itemsize % GROUPED_MM_ALIGNMENT for size in sizes):
        # Autocast leaves grouped products alone, so rows may come in fp32 beside 16-bit matrices.
        return torch.ops.transformers.grouped_mm_fallback(rows.to(matrices.dtype), matrices, offs)
    # On every device, so that a plan counts it too.
    if matrices.requires_grad and torch.is_grad_enabled():
        matrices = matrices.view_as(matrices)  # so that the hook is of this product alone
        matrices.register_hook(partial(_zero_empty_groups, offs))
    return _grouped_mm(rows, matrices, offs)


def _zero_empty_groups(offsets: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """On a B200 the kernel leaves an idle expert's gradient uninitialised (pytorch#172439)."""
    sizes = offsets.diff(prepend=offsets.new_zeros(1))
    return gradient.masked_fill_((sizes == 0)[:, None, None], 0)


def use_checked_grouped_mm() -> None:
    """Have transformers' own experts, which some jobs keep, use our `grouped_mm` too."""
    moe._grouped_mm = grouped_mm


def routers(model: PreTrainedModel) -> dict[str, int]:
    """Find the modules that transformers takes `router_logits` from.

    Returns each one's path, with the place of the logits among its outputs.
    """
    output_index_by_path = {}
    for recorder in _router_recorders(model):
        # A recorder is a class of module, or a record that names one.
        router_class = getattr(recorder, "target_class", recorder)
        if not router_class:
            continue
        part_of_path = (getattr(recorder, "layer_name", None) or "").strip(".")
        for path, module in model.named_modules():
            if isinstance(module, router_class) and part_of_path in path:
                output_index_by_path[path] = getattr(recorder, "index", 1)
    return output_index_by_path


def _router_recorders(model: PreTrainedModel) -> list:
    recorders = []
    for submodel in _submodels(model):
        declared = (submodel._can_record_outputs or {}).get("router_logits", [])
        if isinstance(declared, list):
            recorders.extend(declared)
        else:
            recorders.append(declared)
    return recorders


# Loading and saving


def kept_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Return parts of the names of parameters that `from_pretrained` does not cast to `dtype`."""
    return list(model._get_dtype_plan(dtype))


def never_quantized(model: PreTrainedModel) -> list[str]:
    """Return parts of the names of modules that `from_pretrained` never quantizes."""
    return list(model._keep_in_fp32_modules or ())


def ignored_on_load(model: PreTrainedModel, kind: Literal["missing", "unexpected"]) -> list[str]:
    """Return patterns of the missing or unexpected keys that `from_pretrained` does not report."""
    return list(getattr(model, f"_keys_to_ignore_on_load_{kind}") or ())


def initialise(model: PreTrainedModel, module: nn.Module) -> None:
    """Give a module's weights the random values that this family starts with."""
    model._init_weights(module)


def unconverted(
    model: PreTrainedModel, values: dict[str, torch.Tensor], applied: list[WeightTransform]
) -> dict:
    """Return the model's tensors as a checkpoint stored them, before the `applied` conversions."""
    model._weight_conversions = applied
    return revert_weight_conversion(model, values)


# Processors


class _NoPart(dict):
    """Stands in for a part of a processor. It is a mapping, since parts are written as JSON."""

    model_input_names: list[str] = []

    def __getattr__(self, name: str) -> None:
        """Every setting is None. Some processors read their parts' settings as they are made."""
        if name.startswith(("_", "to_")):
            raise AttributeError(name)


NO_VIDEO = _NoPart()


def parts_unchecked() -> AbstractContextManager[None]:
    """Inside this context, a new processor accepts `NO_VIDEO` for any of its parts."""
    return temporarily_replaced(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)


def processor_without_video(
    folder: Path, tokenizer: PreTrainedTokenizerBase, trust: bool
) -> ProcessorMixin:
    """Load a model's processor for images and text only. `trust` allows the folder's own code.

    The part for videos needs torchvision even where the one for images does not.
    """
    from transformers import AutoProcessor

    with parts_unchecked():
        return AutoProcessor.from_pretrained(
            folder,
            trust_remote_code=trust,
            local_files_only=True,
            tokenizer=tokenizer,
            video_processor=NO_VIDEO,
            feature_extractor=NO_VIDEO,
        )
