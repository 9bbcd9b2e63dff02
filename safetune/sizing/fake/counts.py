"""What a rehearsal counts besides memory."""

from dataclasses import astuple, dataclass, replace


@dataclass
class Counts:
    """The work and the traffic of one rank."""

    operations: float = 0  # views are not counted
    flops: float = 0  # of matrix products and attention
    bytes_moved: float = 0  # what the operations read and write
    collectives: float = 0
    bytes_sent: float = 0  # by the ring algorithm
    bytes_across_nodes: float = 0  # the part of `bytes_sent` in groups that span several nodes
    shard_bytes: float = 0  # what this rank's own shards gave to gathers

    def copy(self) -> "Counts":
        """Return the counts as they are now."""
        return replace(self)

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Counts(*(left + right for left, right in pairs))

    def __sub__(self, other: "Counts") -> "Counts":
        return self + other * -1

    def __mul__(self, factor: float) -> "Counts":
        return Counts(*(factor * count for count in astuple(self)))
