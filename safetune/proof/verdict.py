"""What the start-up proof found."""

from dataclasses import asdict, dataclass, field, replace

from safetune.execution.optimizations import Optimization
from safetune.recipe.schema import Json


@dataclass(frozen=True)
class Verdict:
    """The optimizations that a model must do without, and what to tell the user about them."""

    dropped: frozenset[Optimization] = frozenset()
    notes: list[str] = field(default_factory=list)
    checked: bool = True  # False if no thin copy of the model could be built
    quadratic: bool = False  # whether some tensor still grows with the square of a row's length
    # Whether the model has the parts that two of the optimizations are for.
    has_experts: bool = field(default=True, compare=False)
    has_towers: bool = field(default=True, compare=False)

    def allows(self, optimization: Optimization) -> bool:
        return optimization not in self.dropped

    def to_json(self) -> Json:
        return asdict(self) | {"dropped": sorted(self.dropped)}

    @classmethod
    def from_json(cls, values: Json) -> "Verdict":
        verdict = cls(**values)
        return replace(verdict, dropped=frozenset(map(Optimization, values["dropped"])))
