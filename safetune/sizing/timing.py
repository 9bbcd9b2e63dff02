"""An estimate of a step's time, from what a rehearsal counts and the rates assumed for the hardware."""

from dataclasses import asdict, dataclass, replace

from safetune.cluster.cards import Rates, Target
from safetune.recipe.schema import Recipe
from safetune.sizing.footprint import Footprint


@dataclass(frozen=True)
class Timing:
    parts: dict[str, float]  # seconds of a step: arithmetic, link and host
    seconds: float
    rates: Rates

    @property
    def bound_by(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


def timing(recipe: Recipe, target: Target, footprint: Footprint) -> Timing:
    """A GPU computes while weights travel and Python runs ahead, so the slowest counts. A CPU does them in turn."""
    given = recipe.hardware.model_dump(
        include=set(asdict(rates := target.rates(recipe.model.dtype))), exclude_none=True
    )
    rates, of = replace(rates, **given), footprint.figures
    travel = (of["bytes"] - of["across nodes"]) / rates.link_gb_per_s + of[
        "across nodes"
    ] / rates.network_gb_per_s
    parts = {
        "arithmetic": of["flops"] / rates.tflops / 1e12,
        "link": (travel + of["copied"] / rates.offload_gb_per_s) / 1e9,
        "host": of["operations"] / rates.operations_per_s,
    }
    return Timing(parts, (max if target.gpu else sum)(parts.values()), rates)
