"""The keys of TRL's command line and of the alignment handbook, and their defaults where a file leaves one out."""

import re

from pydantic import PositiveInt

from safetune.recipe.convert import adapter, trainer
from safetune.recipe.convert.base_model import BaseModel
from safetune.recipe.convert.source_file import SourceFile, listed
from safetune.recipe.convert.trl_data import convert_sources

# A file does not say which trainer it is for. These keys do, in this order.
TELLING_KEYS = {
    "reward_funcs": "reinforcement learning",
    "num_generations": "reinforcement learning",
    "reward_model_name_or_path": "reinforcement learning",
    "desirable_weight": "kto",
    "undesirable_weight": "kto",
    "center_rewards_coefficient": "reward",
    "simpo_gamma": "simpo",
    "gamma_beta_ratio": "simpo",
    "cpo_alpha": "cpo",
}
TELLING_LOSSES = {
    "simpo": "simpo",
    "kto": "kto",
    "apo_zero_unpaired": "kto",
    "nll": "sft",
    "chunked_nll": "sft",
}
TELLING_LOSSES |= {"dft": "sft"}
TRAINERS = "sft", "dpo", "kto", "orpo", "simpo", "cpo", "reward", "grpo", "rloo", "ppo"
RATES = {"sft": 2e-5, "reward": 1e-4}
BALANCING = 0.001
UNLIMITED_LENGTH = 4096  # where the model's own limit is not known


def from_trl(file: SourceFile, model: BaseModel) -> None:
    file.carry("model.trust_remote_code", "trust_remote_code", bool)
    revision = file.take("model_revision", str, "main")
    if revision != "main":
        file.recipe["model.revision"] = revision
    if "/" in str(file.given.get("hub_model_id")) and file.take("push_to_hub", bool):
        file.carry("push_to_hub", "hub_model_id", str)
    kind = _objective(file)
    _adapter(file, model)
    _balancing(file, model, kind)
    convert_sources(file)
    _rows(file, model, kind)
    processes = file.take("num_processes", PositiveInt)
    file.num_gpus = file.num_gpus or processes
    trainer.convert_trainers_batch(file)
    trainer.convert_training(
        file, trainer.Defaults(rate=RATES.get(kind, 1e-6), epochs=3, schedule="linear")
    )
    file.carry("memory.offload_activations", "activation_offloading", bool)


def _trainer(file: SourceFile) -> str:
    """From the keys, or else from the name of the file or its folder, such as `dpo_config.yaml` or `orpo/full.yaml`."""
    loss = file.given.get("loss_type")
    if isinstance(loss, str) and loss in TELLING_LOSSES:
        return TELLING_LOSSES[loss]
    for key, name in TELLING_KEYS.items():
        if file.given.get(key) is not None:
            return name
    if loss:
        return "dpo"
    words = [
        *reversed(re.split(r"[\W_]", file.path.stem.lower())),
        file.path.absolute().parent.name.lower(),
    ]
    named = [word for word in words if word in TRAINERS]
    if any(file.given.get(key) is not None for key in ("beta", "label_smoothing", "rpo_alpha")):
        named += re.findall(r"\b(orpo|kto)\b", str(file.given.get("output_dir")).lower())
        return next((name for name in named if name not in ("sft", "reward")), "dpo")
    return next(iter(named), "sft")


def _objective(file: SourceFile) -> str:
    kind = file.overrides.get("objective.kind")
    if kind is None:
        kind = _trainer(file)
        file.remarks.append(
            f"It is read as a file for {kind}. For another trainer, add objective.kind=KIND."
        )

    if kind == "dpo":
        kind = convert_dpo_loss(file, "loss_type", "loss_weights")
        file.carry("objective.sft_weight", "rpo_alpha", float)
    elif kind == "simpo":
        _simpo(file)
    elif kind == "kto":
        file.carry("objective.desirable_weight", "desirable_weight", float)
        file.carry("objective.undesirable_weight", "undesirable_weight", float)
    elif kind == "reward":
        file.carry("objective.center_rewards_coefficient", "center_rewards_coefficient", float)
    elif kind not in ("sft", "ipo", "orpo", "classify"):
        file.refuse(f"the trainer for {kind}", "it is not among safetune's objectives")
        file.pass_over(
            "|".join(["beta", "loss_type", *TELLING_KEYS]), "they belong to that objective"
        )
        return "sft"

    loss = ",".join(listed(file.take("loss_type", str | list[str], [])))
    if loss not in ("", kind, "nll", "chunked_nll"):
        file.refuse(f"loss_type: {loss}", "it is not among safetune's objectives")
    if kind != "sft":
        file.recipe["objective.kind"] = kind
        file.carry("objective.disable_dropout", "disable_dropout", bool)
    if kind not in ("sft", "reward"):
        file.carry("objective.beta", "beta", float)
    _label_smoothing(file, kind)
    return kind


def convert_dpo_loss(file: SourceFile, losses_key: str, weights_key: str) -> str:
    """TRL's DPO trainer takes a weighted sum of losses. Returns the kind of objective."""
    losses = listed(file.take(losses_key, str | list[str], "sigmoid"))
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
        why = "the losses are sigmoid, robust or ipo at a weight of 1, with sft beside it at any weight"
        file.refuse(f"{losses_key}: {', '.join(losses)}", why)
    return "dpo"


def _simpo(file: SourceFile) -> None:
    ratio = file.take("gamma_beta_ratio", float)
    if ratio is None:
        file.carry("objective.simpo_gamma", "simpo_gamma", float)
        file.carry("objective.sft_weight", "cpo_alpha", float, 1.0)
        return
    # The trainer of SimPO's authors, which is built on the handbook.
    file.carry("objective.beta", "beta", float, 2.0)
    file.recipe["objective.simpo_gamma"] = ratio * file.recipe["objective.beta"]
    file.carry("objective.sft_weight", "sft_weight", float)
    if file.given.get("loss_type") == "sigmoid":
        del file.given["loss_type"]


def _label_smoothing(file: SourceFile, kind: str) -> None:
    smoothing = file.take("label_smoothing", float)
    if not smoothing or kind not in ("dpo", "simpo"):
        return
    if kind == "dpo" and "objective.loss_type" not in file.recipe:
        why = "older releases of TRL apply it to the sigmoid loss, and newer ones do not"
        file.refuse("label_smoothing", why, "objective.label_smoothing")
    else:
        file.recipe["objective.label_smoothing"] = smoothing


def _adapter(file: SourceFile, model: BaseModel) -> None:
    kind = file.take("bnb_4bit_quant_type", str, "nf4")
    double = file.take("use_bnb_nested_quant", bool, False)
    if file.take("load_in_4bit", bool):
        adapter.four_bits(file, model, kind, double)
    if file.take("load_in_8bit", bool):
        adapter.eight_bits(file, "load_in_8bit")
    if file.take("use_peft", bool):
        _lora(file, model)
    else:
        adapter.without_adapter(file)
    if model.sees_images:
        adapter.reach_the_tower(file)


def _lora(file: SourceFile, model: BaseModel) -> None:
    names = listed(file.take("lora_target_modules", str | list[str], []))
    targets: list[str] | str | None = names
    if names == ["all-linear"]:
        targets = None
    elif len(names) == 1 and re.search(
        r"[*(\[|]", names[0]
    ):  # TRL gives PEFT a lone name as a pattern
        targets = names[0]
    elif not names and not file.given.get("lora_target_parameters"):
        targets = adapter.default_targets(file)
    rank = file.take("lora_r", PositiveInt, 16)
    lora = adapter.Lora(
        rank, file.take("lora_alpha", float, 32), file.take("lora_dropout", float, 0.05), targets
    )
    adapter.convert_lora(file, model, lora)
    if (
        targets is None and model.peft_adapts_experts
    ):  # PEFT's all-linear takes in the routed experts
        adapter.adapt_experts(file, lora)


def _balancing(file: SourceFile, model: BaseModel, kind: str) -> None:
    """TRL balances any mixture's routers by default."""
    weight = file.take("router_aux_loss_coef", float)
    if weight is None and model.is_mixture and kind in ("sft", "dpo", "ipo", "kto"):
        weight = BALANCING
    is_dense = bool(model.config) and not model.is_mixture
    if weight and not is_dense:
        file.recipe["train.router_aux_loss_coef"] = weight


def _rows(file: SourceFile, model: BaseModel, kind: str) -> None:
    if file.is_null("max_length"):
        file.take("max_length", int)
        file.recipe["data.max_length"] = model.text_config.get(
            "max_position_embeddings", UNLIMITED_LENGTH
        )
        file.remarks.append(
            "max_length is null, but memory is planned for a length. Set that of your longest row."
        )
    else:
        file.carry("data.max_length", "max_length max_seq_length", int, 1024)
        keep_answers_whole(file)
    file.pass_over(
        "max_(prompt|completion)_length|packing_strategy", "rows are never cut or wrapped"
    )
    file.pass_over("eos_token", "the token that closes a turn is found in the chat template")
    if file.take("packing", bool):
        file.recipe["data.packing"] = True

    sampling = "random"
    if kind == "kto":
        sampling = "sequential"
    if file.take("train_sampling_strategy", str, sampling) == "sequential":
        file.recipe["data.shuffle"] = False

    options = file.take("dataset_kwargs", dict, {})
    for key in options.keys() - {"add_special_tokens", "append_concat_token"}:
        file.given[f"dataset_kwargs.{key}"] = options[key]
    if options:
        file.needless["a row has one start token, and ends as its template does"].append(
            "dataset_kwargs"
        )

    file.carry("data.template", "chat_template", str)
    if str(file.given.get("chat_template_path")).endswith((".jinja", ".j2")):
        file.carry("data.template", "chat_template_path", str)
    if kind == "sft":
        _supervision(file)


def _supervision(file: SourceFile) -> None:
    answers_only = file.take("assistant_only_loss", bool)
    completions_only = file.take("completion_only_loss", bool)
    if answers_only:
        return
    if completions_only is False:
        file.recipe["data.supervise"] = "all"
    else:
        file.recipe["data.supervise"] = "chats"


def keep_answers_whole(file: SourceFile) -> None:
    file.remarks.append(
        f"{file.tool} cuts a long row, whose answer then never ends. Here no answer is cut."
    )
