"""The private and renamed parts of transformers."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal
from unittest.mock import patch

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


class _NoPart(dict):
    """A mapping, since a processor writes its parts as JSON."""

    model_input_names: list[str] = []

    def __getattr__(self, name: str) -> None:
        """Some processors note its settings as they are made."""
        if name.startswith(("_", "to_")):
            raise AttributeError(name)


NO_VIDEO = _NoPart()


def enable_checkpointing(model: PreTrainedModel) -> None:
    """transformers' own, which newer releases have renamed."""
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


def attention_of(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def set_attention(config: PreTrainedConfig, name: str) -> None:
    config._attn_implementation = name


def has_attention_interface(model: PreTrainedModel) -> bool:
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    text = type(model.config.get_text_config(decoder=True))
    return all(
        owner._can_set_attn_implementation() for owner in owners if type(owner.config) is text
    )


def mask_kind(
    function: Callable, has_media: bool
) -> Literal["causal", "sliding", "chunked"] | None:
    """Of the function that transformers hands to a mask interface. None if the family has added to it."""
    if function is masking_utils.causal_mask_function:
        return "causal"
    parts = (
        inspect.getclosurevars(function).nonlocals.get("mask_functions", [])
        if inspect.isfunction(function)
        else []
    )
    makers = [getattr(each, "__qualname__", "").partition(".")[0] for each in (function, *parts)]
    if (
        makers[::2] == ["or_masks", "blockwise_overlay"] and len(parts) == 2
    ):  # the tokens of an image see each other
        # Whether there are any is known on the host. Reading it from the mask would wait for the device.
        return None if has_media else mask_kind(parts[0], has_media)
    if makers == ["and_masks", "sliding_window_overlay", "causal_mask_function"]:
        return "sliding"
    return "chunked" if makers == ["and_masks", "chunked_overlay", "causal_mask_function"] else None


@contextmanager
def packs_not_looked_for() -> Iterator[None]:
    own, masking_utils.find_packed_sequence_indices = (
        masking_utils.find_packed_sequence_indices,
        lambda ids: None,
    )
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = own


def set_experts(module: nn.Module, name: str) -> None:
    """On a config of its own: `generate` swaps the model's choice, and later skeletons are built from the model's."""
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = name


def apply_gate(experts: nn.Module, projected: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(projected)


def post_expert_norm(
    experts: nn.Module,
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """It takes the outputs, and each one's expert."""
    return (
        experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None
    )


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """[rows, in] by [groups, in, out], where each group's rows end at its offset.

    torch's kernel needs an Ampere card, and sizes of a multiple of 16 bytes.
    """
    if any(
        size * matrices.itemsize % 16 for size in (*matrices.shape[1:], matrices.storage_offset())
    ):
        return torch.ops.transformers.grouped_mm_fallback(rows, matrices, offs)
    if matrices.is_cuda and matrices.requires_grad and torch.is_grad_enabled():
        matrices = matrices.view_as(matrices)  # so that the hook is of this product alone
        matrices.register_hook(partial(_zero_empty_groups, offs))
    return _grouped_mm(rows, matrices, offs)


def _zero_empty_groups(offsets: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """On a B200 the kernel leaves the gradient of an expert with no rows uninitialised (pytorch#172439)."""
    sizes = offsets.diff(prepend=offsets.new_zeros(1))
    return gradient.masked_fill_((sizes == 0)[:, None, None], 0)


def use_checked_grouped_mm() -> None:
    """Also in transformers' own experts, which some jobs keep."""
    moe._grouped_mm = grouped_mm


def routers(model: PreTrainedModel) -> dict[str, int]:
    """By path, the modules that transformers takes `router_logits` from, and their place among the outputs."""
    owners = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    listed = [(owner._can_record_outputs or {}).get("router_logits", []) for owner in owners]
    return {
        name: getattr(recorder, "index", 1)
        for recorders in listed
        for recorder in (recorders if isinstance(recorders, list) else [recorders])
        for name, module in model.named_modules()
        if isinstance(module, getattr(recorder, "target_class", recorder) or ())
        and (getattr(recorder, "layer_name", None) or "").strip(".") in name
    }


def kept_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Parts of the names of the parameters that `from_pretrained` does not cast to this dtype."""
    return list(model._get_dtype_plan(dtype))


def never_quantized(model: PreTrainedModel) -> list[str]:
    return list(model._keep_in_fp32_modules or ())


def ignored_on_load(model: PreTrainedModel, kind: Literal["missing", "unexpected"]) -> list[str]:
    """Patterns of the keys of which `from_pretrained` says nothing."""
    return list(getattr(model, f"_keys_to_ignore_on_load_{kind}") or ())


def initialise(model: PreTrainedModel, module: nn.Module) -> None:
    model._init_weights(module)


def unconverted(
    model: PreTrainedModel, values: dict[str, torch.Tensor], applied: list[WeightTransform]
) -> dict:
    """The model's tensors as a checkpoint stored them, before `from_pretrained` applied these conversions."""
    model._weight_conversions = applied
    return revert_weight_conversion(model, values)


def parts_unchecked() -> AbstractContextManager:
    """While a processor is made, `NO_VIDEO` passes for any of its parts."""
    return patch.object(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)


def processor_without_video(
    folder: Path, tokenizer: PreTrainedTokenizerBase, trust: bool
) -> ProcessorMixin:
    """The part for videos needs torchvision even where the one for images does not."""
    from transformers import AutoProcessor

    with parts_unchecked():
        parts = {"tokenizer": tokenizer, "video_processor": NO_VIDEO, "feature_extractor": NO_VIDEO}
        return AutoProcessor.from_pretrained(
            folder, trust_remote_code=trust, local_files_only=True, **parts
        )
