"""The `objective` section of a recipe. The settings and their defaults are TRL's."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from safetune.recipe.rewards import MODEL, check_reward
from safetune.recipe.section import Json, Section

Kind = Literal[
    "sft",
    "dpo",
    "ipo",
    "simpo",
    "orpo",
    "kto",
    "reward",
    "classify",
    "grpo",
    "distill",
    "on_policy_distill",
]
DpoLoss = Literal["sigmoid", "robust"]
GrpoLoss = Literal["dapo", "grpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"]
LOCAL = "local"  # the value of `objective.sampler` that needs no server
URL_STARTS = ("http://", "https://")

# The keys of any objective that learns from the model's own answers, and those only for a server.
SERVER_KEYS = ("sampler_ahead", "sampler_folder", "sampler_max_kl")
SAMPLING_KEYS = (
    "generations",
    "eval_generations",
    "max_new_tokens",
    "temperature",
    "top_p",
    "sampler",
    "sampler_rows",
    *SERVER_KEYS,
)
CORRECTION_KEYS = ("sampler_correction", "sampler_ratio_max", "sampler_ratio_min")
# The keys that only some of GRPO's loss types have.
CLIPPING_KEYS = ("epsilon", "epsilon_high", "delta", "importance_sampling_level")
KEYS_BY_GRPO_LOSS = {
    "dapo": CLIPPING_KEYS,
    "grpo": CLIPPING_KEYS,
    "dr_grpo": CLIPPING_KEYS,
    "luspo": CLIPPING_KEYS,
    "cispo": ("epsilon_high", "importance_sampling_level"),
    "sapo": ("sapo_temperature_pos", "sapo_temperature_neg", "importance_sampling_level"),
    "vespo": ("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"),
}
GRPO_LOSS_KEYS = tuple(dict.fromkeys(chain(*KEYS_BY_GRPO_LOSS.values())))
GRPO_KEYS = (
    *SAMPLING_KEYS,
    *CORRECTION_KEYS,
    *GRPO_LOSS_KEYS,
    "rewards",
    "reward_weights",
    "scale_rewards",
    "multi_objective_aggregation",
    "loss_type",
    "beta",
    "use_bias_correction_kl",
    "num_iterations",
    "mask_truncated_completions",
    "off_policy_mask_threshold",
    "entropy_coef",
    "top_entropy_quantile",
    "disable_dropout",
)
TEACHER_KEYS = ("teacher", "teacher_quantize", "teacher_revision", "teacher_shape")
DIVERGENCE_KEYS = ("divergence", "jsd_beta", "temperature", "label_share", "top_k")


class RowKind(Enum):
    """What an objective learns from. The data pipeline goes by this, not by the objective."""

    SUPERVISED = auto()  # chats, prompts with their completions, or documents
    PAIRS = auto()  # a prompt with a chosen and a rejected answer
    UNPAIRED = auto()  # a prompt with one answer, which is labelled good or bad
    SCORED_PAIRS = auto()  # two whole texts, of which the chosen one should score higher
    CLASSES = auto()  # a text with its class
    PROMPTS = auto()  # a prompt for the model to answer, with any other columns


@dataclass(frozen=True)
class ObjectiveTraits:
    """What the rest of the package needs to know of an objective, without running it."""

    rows: RowKind
    keys: tuple[str, ...]  # those of the section that have a meaning for it
    adapter_lr: float  # the default of `train.lr` with an adapter
    full_lr: float  # and in full fine-tuning
    has_reference: bool = False  # whether it compares the model with the model at the start
    scores_other_rows: bool = False  # whether each step also scores rows that it makes itself
    defaults: Json = field(default_factory=dict)  # its own, for keys that objectives share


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
    "distill": ObjectiveTraits(
        RowKind.SUPERVISED,
        keys=(*TEACHER_KEYS, *DIVERGENCE_KEYS, "disable_dropout"),
        adapter_lr=2e-4,
        full_lr=2e-5,
    ),
    "on_policy_distill": ObjectiveTraits(
        RowKind.PROMPTS,
        keys=(*TEACHER_KEYS, *SAMPLING_KEYS, "sampler_ratio_max", "disable_dropout"),
        adapter_lr=1e-4,
        full_lr=1e-5,
        defaults={"generations": 1},
    ),
    "grpo": ObjectiveTraits(
        RowKind.PROMPTS,
        keys=GRPO_KEYS,
        adapter_lr=2e-5,
        full_lr=1e-6,
        defaults={"beta": 0.0, "loss_type": "dapo"},
    ),
}


class ObjectiveSection(Section):
    """The loss that training minimizes, and its settings."""

    kind: Kind = "sft"
    """The [training objective](objectives.md). `sft` is supervised fine-tuning. `dpo`, `ipo`,
    `simpo`, `orpo` and `kto` learn from preferences. `reward` trains a reward model, and `classify`
    a classifier. `grpo` is [reinforcement learning](grpo.md) from rewards. `distill`
    [learns a teacher's distribution](distillation.md) on supervised rows, and
    `on_policy_distill` does so on the model's own answers."""
    beta: float = Field(0.1, ge=0)
    """The β of the preference losses, which scales their implicit rewards. In DPO, IPO and KTO, a
    larger value keeps the model closer to the reference. In ORPO it weights the odds-ratio term.
    In GRPO it weights the KL divergence from the model as the run started, and defaults to 0."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The fraction of the labels that is assumed to be wrong, in DPO, SimPO and classification."""
    loss_type: Literal[DpoLoss, GrpoLoss] = "sigmoid"
    """How DPO applies `label_smoothing`. `sigmoid` gives conservative DPO, and `robust` gives
    robust DPO, which removes the bias that flipped labels cause. The others are
    [GRPO's loss types](grpo.md#the-loss), of which `dapo` is the default."""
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
    """Whether dropout is turned off, in both the model and the adapter, for preference objectives,
    reward models, GRPO and distillation."""

    # Sampling.
    generations: int = Field(8, ge=1)
    """The number of completions that are drawn for each prompt. GRPO needs two or more. For
    `on_policy_distill` the default is 1."""
    eval_generations: int | None = Field(None, ge=1)
    """The number of completions for each held-out prompt. If unset, it is `generations`."""
    max_new_tokens: int = Field(512, ge=1)
    """The most tokens in a completion. `data.max_length` must hold them and the prompt, and if
    unset is 512 more than this."""
    temperature: float = Field(1.0, gt=0)
    """The temperature at which completions are drawn. The loss takes its log-probabilities at the
    same temperature. In distillation it divides the logits of both models."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Each token is drawn from the fewest likeliest tokens whose probabilities add up to this."""
    sampler: str = LOCAL
    """What draws the completions: `local` for the ranks themselves, or the URL of a vLLM server."""
    sampler_rows: int | None = Field(None, ge=1)
    """The most completions that the local sampler draws at once on a rank. More are faster, and
    each takes its own cache. If unset, [the plan chooses](samplers.md#memory-and-time)."""
    sampler_ahead: bool = False
    """Whether a server draws the next step's completions while this step trains. They then come
    from an adapter that is one update old."""
    sampler_folder: str | None = None
    """A folder for the adapters that a server loads, which it must see at the same path. If unset,
    it is `sampler` in the run's folder."""
    sampler_max_kl: float = Field(0.02, gt=0)
    """The KL divergence between a server and the policy, for a token, above which the run stops. A
    healthy one is under 0.01."""
    sampler_correction: Literal[
        "sequence_mask", "sequence_truncate", "token_mask", "token_truncate", "none"
    ] = "sequence_mask"
    """How GRPO corrects for the differences between a server and the policy. It weights each
    sequence or token by their ratio, and masks or truncates a ratio that is out of bounds."""
    sampler_ratio_max: float = Field(3.0, ge=1)
    """The upper bound for `sampler_correction`."""
    sampler_ratio_min: float = Field(0.0, ge=0, le=1)
    """The lower bound for `sampler_correction`."""

    # Distillation.
    teacher: str | None = None
    """The [teacher](distillation.md#the-teacher) to distil: a Hub id, or the folder of a model, of
    an adapter or of a run. For `on_policy_distill` it may also be the URL of a vLLM server."""
    teacher_quantize: Literal["none", "nf4", "fp4"] = "none"
    """As `model.quantize`, for the teacher. With `none`, a run that was trained on 4 bits keeps
    them."""
    teacher_revision: str | None = None
    """As `model.revision`, for the teacher."""
    teacher_shape: Json | None = None
    """As `model.shape`, for the teacher."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """What `distill` minimizes. `forward_kl` is KL(teacher ‖ student), `reverse_kl` is
    KL(student ‖ teacher), and `jsd` is the generalized Jensen-Shannon divergence."""
    jsd_beta: float = Field(0.5, gt=0, lt=1)
    """The teacher's share in the mixture of `jsd`. It is TRL's `beta`."""
    label_share: float = Field(0.0, ge=0, lt=1)
    """The share of the labels' cross-entropy in the loss of `distill`. The divergence has the
    rest."""
    top_k: int | None = Field(None, ge=1)
    """If set, the divergence is taken over the teacher's k likeliest tokens and one class for all
    the rest, which [stores less](distillation.md#the-store). If unset, it is exact."""

    # GRPO.
    rewards: list[str] = []
    """GRPO's [rewards](grpo.md#rewards). Each is `FILE.py:function`, `exact_match`, `math`, `json`,
    `pattern:REGEX`, or `model:RUN` for a reward model."""
    reward_weights: list[float] = []
    """The weight of each reward in their sum. If empty, each has a weight of 1."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation of rewards an advantage is divided by."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = (
        "sum_then_normalize"
    )
    """Whether several rewards are first added up, or each is first normalized within its group, as
    in GDPO."""
    num_iterations: int = Field(1, ge=1)
    """The number of optimizer steps that are taken on each set of completions."""
    epsilon: float = Field(0.2, gt=0, lt=1)
    """A token's probability ratio is clipped below 1 − ε, and by default above 1 + ε."""
    epsilon_high: float | None = Field(None, gt=0)
    """The ε of the upper clipping bound. If unset, it is `epsilon`. For `cispo` it is the bound
    itself, and 5 if unset."""
    delta: float | None = Field(None, gt=1)
    """A cap on the ratio, which otherwise has none where the advantage is negative."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own probability ratio, or its completion's mean, as in GSPO."""
    use_bias_correction_kl: bool = True
    """Whether GRPO's KL term is multiplied by the probability ratio, which makes its gradient
    unbiased."""
    mask_truncated_completions: bool = False
    """Whether completions that `max_new_tokens` cut off are left out of the loss."""
    off_policy_mask_threshold: float | None = Field(None, ge=0)
    """A completion with a negative advantage is left out once its mean log-probability has fallen
    by more than this since it was drawn. If unset, none is."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of a bonus for the mean entropy of the completions' tokens."""
    top_entropy_quantile: float = Field(1.0, gt=0, le=1)
    """Only this fraction of a step's tokens, those with most entropy, gets a policy gradient."""
    sapo_temperature_pos: float = Field(1.0, gt=0)
    """The temperature of the `sapo` loss for positive advantages."""
    sapo_temperature_neg: float = Field(1.05, gt=0)
    """The temperature of the `sapo` loss for the other advantages."""
    vespo_k_pos: float = Field(2.0, ge=0)
    """The exponent k of the `vespo` loss for advantages of 0 or more."""
    vespo_k_neg: float = Field(3.0, ge=0)
    """The exponent k of the `vespo` loss for negative advantages."""
    vespo_lambda_pos: float = Field(3.0, ge=1e-4)
    """The decay λ of the `vespo` loss for advantages of 0 or more."""
    vespo_lambda_neg: float = Field(2.0, ge=1e-4)
    """The decay λ of the `vespo` loss for negative advantages."""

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
    def samples_answers(self) -> bool:
        """Whether the model learns from its own answers to the rows."""
        return self.rows is RowKind.PROMPTS

    @property
    def has_server(self) -> bool:
        """Whether a server draws those answers."""
        return self.sampler != LOCAL

    @property
    def has_kl_term(self) -> bool:
        """Whether each step has its new completions scored by the model as the run started."""
        return self.kind == "grpo" and self.beta > 0

    @property
    def loads_teacher(self) -> bool:
        """Whether there is a teacher, and it is no server."""
        return self.teacher is not None and not self.teacher.startswith(URL_STARTS)

    @property
    def needs_teacher_head(self) -> bool:
        """Whether the teacher's head is loaded beside the student, without the teacher's blocks."""
        return self.kind == "distill" and not self.top_k

    @property
    def reward_model(self) -> str | None:
        """The run that `model:RUN` names among the rewards, if one does."""
        for entry in self.rewards:
            if entry.startswith(MODEL):
                return entry.removeprefix(MODEL)
        return None

    @property
    def answer_room(self) -> int:
        """The tokens that sampling may add to a row."""
        return self.max_new_tokens if self.samples_answers else 0

    @property
    def sequences(self) -> int:
        """The number of sequences in one row."""
        return 2 if self.rows in (RowKind.PAIRS, RowKind.SCORED_PAIRS) else 1

    @property
    def without_dropout(self) -> bool:
        """Whether all dropout is off, which only some objectives allow."""
        return self.disable_dropout and "disable_dropout" in self.traits.keys

    @model_validator(mode="before")
    @classmethod
    def _fill_in_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return traits_of(values.get("kind")).defaults | values

    @field_validator("rewards")
    @classmethod
    def _check_rewards(cls, rewards: list[str]) -> list[str]:
        for entry in rewards:
            check_reward(entry)
        if sum(entry.startswith(MODEL) for entry in rewards) > 1:
            raise ValueError("only one of them can be a reward model")
        return rewards

    @field_validator("sampler")
    @classmethod
    def _check_sampler(cls, sampler: str) -> str:
        address = urlsplit(sampler)
        is_url = address.scheme in ("http", "https") and address.hostname and address.port != 0
        if sampler != LOCAL and not is_url:
            raise ValueError(f"write {LOCAL}, or a server's URL such as http://localhost:8000")
        return sampler

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        self.refuse_keys_other_than(self.traits.keys, selector="kind")
        if self.beta == 0 and "beta" not in self.traits.defaults:
            raise ValueError(f"beta must be greater than 0 with kind: {self.kind}")
        loss_types = get_args(GrpoLoss if self.kind == "grpo" else DpoLoss)
        if self.loss_type not in loss_types:
            raise ValueError(f"with kind: {self.kind}, loss_type is one of {', '.join(loss_types)}")
        distinct_labels = {label.strip().casefold() for label in self.labels}
        if len(self.labels) == 1 or len(distinct_labels) < len(self.labels):
            raise ValueError("labels needs two names or more, which differ in more than case")
        return self

    @model_validator(mode="after")
    def _check_sampler_keys(self) -> Self:
        if not self.has_server:
            self._refuse_keys(SERVER_KEYS, selector="sampler")
            return self
        self._refuse_keys(["sampler_rows"], selector="sampler")
        if self.top_p < 1:
            raise ValueError(
                "with top_p, a server's log-probabilities cannot be checked against the policy's. "
                "Set top_p to 1, or sampler to local"
            )
        return self

    @model_validator(mode="after")
    def _check_grpo(self) -> Self:
        if self.kind != "grpo":
            return self
        if not self.rewards:
            raise ValueError("grpo needs rewards, such as [mine.py:score] or [exact_match]")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise ValueError("reward_weights needs one number for each of the rewards")
        if self.generations < 2:
            raise ValueError(
                "grpo compares a prompt's completions, so generations must be 2 or more"
            )

        idle_keys = set(GRPO_LOSS_KEYS) - set(KEYS_BY_GRPO_LOSS[self.loss_type])
        self._refuse_keys(idle_keys, selector="loss_type")
        if not self.has_server:
            self._refuse_keys(CORRECTION_KEYS, selector="sampler")
        if self.multi_objective_aggregation == "normalize_then_sum":
            self._refuse_keys(["scale_rewards"], selector="multi_objective_aggregation")
        return self

    @model_validator(mode="after")
    def _check_distillation(self) -> Self:
        if "teacher" not in self.traits.keys:
            return self
        if not self.teacher:
            raise ValueError(f"{self.kind} needs a teacher: a model, or a run's folder")
        if not (self.loads_teacher or self.samples_answers):
            raise ValueError(
                "a server gives only the probabilities of chosen tokens, so it can be the teacher "
                "only with kind: on_policy_distill"
            )
        if self.divergence != "jsd":
            self._refuse_keys(["jsd_beta"], selector="divergence")
        if not self.has_server:
            self._refuse_keys(["sampler_ratio_max"], selector="sampler")
        if self.top_p < 1:
            raise ValueError("top_p would bias the estimate of the KL divergence. Set it to 1")
        if not self.loads_teacher:  # a server scores its own model, and only at temperature 1
            self._refuse_keys([*TEACHER_KEYS[1:], "temperature"], selector="teacher")
        return self

    def _refuse_keys(self, keys: Collection[str], selector: str) -> None:
        self.refuse_keys_other_than(type(self).model_fields.keys() - set(keys), selector)


def without_server() -> Json:
    """Return the changes to a recipe by which its own ranks draw its completions."""
    keys = ("sampler", *SERVER_KEYS, *CORRECTION_KEYS)
    return {f"objective.{key}": ObjectiveSection.model_fields[key].default for key in keys}


def traits_of(kind: object) -> ObjectiveTraits:
    """Return the traits for a value of `objective.kind` that may not have been checked yet."""
    return TRAITS.get(str(kind), TRAITS["sft"])


def rows_of(kind: str) -> RowKind:
    """Return the kind of rows that an `objective.kind` learns from."""
    return TRAITS[kind].rows


def default_rate(kind: object, method: object) -> float:
    """Return the default of `train.lr`. The two values may not have been checked yet."""
    traits = traits_of(kind)
    return traits.full_lr if method == "none" else traits.adapter_lr
