"""The one record of how a job runs. `resolve/execution.py` makes it, and the rest reads it."""

from dataclasses import asdict, dataclass

from safetune.errors import counted
from safetune.execution.batching import Batching
from safetune.execution.layout import ZeroLayout
from safetune.execution.optimizations import Optimization
from safetune.recipe.schema import Json

# The optimizations that differ from job to job. Nearly every job uses the others.
IN_SUMMARY = (
    Optimization.PADDING_FREE,
    Optimization.LAYER_MAJOR,
    Optimization.TOKEN_TILES,
    Optimization.CONTEXT_PARALLEL,
    Optimization.CHECKPOINTING,
    Optimization.COMPILED_KERNELS,
)
COMPILE_SECONDS = 40  # what estimates assume, with nothing in torch's cache


@dataclass(frozen=True)
class Activations:
    """What checkpointed blocks do with their activations."""

    plain_blocks: int = 0  # so many of the last blocks keep all of theirs, with no recompute
    offload: bool = False  # whether the blocks' inputs wait for backward in host memory
    keep_attention: bool = False  # whether attention's output is kept beside each block's input
    spill: bool = False  # with `offload`: whether they go on from there to disk


@dataclass(frozen=True)
class ExecutionPlan:
    """A job's layout, batching and optimizations. None of them changes what the job learns.

    `safetune plan --json` shows it as `execution`, and a run stores it as execution.json.
    """

    layout: ZeroLayout
    batching: Batching
    activations: Activations
    # Those in use: the recipe calls for them, the model has the parts, and the proof has passed.
    optimizations: frozenset[Optimization]
    sampler_rows: int = 0  # the most completions that a rank draws at once, if ranks draw any

    def uses(self, optimization: Optimization) -> bool:
        return optimization in self.optimizations

    @property
    def compile_seconds(self) -> float:
        """The estimated time that a run spends compiling, before its first step."""
        if self.uses(Optimization.COMPILED_KERNELS):
            return COMPILE_SECONDS
        return 0

    def to_json(self) -> Json:
        in_order = [option.value for option in Optimization if self.uses(option)]
        return asdict(self) | {"optimizations": in_order}

    @classmethod
    def from_json(cls, values: Json) -> "ExecutionPlan":
        return cls(
            ZeroLayout(**values["layout"]),
            Batching(**values["batching"]),
            Activations(**values["activations"]),
            frozenset(map(Optimization, values["optimizations"])),
            values.get("sampler_rows", 0),
        )

    def summary(self) -> str:
        """Return the main choices as a phrase for users."""
        parts = [f"ZeRO stage {self.layout.zero_stage}"]
        if self.layout.weights_on_disk:
            parts.append("weights on disk")
        elif self.layout.offload_params:
            parts.append("weights on the host")
        if self.layout.streams_experts and self.uses(Optimization.GROUPED_EXPERTS):
            parts.append("experts streamed")
        if self.layout.offload_optimizer:
            parts.append("optimizer on the host")

        if self.batching.rows:
            parts.append(f"micro-batches of up to {counted(self.batching.rows, 'row')}")
        else:
            parts.append(f"micro-batches of up to {self.batching.tokens:,} tokens")
        parts += [option.description for option in IN_SUMMARY if self.uses(option)]
        if self.activations.plain_blocks:
            parts.append(f"{counted(self.activations.plain_blocks, 'block')} with no checkpoint")
        if self.activations.keep_attention:
            parts.append("attention's output kept")
        if self.activations.spill:
            parts.append("activations on disk")
        elif self.activations.offload:
            parts.append("activations on the host")
        if self.sampler_rows:
            parts.append(f"up to {counted(self.sampler_rows, 'completion')} drawn at once")
        return ", ".join(parts)
