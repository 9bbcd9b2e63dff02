"""The proof that a model's rows can be repeated and dropped in the middle of generation.

That is how a group shares the reading of its prompt, and how rows that have ended leave a batch.
It needs all of a row's state to be in the cache, which is not so in every family.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from safetune.cluster.device import to_device
from safetune.cluster.rehearsal import current_rehearsal
from safetune.compat.generate import Decoder
from safetune.data.sample import Example
from safetune.generation.requests import as_prompt
from safetune.memory.exhaustion import is_out_of_memory

# Runs a decoding loop of at most `TRIAL_STEPS` on these prompts, and returns its result.
Generate = Callable[[list[Example], Callable[[Decoder], Tensor]], Tensor]

TRIAL_STEPS = 3
NEXT_TOKEN = 9
# Both trials compute on two rows, so they should round alike. Their logits may differ by this
# share of the difference between two prompts.
TOLERANCE = 0.02


def can_select_rows(generate: Generate, can_pad: bool) -> bool:
    """Whether two rows that are swapped after their prompts go on as if they had begun so."""
    first = as_prompt([5, 6, 7] if can_pad else [4, 5, 6, 7])
    second = as_prompt([13, 12, 11, 10])
    expected = generate([second, first], _left_alone)
    try:
        found = generate([first, second, second], _swapped)
    except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        return False  # some state still has the first number of rows
    if current_rehearsal():
        return True  # it has no values to compare
    between_prompts = (expected[0] - expected[1]).norm()
    return bool((found - expected).norm() <= TOLERANCE * between_prompts)


def _left_alone(decoder: Decoder) -> Tensor:
    decoder.read_prompts()
    return _advance(decoder)


def _swapped(decoder: Decoder) -> Tensor:
    _select(decoder, [0, 1])
    decoder.read_prompts()
    _select(decoder, [1, 0])
    logits = _advance(decoder)
    _select(decoder, [0, 1, 1])  # the number of rows must be free to change, too
    _advance(decoder)
    return logits


def _advance(decoder: Decoder) -> Tensor:
    return decoder.advance(torch.full_like(decoder.input_ids[:, 0], NEXT_TOKEN))


def _select(decoder: Decoder, rows: list[int]) -> None:
    decoder.select_rows(to_device(torch.tensor(rows), decoder.input_ids.device))
