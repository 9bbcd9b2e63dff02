"""What the fork server in forks.py imports, once, so that no rank or plan has to."""

import os

from safetune.cluster.environment import configure, importing_libraries, quieten

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.update(THP_MEM_ALLOC_ENABLE="0", OMP_NUM_THREADS="1")  # as a plan needs them
configure(cpu=True)
quieten()

with importing_libraries():
    # ruff: noqa: F401
    import bitsandbytes
    import families
    import matplotlib.backends.backend_svg
    import matplotlib.figure
    import pytest
    import torch.testing._internal.distributed.fake_pg
    import transformers.models.auto.processing_auto
    import transformers.models.gpt2.modeling_gpt2
    import transformers.models.llama.modeling_llama
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import safetune.api
    from safetune.data.encode.cache_key import DATA_PACKAGE, syntax_digest
    from safetune.jobs import infer, judge, measure, train
    from safetune.sizing import plan

    # Both fill a cache that takes each new process a fraction of a second.
    get_checkpoint_conversion_mapping("llama")
    for path in DATA_PACKAGE.rglob("*.py"):
        syntax_digest(path)
