"""How a global batch is cut into micro-batches, and which rank takes which."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Indices into a global batch. It is empty where a rank has nothing to do.
RowIndices = list[int]
# The micro-batches of a global batch, by [accumulation step][rank].
Split = list[list[RowIndices]]


@dataclass(frozen=True)
class Batching:
    """The size of a micro-batch: a number of `rows`, or if that is None, of `tokens`."""

    rows: int | None
    tokens: int = 0  # padding included. A single row is always allowed
    padding_free: bool = False  # rows lie end to end in one sequence
    row_tile: int | None = None  # layer-major: a block takes whole rows, this many tokens at once
    token_tile: int | None = None  # a block takes this many tokens at once, even within a row
    context_parallel_size: int = 1  # so many neighbouring ranks share each micro-batch
    sequences: int = 1  # in each row: two in a preference pair
    may_split_pairs: bool = False  # see `splits_pairs`

    def splits_pairs(self, row_tokens: int) -> bool:
        """Whether a row of this size goes through the model one sequence at a time."""
        if not self.may_split_pairs:
            return False
        return bool(self.rows) or row_tokens > self.tokens

    def max_block_tokens(self, longest: int) -> int:
        """Return the most tokens that a block computes at once, for sequences up to `longest`."""
        sequences_at_once = 1 if self.may_split_pairs else self.sequences
        by_rows = (self.rows or 1) * sequences_at_once * longest
        by_tokens = self.row_tile or self.tokens
        return max(by_rows, by_tokens)

    def for_generation(self) -> "Batching":
        """Return the batching for generation, which pads rows and keeps caches on the device."""
        return Batching(self.rows, self.row_tile or self.tokens)

    def split(self, lengths: Sequence[int], ranks: int) -> Split:
        """Cut a global batch, given as its rows' lengths in tokens, into micro-batches.

        Ranks move in lock step, so the micro-batches of one accumulation step are of like size.
        """
        groups = ranks // self.context_parallel_size
        longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        if self.rows:
            micro_batches = _split_by_rows(longest_first, groups, self.rows)
        elif self.padding_free:
            micro_batches = _split_padding_free(longest_first, lengths, groups, self.tokens)
        else:
            micro_batches = _split_padded(longest_first, lengths, groups, self.tokens)
        while len(micro_batches) % groups:
            micro_batches.append([])

        steps = []
        for start in range(0, len(micro_batches), groups):
            by_rank = []
            for micro_batch in micro_batches[start : start + groups]:
                by_rank += [micro_batch] * self.context_parallel_size
            steps.append(by_rank)
        return steps

    def worst_cases(self, global_batch: int, ranks: int, longest: int) -> list[list[int]]:
        """Return the micro-batches that may take the most memory, each as its rows' lengths.

        The first has the most tokens. A pair's length is that of each of its two sequences.
        """
        rows_per_rank = math.ceil(global_batch * self.context_parallel_size / ranks)
        if self.rows:
            # An epoch's short last batch may take fewer accumulation steps, and so fuller ones.
            return [[longest] * min(self.rows, rows_per_rank)]

        room = self.tokens // self.sequences
        if self.may_split_pairs and room < longest < self.tokens:
            # The longest pair is split, so a shorter one that goes whole has more tokens at once.
            return [[longest], [room]]

        tokens = max(min(room, rows_per_rank * longest), longest)
        full_rows, rest = divmod(tokens, longest)
        if rest == 0:
            return [[longest] * full_rows]
        if self.padding_free:
            return [[longest] * full_rows + [rest]]
        # Padded rows are of one length: one more row of a shorter length fills the room better.
        shorter = tokens // (full_rows + 1)
        return [[shorter] * (full_rows + 1), [longest] * full_rows]


def _split_by_rows(order: RowIndices, groups: int, rows: int) -> list[RowIndices]:
    """Use the fewest accumulation steps, and spread the rows evenly over them."""
    steps = max(math.ceil(len(order) / (groups * rows)), 1)
    parts = np.array_split(np.array(order, int), steps * groups)
    return [part.tolist() for part in parts]


@dataclass(order=True)
class _Bin:
    """A micro-batch that is being filled. Bins sort by their tokens."""

    tokens: int
    number: int
    rows: RowIndices


def _split_padding_free(
    order: RowIndices, lengths: Sequence[int], groups: int, max_tokens: int
) -> list[RowIndices]:
    """Use the fewest accumulation steps. Each row goes to the micro-batch that is emptiest."""

    def fill(steps: int) -> list[_Bin]:
        bins = [_Bin(0, number, []) for number in range(steps * groups)]
        for index in order:
            emptiest = bins[0]
            emptiest.rows.append(index)
            emptiest.tokens += lengths[index]
            heapq.heapreplace(bins, emptiest)
        return bins

    def fits(steps: int) -> bool:
        return all(part.tokens <= max_tokens or len(part.rows) < 2 for part in fill(steps))

    max_steps = math.ceil(len(order) / groups)
    fewest_steps = 1 + bisect_left(range(1, max_steps), True, key=fits)
    fullest_first = sorted(fill(fewest_steps), key=lambda part: -part.tokens)
    return [part.rows for part in fullest_first]


def _split_padded(
    order: RowIndices, lengths: Sequence[int], groups: int, max_tokens: int
) -> list[RowIndices]:
    """Use the fewest accumulation steps, and then make the largest micro-batch smallest.

    Rows of like length go together, since each is padded to the first of its micro-batch.
    """
    if not order:
        return [[]]

    def fill(limit: int) -> list[RowIndices]:
        parts = [[order[0]]]
        for index in order[1:]:
            current = parts[-1]
            padded_tokens = (len(current) + 1) * lengths[current[0]]
            if padded_tokens <= limit:
                current.append(index)
            else:
                parts.append([index])
        return parts

    steps = math.ceil(len(fill(max_tokens)) / groups)

    def needs_no_more_steps(limit: int) -> bool:
        return len(fill(limit)) <= steps * groups

    return fill(bisect_left(range(max_tokens), True, key=needs_no_more_steps))
