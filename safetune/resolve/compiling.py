"""Estimates whether compiled kernels save a run more time than it takes to compile them.

It goes by the model's config and the whole run's length, so it needs no rehearsal, and a resumed
run decides as its first launch did.
"""

from transformers import PreTrainedConfig

from safetune.cluster.device import DTYPES
from safetune.cluster.gpus import Target
from safetune.data.batches import total_steps
from safetune.data.corpus import Corpus
from safetune.recipe.schema import Recipe
from safetune.resolve.execution import block_configs

ASSUMED_STEPS = 10_000  # where they follow from rows that have not been read
# The reads and writes of each value that fusing saves, over forward, recompute and backward.
SAVED_IN_GATE = 10
SAVED_IN_ROTARY = 6
SAVED_BYTES_PER_LOGIT = 34


def saved_seconds_per_token(recipe: Recipe, config: PreTrainedConfig, target: Target) -> float:
    """Return the time of the memory traffic that compiled kernels spare a GPU for each token."""
    if not target.gpu:
        return 0.0
    dtype = recipe.model.dtype
    saved_bytes = sum(map(_saved_values, block_configs(config))) * DTYPES[dtype].itemsize
    saved_bytes += SAVED_BYTES_PER_LOGIT * _size(config, "vocab_size")
    gb_per_s = recipe.hardware.memory_gb_per_s or target.rates(dtype).memory_gb_per_s
    return saved_bytes / gb_per_s / 1e9


def tokens_of_run(recipe: Recipe, rows: Corpus | None = None) -> float:
    """Return the tokens that all ranks train on. Without `rows`, each has `data.max_length`."""
    rows_per_step = recipe.train.global_batch
    if rows is None:
        steps = total_steps(recipe, 0) or ASSUMED_STEPS
        mean_length = float(recipe.data.max_length)
    else:
        steps = total_steps(recipe, len(rows))
        rows_per_step = min(rows_per_step, len(rows))
        mean_length = float(rows.lengths.mean()) + recipe.objective.answer_room
    samples_per_row = recipe.samples_per_step / recipe.train.global_batch
    return steps * rows_per_step * samples_per_row * recipe.objective.sequences * mean_length


def _saved_values(block: PreTrainedConfig) -> int:
    """Return how many fewer values a block reads and writes for each token."""
    heads = _size(block, "num_attention_heads")
    # A family with rotary embeddings nearly always has gated MLPs too, and any other has neither.
    if not (heads and getattr(block, "rope_parameters", None)):
        return 0
    key_heads = _size(block, "num_key_value_heads") or heads
    head_dim = _size(block, "head_dim") or _size(block, "hidden_size") // heads
    in_rotary = SAVED_IN_ROTARY * (heads + key_heads) * head_dim
    return in_rotary + SAVED_IN_GATE * _size(block, "intermediate_size")


def _size(config: PreTrainedConfig, name: str) -> int:
    """Return a size that the config gives as one number for all blocks, or else 0."""
    value = getattr(config, name, None)
    if isinstance(value, int):
        return value
    return 0
