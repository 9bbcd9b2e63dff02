"""DeepSpeed's configuration, derived from the recipe and the model.

Its defaults cost gigabytes when only adapters train.
"""

from collections.abc import Sequence

from torch import nn

from safetune.execution.layout import ZeroLayout
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Json, Recipe
from safetune.zero.units import trained_numel

MIN_REDUCE_BUCKET = 2**20  # elements
MAX_BLOCK_BUCKET = 2**24  # elements. No bucket grows beyond this to hold a block's gradients
SUB_GROUP = 2**24  # elements that the optimizer steps at once; its temporaries are this large


def deepspeed_config(
    recipe: Recipe, layout: ZeroLayout, blocks: Sequence[nn.Module], *, pin_memory: bool
) -> Json:
    """Return the config for `deepspeed.initialize`, with the user's JSON laid over ours.

    Call this while the blocks' parameters still have their full shapes.
    """
    # Below stage 2, gradients accumulate in each parameter's own `grad`.
    data_types = {"grad_accum_dtype": "fp32"} if recipe.zero.stage >= 2 else {}
    derived = {
        # The step weights each micro-batch itself and says where a global batch ends. DeepSpeed
        # only has to know that there can be several.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": recipe.train.clip or 0.0,
        "bf16": {"enabled": recipe.model.dtype == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": recipe.model.dtype == "fp16"},
        "data_types": data_types,
        "zero_optimization": _zero_section(layout, blocks, pin_memory),
        # This timer would wait for the device before each micro-batch.
        "timers": {"throughput": {"enabled": False}},
        "zero_force_ds_cpu_optimizer": False,  # torch's AdamW needs no compiler
        "zero_allow_untested_optimizer": True,  # ours in 8 bits
    }
    config = _merged(derived, passed_on(recipe))
    # We choose which weights stay whole, by the user's threshold too, and gather them ourselves.
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    return config


def _zero_section(layout: ZeroLayout, blocks: Sequence[nn.Module], pin_memory: bool) -> Json:
    section: Json = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": _reduce_bucket_size(layout, blocks),
        "allgather_bucket_size": SUB_GROUP,
        "sub_group_size": SUB_GROUP,
        # It patches F.linear, and saves the input of frozen layers.
        "memory_efficient_linear": False,
        # By default some mixtures' MLPs are leaves, whose hooks fail inside a tile.
        "leaf_module": {"classes": []},
        "stage3_allgather_sequential": True,  # a coalesced gather holds twice its bytes
        # DeepSpeed's own streams do not wait for compute, so the host would have to. NCCL overlaps
        # our gathers without them.
        "overlap_comm": False,
    }
    if layout.ranks == 1 and layout.zero_stage < 3:
        section["reduce_scatter"] = False  # it would copy each gradient out of its bucket and back
    if layout.offload_params:
        section["offload_param"] = {"device": "cpu", "pin_memory": pin_memory}
    if layout.offload_optimizer:
        section["offload_optimizer"] = {"device": "cpu", "pin_memory": pin_memory}
    return section


def _reduce_bucket_size(layout: ZeroLayout, blocks: Sequence[nn.Module]) -> int:
    """Return a size that holds the largest gradient in the blocks' layers.

    Where a whole block is prefetched it holds all of a block's, so that no reduction has to queue
    behind that gather.
    """
    size = MIN_REDUCE_BUCKET
    for block in blocks:
        if layout.holds_two_blocks and trained_numel(block) <= MAX_BLOCK_BUCKET:
            size = max(size, trained_numel(block))
        for layer in list(block.children()) or [block]:
            for parameter in layer.parameters():
                if parameter.requires_grad:
                    size = max(size, parameter.numel())
    return size


def _merged(base: Json, changes: Json) -> Json:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict):
            merged[key] = _merged(base.get(key, {}), value)
        else:
            merged[key] = value
    return merged
