"""Attention in plain torch, a block of scores at a time. It runs on any device, with soft caps and dropout.

Tensors are [tokens, heads, width], and a log-sum-exp is [heads, tokens] in fp32.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from safetune.cluster.device import seeded, to_device
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.attention.metadata import Spans

SCORES_AT_ONCE = 2**22
LEAST_SIDE = 256
Gradients = tuple[
    slice, slice, Tensor, Tensor, Tensor
]  # some queries and keys, and what to add for q, k and v


@dataclass
class BlockKernel:
    spans: Spans
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0

    @cached_property
    def reach(self) -> np.ndarray:
        """[2, queries]: the first key that each sees, and the last."""
        queries, keys = np.array(self.spans.queries), np.array(self.spans.keys)
        last = np.arange(queries.sum()) + np.repeat(keys.cumsum() - queries.cumsum(), queries)
        first = np.repeat(keys.cumsum() - keys, queries)
        return np.stack(
            [np.maximum(first, last - self.spans.window + 1) if self.spans.window else first, last]
        )

    @cached_property
    def reach_on_device(self) -> Tensor:
        return to_device(torch.from_numpy(self.reach), self.spans.device)[..., None]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output = torch.zeros_like(query, dtype=torch.float32, memory_format=torch.contiguous_format)
        lse = output.new_full((query.shape[1], len(query)), torch.finfo(torch.float32).min)
        for rows, columns in equal_rounds(block_pairs(self.reach, query.shape[1])):
            scores = self._masked(self._scores(query[rows], key[columns]), rows, columns)
            top = torch.maximum(scores.amax(-1), lse[:, rows])
            before = (lse[:, rows] - top).exp_()
            total = scores.sub_(top[..., None]).exp_().sum(-1).add_(before)
            shares = self._dropped(scores.div_(total[..., None]), rows, columns).to(value.dtype)
            output[rows].mul_((before / total).T[..., None]).add_(_times(shares, value[columns]))
            lse[:, rows] = total.log_().add_(top)
            del scores, shares
        return output.to(query.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Iterator[Gradients]:
        means, heads = (grad * output).sum(-1, dtype=torch.float32).T[..., None], key.shape[1]
        for rows, columns in equal_rounds(block_pairs(self.reach, query.shape[1])):
            scores = self._scores(query[rows], key[columns])
            slopes = (scores / self.softcap).square_().neg_().add_(1) if self.softcap else None
            shares = self._masked(scores, rows, columns).sub_(lse[:, rows, None]).exp_()
            of_scores = self._dropped(_pairwise(grad[rows], value[columns]).float(), rows, columns)
            of_scores.sub_(means[:, rows]).mul_(shares)
            of_scores = (
                (of_scores if slopes is None else of_scores.mul_(slopes))
                .mul_(self.scale)
                .to(query.dtype)
            )
            of_value = _by_key(
                self._dropped(shares, rows, columns).to(grad.dtype), grad[rows], heads
            )
            yield (
                rows,
                columns,
                _times(of_scores, key[columns]),
                _by_key(of_scores, query[rows], heads),
                of_value,
            )
            del scores, slopes, shares, of_scores, of_value

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = _pairwise(query * self.scale, key).float()
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def _masked(self, scores: Tensor, rows: slice, columns: slice) -> Tensor:
        if (
            self.reach[0, rows.stop - 1] <= columns.start
            and columns.stop - 1 <= self.reach[1, rows.start]
        ):
            return scores
        (first, last), places = (
            self.reach_on_device[:, rows],
            torch.arange(columns.start, columns.stop, device=scores.device),
        )
        return scores.masked_fill_((places < first) | (places > last), -torch.inf)

    def _dropped(self, scores: Tensor, rows: slice, columns: slice) -> Tensor:
        if not self.dropout:
            return scores
        with seeded(
            scores.device, hash((self.seed, rows.start, columns.start)) % 2**62
        ):  # the same in backward
            return scores.mul_(torch.empty_like(scores).bernoulli_(1 - self.dropout)).div_(
                1 - self.dropout
            )


def block_pairs(reach: np.ndarray, heads: int) -> list[tuple[slice, slice]]:
    """The queries and keys of each block in which something is seen. The largest come first, for a plan."""
    side, count, pairs = max(math.isqrt(SCORES_AT_ONCE // heads), LEAST_SIDE), reach.shape[1], []
    for start in range(0, count, side):
        rows = slice(start, min(start + side, count))
        first, stop = int(reach[0, start]), int(reach[1, rows.stop - 1]) + 1
        pairs += [(rows, slice(max(end - side, first), end)) for end in range(stop, first, -side)]
    return sorted(pairs, key=lambda pair: -math.prod(each.stop - each.start for each in pair))


def _grouped(states: Tensor, heads: int) -> Tensor:
    """[heads of keys, those that share each × tokens, width]"""
    return states.transpose(0, 1).reshape(heads, -1, states.shape[-1])


def _pairwise(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """[heads, queries, keys]"""
    return (_grouped(of_queries, of_keys.shape[1]) @ of_keys.permute(1, 2, 0)).view(
        -1, len(of_queries), len(of_keys)
    )


def _times(scores: Tensor, of_keys: Tensor) -> Tensor:
    product = scores.view(of_keys.shape[1], -1, len(of_keys)) @ of_keys.transpose(0, 1)
    return product.view(*scores.shape[:2], -1).transpose(0, 1)


def _by_key(scores: Tensor, of_queries: Tensor, heads: int) -> Tensor:
    return (scores.view(heads, -1, scores.shape[-1]).mT @ _grouped(of_queries, heads)).transpose(
        0, 1
    )
