"""What travels between ranks, in which units, and what stays whole."""

from collections import Counter
from collections.abc import Sequence

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.offload import copy_stream
from safetune.compat.deepspeed import gather_as_one, is_resident, remove_from_zero
from safetune.execution.layout import Layout
from safetune.model.adapters.config import adapted_layers
from safetune.model.adapters.token_rows import trained_rows
from safetune.model.experts.forward import all_stacks
from safetune.model.loss.large_vocabulary import use_pieces
from safetune.model.skeleton import find_blocks, head_of
from safetune.model.towers import tower_blocks
from safetune.model.weights.dense import weight_formats
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Recipe
from safetune.zero.blocks import BlockGathers
from safetune.zero.engine import Root


def resident_parameters(
    layout: Layout, model: nn.Module, adapters: list[nn.Parameter]
) -> set[nn.Parameter]:
    """Norms, biases and small adapters stay whole on every rank between steps, and are gathered once a step."""
    if not layout.gathers_weights:
        return set(model.parameters())
    travelling = {parameter for layer in weight_formats(model) for parameter in layer.travelling()}
    travelling |= {stack.weight for stack in all_stacks(model)}
    vectors = {parameter for parameter in model.parameters() if parameter.dim() < 2} - travelling
    # New tokens' rows too, or DeepSpeed would gather the whole embedding with them.
    vectors |= {
        trained_rows(layer) for layer in model.modules() if isinstance(layer, TrainableTokensLayer)
    }
    return vectors | set(
        adapters if layout.keeps_adapters_whole(sum(p.nbytes for p in adapters)) else ()
    )


def gathers_by_block(recipe: Recipe, model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    """Else DeepSpeed's hooks do: where the user has set their sizes, and where blocks share their weights."""
    given = passed_on(recipe).get("zero_optimization", {})
    if recipe.zero.reuse_distance or any(key.startswith("stage3_") for key in given):
        return False
    everywhere = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    own = (
        Counter(p for _, p in block.named_parameters(remove_duplicate=False)) for block in blocks
    )
    return all(
        everywhere[parameter] == count for counts in own for parameter, count in counts.items()
    )


def gather_in_units(
    recipe: Recipe,
    root: Root,
    model: PreTrainedModel,
    tiled: list[nn.Module],
    row_tiles: bool,
    device: torch.device,
) -> BlockGathers:
    """Nothing is fetched inside a unit, so ranks may differ in their number of tiles or chunks."""
    blocks, gathers = find_blocks(model), BlockGathers(set(tower_blocks(model)))
    taken = blocks if gathers_by_block(recipe, root.model, blocks) else []
    moving = {p for p in root.model.parameters() if not is_resident(p)}
    if any(p in moving for block in taken for p in block.parameters()):
        stream = copy_stream(device) if recipe.zero.offload_params else None
        gathers.take_over(taken, recipe.zero.prefetch, row_tiles, device, stream)
    moving -= {p for block in taken for p in block.parameters()}
    moving -= use_pieces(model, blocks, device)
    hooked = dict.fromkeys(
        module for module in root.model.modules() if not moving.isdisjoint(module.parameters())
    )
    for module in set(root.model.modules()) - hooked.keys():
        remove_from_zero(module)
    experts = [stack.module for stack in all_stacks(model)]
    for unit in {*adapted_layers(model), *tiled, *experts, head_of(model)} & hooked.keys():
        gather_as_one(unit)
    root.show_only(list(hooked), moving)
    return gathers
