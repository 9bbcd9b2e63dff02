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

from safetune.model.kernels.comparison import KernelCase, worst_error

FUNCTION_NAME = "apply_rotary_pos_emb"
PROBE_SEQUENCES = 2
PROBE_TOKENS = 3
PROBE_KEY_HEADS = 3
TOLERANCE = 1e-5


def plain_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate each head's first half against its second, as Llama does."""
    half = cos.shape[-1] // 2

    def rotate(states: Tensor) -> Tensor:
        turned = torch.cat([-states[..., half:], states[..., :half]], -1)
        return states * cos[:, None] + turned * sin[:, None]

    return rotate(query), rotate(key)


def lean_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `plain_rotary` in torch, with half of its reads and writes and no temporary."""
    cos = cos[:, None]
    sin = sin[:, None]
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


class _Rotate(torch.autograd.Function):
    """Adds each half's sine term in place, so the turned copy of the states is never made."""

    @staticmethod
    def forward(ctx: FunctionCtx, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = states.chunk(2, -1)
        first_sin, second_sin = sin.chunk(2, -1)
        rotated = states * cos
        rotated_first, rotated_second = rotated.chunk(2, -1)
        rotated_first.addcmul_(second, first_sin, value=-1)
        rotated_second.addcmul_(first, second_sin)
        return rotated

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = grad.chunk(2, -1)
        first_sin, second_sin = sin.chunk(2, -1)
        grad_states = grad * cos
        grad_first, grad_second = grad_states.chunk(2, -1)
        grad_first.addcmul_(second, second_sin)
        grad_second.addcmul_(first, first_sin, value=-1)
        return grad_states, None, None


def rotary_cases(random: Callable[..., Tensor], groups: int, width: int) -> list[KernelCase]:
    """Return one case with a table for all sequences, and one with a table for each.

    Every token has angles of its own, so these cover rows that are laid end to end too.
    """
    cases = []
    for tables in (1, PROBE_SEQUENCES):
        angles = random(tables, PROBE_TOKENS, width // 2).repeat(1, 1, 2)
        states = [
            random(PROBE_SEQUENCES, PROBE_TOKENS, heads, width).transpose(1, 2)
            for heads in (groups * PROBE_KEY_HEADS, PROBE_KEY_HEADS)
        ]
        cases.append(KernelCase(states, [angles.cos(), angles.sin()]))
    return cases


def uses_plain_rotary(module: nn.Module) -> bool:
    """Return whether the module's forward calls a rotary function that is seen to be plain."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    try:
        forward = inspect.unwrap(type(module).forward)
        if FUNCTION_NAME not in forward.__code__.co_names:
            return False
        own_rotary = forward.__globals__[FUNCTION_NAME]
        for case in rotary_cases(random, groups=2, width=module.head_dim):
            arguments = [*case.inputs, *case.constants]
            if not worst_error(own_rotary(*arguments), plain_rotary(*arguments)) < TOLERANCE:
                return False
    except Exception:  # such as a function with other arguments
        return False
    return True


@dataclass
class FusedRotaryForward:
    """An attention module's forward, during which its family's rotary function is a kernel.

    The function is replaced for this call alone, so that other models keep theirs.
    """

    attention: nn.Module
    forward: Callable
    kernel: Callable = lean_rotary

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
            return self.kernel(*args)
        return self.own_rotary(*args, **kwargs)


@dataclass
class HalfTableRotary:
    """Calls a kernel that reads only half of each table where it can, and else `lean_rotary`."""

    kernel: Callable
    kernel_takes: Callable[..., bool]  # whether tensors have the kernel's dtype and device
    table_halves_are_equal: bool | None = None  # asked once, since that waits for the device

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if self.kernel_takes(query, key, cos, sin):
            if self.table_halves_are_equal is None:
                self.table_halves_are_equal = all(torch.equal(*t.chunk(2, -1)) for t in (cos, sin))
            if self.table_halves_are_equal:
                return self.kernel(query, key, cos, sin)
        return lean_rotary(query, key, cos, sin)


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
    # A lone token may be at position 0, where the halves of any table agree.
    has_several_tokens = cos.shape[1] > 1
    return has_several_tokens and len(query) == len(key) and len(cos) in (1, len(query))
