"""Which operators a dry run skips, and the shapes of what they would have returned."""

from collections.abc import Hashable
from typing import Any

import torch

from safetune.compat.torch import Operator, pytree

# Tensors of up to so many elements hold real values, which the code around the model needs.
MOST_REAL_VALUES = 2**15  # floats and bytes
MOST_REAL_INDICES = 2**24  # more are a square mask, or the bytes of a packed weight
MOST_REAL_IDS = 2**26  # of int64, which is neither
FEW_TOKENS = 3

MATRIX_PRODUCTS = frozenset({"mm", "bmm", "grouped_product"})
PRODUCTS_WITH_BIAS = frozenset({"addmm", "addmm_", "baddbmm"})
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
CPU_ATTENTION_BACKWARD = f"{CPU_ATTENTION}_backward"
ALWAYS_SKIPPED = frozenset(
    {
        *MATRIX_PRODUCTS,
        *PRODUCTS_WITH_BIAS,
        CPU_ATTENTION,
        CPU_ATTENTION_BACKWARD,
        "convolution",
        "convolution_backward",
        "_linalg_svd",
        "linalg_qr",
    }
)


def tensors_in(values: object) -> list[torch.Tensor]:
    """Return the tensors in nested tuples, lists and dictionaries."""
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_large(tensor: torch.Tensor, elements: int) -> bool:
    """Return whether a tensor whose storage has so many elements goes without real values."""
    # The logits of a few tokens stay real, so that the loss finds out what the model does to them.
    if tensor.dim() > 1 and tensor.numel() <= FEW_TOKENS * tensor.shape[-1]:
        return False
    if tensor.dtype == torch.int64:
        return elements > MOST_REAL_IDS
    if tensor.is_floating_point() or tensor.dtype == torch.uint8:
        return elements > MOST_REAL_VALUES
    return elements > MOST_REAL_INDICES


def signature(value: object) -> Hashable:
    """Return all that the shapes of an operator's outputs can depend on in these arguments."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    return type(value), value


def meta_outputs_if_skipped(op: Operator, args: tuple, kwargs: dict) -> Any:
    """Return the operator's outputs on the meta device, or None if it is to run for real."""
    inputs = tensors_in((args, kwargs))
    if any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
        return None

    meta_args, meta_kwargs = pytree.tree_map(_on_meta, (args, kwargs))
    if op.takes_device:
        meta_kwargs["device"] = "meta"
    try:
        result = op.call(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):  # its shapes depend on values
        return None

    outputs = tensors_in(result)
    if not outputs:
        return None
    is_costly = op.name in ALWAYS_SKIPPED or op.call.namespace == "bitsandbytes"
    if is_costly or any(is_large(tensor, tensor.numel()) for tensor in inputs + outputs):
        return result
    return None


def _on_meta(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return value
