"""A frozen embedding or head that is larger than a block is fetched in pieces of its rows.

It is then never whole on a rank, so it does not set the peak of gathered weights.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from safetune.compat.deepspeed import full_shape, is_resident
from safetune.model.adapters.inject import adapted_layers
from safetune.model.skeleton import head_of
from safetune.model.weights.linear import ShardedLinear
from safetune.zero.pieces import pieces
from safetune.zero.streamed import streamed_bytes
from safetune.zero.units import gathered

MAX_PIECES = 32
PIECES_HELD = 2  # the one in use, and the next one on its way
MIN_BLOCK_BYTES = 2**17  # smaller pieces would save nothing that is worth a message each


def piece_counts(
    model: PreTrainedModel, blocks: Sequence[nn.Module], device: torch.device
) -> dict[nn.Module, int]:
    """Return the embeddings and heads to fetch in pieces, with the number of pieces for each.

    Call it on sharded weights. A tied weight is chosen only if all its modules can take pieces.
    """
    block_sizes = []
    for block in blocks:
        weights = [weight for weight in block.parameters() if not streamed_bytes(weight)]
        block_sizes.append(sum(map(_full_bytes, weights)))
    block_bytes = max(MIN_BLOCK_BYTES, *block_sizes)
    modules_by_weight: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            # A smaller one fits in the window in which the blocks are gathered.
            if not is_resident(weight) and _full_bytes(weight) > block_bytes:
                modules_by_weight[weight].append(module)

    gathered_with_others = _modules_inside_units(model, blocks)
    heads = []
    if output_bias(model) is None:  # that bias is added to all of a token's logits at once
        heads = [module for module in head_of(model).modules() if type(module) is ShardedLinear]

    def takes_pieces(module: nn.Module) -> bool:
        if module in gathered_with_others or any(p.requires_grad for p in module.parameters()):
            return False
        if module in heads:
            return True
        return isinstance(module, nn.Embedding) and _only_looks_up(module, device)

    counts = {}
    for weight, modules in modules_by_weight.items():
        if all(map(takes_pieces, modules)):
            count = math.ceil(PIECES_HELD * _full_bytes(weight) / block_bytes)
            counts.update(dict.fromkeys(modules, min(count, MAX_PIECES)))
    return counts


def _modules_inside_units(model: nn.Module, blocks: Sequence[nn.Module]) -> set[nn.Module]:
    """Return all modules of the blocks and the adapted layers, which are gathered as a whole."""
    modules: set[nn.Module] = set()
    for outer in (*blocks, *adapted_layers(model)):
        if not isinstance(outer, TrainableTokensLayer):
            modules.update(outer.modules())
    return modules


def _full_bytes(parameter: nn.Parameter) -> int:
    return full_shape(parameter).numel() * parameter.itemsize


def output_bias(model: nn.Module) -> Tensor | None:
    """Return the bias that BART and its kin add to the logits after their head."""
    return getattr(model, "final_logits_bias", None)


def piecewise_layer(head: nn.Module) -> nn.Module | None:
    """Return the head's linear layer if it is fetched in pieces, and else None."""
    for module in head.modules():
        if "piece_count" in vars(module):
            return module
    return None


@dataclass(frozen=True)
class TablePiece:
    """Consecutive rows of an embedding or head."""

    first: int  # the token of its first row
    rows: Tensor  # [tokens, width]
    bias: Tensor | None  # [tokens]
    is_last: bool

    def places(self, ids: Tensor) -> Tensor:
        """Return each token's row in this piece, or the nearest row for a token of another piece.

        A token that is in no piece gets a row out of range, so that looking it up fails.
        """
        lowest = 0
        if self.first == 0:
            lowest = -1
        highest = len(self.rows) - 1
        if self.is_last:
            highest += 1
        return (ids - self.first).clamp_(lowest, highest)


def pieces_of(
    module: nn.Module, device: torch.device, count: int | None = None
) -> Iterator[TablePiece]:
    """Fetch the pieces of an embedding or head, in order. Every rank must take them all.

    Their number is by default the module's own.
    """
    count = count or module.piece_count
    bias = getattr(module, "bias", None)
    vocabulary_size = full_shape(module.weight)[0]

    def as_piece(first: int, rows: Tensor) -> TablePiece:
        stop = first + len(rows)
        piece_bias = None
        if bias is not None:
            piece_bias = bias[first:stop]
        return TablePiece(first, rows, piece_bias, is_last=stop == vocabulary_size)

    # A generator's variables would keep each piece alive while the next ones are fetched.
    return starmap(as_piece, pieces(module.weight, count, device, module.piece_stream))


@contextmanager
def gathered_whole(head: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a piecewise head whole inside, for a loss that needs all of a token's logits at once."""
    layer = piecewise_layer(head)
    if layer is None:
        yield
        return
    with gathered([layer.weight], device):
        yield


def embed_in_pieces(
    embedding: nn.Embedding, own_forward: Callable, *args: Any, **kwargs: Any
) -> Any:
    """Run an embedding's own forward, which may scale or norm the rows, with a lookup in pieces."""
    with _LookupOverride(embedding.weight, partial(_look_up, embedding)):
        return own_forward(*args, **kwargs)


def project_in_pieces(head: nn.Module, hidden: Tensor) -> Tensor:
    """Map [..., width] to the logits [..., vocabulary], one piece of the head at a time."""
    return _Logits.apply(head, hidden)


class _LookupOverride(TorchFunctionMode):
    """Answers `F.embedding` on one weight with `look_up(ids)`."""

    def __init__(self, weight: nn.Parameter, look_up: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight = weight
        self.look_up = look_up

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function is F.embedding and args[1] is self.weight:
            return self.look_up(args[0])
        return function(*args, **(kwargs or {}))


def _look_up(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    output = embedding.weight.new_zeros(*ids.shape, embedding.embedding_dim, device=ids.device)
    for piece in pieces_of(embedding, ids.device):
        # The tokens of later pieces get a wrong row here, which their own piece overwrites.
        is_here_or_later = (ids >= piece.first)[..., None]
        rows = F.embedding(piece.places(ids), piece.rows)
        torch.where(is_here_or_later, rows, output, out=output)
        del piece, rows
    return output


def _only_looks_up(embedding: nn.Embedding, device: torch.device) -> bool:
    """Return whether the module runs without its weight's values, which it does not have now."""
    if embedding.max_norm is not None:
        return False
    blank = embedding.weight.new_zeros(1, 2, embedding.embedding_dim, device=device)
    ids = torch.zeros(1, 2, dtype=torch.long, device=device)
    try:
        with _LookupOverride(embedding.weight, lambda ids: blank):
            return embedding.forward(ids).shape == blank.shape
    except Exception:  # a family's code may raise anything on an empty weight
        return False


class _Logits(torch.autograd.Function):
    """Saves no piece: backward fetches them again."""

    @staticmethod
    def forward(ctx: FunctionCtx, head: nn.Module, hidden: Tensor) -> Tensor:
        ctx.head = head
        parts = [
            F.linear(hidden, piece.rows, piece.bias) for piece in pieces_of(head, hidden.device)
        ]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, dim=-1)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[None, Tensor]:
        total = grad.new_zeros(*grad.shape[:-1], ctx.head.in_features, dtype=torch.float32)
        for piece in pieces_of(ctx.head, grad.device):
            total += grad.narrow(-1, piece.first, len(piece.rows)) @ piece.rows
        return None, total.to(grad.dtype)
