"""Liger's kernels as plain functions.

Liger writes into its arguments where torch cannot see it, so each function guards against that.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from liger_kernel.ops import cross_entropy as loss_ops
from liger_kernel.ops import geglu, rope, swiglu
from liger_kernel.ops import rms_norm as norm_ops
from torch.autograd.function import FunctionCtx

IGNORED = -100


class GateKernels(NamedTuple):
    """Liger's functions for `activation(gate) * up`."""

    forward: Callable
    backward: Callable


GATES = {
    "SwiGLU": GateKernels(swiglu.swiglu_forward, swiglu.swiglu_backward),
    "GeGLU": GateKernels(geglu.geglu_forward, geglu.geglu_backward),
}


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Return the RMS norm of `x`, [..., width], times `weight`, [width]."""
    weight_offset = 0.0
    casting_mode = "llama"
    in_place = False  # a residual add may share the incoming gradient
    row_mode = True  # or long inputs would take a kernel that we have not proven
    return norm_ops.LigerRMSNormFunction.apply(
        x, weight, eps, weight_offset, casting_mode, in_place, row_mode
    )


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply rotary embeddings to a query and a key, [batch, heads, tokens, head_dim].

    `cos` and `sin` are [batch or 1, tokens, head_dim]. This uses the strided kernel, because the
    usual one works in place. It takes one table, so rows with their own are laid end to end.
    """
    cos = cos.flatten(0, 1)
    sin = sin.flatten(0, 1)
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    query_rows = query.reshape(-1, len(cos), *query.shape[2:])
    key_rows = key.reshape(-1, len(cos), *key.shape[2:])
    rotary_dim = cos.shape[-1]
    token_dim = 1
    rotated_query, rotated_key = rope.LigerStridedRopeFunction.apply(
        query_rows, key_rows, cos, sin, rotary_dim, token_dim
    )
    return (
        rotated_query.view(query.shape).transpose(1, 2),
        rotated_key.view(key.shape).transpose(1, 2),
    )


class FusedGate(torch.autograd.Function):
    """`activation(gate) * up` for two tensors of one shape. `kind` is a key of `GATES`."""

    @staticmethod
    def forward(ctx: FunctionCtx, kind: str, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.contiguous()
        up = up.contiguous()
        ctx.kind = kind
        ctx.save_for_backward(gate, up)
        _, _, output = GATES[kind].forward(gate, up)
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = GATES[ctx.kind].backward(gate, up, grad.contiguous())
        # The saved tensors now hold the gradients, so reading them again must raise.
        torch.autograd.graph.increment_version((gate, up))
        return None, grad_gate, grad_up


class FusedLoss(torch.autograd.Function):
    """The cross-entropy [n] of logits [n, vocabulary] and targets [n].

    It launches the kernel itself, since Liger's function waits for the device three times a call.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # This checks the targets' bounds, which the kernel does not.
        logits.gather(1, targets.masked_fill(targets == IGNORED, 0)[:, None])
        needs_grad = ctx.needs_input_grad[0]
        if needs_grad:  # the kernel turns its logits into their gradient
            logits = logits.clone(memory_format=torch.contiguous_format)
        else:
            logits = logits.contiguous()
        losses = _launch_cross_entropy(logits, targets.contiguous(), needs_grad)
        ctx.save_for_backward(logits)
        return losses

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (grad_logits,) = ctx.saved_tensors
        return grad_logits.mul_(grad[:, None]), None


def _launch_cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, needs_grad: bool
) -> torch.Tensor:
    """Return the [tokens] losses of [tokens, vocabulary] logits.

    With `needs_grad`, the kernel overwrites the logits with their gradient.
    """
    tokens, vocabulary = logits.shape
    losses = logits.new_zeros(tokens)
    next_power_of_two = 1 << (vocabulary - 1).bit_length()
    loss_ops.liger_cross_entropy_kernel[(tokens,)](
        X_ptr=logits,
        X_stride=vocabulary,
        Y_ptr=targets,
        Y_stride=1,
        loss_ptr=losses,
        loss_stride=1,
        n_cols=vocabulary,
        ignore_index=IGNORED,
        reduction="none",
        HAS_GRADIENTS=needs_grad,
        BLOCK_SIZE=min(loss_ops.MAX_FUSED_SIZE, next_power_of_two),
        num_warps=16 if torch.version.hip else 32,
        # The rest turn its other features off.
        n_non_ignore=1,
        sum_non_ignore_weight=1,
        weight_ptr=None,
        weight_sum=0.0,
        HAS_WEIGHT=False,
        label_smoothing=0.0,
        softcap=None,
        HAS_SOFTCAPPING=False,
        z_loss_ptr=None,
        lse_square_scale=0.0,
        RETURN_Z_LOSS=False,
        token_accuracy_ptr=None,
        token_accuracy_stride=0,
        RETURN_TOKEN_ACCURACY=False,
        predicted_tokens_ptr=None,
        predicted_tokens_stride=0,
        RETURN_PREDICTED_TOKENS=False,
    )
    return losses
