"""The `train` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from safetune.recipe.section import Section

DECAY_KEYS = "decay_ratio", "decay_steps", "decay_shape"
NO_EMBEDDING_TRAINS = (
    "train.embedding_lr: nothing trains in the embedding or the head. Remove it, or list them in "
    "adapter.modules_to_save."
)


class TrainSection(Section):
    """The length of a run, its batch size, its optimizer, and when it saves and evaluates."""

    steps: int | None = Field(None, ge=1)
    """The number of optimizer steps to take. If unset, `epochs` sets the length of the run."""
    epochs: float = Field(1, gt=0)
    """The number of passes over the training data, which may be fractional. Setting it clears a
    `steps` value that was inherited through `extends`."""
    global_batch: int = Field(16, ge=1)
    """The number of rows, pairs or packed sequences in one optimizer step, over all GPUs. It does
    not depend on the hardware, since gradients are accumulated as needed."""
    micro_batch: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """The most rows, pairs or packed sequences that one GPU computes at once, padded to one
    length. `auto` [fills each micro-batch up to a number of tokens](speed.md) instead."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The number of tokens that one GPU computes at once with `micro_batch: auto`. A micro-batch
    always holds at least one row. If unset, it is `data.max_length`, or twice that for
    preference pairs unless `memory.pairs_apart` is on."""
    lr: float = Field(2e-4, ge=0)
    """The peak learning rate. Objectives other than `sft` have
    [their own defaults](objectives.md)."""
    embedding_lr: float | None = Field(None, gt=0)
    """The peak learning rate of whatever trains in the token embedding and the output head. If
    unset, it is `lr`."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate decays after warm-up. `wsd` is warm-up, stable and decay: it stays at
    the peak until the last steps. The schedules are those of transformers."""
    min_lr_ratio: float = Field(0.0, ge=0, lt=1)
    """The floor to which the learning rate decays, as a fraction of its peak."""
    decay_ratio: float = Field(0.1, gt=0, le=1)
    """The length of the decay of `wsd`, as a fraction of all steps."""
    decay_steps: int | None = Field(None, ge=1)
    """The number of steps over which `wsd` decays, used instead of `decay_ratio`."""
    decay_shape: Literal["cosine", "linear", "1-sqrt"] = "cosine"
    """The curve along which `wsd` decays."""
    warmup_steps: int = Field(0, ge=0)
    """The number of steps over which the learning rate rises linearly from 0 to its peak."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The length of the warm-up as a fraction of all steps, used instead of `warmup_steps`."""
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps AdamW's two moments in [8 bits](recipes.md#the-optimizer), as bitsandbytes
    does, which saves 6 bytes for each trained parameter."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay. It applies to every trained tensor, including norms and biases."""
    betas: list[float] = Field([0.9, 0.999], min_length=2, max_length=2)
    """AdamW's decay rates for its first and second moments."""
    eps: float = Field(1e-8, gt=0)
    """The constant that AdamW adds to its denominator."""
    clip: float | None = Field(1.0, ge=0)
    """Gradients are scaled down so that their global norm is at most this. 0 or null turns
    clipping off."""
    router_aux_loss_coef: float = Field(0.0, ge=0)
    """The weight of the [load-balancing loss](experts.md#load-and-balance) of a mixture of
    experts, computed over the global batch. 0 turns it off."""
    tf32: bool = False
    """Whether fp32 matrix multiplications use TF32, which is faster and has a 10-bit mantissa. It
    needs `model.dtype: fp32` and an Ampere or later GPU."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed for the adapter's initial weights, the order of rows, and dropout."""
    save_every: int | None = Field(None, ge=1)
    """The number of steps between checkpoints. If unset, one is saved every 15 minutes. One is
    always saved at the end."""
    keep_checkpoints: int = Field(2, ge=1)
    """The number of checkpoints to keep on disk. Older ones are deleted."""
    eval_every: int | None = Field(None, ge=1)
    """The number of steps between evaluations on `data.eval`. If unset, the run evaluates after
    each epoch and at the end."""
    best_by: str = "eval_loss"
    """The held-out figure that [chooses the best evaluation](judging.md#choosing-the-best): any
    metric of `safetune eval`, such as `exact_match`, or your own `FILE.py:function`."""
    patience: int | None = Field(None, ge=1)
    """Training stops early after this many evaluations in which `best_by` did not improve. Its
    result is then the weights of the best one. If unset, it never stops early."""
    timeout: float = Field(1800, gt=0)
    """The number of seconds without progress after which the job ends and names the rank that
    hangs."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, and set the other to 0")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")
        if self.micro_batch_tokens and self.micro_batch != "auto":
            raise ValueError("micro_batch_tokens needs micro_batch: auto")
        if self.embedding_lr and not self.lr:
            raise ValueError("embedding_lr follows the schedule of lr, which must be above 0")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        changed = [key for key in DECAY_KEYS if getattr(self, key) != _default(key)]
        if changed and self.schedule != "wsd":
            raise ValueError(f"{changed[0]} needs schedule: wsd")
        if self.decay_steps and "decay_ratio" in changed:
            raise ValueError("give decay_steps or decay_ratio, not both")
        if self.min_lr_ratio and self.schedule == "constant":
            raise ValueError("min_lr_ratio has no meaning with schedule: constant")
        return self


def _default(key: str) -> object:
    return TrainSection.model_fields[key].default
