"""The one record of how a job runs. `resolve/execution.py` makes it, and the rest reads it."""

from dataclasses import asdict, dataclass

from safetune.execution.batching import Batching
from safetune.execution.layout import Layout
from safetune.execution.optimizations import Optimization
from safetune.recipe.schema import Json


@dataclass(frozen=True)
class Activations:
    """What checkpointed blocks do with their activations."""

    plain_blocks: int = 0  # so many of the last blocks keep all of theirs, with no recompute
    offload: bool = False  # whether the blocks' inputs wait for backward in host memory


@dataclass(frozen=True)
class ExecutionPlan:
    """A job's layout, batching and optimizations. None of them changes what the job learns.

    `safetune plan --json` shows it as `execution`, and a run stores it as execution.json.
    """

    layout: Layout
    batching: Batching
    activations: Activations
    # Those in use: the recipe calls for them, the model has the parts, and the proof has passed.
    optimizations: frozenset[Optimization]

    def uses(self, optimization: Optimization) -> bool:
        return optimization in self.optimizations

    def to_json(self) -> Json:
        in_order = [option.value for option in Optimization if self.uses(option)]
        return asdict(self) | {"optimizations": in_order}
