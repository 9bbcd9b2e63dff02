"""LoRA and quantization, which all the tools hand on to PEFT and bitsandbytes."""

import re
from dataclasses import dataclass

from safetune.recipe.convert.base_model import BaseModel
from safetune.recipe.convert.source_file import SourceFile, listed

MLP_LAYERS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
LORA_KEYS = r"(lora|peft|pissa|loraplus)_.*|use_dora|use_rslora|additional_target"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: list[str] | str | None  # names, a regular expression, or None for all linear layers


def convert_lora(file: SourceFile, model: BaseModel, lora: Lora) -> None:
    file.recipe |= {
        "adapter.r": lora.rank,
        "adapter.alpha": lora.alpha,
        "adapter.dropout": float(lora.dropout),
    }
    if isinstance(lora.targets, str):
        file.recipe["adapter.target_pattern"] = lora.targets
    elif lora.targets is None:
        file.recipe["adapter.targets"] = "all-linear"
    else:
        file.recipe["adapter.targets"] = lora.targets
    if file.take("peft_use_dora use_dora", bool):
        file.recipe["adapter.method"] = "dora"
    file.carry("adapter.rslora", "peft_use_rslora use_rslora", bool)
    file.carry("adapter.lr_ratio", "loraplus_lr_ratio", float)
    saved = file.take("lora_modules_to_save additional_target", str | list[str])
    if saved:
        file.recipe["adapter.modules_to_save"] = listed(saved)
    _experts(file, model, lora)


def _experts(file: SourceFile, model: BaseModel, lora: Lora) -> None:
    parameters = listed(file.take("lora_target_parameters", str | list[str], []))
    if parameters:
        projections = {name.rpartition("experts.")[2] for name in parameters}
        if (
            len(parameters) != 2
            or "down_proj" not in projections
            or any("experts." not in name for name in parameters)
        ):
            why = "routed experts get LoRA on both their projections, in every layer, and other parameters get none"
            file.refuse("lora_target_parameters", why, "adapter.expert_r")
        adapt_experts(file, lora)
    elif model.peft_adapts_experts and lora.targets is None and model.has_shared_experts:
        adapt_experts(
            file, lora
        )  # the shared expert's layers are found, and the routed ones have the same names
    elif (
        model.peft_adapts_experts
        and isinstance(lora.targets, list)
        and MLP_LAYERS & set(lora.targets)
    ):
        adapt_experts(file, lora)
        if not model.has_shared_experts:
            file.recipe["adapter.targets"] = [
                name for name in lora.targets if name not in MLP_LAYERS
            ]


def adapt_experts(file: SourceFile, lora: Lora) -> None:
    file.recipe["adapter.expert_r"] = lora.rank
    if lora.dropout:
        why = "its targets take in the routed experts, and an adapter on those can have no dropout"
        file.refuse("lora_dropout", why, "adapter.dropout")


def default_targets(file: SourceFile) -> list[str]:
    file.remarks.append(
        "No targets were named, so they are those that PEFT takes in most families."
    )
    return ["q_proj", "v_proj"]


def reach_the_tower(file: SourceFile) -> None:
    """PEFT's targets, and full fine-tuning, take in the vision tower unless they are told not to."""
    pattern = file.recipe.get("adapter.target_pattern", "")
    if "vis" in pattern or not re.search("language_model|text_model", pattern):
        file.recipe["adapter.train_tower"] = True


def without_adapter(file: SourceFile) -> None:
    file.recipe["adapter.method"] = "none"
    file.pass_over(LORA_KEYS, "the file trains the whole model")


def four_bits(
    file: SourceFile, model: BaseModel, kind: str, double: bool, experts: bool = False
) -> None:
    file.recipe |= {"model.quantize": kind, "model.double_quant": double}
    if model.is_mixture or experts:
        file.recipe["model.quantize_experts"] = experts


def eight_bits(file: SourceFile, key: str) -> None:
    file.remarks.append(
        f"{key}: the same weights are held in 16 bits here. model.quantize: nf4 holds them in 4."
    )
