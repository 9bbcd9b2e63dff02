"""The ways in which training saves memory, which each model must prove before it uses them."""

import sys
from collections.abc import Callable, Collection, Sequence

from torch import nn

from safetune.cluster.offload import HostSlot
from safetune.model.activations.checkpointing import checkpoint_blocks, start_gradients_at
from safetune.model.activations.tiling import tile_block, tile_last_norms
from safetune.model.skeleton import find_blocks
from safetune.model.towers import tower_blocks
from safetune.recipe.schema import MemorySection

LOSS, ATTENTION, PADDING = "the chunked loss", "attention without a mask", "padding without a mask"
CHECKPOINTS, TILES, SKIPPING = "checkpointing", "tiling", "skipping unneeded products"
FUSING, ROW_TILES, EXPERTS = "fused norms and adapters", "many rows a gather", "grouped experts"
JOINING, TOKEN_TILES, SPLITTING = "rows end to end", "tiles of a long row", "splitting a row"
TOWERS = "sharding its towers"
# What follows when each is dropped. A later one may build on an earlier one.
SAVERS = {
    LOSS: "logits are computed whole",
    ATTENTION: "it uses transformers' own",
    PADDING: "a micro-batch holds one row",
    FUSING: "each is computed as transformers and PEFT spell it out",
    EXPERTS: "it uses transformers' own, which are never packed",
    CHECKPOINTS: "every activation is kept, and none is tiled or offloaded",
    TILES: "MLPs take all their tokens at once",
    SKIPPING: "backward recomputes every layer",
}


def save_activations(
    model: nn.Module,
    memory: MemorySection,
    without: Collection[str],
    slots_for: Callable[[int], Sequence[HostSlot]],
    at_once: int,
    row_tile: int | None,
    token_tile: int | None,
) -> list[nn.Module]:
    """Checkpoint and tile blocks that compute at most `at_once` tokens. Returns the tiled modules."""
    every, of_towers, skip = find_blocks(model), tower_blocks(model), SKIPPING not in without
    blocks, checkpoints = (
        [block for block in every if block not in of_towers],
        memory.checkpointing and CHECKPOINTS not in without,
    )
    start_gradients_at(every)
    kept, of_towers = (
        (blocks[: max(len(blocks) - memory.plain_blocks, 0)], of_towers)
        if checkpoints
        else ([], [])
    )
    for group, sizes in (
        (kept, (row_tile, token_tile)),
        (of_towers, (None, None)),
    ):  # an image is no row of tokens
        checkpoint_blocks(
            group, slots_for(len(group)) if memory.offload_activations else [], skip, *sizes
        )
    tiles = memory.tile_tokens != 0 and TILES not in without
    inner = [
        module for block in kept if tiles for module in tile_block(block, memory, at_once, skip)
    ]
    inner = list(blocks) if row_tile or token_tile else inner
    # A tower has many patches for each token.
    inner += [
        module
        for block in of_towers
        if tiles
        for module in tile_block(block, memory, sys.maxsize, skip)
    ]
    return inner + tile_last_norms(model, blocks, token_tile) if token_tile else inner
