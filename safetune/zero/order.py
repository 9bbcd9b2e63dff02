"""Checks that all ranks have gathered the same weights in the same order.

A collective matches ranks by its turn alone. If they ask for different weights of one size, each
gets a mixture of the two, and nothing else would fail.
"""

from collections.abc import Iterable

from torch import nn

from safetune.cluster.ranks import Ranks
from safetune.compat.deepspeed import parameter_id
from safetune.errors import SafetuneError


class GatherOrder:
    """A running hash of the weights that this rank has gathered."""

    def __init__(self) -> None:
        self._hash = 0

    def note(self, parameters: Iterable[nn.Parameter]) -> None:
        self._hash = hash((self._hash, *map(parameter_id, parameters)))

    def check(self, ranks: Ranks) -> None:
        """Raise `SafetuneError` on every rank unless all agree. It does not wait for a GPU."""
        if len(set(ranks.gather(self._hash))) > 1:
            raise SafetuneError(
                "The ranks did not run the same modules in the same order, so they have gathered "
                "wrong weights. This step changed nothing. If the model chooses its modules by "
                "its input, set zero.stage=2, which gathers none."
            )
