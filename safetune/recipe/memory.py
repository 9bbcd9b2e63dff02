"""The `memory` section of a recipe."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from safetune.recipe.section import Section

LEAN = "min"  # the budget that spends no memory on speed
BYTES_PER_UNIT = {"mib": 2**20, "gib": 2**30, "mb": 10**6, "gb": 10**9}


def size_in_bytes(text: str) -> int:
    """Parse a size such as `10GiB` or `900MB`. Raises ValueError for any other text."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MG]i?B)\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size. Write one such as 10GiB or 900MiB")
    number, unit = match.groups()
    return int(float(number) * BYTES_PER_UNIT[unit.lower()])


class MemorySection(Section):
    """How speed is traded for memory, and how memory is checked."""

    checkpointing: bool = True
    """Whether to use activation (gradient) checkpointing: only each block's input is kept, and its
    activations are recomputed in the backward pass."""
    plain_blocks: int = Field(0, ge=0)
    """The number of blocks at the end of the model that are not checkpointed. More is faster and
    takes more memory."""
    keep_attention: bool = False
    """Whether checkpointed blocks also [keep their attention's output](speed.md#recomputing-less),
    so that the backward pass does not compute it again. That about doubles what a checkpoint holds,
    and gains most on long rows."""
    tile_tokens: int | None = Field(None, ge=0)
    """The number of tokens that a checkpointed MLP computes at a time. 0 turns all tiling off. If
    unset, it is chosen from the MLP's width."""
    attention_tile_tokens: int = Field(4096, ge=0)
    """For rows longer than this, a whole block, attention included, computes this many tokens at a
    time. 0 turns that off, and so does `tile_tokens: 0`."""
    dequantize_once: bool = True
    """Whether a tiled 4-bit MLP is dequantized once for all its tiles. `false` holds one
    dequantized matrix at a time, which takes less memory and more time."""
    expert_buffer: str | None = None
    """The memory for the routed experts that are dequantized or copied for one product, such as
    `1GiB`. More means [fewer launches](experts.md#how-they-run). If unset, it is 256 MiB in 16
    bits, and at most a quarter of a layer's experts. One expert is always allowed."""
    offload_activations: bool = False
    """Whether the checkpointed inputs of blocks are kept in host memory. A block then runs on all
    of a GPU's rows while it is gathered (layer-major execution). With
    `zero.offload_params: disk` it is on, unless the recipe sets it."""
    host_budget: str = "8GiB"
    """The host memory that each rank may use for offloaded activations, with
    `train.micro_batch: auto`. One row is always allowed, even if it needs more. With
    `zero.offload_params: disk`, activations that need more [go to disk](disk.md#activations)."""
    tokens_per_read: int | None = Field(None, ge=1)
    """With `zero.offload_params: disk`, the most tokens that a GPU takes through a block
    [each time that it reads it](disk.md#tokens-for-each-read). If unset, it is all of the GPU's
    rows in a step, or as many as fit."""
    stream_experts: bool | None = None
    """With `zero.offload_params: disk`, whether a layer's experts wait in host memory, so that
    [only a few are on the GPU](disk.md#experts) at once. If unset, it is on for a single GPU, until
    the budget finds room for a whole layer."""
    pairs_apart: bool | None = None
    """Whether a preference pair that is too large for one micro-batch is computed
    [one answer at a time](objectives.md#memory). If unset, it is on with `offload_activations`
    and `train.micro_batch: auto`, or if `budget` needs it."""
    teacher_tokens: int | None = Field(None, ge=1)
    """The tokens that a GPU takes through a [teacher](distillation.md#memory) at once. If unset, it
    is `data.max_length`, or as many more as the budget finds worthwhile."""
    offload_teacher_head: bool | None = None
    """Whether the shards of a teacher's head wait in host memory while the student trains. If
    unset, they do with `budget: min` or `zero.offload_params`, or if the budget needs it."""
    budget: str | None = None
    """How much memory a rank [spends on speed](memory.md#a-budget). If unset, a GPU takes the
    smallest layout that is nearly the fastest, and a CPU takes `min`. `min` is the lean layout. A
    size such as `10GiB`, or `auto` for all that is free, takes the fastest settings that fit. A
    size counts the whole process on a GPU, and only tensors on a CPU."""
    preflight: bool = True
    """Whether `train` refuses a job that by its plan cannot fit. `false` starts it anyway, and with
    `budget: min` makes no plan at all."""
    meter: bool = True
    """Whether memory is measured during the run. `false` turns off the memory figures and the leak
    check, so that a profiler can run."""
    on_leak: Literal["warn", "stop"] = "warn"
    """What happens when the memory that is held between steps keeps growing."""

    @property
    def has_limit(self) -> bool:
        """Whether the budget is a size or `auto`, which may change any key so that a job fits."""
        return self.budget not in (None, LEAN)

    def budget_on(self, gpu: str | None) -> str | None:
        """Return the budget on this GPU, or on a CPU for None. There an unset one is `min`."""
        if gpu is None and self.budget is None:
            return LEAN
        return self.budget

    @field_validator("budget")
    @classmethod
    def _check_budget(cls, budget: str | None) -> str | None:
        if budget is None or budget in (LEAN, "auto"):
            return budget
        try:
            size_in_bytes(budget)
        except ValueError as error:
            raise ValueError(f"{error}, or else {LEAN} or auto") from None
        return budget

    @field_validator("host_budget", "expert_buffer")
    @classmethod
    def _check_size(cls, size: str | None) -> str | None:
        if size is not None:
            size_in_bytes(size)
        return size

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        keys = "offload_activations", "plain_blocks", "keep_attention", "tile_tokens"
        for key in (*keys, "tokens_per_read"):
            if getattr(self, key) and not self.checkpointing:
                raise ValueError(f"{key} needs checkpointing: true")
        if self.on_leak == "stop" and not self.meter:
            raise ValueError("on_leak: stop needs meter: true")
        return self
