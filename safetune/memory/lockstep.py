"""Lets all ranks stop together when one runs out of memory, so that they can start again.

A rank that simply stopped would leave the others in a collective, and NCCL cannot be called back
from one. So the ranks vote before each collective, and enter it only if all have come that far.
A rank that has run out of memory casts the next vote from its error handler.

The votes go over the host's control group. They keep the hosts together, and none waits for a GPU.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from safetune.cluster.device import CPU
from safetune.cluster.ranks import Ranks
from safetune.compat.collectives import around_collectives
from safetune.memory.exhaustion import is_out_of_memory


class OutOfMemoryElsewhere(Exception):
    """Another rank has run out of memory."""


class Lockstep:
    """The votes of one rank. All ranks must make the same number of collectives while they vote.

    Once `has_stopped` is set, it is so on every rank, and all have entered the same collectives.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.has_stopped = False
        self._ranks = ranks
        self._is_voting = False
        self._in_collective = False
        self._ran_out_in_collective = False
        self._hooks = ExitStack()
        self._earlier_error = sys.exception()  # that the calling program is handling

    @contextmanager
    def voting(self) -> Iterator[None]:
        """Vote inside the block, or until `end` is called."""
        self._is_voting = True
        with self._hooks:
            if self._ranks.size > 1:
                self._hooks.enter_context(around_collectives(self._after_a_vote))
            try:
                yield
                self.end()
            except Exception as error:
                # If it was inside a collective, the others are there already, and cannot vote.
                if self._is_voting and is_out_of_memory(error) and not self._ran_out_in_collective:
                    self._vote(has_run_out=True)
                raise

    def end(self) -> None:
        """Vote for the last time, if that is still to do. Call it on every rank."""
        if not self._is_voting:
            return
        self._go_on_or_raise()
        self._is_voting = False
        self._hooks.close()

    @contextmanager
    def _after_a_vote(self) -> Iterator[None]:
        """Run a collective inside the block, if all ranks have reached it."""
        if self._in_collective:  # a vote, or a part of another collective
            yield
            return
        self._go_on_or_raise()
        self._in_collective = True
        try:
            yield
        except Exception as error:
            self._ran_out_in_collective = is_out_of_memory(error)
            raise
        finally:
            self._in_collective = False

    def _go_on_or_raise(self) -> None:
        # A `finally` clause may reach a collective while the error is still on its way up.
        error = sys.exception()
        if error and error is not self._earlier_error and is_out_of_memory(error):
            self._vote(has_run_out=True)
            raise error
        self._vote(has_run_out=False)
        if self.has_stopped:
            raise OutOfMemoryElsewhere

    def _vote(self, has_run_out: bool) -> None:
        """Set `has_stopped` if any rank has run out. There are no more votes after that."""
        if self.has_stopped:
            return
        any_has_run_out = torch.tensor([int(has_run_out)], device=CPU)
        if self._ranks.size > 1:
            self._in_collective = True
            dist.all_reduce(any_has_run_out, dist.ReduceOp.MAX, group=self._ranks.control)
            self._in_collective = False
        self.has_stopped = bool(any_has_run_out)
