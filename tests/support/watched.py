"""Runs jobs in a rank on a GPU, and returns what the GPU itself has counted."""

from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import torch

from support import cards, jobs


class Peak:
    """The allocator's peak of active bytes from now on, even if torch's own counter is reset."""

    def __init__(self):
        from safetune.memory.process import workspaces_mib

        torch.cuda.synchronize()
        workspaces_mib(jobs.ranks_here().device)  # so that cuBLAS has made them
        self.before = self.highest = torch.cuda.memory_allocated()
        self.reset = torch.cuda.reset_peak_memory_stats
        self.reset()

    def read_and_reset(self, device=None):
        self.highest = max(self.highest, torch.cuda.memory_stats()["active_bytes.all.peak"])
        self.reset()

    @property
    def mib(self):
        self.read_and_reset()
        return (self.highest - self.before) / 2**20


def all_free_memory():
    """Return tensors that take all of the GPU's free memory."""
    taken = []
    size = 2**37
    while size >= 512:
        with suppress(torch.OutOfMemoryError):
            while True:
                taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        size //= 2
    return taken


def host_waits():
    """Return the host waits so far, by source line. A real GPU does not count them."""
    report = cards.simulators_report()
    if report is None:
        return Counter()
    return report.host_waits.copy()


def launches():
    """Return the operations that the GPU has run so far. A real GPU does not count them."""
    report = cards.simulators_report()
    if report is None:
        return 0
    return report.summary()["operations"]


def train(recipe, *overrides):
    """Do as `jobs.train` does, and return the run, its peak, and a step's waits and launches.

    That step is the last that did not also evaluate or save.
    """
    from safetune.jobs.output import RunOutput

    log = RunOutput.log
    totals = []
    launch_totals = []

    def counted_log(output, line):
        if "eval_loss" not in line:
            totals.append(host_waits())
            launch_totals.append(launches())
        log(output, line)

    peak = Peak()
    with (
        patch.object(RunOutput, "log", counted_log),
        patch.object(torch.cuda, "reset_peak_memory_stats", peak.read_and_reset),
    ):
        run = jobs.train(recipe, *overrides)
    if isinstance(run, dict):
        return run
    waits = {}
    launched = 0
    if len(totals) > 1:
        waits = totals[-1] - totals[-2]
        launched = launch_totals[-1] - launch_totals[-2]
    return {"run": run, "peak_mib": peak.mib, "waits": waits, "launches": launched}
