"""Which of TRL's trainers a file is for, and that trainer's loss."""

import re
from typing import get_args

from safetune.recipe.convert.distillation import convert_trl_distillation, is_trl_distillation
from safetune.recipe.convert.grpo import convert_grpo
from safetune.recipe.convert.source_file import NOT_AN_OBJECTIVE, SourceFile
from safetune.recipe.objective import GrpoLoss

# A file does not say which trainer it is for. The first of these keys that it has shows that.
TRAINER_BY_KEY = {
    "reward_funcs": "grpo",
    "num_generations": "grpo",
    "reward_model_name_or_path": "grpo",
    "desirable_weight": "kto",
    "undesirable_weight": "kto",
    "center_rewards_coefficient": "reward",
    "simpo_gamma": "simpo",
    "gamma_beta_ratio": "simpo",
    "cpo_alpha": "cpo",
}
# The values of `loss_type` that only one trainer has.
TRAINER_BY_LOSS = {
    "simpo": "simpo",
    "kto": "kto",
    "apo_zero_unpaired": "kto",
    "nll": "sft",
    "chunked_nll": "sft",
    "dft": "sft",
}
TRAINER_NAMES = ("sft", "dpo", "kto", "orpo", "simpo", "cpo", "reward", "grpo", "rloo", "ppo")
PREFERENCE_KEYS = ("beta", "label_smoothing", "rpo_alpha")


def convert_objective(file: SourceFile) -> str:
    """Set the recipe's `objective` keys, and return the kind of objective."""
    if is_trl_distillation(file):
        return convert_trl_distillation(file)
    kind = file.overrides.get("objective.kind")
    if kind is None:
        kind = _infer_trainer(file)
        file.remarks.append(
            f"It is read as a file for {kind}. For another trainer, add objective.kind=KIND."
        )

    if kind == "grpo":
        convert_grpo(file)
        return kind
    if kind == "dpo":
        kind = convert_dpo_loss(file, "loss_type", "loss_weights")
        file.carry("objective.sft_weight", "rpo_alpha", float)
    elif kind == "simpo":
        _convert_simpo(file)
    elif kind == "kto":
        file.carry("objective.desirable_weight", "desirable_weight", float)
        file.carry("objective.undesirable_weight", "undesirable_weight", float)
    elif kind == "reward":
        file.carry("objective.center_rewards_coefficient", "center_rewards_coefficient", float)
    elif kind not in ("sft", "ipo", "orpo", "classify"):
        file.refuse(f"the trainer for {kind}", NOT_AN_OBJECTIVE)
        its_keys = "|".join(["beta", "loss_type", *TRAINER_BY_KEY])
        file.pass_over(its_keys, "they belong to that objective")
        return "sft"

    loss = ",".join(file.take_list("loss_type"))
    if loss not in ("", kind, "nll", "chunked_nll"):
        file.refuse(f"loss_type: {loss}", NOT_AN_OBJECTIVE)
    if kind != "sft":
        file.recipe["objective.kind"] = kind
        file.carry("objective.disable_dropout", "disable_dropout", bool)
    if kind not in ("sft", "reward"):
        file.carry("objective.beta", "beta", float)
    _convert_label_smoothing(file, kind)
    return kind


def _infer_trainer(file: SourceFile) -> str:
    """Go by the file's keys, and then by its name or its folder's."""
    loss = file.given.get("loss_type")
    if isinstance(loss, str) and loss in TRAINER_BY_LOSS:
        return TRAINER_BY_LOSS[loss]
    named = _trainers_in_path(file)
    if named[:1] in (["rloo"], ["ppo"]):  # which have GRPO's keys
        return named[0]
    for key, trainer in TRAINER_BY_KEY.items():
        if file.given.get(key) is not None:
            return trainer
    if loss in get_args(GrpoLoss):
        return "grpo"

    if loss:
        # The CPO trainer has losses with the names of DPO's, but uses no reference model.
        return "cpo" if named[:1] == ["cpo"] else "dpo"
    has_preference_key = any(file.given.get(key) is not None for key in PREFERENCE_KEYS)
    if not has_preference_key:
        return named[0] if named else "sft"
    named += re.findall(r"\b(orpo|kto)\b", str(file.given.get("output_dir")).lower())
    for trainer in named:
        if trainer not in ("sft", "reward"):
            return trainer
    return "dpo"


def _trainers_in_path(file: SourceFile) -> list[str]:
    """Return the trainers in a path such as `orpo/full.yaml`, the last in the file's name first."""
    words = re.split(r"[\W_]", file.path.stem.lower())
    folder = file.path.absolute().parent.name.lower()
    return [word for word in [*reversed(words), folder] if word in TRAINER_NAMES]


def convert_dpo_loss(file: SourceFile, losses_key: str, weights_key: str) -> str:
    """Convert the weighted sum of losses that TRL's DPO trainer takes. Returns "dpo" or "ipo"."""
    losses = file.take_list(losses_key, default="sigmoid")
    weights = file.take(weights_key, list[float], [1.0] * len(losses))
    if len(weights) != len(losses):
        file.refuse(weights_key, f"it needs one weight for each of {losses_key}")
    terms = {loss: weight for loss, weight in zip(losses, weights, strict=False) if weight}
    if "sft" in terms:
        file.recipe["objective.sft_weight"] = terms.pop("sft")

    if terms == {"ipo": 1}:
        return "ipo"
    if terms == {"robust": 1}:
        file.recipe["objective.loss_type"] = "robust"
    elif terms != {"sigmoid": 1}:
        file.refuse(
            f"{losses_key}: {', '.join(losses)}",
            "the losses are sigmoid, robust or ipo at a weight of 1, with sft beside it at any "
            "weight",
        )
    return "dpo"


def _convert_simpo(file: SourceFile) -> None:
    gamma_beta_ratio = file.take("gamma_beta_ratio", float)
    if gamma_beta_ratio is None:  # TRL's CPO trainer, with SimPO's loss
        file.carry("objective.simpo_gamma", "simpo_gamma", float)
        file.carry("objective.sft_weight", "cpo_alpha", float, 1.0)
        return
    # The trainer of SimPO's authors, which is built on the alignment handbook.
    file.carry("objective.beta", "beta", float, 2.0)
    file.recipe["objective.simpo_gamma"] = gamma_beta_ratio * file.recipe["objective.beta"]
    file.carry("objective.sft_weight", "sft_weight", float)
    if file.given.get("loss_type") == "sigmoid":
        del file.given["loss_type"]


def _convert_label_smoothing(file: SourceFile, kind: str) -> None:
    smoothing = file.take("label_smoothing", float)
    if not smoothing or kind not in ("dpo", "simpo"):
        return
    if kind == "dpo" and "objective.loss_type" not in file.recipe:
        file.refuse(
            "label_smoothing",
            "older releases of TRL apply it to the sigmoid loss, and newer ones do not",
            settled_by="objective.label_smoothing",
        )
    else:
        file.recipe["objective.label_smoothing"] = smoothing
