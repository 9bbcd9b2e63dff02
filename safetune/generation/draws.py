"""From logits to tokens, so that a row's draws depend on neither its batch nor its device.

The likeliest class after adding Gumbel noise to log-probabilities is a draw from them. Rounding
changes such a draw only if two classes nearly tie, which makes it repeatable on other ranks.

Noise for a whole vocabulary would cost too much. So the vocabulary is cut into about √V blocks of
√V tokens. A block is drawn first and then a token in it, which takes 2√V random numbers.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from safetune.cluster.device import to_device
from safetune.generation.requests import Decoding

LOWEST_TEMPERATURE = 1e-6  # below it, scaled logits could overflow


class Drawn(NamedTuple):
    """The next token of each row, and its log-probability. Both are [rows], on the device."""

    tokens: Tensor
    log_probs: Tensor


def seed_number(seed: int | str) -> int:
    """Return a seed of any form as 63 bits, so that no two answers of a run share theirs."""
    digest = hashlib.sha256(str(seed).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def draw_tokens(
    logits: Tensor, decodings: Sequence[Decoding], generators: Sequence[np.random.Generator]
) -> Drawn:
    """Draw a token for each row of `logits` [rows, vocabulary], without waiting for the device.

    Each row has its own decoding and its own generator.
    """
    is_greedy = [not decoding.temperature for decoding in decodings]
    log_probs = _log_probs_to_draw_from(logits, decodings)
    if all(is_greedy):
        tokens = logits.argmax(1)
    else:
        tokens = _draw_by_blocks(log_probs, generators)
        if any(is_greedy):
            greedy_rows = to_device(torch.tensor(is_greedy), logits.device)
            tokens = torch.where(greedy_rows, logits.argmax(1), tokens)
    return Drawn(tokens, log_probs.gather(1, tokens[:, None])[:, 0])


def _log_probs_to_draw_from(logits: Tensor, decodings: Sequence[Decoding]) -> Tensor:
    """Apply each row's temperature and `top_p`, and normalise."""
    temperatures = [decoding.temperature or 1.0 for decoding in decodings]
    if set(temperatures) != {1.0}:
        logits = logits / _as_column(temperatures, logits.device).clamp(min=LOWEST_TEMPERATURE)
    top_ps = [decoding.top_p for decoding in decodings]
    if min(top_ps) < 1:
        logits = _within_top_p(logits, _as_column(top_ps, logits.device))
    return logits.log_softmax(1)


def _within_top_p(logits: Tensor, top_p: Tensor) -> Tensor:
    """Keep the fewest tokens of each row whose probabilities add up to its `top_p` [rows, 1]."""
    rising, order = logits.sort(1)
    is_in_tail = rising.softmax(1).cumsum_(1) <= 1 - top_p
    is_in_tail[:, -1].fill_(False)
    return logits.masked_fill(is_in_tail.scatter(1, order, is_in_tail), -math.inf)


def _draw_by_blocks(log_probs: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    rows, vocabulary = log_probs.shape
    width = math.ceil(math.sqrt(vocabulary))
    padded = F.pad(log_probs, (0, width * width - vocabulary), value=-math.inf)
    blocks = padded.view(rows, width, width)

    on_host = np.stack([generator.gumbel(size=(2, width)) for generator in generators])
    noise = to_device(torch.from_numpy(on_host.astype(np.float32)), log_probs.device)
    block_noise, token_noise = noise.unbind(1)

    block = (blocks.logsumexp(2) + block_noise).argmax(1)
    in_block = blocks[torch.arange(rows, device=blocks.device), block]
    place = (in_block + token_noise).argmax(1)
    return block * width + place


def _as_column(values: list[float], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.float32)[:, None], device)
