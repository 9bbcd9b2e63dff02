"""What a rehearsal counts besides memory. This file imports no torch."""

from dataclasses import dataclass, field
from typing import Self


class Additive:
    """A record of amounts, which are added, subtracted and scaled field by field."""

    def copy(self) -> Self:
        """Return the amounts as they are now."""
        return self * 1

    def __add__(self, other: Self) -> Self:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return type(self)(**sums)

    def __sub__(self, other: Self) -> Self:
        return self + other * -1

    def __mul__(self, factor: float) -> Self:
        return type(self)(**{name: value * factor for name, value in vars(self).items()})


@dataclass
class Counts(Additive):
    """The work and the traffic of one rank."""

    operations: float = 0  # views are not counted
    flops: float = 0  # of matrix products and attention
    bytes_moved: float = 0  # what the operations read and write
    collectives: float = 0
    bytes_sent: float = 0  # by the ring algorithm
    bytes_across_nodes: float = 0  # the part of `bytes_sent` in groups that span several nodes
    bytes_copied: float = 0  # between the host and the device
    bytes_read: float = 0  # of weights, from disk
    bytes_spilled: float = 0  # of activations, to disk and back


@dataclass
class Seconds(Additive):
    """How long some work keeps a rank's device, its links and its host busy."""

    arithmetic: float = 0  # of matrix products, other than attention's
    attention: float = 0  # its arithmetic, which grows with the square of a row's length
    memory: float = 0  # what kernels take beyond their arithmetic, to read and write their bytes
    link: float = 0  # sending to other ranks, and copying to and from the host
    link_wait: float = 0  # the part of `link` for which compute waits
    host: float = 0  # Python, which launches the operations
    disk: float = 0  # reading weights, and spilling activations. Threads do that beside the rest

    @property
    def device(self) -> float:
        """The time in which kernels run."""
        return self.arithmetic + self.attention + self.memory


@dataclass
class Work(Additive):
    """What a rank has done, and how long that would have taken."""

    counts: Counts = field(default_factory=Counts)
    seconds: Seconds = field(default_factory=Seconds)
