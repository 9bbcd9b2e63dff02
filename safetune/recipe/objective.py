"""The `objective` section of a recipe. The settings and their defaults are TRL's."""

from typing import Literal, Self

from pydantic import Field, model_validator

from safetune.recipe.section import Section

Kind = Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto", "reward", "classify"]
KIND_KEYS = {
    "sft": "",
    "dpo": "beta label_smoothing loss_type sft_weight disable_dropout",
    "ipo": "beta sft_weight disable_dropout",
    "simpo": "beta label_smoothing simpo_gamma sft_weight disable_dropout",
    "orpo": "beta disable_dropout",
    "kto": "beta desirable_weight undesirable_weight disable_dropout",
    "reward": "center_rewards_coefficient disable_dropout",
    "classify": "labels label_smoothing",
}
# With an adapter, and in full fine-tuning.
RATES = dict.fromkeys(["dpo", "ipo", "simpo", "kto"], (2e-5, 1e-6))
RATES |= {
    "sft": (2e-4, 2e-4),
    "orpo": (5e-5, 1e-6),
    "reward": (2e-4, 1e-5),
    "classify": (5e-4, 2e-5),
}


class ObjectiveSection(Section):
    kind: Kind = "sft"
    """[What is learnt](objectives.md): answers, preferences, a reward model or a classifier."""
    beta: float = Field(0.1, gt=0)
    """Scales the rewards. In DPO, IPO and KTO, a larger one keeps the model nearer to its start."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """For DPO, SimPO and a classifier: the share of the labels that is taken to be wrong."""
    loss_type: Literal["sigmoid", "robust"] = "sigmoid"
    """How DPO smooths: `sigmoid` is conservative DPO, and `robust` removes the bias of flipped labels."""
    sft_weight: float = Field(0.0, ge=0)
    """Adds this many times the chosen answers' mean token loss to DPO, IPO or SimPO."""
    simpo_gamma: float = Field(0.5, ge=0)
    """The margin that SimPO aims for."""
    desirable_weight: float = Field(1.0, gt=0)
    """KTO's weight for rows whose label is true."""
    undesirable_weight: float = Field(1.0, gt=0)
    """KTO's weight for rows whose label is false."""
    center_rewards_coefficient: float | None = Field(None, ge=0)
    """Adds this many times the square of the sum of a pair's rewards, which centres a reward model on 0."""
    labels: list[str] = []
    """A classifier's labels, in the order of its outputs. By default the data's: as its head has them, or sorted."""
    disable_dropout: bool = True
    """Preferences and reward models are learnt with no dropout, in the model or the adapter."""

    @property
    def has_head(self) -> bool:
        """Whether the model gives scores for a whole row, and not next tokens."""
        return self.kind in ("reward", "classify")

    @property
    def has_reference(self) -> bool:
        return self.kind in ("dpo", "ipo", "kto")

    @property
    def sequences(self) -> int:
        """In one row."""
        return 1 if self.kind in ("sft", "kto", "classify") else 2

    @property
    def without_dropout(self) -> bool:
        return self.disable_dropout and "disable_dropout" in KIND_KEYS[self.kind]

    @model_validator(mode="after")
    def keys_fit_the_kind(self) -> Self:
        for key, field in type(self).model_fields.items():
            if (
                key not in ("kind", *KIND_KEYS[self.kind].split())
                and getattr(self, key) != field.default
            ):
                raise ValueError(f"{key} has no meaning with kind: {self.kind}")
        if len(self.labels) == 1 or len({label.strip().casefold() for label in self.labels}) < len(
            self.labels
        ):
            raise ValueError("labels needs two names or more, which differ in more than case")
        return self


def default_rate(kind: object, method: object) -> float:
    """From values that have not been checked yet."""
    return RATES.get(str(kind), RATES["sft"])[method == "none"]
