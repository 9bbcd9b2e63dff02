"""Goes through a frozen, plain head in pieces of the vocabulary, whether it is sharded or whole."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from safetune.compat.deepspeed import full_nbytes, is_gathered, is_sharded
from safetune.model.loss.chunked_loss import chunks
from safetune.model.loss.head import HeadInput
from safetune.model.loss.large_vocabulary import TablePiece, pieces_of
from safetune.model.weights.linear import ShardedLinear

PIECE_BYTES = 2**27  # of all the heads that are gone through together
BLOCK_LOGITS = 2**22  # of one chunk of tokens and one piece. A divergence holds about six as large
MIN_BLOCK_TOKENS = 256


def takes_pieces(given: HeadInput) -> bool:
    """Whether the logits are a product with one frozen matrix, and then perhaps a cap or scale."""
    is_plain = type(given.head) is ShardedLinear
    return is_plain and not given.trained and given.transform.bias is None


def count_pieces(head: nn.Module, other_bytes: int = 0) -> int:
    """Return the number of pieces for a plain head, beside another of `other_bytes`.

    A piece of both together is no larger than one of a head that is fetched in pieces anyway.
    """
    own_bytes = full_nbytes(head.weight)
    piece_bytes = min(PIECE_BYTES, own_bytes / vars(head).get("piece_count", 1))
    return math.ceil((own_bytes + other_bytes) / piece_bytes)


def head_pieces(head: nn.Module, count: int, device: torch.device) -> Iterator[TablePiece]:
    """Return the head in at most `count` pieces. Every rank must take them all."""
    if is_sharded(head.weight) and not is_gathered(head.weight):
        return pieces_of(head, device, count)
    return _views(head, count)


def token_chunks(tokens: int, piece: TablePiece) -> Iterable[slice]:
    """Cut the tokens into the chunks whose logits for this piece are computed at once."""
    return chunks(tokens, max(MIN_BLOCK_TOKENS, BLOCK_LOGITS // len(piece.rows)))


def _views(head: nn.Module, count: int) -> Iterator[TablePiece]:
    weight = head.weight.detach()
    size = math.ceil(len(weight) / count)
    for first in range(0, len(weight), size):
        span = slice(first, first + size)
        bias = None
        if head.bias is not None:
            bias = head.bias.detach()[span]
        yield TablePiece(first, weight[span], bias, is_last=span.stop >= len(weight))
