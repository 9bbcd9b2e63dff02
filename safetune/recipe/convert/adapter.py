"""LoRA and quantization, which all the tools hand on to PEFT and bitsandbytes."""

import re
from dataclasses import dataclass, field

from safetune.recipe.convert.base_model import (
    MIXTRAL_LAYERS,
    QWEN_LAYERS,
    ModelInfo,
    require_dense_if_unknown,
)
from safetune.recipe.convert.source_file import SourceFile

MLP_LAYERS = MIXTRAL_LAYERS | QWEN_LAYERS
LORA_KEYS = r"(lora|peft|pissa|loraplus)_.*|use_dora|use_rslora|additional_target"
# Where PEFT tries a regular expression, to see whether it means the routed experts.
EXPERT_PATHS = (
    "model.layers.1.mlp.experts",
    "model.layers.1.mlp.shared_expert",
    "model.layers.1.mlp.shared_experts",
    "model.language_model.layers.1.mlp.experts",
    "model.language_model.layers.1.mlp.shared_experts",
)


@dataclass(frozen=True)
class Targets:
    """The layers that a file gives an adapter, in one of the ways that the tools choose them."""

    names: list[str] = field(default_factory=list)
    pattern: str | None = None
    # PEFT's own `all-linear`, which takes in the routed experts.
    all_linear: bool = False
    # The tool lists the names of the model's linear layers, and adds them to `names`. That takes in
    # the routed experts only where some ordinary layers have the same names.
    listed_linear: bool = False


@dataclass(frozen=True)
class Lora:
    """A file's LoRA settings, with its tool's defaults filled in."""

    rank: int
    alpha: float
    dropout: float
    targets: Targets


def convert_lora(file: SourceFile, model: ModelInfo, lora: Lora) -> None:
    """Set the recipe's `adapter` keys from `lora`, and from the keys that the tools share."""
    file.recipe["adapter.r"] = lora.rank
    file.recipe["adapter.alpha"] = lora.alpha
    file.recipe["adapter.dropout"] = float(lora.dropout)
    targets = lora.targets
    if targets.pattern is not None:
        file.recipe["adapter.target_pattern"] = targets.pattern
    elif targets.all_linear or targets.listed_linear:
        file.recipe["adapter.targets"] = "all-linear"
    else:
        file.recipe["adapter.targets"] = targets.names

    if file.take("peft_use_dora use_dora", bool):
        file.recipe["adapter.method"] = "dora"
    file.carry("adapter.rslora", "peft_use_rslora use_rslora", bool)
    file.carry("adapter.lr_ratio", "loraplus_lr_ratio", float)
    modules_to_save = file.take_list("lora_modules_to_save additional_target")
    if any(modules_to_save):
        file.recipe["adapter.modules_to_save"] = modules_to_save

    parameters = file.take_list("lora_target_parameters")
    if parameters:
        _convert_target_parameters(file, parameters, lora)
    else:
        _convert_implied_experts(file, model, lora)


def _convert_target_parameters(file: SourceFile, parameters: list[str], lora: Lora) -> None:
    """Convert PEFT's `target_parameters`, with which a file names the stacked experts itself."""
    projections = {name.rpartition("experts.")[2] for name in parameters}
    all_are_experts = all("experts." in name for name in parameters)
    if len(parameters) != 2 or "down_proj" not in projections or not all_are_experts:
        file.refuse(
            "lora_target_parameters",
            "routed experts get LoRA on both their projections, in every layer, and other "
            "parameters get none",
            settled_by="adapter.expert_r",
        )
    _adapt_experts(file, lora)


def _convert_implied_experts(file: SourceFile, model: ModelInfo, lora: Lora) -> None:
    """Adapt the routed experts if PEFT would take the file's targets to mean them."""
    targets = lora.targets
    named_layers = _mlp_layers_named_by(targets)
    if not named_layers and not targets.listed_linear:
        return
    require_dense_if_unknown(file, model, settled_by="adapter.expert_r")
    mixture = model.mixture
    if mixture is None or not mixture.expert_layers:
        return

    expert_layers = named_layers & mixture.expert_layers
    if targets.listed_linear and mixture.has_dense_mlps:
        expert_layers = mixture.expert_layers
    if expert_layers:
        _adapt_experts(file, lora)
    if expert_layers and expert_layers != mixture.expert_layers:
        file.refuse(
            f"the targets {', '.join(sorted(expert_layers))}",
            "they take in the routed experts, which get LoRA on all their projections or on none",
            settled_by="adapter.expert_r",
        )
    if targets.names and not targets.listed_linear and not mixture.has_dense_mlps:
        # No linear layer has these names, and safetune refuses a target that matches none.
        file.recipe["adapter.targets"] = [name for name in targets.names if name not in MLP_LAYERS]


def _mlp_layers_named_by(targets: Targets) -> frozenset[str]:
    if targets.all_linear:
        return MLP_LAYERS
    if targets.pattern is None:
        return MLP_LAYERS.intersection(targets.names)
    try:
        pattern = re.compile(targets.pattern)
    except re.error:
        return frozenset()  # the schema will refuse it
    matched = set()
    for name in MLP_LAYERS:
        if any(pattern.fullmatch(f"{path}.{name}") for path in EXPERT_PATHS):
            matched.add(name)
    return frozenset(matched)


def _adapt_experts(file: SourceFile, lora: Lora) -> None:
    file.recipe["adapter.expert_r"] = lora.rank
    if lora.dropout:
        file.refuse(
            "lora_dropout",
            "its targets take in the routed experts, and an adapter on those can have no dropout",
            settled_by="adapter.dropout",
        )


def named_or_default_targets(file: SourceFile, names: list[str]) -> Targets:
    """Return the named targets, or PEFT's default ones if the file names no module or parameter."""
    if names or file.given.get("lora_target_parameters"):
        return Targets(names)
    file.remarks.append(
        "No targets were named, so they are those that PEFT takes in most families."
    )
    return Targets(["q_proj", "v_proj"])


def train_tower_unless_excluded(file: SourceFile) -> None:
    """Train the vision tower, as PEFT and full fine-tuning do unless a pattern leaves it out."""
    pattern = file.recipe.get("adapter.target_pattern", "")
    names_language_model = re.search("language_model|text_model", pattern)
    if "vis" in pattern or not names_language_model:
        file.recipe["adapter.train_tower"] = True


def convert_full_fine_tuning(file: SourceFile) -> None:
    """Train all of the model's weights. Any LoRA keys in the file then have no effect."""
    file.recipe["adapter.method"] = "none"
    file.pass_over(LORA_KEYS, "the file trains the whole model")


def convert_4bit(
    file: SourceFile,
    model: ModelInfo,
    *,
    quant_type: str,
    double_quant: bool,
    quantize_experts: bool = False,
) -> None:
    """Convert bitsandbytes' 4-bit settings. By default it leaves routed experts as they are."""
    file.recipe["model.quantize"] = quant_type
    file.recipe["model.double_quant"] = double_quant
    # A dense model ignores this key, so it is also right where the kind of model is unknown.
    if quantize_experts or not model.is_known_to_be_dense:
        file.recipe["model.quantize_experts"] = quantize_experts


def remark_on_8bit(file: SourceFile, key: str) -> None:
    """Tell the user that the weights which `key` holds in 8 bits are not quantized here."""
    file.remarks.append(
        f"{key}: the same weights are held in 16 bits here. model.quantize: nf4 holds them in 4."
    )
