"""An estimate of a step's time, from what a rehearsal counts and the hardware's assumed rates."""

from dataclasses import asdict, dataclass, replace

from safetune.cluster.gpus import Rates, Target
from safetune.recipe.schema import Recipe
from safetune.sizing.footprint import Footprint


@dataclass(frozen=True)
class Timing:
    """The estimated seconds of a step, and of the three things that it may wait for."""

    seconds: float
    arithmetic: float
    link: float  # sending to other ranks, and copying to and from the host
    host: float  # Python, which launches the operations
    rates: Rates

    @property
    def parts(self) -> dict[str, float]:
        """The three parts by name."""
        return {"arithmetic": self.arithmetic, "link": self.link, "host": self.host}

    @property
    def bound_by(self) -> str:
        """The name of the part that takes longest."""
        parts = self.parts
        return max(parts, key=lambda name: parts[name])


def estimate_timing(recipe: Recipe, target: Target, footprint: Footprint) -> Timing:
    """Return the time of a step with this footprint on `target`."""
    rates = _rates(recipe, target)
    step = footprint.step
    arithmetic = step.flops / rates.tflops / 1e12
    within_node = (step.bytes_sent - step.bytes_across_nodes) / rates.link_gb_per_s
    across_nodes = step.bytes_across_nodes / rates.network_gb_per_s
    offloading = footprint.copied_bytes / rates.offload_gb_per_s
    link = (within_node + across_nodes + offloading) / 1e9
    host = step.operations / rates.operations_per_s

    if target.gpu:  # it computes while weights are sent and Python runs ahead
        seconds = max(arithmetic, link, host)
    else:  # a CPU does the three in turn
        seconds = arithmetic + link + host
    return Timing(seconds, arithmetic, link, host, rates)


def _rates(recipe: Recipe, target: Target) -> Rates:
    """Return the target's assumed rates, with those that the recipe's `hardware` section gives."""
    assumed = target.rates(recipe.model.dtype)
    given = recipe.hardware.model_dump(include=set(asdict(assumed)), exclude_none=True)
    return replace(assumed, **given)
