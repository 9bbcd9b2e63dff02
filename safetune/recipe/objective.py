"""The `objective` section of a recipe. The settings and their defaults are TRL's."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Self

from pydantic import Field, model_validator

from safetune.recipe.section import Section

Kind = Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto", "reward", "classify"]


class RowKind(Enum):
    """What an objective learns from. The data pipeline goes by this, not by the objective."""

    SUPERVISED = auto()  # chats, prompts with their completions, or documents
    PAIRS = auto()  # a prompt with a chosen and a rejected answer
    UNPAIRED = auto()  # a prompt with one answer, which is labelled good or bad
    SCORED_PAIRS = auto()  # two whole texts, of which the chosen one should score higher
    CLASSES = auto()  # a text with its class


@dataclass(frozen=True)
class ObjectiveTraits:
    """What the rest of the package needs to know of an objective, without running it."""

    rows: RowKind
    keys: tuple[str, ...]  # those of the section that have a meaning for it
    adapter_lr: float  # the default of `train.lr` with an adapter
    full_lr: float  # and in full fine-tuning
    has_reference: bool = False  # whether it compares the model with the model at the start
    scores_other_rows: bool = False  # whether each step also scores rows that it makes itself
    takes_images: bool = True


TRAITS: dict[str, ObjectiveTraits] = {
    "sft": ObjectiveTraits(RowKind.SUPERVISED, keys=(), adapter_lr=2e-4, full_lr=2e-4),
    "dpo": ObjectiveTraits(
        RowKind.PAIRS,
        keys=("beta", "label_smoothing", "loss_type", "sft_weight", "disable_dropout"),
        adapter_lr=2e-5,
        full_lr=1e-6,
        has_reference=True,
    ),
    "ipo": ObjectiveTraits(
        RowKind.PAIRS,
        keys=("beta", "sft_weight", "disable_dropout"),
        adapter_lr=2e-5,
        full_lr=1e-6,
        has_reference=True,
    ),
    "simpo": ObjectiveTraits(
        RowKind.PAIRS,
        keys=("beta", "label_smoothing", "simpo_gamma", "sft_weight", "disable_dropout"),
        adapter_lr=2e-5,
        full_lr=1e-6,
    ),
    "orpo": ObjectiveTraits(
        RowKind.PAIRS,
        keys=("beta", "disable_dropout"),
        adapter_lr=5e-5,
        full_lr=1e-6,
        takes_images=False,
    ),
    "kto": ObjectiveTraits(
        RowKind.UNPAIRED,
        keys=("beta", "desirable_weight", "undesirable_weight", "disable_dropout"),
        adapter_lr=2e-5,
        full_lr=1e-6,
        has_reference=True,
        scores_other_rows=True,
        takes_images=False,
    ),
    "reward": ObjectiveTraits(
        RowKind.SCORED_PAIRS,
        keys=("center_rewards_coefficient", "disable_dropout"),
        adapter_lr=2e-4,
        full_lr=1e-5,
    ),
    "classify": ObjectiveTraits(
        RowKind.CLASSES, keys=("labels", "label_smoothing"), adapter_lr=5e-4, full_lr=2e-5
    ),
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
    def traits(self) -> ObjectiveTraits:
        return TRAITS[self.kind]

    @property
    def rows(self) -> RowKind:
        return self.traits.rows

    @property
    def is_supervised(self) -> bool:
        """Whether the loss is a mean over the supervised tokens of single sequences, as in SFT."""
        return self.rows is RowKind.SUPERVISED

    @property
    def has_head(self) -> bool:
        """Whether the model gives scores for a whole row, and not next tokens."""
        return self.rows in (RowKind.SCORED_PAIRS, RowKind.CLASSES)

    @property
    def has_reference(self) -> bool:
        return self.traits.has_reference

    @property
    def sequences(self) -> int:
        """The number of sequences in one row."""
        return 2 if self.rows in (RowKind.PAIRS, RowKind.SCORED_PAIRS) else 1

    @property
    def without_dropout(self) -> bool:
        return self.disable_dropout and "disable_dropout" in self.traits.keys

    @model_validator(mode="after")
    def keys_fit_the_kind(self) -> Self:
        for key, field in type(self).model_fields.items():
            has_meaning = key == "kind" or key in self.traits.keys
            if not has_meaning and getattr(self, key) != field.default:
                raise ValueError(f"{key} has no meaning with kind: {self.kind}")
        distinct_labels = {label.strip().casefold() for label in self.labels}
        if len(self.labels) == 1 or len(distinct_labels) < len(self.labels):
            raise ValueError("labels needs two names or more, which differ in more than case")
        return self


def default_rate(kind: object, method: object) -> float:
    """Return the default of `train.lr`. The two values may not have been checked yet."""
    traits = TRAITS.get(str(kind), TRAITS["sft"])
    return traits.full_lr if method == "none" else traits.adapter_lr
