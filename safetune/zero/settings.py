"""DeepSpeed's configuration, derived from the model. Its defaults cost gigabytes when only adapters train."""

from collections.abc import Collection, Sequence

from torch import nn

from safetune.execution.layout import Layout
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Json, Recipe

MIN_REDUCE_BUCKET = 2**20
SUB_GROUP = 2**24  # elements that the optimizer steps at once; its temporaries are this large


def deepspeed_config(
    recipe: Recipe,
    blocks: Sequence[nn.Module],
    resident: Collection[nn.Parameter],
    pinned: bool,
    layout: Layout,
    prefetches: bool = True,
) -> Json:
    """Call while the parameters still have their full shapes. `prefetches` is whether DeepSpeed gathers the blocks."""
    parts = [
        list(part.parameters()) for block in blocks for part in list(block.children()) or [block]
    ]
    travelling = [[p.numel() for p in part if p not in resident] for part in parts]
    # While a block's largest part (its MLP) computes, one more tensor is on its way: DeepSpeed prefetches
    # until it has passed its limit.
    window = int(layout.prefetch * max(map(sum, travelling))) + 1
    ahead = int(layout.prefetch * max(size for part in travelling for size in (*part, 1)))
    bucket = max(
        MIN_REDUCE_BUCKET, *(p.numel() for part in parts for p in part if p.requires_grad), 0
    )
    zero: Json = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": SUB_GROUP,
        "sub_group_size": SUB_GROUP,
        "memory_efficient_linear": False,  # it patches F.linear, and saves the input of frozen layers
        "leaf_module": {
            "classes": []
        },  # its default, some mixtures' MLPs, get hooks that fail inside a tile
        "stage3_max_live_parameters": window if prefetches else 0,
        "stage3_prefetch_bucket_size": ahead if prefetches else 0,
        "stage3_max_reuse_distance": recipe.zero.reuse_distance,
        "stage3_param_persistence_threshold": 0,
        "stage3_allgather_sequential": True,  # a coalesced gather holds twice its bytes
    }
    # DeepSpeed's own streams do not wait for compute, so the host must, or gathered weights pile up.
    # NCCL overlaps its gathers without them.
    zero["overlap_comm"] = False
    if layout.offload_params:
        zero["offload_param"] = {"device": "cpu", "pin_memory": pinned}
    if layout.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": pinned}
    derived = {
        # The step weights each micro-batch itself and says where a global batch ends. DeepSpeed only
        # has to know that there can be several.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": recipe.train.clip or 0.0,
        "bf16": {"enabled": recipe.model.dtype == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": recipe.model.dtype == "fp16"},
        # Below stage 2, gradients accumulate in each parameter's own `grad`.
        "data_types": {"grad_accum_dtype": "fp32"} if recipe.zero.stage >= 2 else {},
        "zero_optimization": zero,
        "timers": {
            "throughput": {"enabled": False}
        },  # it would wait for the device before each micro-batch
        "zero_force_ds_cpu_optimizer": False,  # torch's AdamW needs no compiler
    }
    return _laid_over(derived, passed_on(recipe))


def _laid_over(base: Json, changes: Json) -> Json:
    nested = {
        key: _laid_over(base.get(key, {}), value)
        for key, value in changes.items()
        if type(value) is dict
    }
    return base | changes | nested
