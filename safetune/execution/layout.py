"""Where a job's weights and optimizer state live."""

from dataclasses import dataclass

from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Recipe

MAX_RESIDENT_ADAPTER_BYTES = 512 * 2**20


@dataclass(frozen=True)
class ZeroLayout:
    """What is sharded over which ranks, and what is offloaded to the host."""

    ranks: int
    zero_stage: int  # the one that DeepSpeed runs, which on one rank can be below the recipe's
    gathers_weights: bool  # False if every rank holds all weights whole, on its device
    shard_within: str  # "world", or "node" if each node holds all frozen weights
    offload_params: bool
    offload_optimizer: bool
    prefetch: float  # how far ahead weights are gathered, as `zero.prefetch` counts it
    resident_adapters: bool | None  # None leaves it to their size
    # These four count elements. The last three are the `stage3_` sizes of a DeepSpeed JSON.
    reuse_distance: int  # a weight that backward needs again within this many stays gathered
    max_live_parameters: int | None  # the window of gathered blocks, in place of `prefetch`'s
    prefetch_bucket_size: int | None  # past this many, no further gather is started at once
    persistence_threshold: int  # a weight of at most this many stays whole on every rank
    # With `offload_params`: frozen weights stay in files, and only the others' shards on the host.
    weights_on_disk: bool = False
    streams_experts: bool = False  # of those on disk, only the experts in use are on the device

    @property
    def holds_two_blocks(self) -> bool:
        """Whether the window has room to gather a whole block while another computes."""
        return self.gathers_weights and self.prefetch >= 2 and self.max_live_parameters is None

    def keeps_adapters_whole(self, adapter_bytes: float) -> bool:
        """Whether adapters of this total size stay whole on every rank between steps."""
        if self.resident_adapters is not None:
            return self.resident_adapters
        return adapter_bytes <= MAX_RESIDENT_ADAPTER_BYTES


def layout_for(recipe: Recipe, ranks: int) -> ZeroLayout:
    """Return the layout that the recipe's `zero` section means on this many ranks."""
    zero = recipe.zero
    offload_params = bool(zero.offload_params)
    gathers_weights = zero.stage == 3 and (ranks > 1 or offload_params)
    json_sizes = passed_on(recipe).get("zero_optimization", {})
    return ZeroLayout(
        ranks=ranks,
        zero_stage=_zero_stage(recipe, gathers_weights),
        gathers_weights=gathers_weights,
        shard_within=zero.shard_within,
        offload_params=offload_params,
        offload_optimizer=zero.offload_optimizer,
        prefetch=zero.prefetch,
        resident_adapters=zero.resident_adapters,
        reuse_distance=zero.reuse_distance,
        max_live_parameters=json_sizes.get("stage3_max_live_parameters"),
        prefetch_bucket_size=json_sizes.get("stage3_prefetch_bucket_size"),
        persistence_threshold=json_sizes.get("stage3_param_persistence_threshold", 0),
        weights_on_disk=zero.weights_on_disk,
        streams_experts=_streams_experts(recipe, ranks),
    )


def _streams_experts(recipe: Recipe, ranks: int) -> bool:
    """Several ranks do not by default, since each would read all experts and not just its share."""
    if recipe.memory.stream_experts is None:
        return recipe.zero.weights_on_disk and ranks == 1
    return recipe.memory.stream_experts


def _zero_stage(recipe: Recipe, gathers_weights: bool) -> int:
    """Stage 3 spends time on each adapter even on one rank, where stage 2 holds the same."""
    stage = recipe.zero.stage
    trains_all_weights = recipe.adapter.method == "none"
    has_own_zero_settings = bool(passed_on(recipe).get("zero_optimization"))
    if gathers_weights or trains_all_weights:
        return stage
    if recipe.zero.offload_optimizer or has_own_zero_settings:
        return stage
    return min(stage, 2)
