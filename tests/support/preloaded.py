"""What the server in forks.py imports before it forks."""

import importlib
import os

from safetune.cluster.environment import configure, importing_libraries, quieten

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.update(THP_MEM_ALLOC_ENABLE="0", OMP_NUM_THREADS="1")  # as a plan needs them
configure(cpu=True)
quieten()
with importing_libraries():
    for name in (
        "safetune.jobs.train",
        "safetune.sizing.plan",
        "bitsandbytes",
        "transformers.models.auto.processing_auto",
        "support.families",
    ):
        importlib.import_module(name)
