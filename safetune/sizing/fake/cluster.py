"""Makes this process rank 0 of hardware that is not there. Only a child process may do so."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

from safetune.cluster.device import CPU
from safetune.cluster.gpus import Rates, Target
from safetune.cluster.progress import progress_bar
from safetune.cluster.ranks import Ranks
from safetune.cluster.rehearsal import rehearsing
from safetune.compat.deepspeed import start_deepspeed
from safetune.compat.torch import join_fake_group
from safetune.sizing.fake.counts import Counts
from safetune.sizing.fake.dry_run import DryRun
from safetune.sizing.fake.kernels import kernels_of
from safetune.sizing.fake.memory import StorageGauge
from safetune.sizing.fake.timeline import Timeline


@dataclass(frozen=True)
class FakeCluster:
    """The ranks to train on, and the timeline of all that has been done on them."""

    ranks: Ranks
    timeline: Timeline
    progress: tqdm  # of a plan's rehearsals

    @property
    def counts(self) -> Counts:
        """The running counts."""
        return self.timeline.work.counts


@contextmanager
def fake_cluster(
    target: Target, gauge: StorageGauge | None = None, rates: Rates | None = None
) -> Iterator[FakeCluster]:
    """Run the block as rank 0 of `target`, on a fake process group and without arithmetic.

    A plan gives a `gauge`, which then counts every tensor. `DryRun` says what else that changes.
    It also gives the `rates` at which its time is estimated.
    """
    is_plan = gauge is not None
    progress = progress_bar("Planning", "rehearsals", is_shown=is_plan, is_always_slow=True)
    join_fake_group(target.ranks)
    start_deepspeed()
    dry_run = DryRun(target, gauge, rates)
    with progress, rehearsing(dry_run.rehearsal), kernels_of(target), dry_run:
        yield FakeCluster(Ranks(0, target.ranks, CPU), dry_run.timeline, progress)
