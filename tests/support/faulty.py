"""A rank of `safetune train` in which rank 1 has the request's `fault` in the request's `phase`."""

import json
import os
import sys
import time
from pathlib import Path

from safetune.cluster.environment import configure, quieten
from safetune.jobs.rank import run_as_rank


def fail(fault):
    """Hang, raise an error, or run out of memory."""
    import torch

    if fault == "hang":
        time.sleep(600)
    if fault == "bug":
        raise ZeroDivisionError("planted")
    torch.empty(2**60, dtype=torch.uint8)


def plant(fault, phase):
    """Wrap a method that runs in this phase, so that it fails once the meter has entered it."""
    from safetune.memory.meter import Meter
    from safetune.model.weights.linear import ShardedLinear
    from safetune.model.weights.stored import Stored
    from safetune.zero.state import TrainableState

    methods = {"load": (Stored, "copy_to"), "save": (TrainableState, "read")}
    owner, name = methods.get(phase, (ShardedLinear, "matrix"))
    real_method = getattr(owner, name)
    real_enter = Meter.enter
    phases_entered = ["load"]

    def enter(meter, new_phase):
        phases_entered.append(new_phase)
        real_enter(meter, new_phase)

    def faulty_method(*arguments):
        if phases_entered[-1] == phase:
            fail(fault)
        return real_method(*arguments)

    Meter.enter = enter
    setattr(owner, name, faulty_method)


if __name__ == "__main__":
    configure(cpu=True)
    quieten()
    request = json.loads(Path(sys.argv[1]).read_text())
    if os.environ["RANK"] == "1":
        plant(request["fault"], request["phase"])
    run_as_rank(request)
