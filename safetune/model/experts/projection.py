"""One projection of a tile of routes: each row is multiplied by its own expert's matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from safetune.compat.transformers import grouped_mm
from safetune.model.activations.recompute import is_skipped
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.lora import factors
from safetune.model.experts.routes import GroupedTile, PaddedTile, RouteTile
from safetune.model.experts.stacks import Stack
from safetune.model.weights.formats.protocol import Experts
from safetune.model.weights.four_bit import FourBitLayout

RANK_MULTIPLE = 8  # grouped products need rows of a multiple of 16 bytes
LARGE_EXPERT = 2**23  # values, which take longer to copy than a kernel takes to launch


def project(stack: Stack, tile: RouteTile, x: Tensor, bias_scale: Tensor | None = None) -> Tensor:
    """Apply the stack, its adapter and its bias: [rows, in] -> [rows, out].

    If the rows of `x` were scaled already, `bias_scale`, [rows, 1], scales the bias alike.
    """
    if isinstance(tile, PaddedTile):
        return _project_padded(stack, tile, x, bias_scale)
    assert isinstance(tile, GroupedTile)
    return _project_grouped(stack, tile, x, bias_scale)


def _project_padded(stack: Stack, tile: PaddedTile, x: Tensor, bias_scale: Tensor | None) -> Tensor:
    experts = tile.bucket_experts
    by_share = (len(experts), tile.bucket.capacity)
    x = x.to(stack.dtype).unflatten(0, by_share)
    if stack.weight.requires_grad:
        output = torch.bmm(x, stack.matrices(experts))
    else:
        output = _FrozenProduct.apply(x, stack, tile)

    if stack.adapter and not stack.adapter.disable_adapters:
        a, b, scaling = factors(stack.adapter)
        a, b = by_expert(a, b, stack.expert_count)
        a = a.index_select(0, experts).to(x.dtype)  # [experts, rank, in]
        b = b.mT.index_select(0, experts).to(x.dtype)  # [experts, rank, out]
        # The scaling goes on the low rank, where backward has least to multiply.
        output = _add_product(stack, output, torch.bmm(x, a.mT) * scaling, b)

    if stack.bias is not None:
        bias = stack.bias.index_select(0, experts)[:, None].to(x.dtype)  # [experts, 1, out]
        if bias_scale is None:
            output = output + bias
        else:
            output = _add_product(stack, output, bias_scale.unflatten(0, by_share), bias)
    return output.flatten(0, 1)


def _add_product(stack: Stack, output: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to the stack's `output`, in the product's own accumulation."""
    if is_skipped(stack):  # the output then has no memory of its own
        return torch.baddbmm(output, left, right)
    return output.baddbmm_(left, right)


def _project_grouped(
    stack: Stack, tile: GroupedTile, x: Tensor, bias_scale: Tensor | None
) -> Tensor:
    offsets = tile.whole.offsets
    if stack.weight.requires_grad:
        output = grouped_mm(x, stack.matrices(tile.whole.experts), offsets)
    else:
        output = _FrozenProduct.apply(x, stack, tile)

    if stack.adapter and not stack.adapter.disable_adapters:
        a, b, scaling = factors(stack.adapter)
        a, b = by_expert(a, b, stack.expert_count)
        a = _pad_rank(a[tile.whole.experts])  # [experts, rank, in]
        b = _pad_rank(b.mT[tile.whole.experts])  # [experts, rank, out]
        # The inner product has no name, so that it is freed as soon as it has been used.
        output = output + grouped_mm(grouped_mm(x, a.mT, offsets) * scaling, b, offsets)

    if stack.bias is None:
        return output
    bias = stack.bias[tile.experts]
    if bias_scale is None:
        return output + bias
    return output + bias * bias_scale


def _pad_rank(factor: Tensor) -> Tensor:
    """Pad [experts, rank, features] with zeros, to a rank that grouped products take."""
    missing_rows = -factor.shape[1] % RANK_MULTIPLE
    return F.pad(factor, (0, 0, 0, missing_rows)).contiguous()


class _FrozenProduct(torch.autograd.Function):
    """The product with a frozen stack. It saves no weight: backward dequantizes it again."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, stack: Stack, tile: RouteTile) -> Tensor:
        ctx.skippable = stack
        ctx.tile = tile
        if is_skipped(stack):
            return x.new_zeros(()).expand(*x.shape[:-1], stack.out_features)
        if isinstance(tile, PaddedTile) and _multiplies_packed(stack, tile, x):
            assert isinstance(stack.quant_layout, FourBitLayout)
            return stack.quant_layout.multiply(stack.weight.data, x, tile.bucket.experts[0])
        return _multiply(x, stack, tile, transposed=False)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = _multiply(grad.contiguous(), ctx.skippable, ctx.tile, transposed=True)
        return grad_x, None, None


def _multiply(x: Tensor, stack: Stack, tile: RouteTile, *, transposed: bool) -> Tensor:
    """Multiply a few experts at a time, so that only their matrices are dense at once."""

    def oriented(matrices: Tensor) -> Tensor:
        return matrices.mT if transposed else matrices

    if isinstance(tile, PaddedTile) and stack.is_streamed:
        return torch.bmm(x, oriented(stack.fetch_matrices(tile.bucket.experts, x.device)))
    if isinstance(tile, PaddedTile):
        return torch.bmm(x, oriented(stack.matrices(_experts_to_read(stack, tile))))
    assert isinstance(tile, GroupedTile)
    products = [
        grouped_mm(x[group.rows], oriented(stack.matrices(group.experts)), group.offsets)
        for group in tile.parts
    ]
    if len(products) == 1:
        return products[0]
    return torch.cat(products)


def _experts_to_read(stack: Stack, tile: PaddedTile) -> Experts:
    """Return the tile's experts. A large one that is alone is read where it lies, with no copy."""
    first, *others = tile.bucket.experts
    if others or stack.expert_size < LARGE_EXPERT:
        return tile.bucket_experts
    return slice(first, first + 1)


def _multiplies_packed(stack: Stack, tile: PaddedTile, x: Tensor) -> bool:
    """Whether this is decoding with a single expert in 4 bits, which need not be dequantized."""
    layout = stack.quant_layout
    if stack.module.training or stack.module.is_transposed or len(tile.bucket.shares) > 1:
        return False
    if stack.is_streamed:
        return False
    return isinstance(layout, FourBitLayout) and layout.can_multiply(stack.weight.data, x)
