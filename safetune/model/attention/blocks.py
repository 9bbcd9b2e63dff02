"""Attention in plain torch, one block of scores at a time, with an online softmax.

It runs on any device, and it has the soft caps and dropout that our flash kernel lacks. Shapes are
those of `function.py`, and a block of scores is [heads, queries, keys]. Most steps work in place,
so that few blocks exist at once.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from safetune.cluster.device import seeded, to_device
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.attention.function import GradientPart, mean_probability_gradients
from safetune.model.attention.metadata import Spans
from safetune.model.dropout import SEED_LIMIT

SCORES_AT_ONCE = 2**22
MIN_BLOCK_SIDE = 256


@dataclass
class BlockKernel:
    """Causal attention over the rows of `spans`."""

    spans: Spans
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0  # of the dropout

    @cached_property
    def reach(self) -> np.ndarray:
        """[2, queries]: the first key that each query sees, and the last."""
        query_lengths = np.array(self.spans.query_lengths)
        key_lengths = np.array(self.spans.key_lengths)
        key_stops = key_lengths.cumsum()
        keys_ahead = np.repeat(key_stops - query_lengths.cumsum(), query_lengths)
        last = np.arange(query_lengths.sum()) + keys_ahead
        first = np.repeat(key_stops - key_lengths, query_lengths)
        if self.spans.window:
            first = np.maximum(first, last - self.spans.window + 1)
        return np.stack([first, last])

    @cached_property
    def reach_on_device(self) -> Tensor:
        return to_device(torch.from_numpy(self.reach), self.spans.device)[..., None]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and `lse`. After each block both are right for the keys so far."""
        heads = query.shape[1]
        output = torch.zeros_like(query, dtype=torch.float32, memory_format=torch.contiguous_format)
        lse = output.new_full((heads, len(query)), torch.finfo(torch.float32).min)
        for queries, keys in self._blocks(heads):
            scores = self._scores(query[queries], key[keys])
            self._mask_(scores, queries, keys)
            top = torch.maximum(scores.amax(-1), lse[:, queries])
            earlier_total = (lse[:, queries] - top).exp_()
            total = scores.sub_(top[..., None]).exp_().sum(-1).add_(earlier_total)
            probabilities = scores.div_(total[..., None])
            probabilities = self._drop_(probabilities, queries, keys).to(value.dtype)
            output[queries].mul_((earlier_total / total).T[..., None])
            output[queries].add_(_sum_over_keys(probabilities, value[keys]))
            lse[:, queries] = total.log_().add_(top)
            del scores, probabilities
        return output.to(query.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Iterator[GradientPart]:
        """Yield each block's part of the gradients."""
        means = mean_probability_gradients(grad, output)[..., None]
        key_heads = key.shape[1]
        for queries, keys in self._blocks(query.shape[1]):
            scores = self._scores(query[queries], key[keys])
            cap_slopes = None
            if self.softcap:  # the derivative of tanh is 1 - tanh²
                cap_slopes = (scores / self.softcap).square_().neg_().add_(1)
            self._mask_(scores, queries, keys)
            probabilities = scores.sub_(lse[:, queries, None]).exp_()

            grad_scores = _dot_products(grad[queries], value[keys]).float()
            self._drop_(grad_scores, queries, keys)
            grad_scores.sub_(means[:, queries]).mul_(probabilities)
            if cap_slopes is not None:
                grad_scores.mul_(cap_slopes)
            grad_scores = grad_scores.mul_(self.scale).to(query.dtype)

            self._drop_(probabilities, queries, keys)
            grad_value = _sum_over_queries(probabilities.to(grad.dtype), grad[queries], key_heads)
            yield GradientPart(
                queries,
                keys,
                grad_query=_sum_over_keys(grad_scores, key[keys]),
                grad_key=_sum_over_queries(grad_scores, query[queries], key_heads),
                grad_value=grad_value,
            )
            del scores, cap_slopes, probabilities, grad_scores, grad_value

    def _blocks(self, heads: int) -> Iterable[tuple[slice, slice]]:
        """Return the queries and keys of each block in which some query sees some key."""
        side = max(math.isqrt(SCORES_AT_ONCE // heads), MIN_BLOCK_SIDE)
        first_keys, last_keys = self.reach
        query_count = len(first_keys)
        blocks = []
        for start in range(0, query_count, side):
            queries = slice(start, min(start + side, query_count))
            first_key = int(first_keys[queries.start])
            last_key = int(last_keys[queries.stop - 1])
            for stop in range(last_key + 1, first_key, -side):
                blocks.append((queries, slice(max(stop - side, first_key), stop)))
        # The largest come first, since a plan runs only a few.
        return equal_rounds(sorted(blocks, key=_block_size, reverse=True))

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = _dot_products(query * self.scale, key).float()
        if self.softcap:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores

    def _mask_(self, scores: Tensor, queries: slice, keys: slice) -> None:
        """Set to -inf the scores of the keys that a query does not see."""
        first_keys, last_keys = self.reach
        all_see_the_first = first_keys[queries.stop - 1] <= keys.start
        all_see_the_last = keys.stop - 1 <= last_keys[queries.start]
        if all_see_the_first and all_see_the_last:
            return
        first, last = self.reach_on_device[:, queries]
        places = torch.arange(keys.start, keys.stop, device=scores.device)
        scores.masked_fill_((places < first) | (places > last), -torch.inf)

    def _drop_(self, block: Tensor, queries: slice, keys: slice) -> Tensor:
        """Apply the block's dropout in place. It is the same in forward and in backward."""
        if not self.dropout:
            return block
        kept_share = 1 - self.dropout
        with seeded(block.device, hash((self.seed, queries.start, keys.start)) % SEED_LIMIT):
            return block.mul_(torch.empty_like(block).bernoulli_(kept_share)).div_(kept_share)


def _block_size(block: tuple[slice, slice]) -> int:
    queries, keys = block
    return (queries.stop - queries.start) * (keys.stop - keys.start)


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """[queries, heads, width] -> [key heads, heads that share each × queries, width]"""
    return states.transpose(0, 1).reshape(key_heads, -1, states.shape[-1])


def _dot_products(query_states: Tensor, key_states: Tensor) -> Tensor:
    """[queries, heads, width] and [keys, key heads, width] -> [heads, queries, keys]"""
    products = _by_key_head(query_states, key_states.shape[1]) @ key_states.permute(1, 2, 0)
    return products.view(-1, len(query_states), len(key_states))


def _sum_over_keys(weights: Tensor, key_states: Tensor) -> Tensor:
    """[heads, queries, keys] and [keys, key heads, width] -> [queries, heads, width]"""
    sums = weights.view(key_states.shape[1], -1, len(key_states)) @ key_states.transpose(0, 1)
    return sums.view(*weights.shape[:2], -1).transpose(0, 1)


def _sum_over_queries(weights: Tensor, query_states: Tensor, key_heads: int) -> Tensor:
    """[heads, queries, keys] and [queries, heads, width] -> [keys, key heads, width]"""
    sums = weights.view(key_heads, -1, weights.shape[-1]).mT @ _by_key_head(query_states, key_heads)
    return sums.transpose(0, 1)
