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
    ),
    "kto": ObjectiveTraits(
        RowKind.UNPAIRED,
        keys=("beta", "desirable_weight", "undesirable_weight", "disable_dropout"),
        adapter_lr=2e-5,
        full_lr=1e-6,
        has_reference=True,
        scores_other_rows=True,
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
    """The loss that training minimizes, and its settings."""

    kind: Kind = "sft"
    """The [training objective](objectives.md). `sft` is supervised fine-tuning. `dpo`, `ipo`,
    `simpo`, `orpo` and `kto` learn from preferences. `reward` trains a reward model, and `classify`
    a classifier."""
    beta: float = Field(0.1, gt=0)
    """The β of the preference losses, which scales their implicit rewards. In DPO, IPO and KTO, a
    larger value keeps the model closer to the reference. In ORPO it weights the odds-ratio term."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The fraction of the labels that is assumed to be wrong, in DPO, SimPO and classification."""
    loss_type: Literal["sigmoid", "robust"] = "sigmoid"
    """How DPO applies `label_smoothing`. `sigmoid` gives conservative DPO, and `robust` gives
    robust DPO, which removes the bias that flipped labels cause."""
    sft_weight: float = Field(0.0, ge=0)
    """The weight of a supervised term that is added to the DPO, IPO or SimPO loss. The term is the
    mean loss per token of the chosen answers."""
    simpo_gamma: float = Field(0.5, ge=0)
    """The margin γ by which SimPO wants the chosen answer's reward to exceed the rejected one's."""
    desirable_weight: float = Field(1.0, gt=0)
    """The weight in the KTO loss of rows whose label is true."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight in the KTO loss of rows whose label is false."""
    center_rewards_coefficient: float | None = Field(None, ge=0)
    """The weight of a penalty that keeps a reward model's scores centred on 0. The penalty is the
    square of the sum of a pair's two rewards. If unset, there is none."""
    labels: list[str] = []
    """The names of a classifier's labels, in the order of its outputs. If empty, they are found in
    the data. They are then ordered as in the model's own head if it has them, or else sorted."""
    disable_dropout: bool = True
    """Whether dropout is turned off, in both the model and the adapter, for preference objectives
    and reward models."""

    @property
    def traits(self) -> ObjectiveTraits:
        """The entry of `TRAITS` for this objective."""
        return TRAITS[self.kind]

    @property
    def rows(self) -> RowKind:
        """The kind of rows that this objective learns from."""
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
        """Whether the loss compares the model with the model as the run started."""
        return self.traits.has_reference

    @property
    def sequences(self) -> int:
        """The number of sequences in one row."""
        return 2 if self.rows in (RowKind.PAIRS, RowKind.SCORED_PAIRS) else 1

    @property
    def without_dropout(self) -> bool:
        """Whether all dropout is off, which only some objectives allow."""
        return self.disable_dropout and "disable_dropout" in self.traits.keys

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        self.refuse_keys_other_than(self.traits.keys, selector="kind")
        distinct_labels = {label.strip().casefold() for label in self.labels}
        if len(self.labels) == 1 or len(distinct_labels) < len(self.labels):
            raise ValueError("labels needs two names or more, which differ in more than case")
        return self


def rows_of(kind: str) -> RowKind:
    """Return the kind of rows that an `objective.kind` learns from."""
    return TRAITS[kind].rows


def default_rate(kind: object, method: object) -> float:
    """Return the default of `train.lr`. The two values may not have been checked yet."""
    traits = TRAITS.get(str(kind), TRAITS["sft"])
    return traits.full_lr if method == "none" else traits.adapter_lr
