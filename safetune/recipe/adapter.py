"""The `adapter` section of a recipe."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from safetune.recipe.section import Json, Section

PROMPT_METHODS = ("prompt", "prefix", "p_tuning")
TOWER_KEYS = ("train_tower", "train_projector")
_MODULE_KEYS = ("targets", "exclude", "modules_to_save", "init_from")
_LOW_RANK_KEYS = ("r", "alpha", "dropout", "target_pattern", "rslora", "lr_ratio")
_PROMPT_KEYS = ("virtual_tokens", "init_from")
# The keys that each method reads. Setting any other is a mistake.
METHOD_KEYS = {
    "lora": (*_LOW_RANK_KEYS, *_MODULE_KEYS, *TOWER_KEYS, "expert_r", "init"),
    "dora": (*_LOW_RANK_KEYS, *_MODULE_KEYS, *TOWER_KEYS),
    "ia3": _MODULE_KEYS,
    "prompt": _PROMPT_KEYS,
    "prefix": _PROMPT_KEYS,
    "p_tuning": _PROMPT_KEYS,
    "none": TOWER_KEYS,
}
# A digit in a regular expression that is neither part of a name (`fc1`) nor a count (`{2}`).
_BLOCK_NUMBER = re.compile(r"(?<![\w{])\d")


def may_train_embeddings(adapter: Json, new_tokens: list[str]) -> bool:
    """Whether anything may train in the embedding or the head, given the keys of `adapter`.

    Only the model can tell for sure, since each family has its own names for them.
    """
    if new_tokens or adapter.get("method") == "none":
        return True
    if any(adapter.get(key) for key in ("modules_to_save", "init_from", "target_pattern")):
        return True
    targets = adapter.get("targets", "all-linear")
    return targets != "all-linear" and not all(name.endswith("_proj") for name in targets)


class AdapterSection(Section):
    """Which parameters are trained."""

    method: Literal["lora", "dora", "ia3", "prompt", "prefix", "p_tuning", "none"] = "lora"
    """The kind of adapter to train. `none` trains all of the model's weights (full
    fine-tuning)."""
    r: int = Field(16, ge=1)
    """The rank of the LoRA matrices."""
    expert_r: int | None = Field(None, ge=1)
    """The LoRA rank on each routed expert of a mixture of experts. The update has the same scale
    as in the other layers. If unset, the routed experts stay frozen in
    [most families](experts.md#adapters)."""
    alpha: float = Field(32, gt=0)
    """LoRA's scaling factor. The update is multiplied by `alpha / r`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout probability on each adapter's input."""
    targets: Literal["all-linear"] | list[str] = "all-linear"
    """The layers that get an adapter: a list of module names such as `[q_proj, v_proj]`, or
    `all-linear` for every linear layer except the output head. A list may name embeddings. In a
    multimodal model only the language model is adapted, unless `train_tower` is set."""
    target_pattern: str | None = None
    """A regular expression that selects the layers to adapt, used instead of `targets`. It must
    match a layer's whole path."""
    train_tower: bool = False
    """Whether `targets` also apply to the vision tower and its projector. In full fine-tuning,
    this trains their weights too."""
    train_projector: bool = False
    """Whether to train all weights of the projector between the vision tower and the language
    model. They are saved with the adapter."""
    exclude: list[str] = []
    """Modules that get no adapter, together with everything inside them, such as
    `[layers.0, experts]`."""
    modules_to_save: list[str] = []
    """Modules whose weights are all trained and saved with the adapter, such as `[lm_head]`."""
    init_from: str | None = None
    """The folder of a PEFT adapter to continue training. Its own rank, targets and other settings
    are then used. If unset, a new adapter is made."""
    rslora: bool = False
    """Whether to use rank-stabilized LoRA, which multiplies the update by `alpha / sqrt(r)`."""
    init: Literal["default", "pissa"] = "default"
    """How the LoRA matrices are initialized. `default` starts from a zero update, and `pissa` from
    each weight's largest singular vectors."""
    lr_ratio: float = Field(1.0, gt=0)
    """The learning rate of the B matrices as a multiple of `train.lr` (LoRA+)."""
    virtual_tokens: int = Field(20, ge=1)
    """The length in tokens of the learnt prompt or prefix, for the methods `prompt`, `prefix` and
    `p_tuning`."""

    @property
    def positions_taken(self) -> int:
        """How many of the model's positions a learnt prompt or prefix occupies."""
        if self.method in PROMPT_METHODS:
            return self.virtual_tokens
        return 0

    @property
    def names_blocks(self) -> bool:
        """Whether blocks are selected by number, which a model with fewer blocks cannot follow."""
        if self.target_pattern and _BLOCK_NUMBER.search(self.target_pattern):
            return True
        for name in (*self.targets, *self.exclude, *self.modules_to_save):
            if any(part.isdigit() for part in name.split(".")):
                return True
        return False

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        self.refuse_keys_other_than(METHOD_KEYS[self.method], selector="method")
        if self.target_pattern and self.targets != "all-linear":
            raise ValueError("give targets or target_pattern, not both")
        try:
            re.compile(self.target_pattern or "")
        except re.error as error:
            raise ValueError(f"target_pattern is no regular expression ({error})") from None
        if not self.targets and not self.expert_r:
            raise ValueError("targets is empty. List the layers to adapt, or write all-linear")
        if self.expert_r and (self.dropout or self.init != "default"):
            raise ValueError(
                "expert_r needs dropout: 0 and init: default, since PEFT supports nothing else on "
                "routed experts"
            )
        return self
