"""How a job fills its micro-batches. docs/speed.md has the rules."""

import sys
from dataclasses import replace

from transformers import PreTrainedConfig

from safetune.cluster.device import DTYPES
from safetune.data.batches import Batching
from safetune.modalities.text import Modality
from safetune.model.base import Base
from safetune.model.savers import CHECKPOINTS, JOINING, PADDING, ROW_TILES, SPLITTING, TOKEN_TILES
from safetune.recipe.schema import Recipe, size_in_bytes


def checkpointed_values(config: PreTrainedConfig) -> int:
    """For one token, in all blocks."""
    return getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1)


def may_tile_rows(recipe: Recipe) -> bool:
    """A budget may choose to offload."""
    return recipe.train.micro_batch == "auto" and bool(
        recipe.memory.offload_activations or recipe.memory.budget
    )


def token_tile(recipe: Recipe, base: Base) -> int | None:
    """None where rows are short enough to go through a block whole."""
    memory = recipe.memory
    size = 0 if memory.tile_tokens == 0 else memory.attention_tile_tokens
    if recipe.zero.sequence_parallel > 1:
        return size or sys.maxsize
    possible = memory.checkpointing and TOKEN_TILES not in base.dropped_savers
    return size if possible and 0 < size < recipe.data.max_length else None


def why_not_split(recipe: Recipe, base: Base) -> str | None:
    if SPLITTING in base.dropped_savers:
        return f"{base.config.model_type} does not give the same result when ranks share a row"
    if rotates_by_the_longest_row(recipe, base.text_config):
        return "at this length the model's rope depends on a row's last position, which only one rank would see"
    return None


def batching_for(
    recipe: Recipe, base: Base, modality: Modality, positions: int, values_a_token: int
) -> Batching:
    context_parallel_size = recipe.zero.sequence_parallel
    found = _filled(recipe, base, modality, positions, values_a_token / context_parallel_size)
    found = replace(
        found, sequences=recipe.objective.sequences, apart=found.apart or _pairs_apart(recipe)
    )
    return replace(
        found,
        joined=found.joined or context_parallel_size > 1,
        token_tile=token_tile(recipe, base),
        context_parallel_size=context_parallel_size,
    )


def _pairs_apart(recipe: Recipe) -> bool:
    by_default = recipe.memory.offload_activations and recipe.train.micro_batch == "auto"
    return by_default if recipe.memory.pairs_apart is None else recipe.memory.pairs_apart


def _filled(
    recipe: Recipe, base: Base, modality: Modality, positions: int, values_a_token: float
) -> Batching:
    train, memory, dropped = recipe.train, recipe.memory, base.dropped_savers
    if PADDING in dropped:
        return Batching(1, apart=True)
    if train.micro_batch != "auto":
        return Batching(train.micro_batch)
    if not modality.sized_by_tokens or rotates_by_the_longest_row(recipe, base.text_config):
        return Batching(1, apart=True)
    row = min(recipe.data.max_length, positions) * (
        1 if _pairs_apart(recipe) else recipe.objective.sequences
    )
    at_once, joined = train.micro_batch_tokens or row, JOINING not in dropped
    if not memory.offload_activations or CHECKPOINTS in dropped:
        return Batching(None, at_once, joined)
    on_host = int(
        size_in_bytes(memory.host_budget) / (values_a_token * DTYPES[recipe.model.dtype].itemsize)
    )
    if on_host <= at_once or memory.plain_blocks or ROW_TILES in dropped:
        return Batching(None, min(on_host, at_once), joined)
    return Batching(None, on_host, joined, row_tile=at_once)


def rotates_by_the_longest_row(recipe: Recipe, config: PreTrainedConfig) -> bool:
    """Then a long row would change the result of the short ones beside it."""
    rope = getattr(config, "rope_parameters", None) or {}
    length = recipe.data.max_length
    if rope.get("rope_type") == "longrope":
        return length > rope.get("original_max_position_embeddings", 0)
    return rope.get("rope_type") == "dynamic" and length > config.max_position_embeddings
