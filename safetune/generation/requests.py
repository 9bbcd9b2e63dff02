"""What a sampler is asked for, and what it returns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from safetune.data.sample import Example

# Is given the token that each of this rank's running requests has just drawn, by the request's
# index. Returns the indices of the requests to stop, which may be other ranks' too.
OnTokens = Callable[[dict[int, int]], Collection[int]]


@dataclass(frozen=True)
class Decoding:
    """How answers are drawn."""

    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | str = 0
    batch_size: int | None = None  # on a rank. By default, what its free memory holds
    # Whether the generation config's penalties apply. A policy gradient needs the model's own
    # distribution, without them.
    reshaped: bool = True


@dataclass(frozen=True)
class Request:
    """A prompt to answer. Its draws follow from its seed alone, in any batch and on any rank."""

    prompt: Example
    decoding: Decoding


@dataclass
class Completion:
    """An answer, through its end token if it has one."""

    ids: list[int] = field(default_factory=list)
    # Of each token, in the distribution that it was drawn from. For a greedy one, at temperature 1.
    log_probs: list[float] = field(default_factory=list)
    ended: bool = False  # by the model, and not by a limit


@dataclass(frozen=True)
class RolloutPrompt:
    """A prompt of the data, which gets a group of answers."""

    row: int  # its place in the data
    prompt: Example


def as_prompt(ids: Collection[int]) -> Example:
    """Return token ids as a prompt."""
    return Example(np.array(ids, np.int64), np.array(ids, np.int64))
