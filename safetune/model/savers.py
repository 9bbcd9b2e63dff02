"""The ways in which training saves memory, which each model must prove before it uses them."""

from collections.abc import Callable, Collection, Sequence

from torch import nn

from safetune.cluster.device import HostSlot
from safetune.model.activations.checkpointing import checkpoint_blocks, start_gradients_at
from safetune.model.activations.tiling import tile_block, tile_last_norms
from safetune.model.skeleton import find_blocks
from safetune.recipe.schema import MemorySection

LOSS, ATTENTION, PADDING = "the chunked loss", "attention without a mask", "padding without a mask"
CHECKPOINTS, TILES, SKIPPING = "checkpointing", "tiling", "skipping unneeded products"
FUSING, ROW_TILES, EXPERTS = "fused norms and adapters", "many rows a gather", "grouped experts"
JOINING, TOKEN_TILES, SPLITTING = "rows end to end", "tiles of a long row", "splitting a row"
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
    blocks, skip = find_blocks(model), SKIPPING not in without
    start_gradients_at(blocks)
    count = max(len(blocks) - memory.plain_blocks, 0) if memory.checkpointing and CHECKPOINTS not in without else 0
    checkpoint_blocks(
        blocks[:count], slots_for(count) if memory.offload_activations else [], skip, row_tile, token_tile
    )
    tiled = blocks[:count] if memory.tile_tokens != 0 and TILES not in without else []
    inner = [module for block in tiled for module in tile_block(block, memory, at_once, skip)]
    inner = blocks if row_tile or token_tile else inner
    return inner + tile_last_norms(model, blocks, token_tile) if token_tile else inner
