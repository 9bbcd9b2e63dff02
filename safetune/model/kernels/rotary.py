"""Recognises attention that applies the plain rotary embedding, and swaps a kernel in for it.

A family's attention calls a function of its own module, `apply_rotary_pos_emb(query, key, cos,
sin)`. States are [sequences, heads, tokens, width], and tables are [1 or sequences, tokens, width].
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from safetune.model.kernels.compiler import FusedKernel

FUNCTION_NAME = "apply_rotary_pos_emb"
PROBE_SEQUENCES = 2
PROBE_TOKENS = 3
PROBE_QUERY_HEADS = 6
PROBE_KEY_HEADS = 3
TOLERANCE = 1e-5


def lean_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate each head's first half against its second, as Llama does, with no temporary.

    Each value and its partner in the other half are multiplied by a 2 × 2 matrix.
    """
    first_cos, second_cos = cos.chunk(2, -1)
    first_sin, second_sin = sin.chunk(2, -1)
    entries = torch.cat([first_cos, second_sin, -first_sin, second_cos], -1)
    matrices = entries.expand(len(query), -1, -1).reshape(-1, 2, 2, first_cos.shape[-1])
    return _rotated(query, matrices), _rotated(key, matrices)


def _rotated(states: Tensor, matrices: Tensor) -> Tensor:
    by_token = states.transpose(1, 2)  # their order in memory
    rotated = _Rotate.apply(by_token.flatten(0, 1), matrices)
    return rotated.view(by_token.shape).transpose(1, 2)


class _Rotate(torch.autograd.Function):
    """Backward is the same product, with the matrices transposed."""

    @staticmethod
    def forward(ctx: FunctionCtx, states: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(matrices)
        return rotate(states, matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        (matrices,) = ctx.saved_tensors
        halves = grad.flatten(2).contiguous()
        return rotate(halves, matrices.transpose(1, 2)).flatten(2), None


@FusedKernel
def rotate(states: Tensor, matrices: Tensor) -> Tensor:
    """Multiply the halves of `states` [tokens, heads, width] by `matrices` [tokens, 2, 2, half].

    Returns [tokens, heads, 2, half].
    """
    first, second = states[:, :, None].chunk(2, -1)
    from_first, from_second = matrices[:, None].unbind(2)
    return (first * from_first).addcmul_(second, from_second)


def uses_plain_rotary(module: nn.Module) -> bool:
    """Return whether the module's forward calls a rotary function that is seen to be Llama's."""
    try:
        forward = inspect.unwrap(type(module).forward)
        if FUNCTION_NAME not in forward.__code__.co_names:
            return False
        own_rotary = forward.__globals__[FUNCTION_NAME]
        for tables in (1, PROBE_SEQUENCES):
            arguments = _probe_arguments(tables, module.head_dim)
            for own, lean in zip(own_rotary(*arguments), lean_rotary(*arguments), strict=True):
                if not (own - lean).norm() < TOLERANCE * lean.norm():
                    return False
    except Exception:  # such as a function with other arguments
        return False
    return True


def _probe_arguments(tables: int, width: int) -> list[Tensor]:
    """Every token has angles of its own, so these cover rows that are laid end to end too."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    angles = random(tables, PROBE_TOKENS, width // 2).repeat(1, 1, 2)
    states = [
        random(PROBE_SEQUENCES, PROBE_TOKENS, heads, width).transpose(1, 2)
        for heads in (PROBE_QUERY_HEADS, PROBE_KEY_HEADS)
    ]
    return [*states, angles.cos(), angles.sin()]


@dataclass
class FusedRotaryForward:
    """An attention module's forward, during which its family's rotary function is `lean_rotary`.

    The function is replaced for this call alone, so that other models keep theirs.
    """

    attention: nn.Module
    forward: Callable

    def __post_init__(self) -> None:
        self.family_globals = inspect.unwrap(type(self.attention).forward).__globals__
        self.own_rotary = self.family_globals[FUNCTION_NAME]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        previous = self.family_globals[FUNCTION_NAME]
        self.family_globals[FUNCTION_NAME] = self._rotate
        try:
            return self.forward(*args, **kwargs)
        finally:
            self.family_globals[FUNCTION_NAME] = previous

    def _rotate(self, /, *args: Any, **kwargs: Any) -> Any:
        is_usual_call = not kwargs and len(args) == 4 and all(map(torch.is_tensor, args))
        if is_usual_call and _has_one_dtype(*args) and _has_usual_shapes(*args):
            return lean_rotary(*args)
        return self.own_rotary(*args, **kwargs)


def _has_one_dtype(*tensors: Tensor) -> bool:
    """With fp32 tables a family computes in fp32, and may cast the result back."""
    return len({tensor.dtype for tensor in tensors}) == 1


def _has_usual_shapes(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether whole heads are rotated, by tables that do not learn."""
    if query.dim() != 4 or key.dim() != 4 or cos.shape != sin.shape:
        return False
    if cos.requires_grad or sin.requires_grad:
        return False
    if not query.shape[2:] == key.shape[2:] == cos.shape[1:]:
        return False
    return len(query) == len(key) and len(cos) in (1, len(query))
