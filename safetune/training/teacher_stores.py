"""Keeps the ranks' stores of a teacher's results whole and alike, since any may take any row."""

import socket
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.batches import in_batches
from safetune.data.teacher_store import TeacherStore
from safetune.errors import UserError

KEYS_PER_MESSAGE = 2000


class NodeStores:
    """The stores of all ranks. Those of one node have the same, and nodes need share no disk."""

    def __init__(self, local: TeacherStore, ranks: Ranks) -> None:
        self.local = local
        self.ranks = ranks
        places = ranks.gather(f"{socket.gethostname()} {local.folder}")
        self.neighbours = [rank for rank, place in enumerate(places) if place == places[ranks.rank]]
        self.is_writer = ranks.rank == self.neighbours[0]  # of what the store needs only once

    def drop_damaged(self, keys: Sequence[int]) -> None:
        """Read these records once, and delete the files that are damaged."""
        share = slice(self.neighbours.index(self.ranks.rank), None, len(self.neighbours))
        dropped = []
        for some_keys in in_batches(keys, KEYS_PER_MESSAGE):
            own_keys = [key for key in some_keys[share] if key in self.local]
            paths = filter(None, map(self.local.drop_if_damaged, own_keys))
            for of_rank in self.ranks.gather([str(path) for path in paths]):
                dropped += of_rank
        for path in sorted(set(dropped)):
            tell(f"Warning: {path} was damaged, and is removed. Its rows are computed again.")
        if dropped:  # another file may have the same keys, and has not been read
            self.local.refresh()
            self.drop_damaged(keys)

    def held_nowhere(self, keys: Sequence[int]) -> set[int]:
        """Return the keys that no rank has a record for."""
        return {key for key, holders in self._holders(keys) if not holders}

    def send_to_all_nodes(self, sizes: dict[int, int]) -> None:
        """Copy the records to the stores that lack them. `sizes` has each one's bytes."""
        ranks = self.ranks
        self._refresh()
        for key, holders in self._holders(list(sizes)):
            if len(holders) == ranks.size:
                continue
            if not holders:
                raise UserError(f"{self.local.folder} was emptied meanwhile. Start the job again.")
            table = bytearray(sizes[key])
            if ranks.rank == holders[0]:
                table = self.local.read(key)
            dist.broadcast(torch.frombuffer(table, dtype=torch.uint8), holders[0], ranks.control)
            if self.is_writer and key not in self.local:
                self.local.add(key, bytes(table))
        self._refresh()

    def _refresh(self) -> None:
        self.ranks.gather(None)  # all have finished writing
        self.local.refresh()

    def _holders(self, keys: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Yield each key with the ranks that have its record."""
        for some_keys in in_batches(keys, KEYS_PER_MESSAGE):
            by_rank = self.ranks.gather([key in self.local for key in some_keys])
            for index, key in enumerate(some_keys):
                yield key, [rank for rank, has in enumerate(by_rank) if has[index]]
