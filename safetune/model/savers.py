"""The ways in which training saves memory, which each model must prove before it uses them."""

import sys
from collections.abc import Callable, Sequence

from torch import nn

from safetune.cluster.offload import HostSlot
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.model.activations.checkpointing import checkpoint_blocks, start_gradients_at
from safetune.model.activations.tiling import tile_block, tile_last_norms
from safetune.model.skeleton import find_blocks
from safetune.model.towers import tower_blocks
from safetune.recipe.schema import MemorySection


def save_activations(
    model: nn.Module,
    memory: MemorySection,
    execution: ExecutionPlan,
    slots_for: Callable[[int], Sequence[HostSlot]],
    block_tokens: int,
) -> list[nn.Module]:
    """Checkpoint and tile blocks that compute at most `block_tokens`. Returns the tiled modules."""
    all_blocks = find_blocks(model)
    in_towers = tower_blocks(model)
    blocks = [block for block in all_blocks if block not in in_towers]
    start_gradients_at(all_blocks)

    checkpointed = blocks[: max(len(blocks) - execution.activations.plain_blocks, 0)]
    if not execution.uses(Optimization.CHECKPOINTING):
        checkpointed = []
        in_towers = []

    def slots(count: int) -> Sequence[HostSlot]:
        return slots_for(count) if execution.activations.offload else []

    skip = execution.uses(Optimization.RECOMPUTE_SKIPPING)
    row_tile = execution.batching.row_tile
    token_tile = execution.batching.token_tile
    checkpoint_blocks(checkpointed, slots(len(checkpointed)), skip, row_tile, token_tile)
    checkpoint_blocks(in_towers, slots(len(in_towers)), skip, None, None)  # an image is no row

    tiled: list[nn.Module] = []
    if execution.uses(Optimization.MLP_TILES):
        for block in checkpointed:
            tiled += tile_block(block, memory, block_tokens, skip)
    if row_tile or token_tile:
        tiled = list(blocks)
    if execution.uses(Optimization.MLP_TILES):
        for block in in_towers:  # a tower has many patches for each token
            tiled += tile_block(block, memory, sys.maxsize, skip)
    if token_tile:
        tiled += tile_last_norms(model, blocks, token_tile)
    return tiled
