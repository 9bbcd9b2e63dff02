"""A rank of `safetune train` with a fault planted on rank 1."""

import json
import os
import sys
import time
from pathlib import Path

from safetune.cluster.environment import configure, quieten
from safetune.jobs.rank import run_as_rank

configure(cpu=True)
quieten()
request = json.loads(Path(sys.argv[1]).read_text())


def strike():
    import torch

    if request["fault"] == "hang":
        time.sleep(600)
    if request["fault"] == "bug":
        raise ZeroDivisionError("planted")
    torch.empty(2**60, dtype=torch.uint8)


if os.environ["RANK"] == "1":
    from safetune.memory.meter import Meter
    from safetune.model.weights.dense import ShardedLinear
    from safetune.model.weights.stored import Stored
    from safetune.zero.state import TrainableState

    places = {"load": (Stored, "copy_to"), "save": (TrainableState, "read")}
    owner, name = places.get(request["phase"], (ShardedLinear, "matrix"))
    real, enter, phases = getattr(owner, name), Meter.enter, ["load"]

    def struck(*arguments):
        if phases[-1] == request["phase"]:
            strike()
        return real(*arguments)

    setattr(owner, name, struck)
    Meter.enter = lambda meter, phase: phases.append(phase) or enter(meter, phase)

run_as_rank(request)
