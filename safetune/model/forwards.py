"""Every `forward` that safetune replaces in a model, except the adapters' (`adapters/methods.py`).

A replacement wraps the forward that it finds, so a later one lies outside an earlier one. The
functions below stand in the order in which `build.py` calls them:

1. `use_fused_norms`, `use_lean_rotary` and `use_fused_gates` change how a part computes. They come
   first, since they recognise a part by running it, which needs its own forward and its weights'
   full shapes.
2. `wrap_blocks` changes when a part computes and what it keeps. It takes the fused parts as given.
3. `use_vocabulary_pieces` changes how a large embedding or head gets its weight.
4. `wrap_head` lets a pass take its loss in the head's place. It comes last, since the loss calls
   whatever forward the head has by then.

Attention and experts are not replaced here. They go through transformers' own registries, in
`attention/interface.py` and `experts/forward.py`. What differs from pass to pass reaches all of
these through the `ForwardContext`, in `context.py`.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.offload import HostSlot
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.model.activations.checkpointing import (
    CheckpointedForward,
    has_trained_weights,
    require_input_gradient,
)
from safetune.model.activations.kept_attention import AttentionKeepingForward
from safetune.model.activations.long_rows import TokenTiledForward
from safetune.model.activations.mlp_tiles import tiled_final_norms, tiled_parts
from safetune.model.activations.offload import InputOffload, input_offloads
from safetune.model.activations.plain_blocks import PlainForward, cheap_output, cheap_parts
from safetune.model.activations.recompute import Recompute
from safetune.model.activations.row_tiles import RowTiledForward
from safetune.model.activations.tiling import Tiling
from safetune.model.kernels.gated_mlp import gated_forward
from safetune.model.kernels.norms import fused_rms_norm, offset_rms_norm, rms_norms
from safetune.model.kernels.rotary import FusedRotaryForward, uses_plain_rotary
from safetune.model.loss.head import overridable_head
from safetune.model.loss.large_vocabulary import embed_in_pieces, piece_counts, project_in_pieces
from safetune.model.skeleton import find_blocks
from safetune.model.towers import tower_blocks
from safetune.recipe.memory import MemorySection
from safetune.zero.gathers import Gathers


def use_fused_norms(model: nn.Module) -> None:
    """Give each plain RMS norm torch's fused kernel, and each norm of Gemma's kind ours."""
    for norm, eps in rms_norms(model, offset=0).items():
        norm.forward = partial(fused_rms_norm, norm, norm.forward, eps)
    for norm, eps in rms_norms(model, offset=1).items():
        norm.forward = partial(offset_rms_norm, norm, norm.forward, eps)


def use_lean_rotary(model: nn.Module) -> None:
    """Have each attention that applies the plain rotary embedding do so with `lean_rotary`."""
    for module in model.modules():
        if uses_plain_rotary(module):
            module.forward = FusedRotaryForward(module, module.forward)


def use_fused_gates(model: nn.Module) -> None:
    """Have each gated MLP compute its activation and its product in one function."""
    for module in list(model.modules()):
        forward = gated_forward(module)
        if forward:
            module.forward = forward


@dataclass(frozen=True)
class BlockWrapping:
    """What `wrap_block` puts around one block."""

    memory: MemorySection  # it sizes the tiles of the MLP and the norms
    max_tokens: int  # the most that the block computes at once
    checkpoint: bool = True  # without it, the block keeps its activations and has no tiles
    recompute_cheap: bool = False  # whether it then recomputes its norms and activation function
    skip_unneeded: bool = False  # whether a recompute skips what backward does not read
    keep_attention: bool = False  # whether attention's results are kept, and not recomputed
    mlp_tiles: bool = False
    row_tile: int | None = None  # the tokens in a tile of whole rows
    token_tile: int | None = None  # the tokens in a tile that may cut a row
    offload: InputOffload | None = None  # where the block's input waits, if not on the device
    gather: Callable[[nn.Module], None] | None = None  # attaches the gather engine to the block


def wrap_block(block: nn.Module, wrapping: BlockWrapping) -> None:
    """Wrap one block. From the outside in, a call of it then goes through these:

    1. The input is made to need a gradient. That comes first, because the gather engine and the
       checkpoint both follow the block's backward by that gradient.
    2. The gather. It lies outside all that runs the block more than once, so the weights are
       fetched once in forward and once in backward, and ranks may differ in their number of tiles.
    3. The keeping of attention's results. It lies outside the tiles, so that they share one store.
    4. The offload. It lies just outside the checkpoint, and so sees the one tensor that is saved.
    5. The checkpoint, or in its place row tiles or token tiles. Each keeps only the block's input.
    6. The tiles of the MLP and the norms. They lie inside, so that they bound a recompute's peak.

    torch calls the hooks, 1 and 2, before any forward. The rest is built from the inside out.
    """
    if has_trained_weights(block):
        block.register_forward_pre_hook(require_input_gradient)
    if wrapping.gather:
        wrapping.gather(block)
    if not wrapping.checkpoint:
        if wrapping.recompute_cheap:
            for part in cheap_parts(block):
                part.forward = partial(cheap_output, part.forward)
            block.forward = PlainForward(block.forward)
        return

    if wrapping.mlp_tiles:
        tiled = tiled_parts(
            block, wrapping.memory, wrapping.max_tokens, skip_unneeded=wrapping.skip_unneeded
        )
        for part, tiled_forward in tiled.items():
            part.forward = tiled_forward

    recompute = Recompute(skip_unneeded=wrapping.skip_unneeded)
    offload = wrapping.offload or InputOffload()
    if wrapping.row_tile or wrapping.token_tile:
        row_tile = wrapping.row_tile or sys.maxsize
        block.forward = RowTiledForward(Tiling(block, recompute), block.forward, offload, row_tile)
    else:
        block.forward = CheckpointedForward(block, block.forward, recompute, offload)
    if wrapping.token_tile:
        block.forward = TokenTiledForward(block.forward, wrapping.token_tile)
    if wrapping.keep_attention:
        block.forward = AttentionKeepingForward(block.forward, offload)


def wrap_blocks(
    model: nn.Module,
    execution: ExecutionPlan,
    memory: MemorySection,
    max_tokens: int,
    gathers: Gathers | None = None,
    new_host_slots: Callable[[int], Sequence[HostSlot]] | None = None,
) -> None:
    """Wrap all blocks as the plan says. Call it on sharded weights, before the engine is started.

    `max_tokens` is the most that a block of text computes at once. `new_host_slots(count)` gives
    the places for offloaded inputs. The start-up proof has neither those nor `gathers`.
    """
    batching = execution.batching
    gather = None
    if gathers is not None:
        has_tiles = bool(batching.row_tile or batching.token_tile)
        gather = partial(gathers.attach_block, row_tiles=has_tiles)
    for_text = BlockWrapping(
        memory,
        max_tokens,
        checkpoint=execution.uses(Optimization.CHECKPOINTING),
        recompute_cheap=execution.uses(Optimization.LEAN_PLAIN_BLOCKS),
        skip_unneeded=execution.uses(Optimization.RECOMPUTE_SKIPPING),
        keep_attention=execution.activations.keep_attention,
        mlp_tiles=execution.uses(Optimization.MLP_TILES),
        row_tile=batching.row_tile,
        token_tile=batching.token_tile,
        gather=gather,
    )
    # An image is no row of tokens, and a tower has many patches for each token.
    for_towers = replace(
        for_text, max_tokens=sys.maxsize, keep_attention=False, row_tile=None, token_tile=None
    )

    blocks = find_blocks(model)
    in_towers = tower_blocks(model)
    in_text = [block for block in blocks if block not in in_towers]
    checkpointed = in_text[: max(len(in_text) - execution.activations.plain_blocks, 0)]
    offloads = {}
    if for_text.checkpoint and execution.activations.offload and new_host_slots:
        offloads = input_offloads(checkpointed, new_host_slots)
        offloads |= input_offloads(in_towers, new_host_slots)

    for block in blocks:
        if block in in_towers:
            wrap_block(block, replace(for_towers, offload=offloads.get(block)))
        elif block in checkpointed:
            wrap_block(block, replace(for_text, offload=offloads.get(block)))
        else:
            wrap_block(block, replace(for_text, checkpoint=False))
    if batching.token_tile:
        for norm, tiled_forward in tiled_final_norms(model, in_text, batching.token_tile).items():
            norm.forward = tiled_forward


def use_vocabulary_pieces(
    model: PreTrainedModel, device: torch.device, stream: torch.Stream | None
) -> set[nn.Parameter]:
    """Have a large frozen embedding or head fetch its own weight, a piece at a time.

    Returns those weights, which the gather engine must then leave alone. `stream` is that engine's.
    """
    counts = piece_counts(model, find_blocks(model), device)
    for module, count in counts.items():
        module.piece_count = count
        module.piece_stream = stream
        if isinstance(module, nn.Embedding):
            module.forward = partial(embed_in_pieces, module, module.forward)
        else:
            module.forward = partial(project_in_pieces, module)
    return {module.weight for module in counts}


def wrap_head(model: PreTrainedModel) -> None:
    """Let a pass's `ForwardContext` run something else in the place of the vocabulary's head."""
    if model.config.problem_type:  # a reward model or a classifier has no such head
        return
    head = model.get_output_embeddings()
    if head is not None:
        head.forward = partial(overridable_head, head.forward)
