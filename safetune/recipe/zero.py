"""The `zero` section of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from safetune.recipe.section import Json, Section


class ZeroSection(Section):
    """How DeepSpeed ZeRO shards the model and the optimizer among the GPUs."""

    stage: Literal[0, 1, 2, 3] = 3
    """The ZeRO stage. Stage 0 shards nothing, 1 shards the optimizer's state, 2 also the
    gradients, and 3 also the weights."""
    offload_params: bool | Literal["disk"] = False
    """Where each GPU's shard of the weights is kept: `false` on the GPU, `true` in host memory, and
    `disk` [in files](disk.md), from which frozen weights are read as they are needed. It needs
    stage 3."""
    offload_teacher: bool | Literal["disk"] | None = None
    """As `offload_params`, for a [teacher](distillation.md#memory). If unset, its weights are where
    the student's are, or in the next slower place if they do not fit there."""
    offload_optimizer: bool = False
    """Whether the optimizer's state is kept in host memory, where its step then runs. It needs
    stage 1, 2 or 3."""
    shard_within: Literal["world", "node"] = "world"
    """The GPUs among which the frozen weights are sharded. `world` is all of them. `node` gives
    each node a full copy, so that weights never cross the network, and needs stage 3."""
    sequence_parallel: int = Field(1, ge=1)
    """The number of GPUs that [split each row's tokens](long-rows.md#context-parallelism)
    among them (context parallelism). It must divide the number of GPUs, and may change when a run
    resumes."""
    prefetch: float = Field(1.0, gt=0)
    """How far ahead weights are gathered. 1 prefetches the next block's attention, and each
    further 1 adds the size of one MLP. Below 1, only the current block is gathered."""
    reuse_distance: int = Field(0, ge=0)
    """A gathered weight stays in memory if it is needed again within this many parameters."""
    resident_adapters: bool | None = None
    """Whether each GPU keeps a full copy of the adapter, gathered once per step. If unset, it does
    so for an adapter under 512 MiB."""
    config: str | Json | None = None
    """Your own DeepSpeed JSON config, as a file name or an inline mapping. Its values take
    precedence over defaults and over values inherited through `extends`."""

    @property
    def weights_on_disk(self) -> bool:
        return self.offload_params == "disk"

    @property
    def teacher_place(self) -> bool | Literal["disk"]:
        """The `offload_params` of a teacher."""
        if self.offload_teacher is None:
            return self.offload_params
        return self.offload_teacher

    @model_validator(mode="after")
    def _check_stage(self) -> Self:
        if self.offload_params and self.stage < 3:
            raise ValueError("offload_params needs stage 3")
        if self.shard_within == "node" and self.stage < 3:
            raise ValueError("shard_within: node needs stage 3")
        if self.offload_optimizer and self.stage == 0:
            raise ValueError("offload_optimizer needs stage 1, 2 or 3")
        return self
