"""Liger's kernels as plain functions. Liger writes into its arguments where torch cannot see it, so each is guarded."""

import torch
from liger_kernel.ops import cross_entropy as loss_ops
from liger_kernel.ops import geglu, rope, swiglu
from liger_kernel.ops import rms_norm as norm_ops
from torch.autograd.function import FunctionCtx

IGNORED = -100
GATES = {
    "SwiGLU": (swiglu.swiglu_forward, swiglu.swiglu_backward),
    "GeGLU": (geglu.geglu_forward, geglu.geglu_backward),
}


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    # A residual add may share the incoming gradient. Without row mode, long inputs would take an unproven kernel.
    in_place, row_mode = False, True
    return norm_ops.LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", in_place, row_mode)


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The strided kernel, as the usual one works in place. It takes one table, so rows with their own are joined."""
    cos, sin, states = (
        cos.flatten(0, 1),
        sin.flatten(0, 1),
        [query.transpose(1, 2), key.transpose(1, 2)],
    )
    joined = [each.reshape(-1, len(cos), *each.shape[2:]) for each in states]
    turned = rope.LigerStridedRopeFunction.apply(*joined, cos, sin, cos.shape[-1], 1)
    return tuple(
        new.view(old.shape).transpose(1, 2) for new, old in zip(turned, states, strict=True)
    )


class FusedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, kind: str, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up, ctx.kind = gate.contiguous(), up.contiguous(), kind
        ctx.save_for_backward(gate, up)
        return GATES[kind][0](gate, up)[2]

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = GATES[ctx.kind][1](*saved, grad.contiguous())
        torch.autograd.graph.increment_version(
            saved
        )  # they now hold the gradients, so reading them must raise
        return None, *grads


class FusedLoss(torch.autograd.Function):
    """Launches the kernel itself, since Liger's function waits for the device three times in each call."""

    @staticmethod
    def forward(ctx: FunctionCtx, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits.gather(
            1, targets.masked_fill(targets == IGNORED, 0)[:, None]
        )  # checks bounds, which the kernel doesn't
        (count, width), learning = logits.shape, ctx.needs_input_grad[0]
        # The kernel turns this into the gradient.
        work = (
            logits.clone(memory_format=torch.contiguous_format) if learning else logits.contiguous()
        )
        losses = logits.new_zeros(count)
        loss_ops.liger_cross_entropy_kernel[(count,)](
            X_ptr=work, X_stride=width, Y_ptr=targets.contiguous(), Y_stride=1, loss_ptr=losses, loss_stride=1,
            n_cols=width, ignore_index=IGNORED, reduction="none", HAS_GRADIENTS=learning,
            BLOCK_SIZE=min(loss_ops.MAX_FUSED_SIZE, 1 << (width - 1).bit_length()),
            num_warps=16 if torch.version.hip else 32,
            n_non_ignore=1, sum_non_ignore_weight=1, weight_ptr=None, weight_sum=0.0, HAS_WEIGHT=False,
            label_smoothing=0.0, softcap=None, HAS_SOFTCAPPING=False,
            z_loss_ptr=None, lse_square_scale=0.0, RETURN_Z_LOSS=False,
            token_accuracy_ptr=None, token_accuracy_stride=0, RETURN_TOKEN_ACCURACY=False,
            predicted_tokens_ptr=None, predicted_tokens_stride=0, RETURN_PREDICTED_TOKENS=False,
        )  # fmt: skip
        ctx.save_for_backward(work)
        return losses

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.saved_tensors[0].mul_(grad[:, None]), None
