"""A frozen embedding or head that is larger than a block travels in pieces, and is never whole on a rank."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from safetune.compat.deepspeed import full_shape, is_resident
from safetune.model.adapters.config import adapted_layers
from safetune.model.skeleton import head_of
from safetune.model.weights.dense import ShardedLinear
from safetune.zero.pieces import pieces
from safetune.zero.units import Unit

MOST_PIECES = 32
LEAST_BLOCK = 2**17  # bytes. Smaller pieces would save nothing worth a message each


def use_pieces(
    model: PreTrainedModel, blocks: Sequence[nn.Module], device: torch.device
) -> set[nn.Parameter]:
    """Call on sharded weights. Returns those that their modules fetch themselves from now on."""
    block = max(LEAST_BLOCK, *(sum(map(_bytes, each.parameters())) for each in blocks))
    adapted = [
        layer for layer in adapted_layers(model) if not isinstance(layer, TrainableTokensLayer)
    ]
    inside = {module for outer in (*blocks, *adapted) for module in outer.modules()}
    heads = [module for module in head_of(model).modules() if type(module) is ShardedLinear]
    heads = (
        heads if output_bias(model) is None else []
    )  # which is added to all of a token's logits at once
    readers: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if (
                not is_resident(weight) and _bytes(weight) > block
            ):  # a smaller one fits the blocks' window
                readers.setdefault(weight, []).append(module)

    def can(module: nn.Module) -> bool:
        frozen = module not in inside and not any(p.requires_grad for p in module.parameters())
        return frozen and (
            module in heads or (isinstance(module, nn.Embedding) and _only_looks_up(module, device))
        )

    readers = {weight: modules for weight, modules in readers.items() if all(map(can, modules))}
    for module in chain.from_iterable(readers.values()):
        module.piece_count = min(
            math.ceil(2 * _bytes(module.weight) / block), MOST_PIECES
        )  # two are held at once
        embed = partial(_embed, _Lookup(module.weight, partial(_rows, module)), module.forward)
        module.forward = partial(_Logits.apply, module) if module in heads else embed
    return set(readers)


def output_bias(model: nn.Module) -> torch.Tensor | None:
    """What BART and its kin add after their head."""
    return getattr(model, "final_logits_bias", None)


def in_pieces(head: nn.Module) -> nn.Module | None:
    """The head's linear layer, if it travels so."""
    return next((module for module in head.modules() if "piece_count" in vars(module)), None)


@dataclass(frozen=True)
class TablePiece:
    first: int  # token
    rows: torch.Tensor
    bias: torch.Tensor | None
    is_last: bool

    def places(self, ids: torch.Tensor) -> torch.Tensor:
        """Each token's row here, or the nearest. One that is in no piece stays out of range, and so fails."""
        return (ids - self.first).clamp_(
            0 if self.first else -1, len(self.rows) - (not self.is_last)
        )


def pieces_of(module: nn.Module, device: torch.device) -> Iterator[TablePiece]:
    bias, tokens = getattr(module, "bias", None), full_shape(module.weight)[0]

    def described(first: int, rows: torch.Tensor) -> TablePiece:
        return TablePiece(
            first,
            rows,
            None if bias is None else bias[first:][: len(rows)],
            first + len(rows) == tokens,
        )

    return starmap(described, pieces(module.weight, module.piece_count, device))


@contextmanager
def whole(head: nn.Module, device: torch.device) -> Iterator[None]:
    """For a loss that needs all of a token's logits at once."""
    unit = Unit([layer.weight] if (layer := in_pieces(head)) else [], device, None)
    unit.start()
    unit.wait()
    try:
        yield
    finally:
        unit.release()


def _bytes(parameter: nn.Parameter) -> int:
    return full_shape(parameter).numel() * parameter.itemsize


class _Lookup(TorchFunctionMode):
    """Answers `F.embedding` on one weight."""

    def __init__(self, weight: nn.Parameter, rows: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.weight, self.rows = weight, rows

    def __torch_function__(
        self, call: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return (
            self.rows(args[0])
            if call is F.embedding and args[1] is self.weight
            else call(*args, **kwargs or {})
        )


def _embed(lookup: _Lookup, forward: Callable, *args: object, **kwargs: object) -> torch.Tensor:
    """The module's own forward pass, which may scale or norm the rows."""
    with lookup:
        return forward(*args, **kwargs)


def _rows(embedding: nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
    output = embedding.weight.new_zeros(*ids.shape, embedding.embedding_dim, device=ids.device)
    for piece in pieces_of(embedding, ids.device):
        torch.where(
            (ids >= piece.first)[..., None],
            F.embedding(piece.places(ids), piece.rows),
            output,
            out=output,
        )
        del piece
    return output


def _only_looks_up(embedding: nn.Embedding, device: torch.device) -> bool:
    """Whether it runs with no values in its weight, as it has none now."""
    blank = embedding.weight.new_zeros(1, 2, embedding.embedding_dim, device=device)
    with suppress(Exception):
        ids, lookup = (
            torch.zeros(1, 2, dtype=torch.long, device=device),
            _Lookup(embedding.weight, lambda ids: blank),
        )
        return (
            embedding.max_norm is None
            and _embed(lookup, embedding.forward, ids).shape == blank.shape
        )
    return False


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, head: nn.Module, x: torch.Tensor) -> torch.Tensor:
        ctx.head = head
        parts = [F.linear(x, piece.rows, piece.bias) for piece in pieces_of(head, x.device)]
        return torch.cat(parts, dim=-1) if parts[1:] else parts[0]

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        total = grad.new_zeros(*grad.shape[:-1], ctx.head.in_features, dtype=torch.float32)
        for piece in pieces_of(ctx.head, grad.device):
            total += grad.narrow(-1, piece.first, len(piece.rows)) @ piece.rows
        return None, total.to(grad.dtype)
