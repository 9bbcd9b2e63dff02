"""Makes a job's `ExecutionPlan`. The micro-batch is decided here and nowhere else.

The inputs are the recipe, with any keys that the planner chose for a memory budget, and the
verdict of the start-up proof. docs/speed.md gives the rules.
"""

import math
import sys
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from safetune.cluster.device import DTYPES
from safetune.execution.batching import Batching
from safetune.execution.layout import ZeroLayout, layout_for
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import COMPILE_SECONDS, Activations, ExecutionPlan
from safetune.modalities.text import Modality
from safetune.proof.verdict import Verdict
from safetune.recipe.memory import size_in_bytes
from safetune.recipe.schema import Recipe

FP32_BYTES = 4
SAMPLER_TOKENS = 2**15  # of prompts and completions, in the cache of a rank's local sampler


@dataclass(frozen=True)
class CheckpointedValues:
    """How many values activation checkpoints keep for one token, over all blocks."""

    inputs: int
    # These two are kept only with `memory.keep_attention`.
    attention_outputs: int
    log_sum_exps: int  # in fp32


@dataclass(frozen=True)
class ModelFacts:
    """What a plan needs to know of the model."""

    model_type: str
    text_config: PreTrainedConfig
    modality: Modality
    verdict: Verdict
    max_positions: int  # the most tokens that a sequence can have
    checkpointed_values: CheckpointedValues
    compiled_gain: float = 0  # the seconds that compiled kernels would save over the whole run


def plan_execution(recipe: Recipe, ranks: int, model: ModelFacts) -> ExecutionPlan:
    """Return how this recipe runs on so many ranks."""
    layout = layout_for(recipe, ranks)
    batching = _batching(recipe, ranks, model)
    optimizations = _optimizations(recipe, model, layout, batching)
    activations = Activations()
    if Optimization.CHECKPOINTING in optimizations:
        activations = Activations(
            plain_blocks=recipe.memory.plain_blocks,
            offload=recipe.memory.offload_activations,
            keep_attention=Optimization.KEPT_ATTENTION in optimizations,
        )
    if activations.offload and layout.weights_on_disk:
        activations = replace(activations, spill=_exceeds_host(recipe, ranks, model, batching))
    return ExecutionPlan(layout, batching, activations, optimizations, _sampler_rows(recipe, ranks))


def _sampler_rows(recipe: Recipe, ranks: int) -> int:
    """By default a batch has as many whole groups as keep to `SAMPLER_TOKENS`, or else one."""
    objective = recipe.objective
    if not objective.samples_answers or objective.has_server:
        return 0
    groups = max(SAMPLER_TOKENS // (recipe.data.max_length * objective.generations), 1)
    share_of_a_rank = math.ceil(recipe.samples_per_step / ranks)
    return min(objective.sampler_rows or groups * objective.generations, share_of_a_rank)


def block_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return the config of each block. In most families that is the model's own."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 1)


def checkpointed_values(config: PreTrainedConfig) -> CheckpointedValues:
    """Return what checkpoints keep for one token. Every block is taken to have attention."""
    blocks = block_configs(config)
    hidden_size = getattr(config, "hidden_size", 1)
    attention_outputs = 0
    all_heads = 0
    for block in blocks:
        heads = getattr(block, "num_attention_heads", None)
        if not isinstance(heads, int) or not heads:
            continue
        # Latent attention's values are padded to the width of its queries.
        width = getattr(block, "qk_head_dim", None) or getattr(block, "head_dim", None)
        attention_outputs += heads * (width or hidden_size // heads)
        all_heads += heads
    return CheckpointedValues(len(blocks) * hidden_size, attention_outputs, log_sum_exps=all_heads)


def host_bytes_per_token(recipe: Recipe, values: CheckpointedValues) -> float:
    """Return the host memory that one token takes on each rank, if activations are offloaded."""
    itemsize = DTYPES[recipe.model.dtype].itemsize
    size = values.inputs * itemsize
    if recipe.memory.keep_attention:
        size += values.attention_outputs * itemsize + values.log_sum_exps * FP32_BYTES
    return size / recipe.zero.sequence_parallel


def wants_compiled_kernels(recipe: Recipe, model: ModelFacts) -> bool:
    """Whether the recipe asks for them, or leaves it open and the run is long enough to gain."""
    if recipe.model.kernels == "auto":
        return model.compiled_gain > COMPILE_SECONDS
    return recipe.model.kernels != "torch"


def rope_depends_on_longest_row(recipe: Recipe, config: PreTrainedConfig) -> bool:
    """Whether a long row would change the rotary embedding of the short rows beside it."""
    rope = getattr(config, "rope_parameters", None) or {}
    length = recipe.data.max_length
    if rope.get("rope_type") == "longrope":
        return length > rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "dynamic":
        return length > config.max_position_embeddings
    return False


def why_no_context_parallel(recipe: Recipe, model: ModelFacts) -> str | None:
    """Return why ranks cannot share a row of this model, or None if they can."""
    if not model.verdict.allows(Optimization.CONTEXT_PARALLEL):
        return f"{model.model_type} does not give the same result when ranks share a row"
    if rope_depends_on_longest_row(recipe, model.text_config):
        return (
            "at this length the model's rope depends on a row's last position, "
            "which only one rank would see"
        )
    return None


def _batching(recipe: Recipe, ranks: int, model: ModelFacts) -> Batching:
    micro_batch = _micro_batch(recipe, ranks, model)
    context_parallel_size = recipe.zero.sequence_parallel
    return replace(
        micro_batch,
        padding_free=micro_batch.padding_free or context_parallel_size > 1,
        token_tile=_token_tile(recipe, model),
        context_parallel_size=context_parallel_size,
        sequences=recipe.objective.sequences,
        may_split_pairs=micro_batch.may_split_pairs or _splits_pairs(recipe),
    )


def _micro_batch(recipe: Recipe, ranks: int, model: ModelFacts) -> Batching:
    """Return the size of a micro-batch, and how much of it a block takes at once."""
    memory = recipe.memory
    allows = model.verdict.allows
    one_sequence = Batching(rows=1, may_split_pairs=True)

    if not allows(Optimization.MASK_FREE_PADDING):
        return one_sequence
    if recipe.train.micro_batch != "auto":
        return Batching(rows=recipe.train.micro_batch)
    if not model.modality.sized_by_tokens:
        return one_sequence
    if rope_depends_on_longest_row(recipe, model.text_config):
        return one_sequence

    # By default a micro-batch takes as many tokens as the longest row that is allowed.
    longest_row = min(recipe.data.max_length, model.max_positions)
    if not _splits_pairs(recipe):
        longest_row *= recipe.objective.sequences
    device_tokens = recipe.train.micro_batch_tokens or longest_row
    by_tokens = Batching(None, device_tokens, padding_free=allows(Optimization.PADDING_FREE))
    if recipe.zero.weights_on_disk:
        return _for_each_read(recipe, ranks, model, by_tokens)
    if not (memory.offload_activations and allows(Optimization.CHECKPOINTING)):
        return by_tokens

    # The blocks' inputs wait in host memory, so that decides how many tokens share one gather.
    bytes_per_token = host_bytes_per_token(recipe, model.checkpointed_values)
    host_tokens = int(size_in_bytes(memory.host_budget) / bytes_per_token)
    if host_tokens <= device_tokens:
        return replace(by_tokens, tokens=host_tokens)
    if memory.plain_blocks or not allows(Optimization.LAYER_MAJOR):
        return by_tokens
    return replace(by_tokens, tokens=host_tokens, row_tile=device_tokens)


def _for_each_read(recipe: Recipe, ranks: int, model: ModelFacts, by_tokens: Batching) -> Batching:
    """Return the micro-batch for weights on disk: all of a rank's rows, so that it reads them once.

    `by_tokens` is as much as a block can compute at once.
    """
    memory = recipe.memory
    rows = math.ceil(recipe.samples_per_step * recipe.zero.sequence_parallel / ranks)
    tokens = rows * recipe.objective.sequences * min(recipe.data.max_length, model.max_positions)
    if memory.tokens_per_read:
        tokens = min(tokens, memory.tokens_per_read)
    if tokens <= by_tokens.tokens:
        return replace(by_tokens, tokens=tokens)
    allows = model.verdict.allows
    all_checkpointed = memory.checkpointing and not memory.plain_blocks
    if all_checkpointed and allows(Optimization.CHECKPOINTING) and allows(Optimization.LAYER_MAJOR):
        return replace(by_tokens, tokens=tokens, row_tile=by_tokens.tokens)
    return by_tokens


def _exceeds_host(recipe: Recipe, ranks: int, model: ModelFacts, batching: Batching) -> bool:
    """Whether the blocks' inputs for the largest micro-batch need more than the host's budget."""
    longest = min(recipe.data.max_length, model.max_positions)
    lengths = batching.worst_cases(recipe.samples_per_step, ranks, longest)[0]
    tokens = sum(lengths) * batching.sequences
    needed_bytes = tokens * host_bytes_per_token(recipe, model.checkpointed_values)
    return needed_bytes > size_in_bytes(recipe.memory.host_budget)


def _splits_pairs(recipe: Recipe) -> bool:
    if recipe.memory.pairs_apart is not None:
        return recipe.memory.pairs_apart
    return recipe.memory.offload_activations and recipe.train.micro_batch == "auto"


def _token_tile(recipe: Recipe, model: ModelFacts) -> int | None:
    """Return the tokens of a long row that a block takes at once, or None for whole rows."""
    memory = recipe.memory
    tile = memory.attention_tile_tokens
    if memory.tile_tokens == 0:  # which turns all tiling off
        tile = 0
    if recipe.zero.sequence_parallel > 1:  # a rank's part of a row is at least one tile
        return tile or sys.maxsize
    if not (memory.checkpointing and model.verdict.allows(Optimization.TOKEN_TILES)):
        return None
    if 0 < tile < min(recipe.data.max_length, model.max_positions):
        return tile
    return None


def _optimizations(
    recipe: Recipe, model: ModelFacts, layout: ZeroLayout, batching: Batching
) -> frozenset[Optimization]:
    """Return those that the job calls for and the proof allows."""
    allows = model.verdict.allows
    checkpoints = recipe.memory.checkpointing and allows(Optimization.CHECKPOINTING)
    groups_experts = model.verdict.has_experts and allows(Optimization.GROUPED_EXPERTS)
    can_keep_attention = checkpoints and allows(Optimization.MASK_FREE_ATTENTION)
    is_wanted = {
        Optimization.CHUNKED_LOSS: model.modality.generates,
        Optimization.MASK_FREE_ATTENTION: True,
        Optimization.MASK_FREE_PADDING: True,
        Optimization.FUSED_LAYERS: True,
        Optimization.COMPILED_KERNELS: wants_compiled_kernels(recipe, model),
        Optimization.GROUPED_EXPERTS: groups_experts,
        Optimization.LEAN_PLAIN_BLOCKS: checkpoints and recipe.memory.plain_blocks > 0,
        Optimization.CHECKPOINTING: checkpoints,
        Optimization.MLP_TILES: checkpoints and recipe.memory.tile_tokens != 0,
        Optimization.RECOMPUTE_SKIPPING: checkpoints or groups_experts,
        Optimization.KEPT_ATTENTION: can_keep_attention and recipe.memory.keep_attention,
        Optimization.PADDING_FREE: batching.padding_free,
        Optimization.LAYER_MAJOR: batching.row_tile is not None,
        Optimization.TOKEN_TILES: batching.token_tile not in (None, sys.maxsize),
        Optimization.CONTEXT_PARALLEL: batching.context_parallel_size > 1,
        Optimization.SHARDED_TOWERS: model.verdict.has_towers and layout.gathers_weights,
    }
    return frozenset(option for option in Optimization if is_wanted[option] and allows(option))
