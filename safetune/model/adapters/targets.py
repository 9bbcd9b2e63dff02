"""Which layers get an adapter, in the words of PEFT's config: `target_modules` and `exclude_modules`."""

import re
from collections.abc import Collection, Iterable

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.compat.peft import peft_loses, peft_refuses
from safetune.errors import UserError, did_you_mean
from safetune.modalities import modality_of
from safetune.model.experts.stacks import expert_modules, stack_names
from safetune.model.skeleton import head_of
from safetune.model.towers import frozen_towers, is_within, projectors, towers
from safetune.model.weights.dense import is_plain_linear
from safetune.recipe.schema import AdapterSection, Json

ADAPTABLE = nn.Linear, Conv1D, nn.Embedding
EXPERT_LAYERS = "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"  # as checkpoints name them


def matches(name: str, patterns: Iterable[str]) -> bool:
    """As PEFT matches a list of names: by whole parts, from the end."""
    return any(f".{name}".endswith(f".{pattern}") for pattern in patterns)


def choose_targets(
    adapter: AdapterSection, model: PreTrainedModel, begun_with: Collection[str]
) -> tuple[list[str], str | None]:
    """`begun_with` are the paths of the layers that a stored run has adapters on, which it keeps."""
    modules = dict(model.named_modules())
    check_names(adapter.exclude, modules, nn.Module, "adapter.exclude", model)
    excluded = [name for name in modules if matches(name, adapter.exclude)]
    unreached = [
        tower
        for tower in frozen_towers(model, adapter)
        if not any(is_within(name, [tower]) for name in begun_with)
    ]
    unreached += projectors(model) if adapter.train_projector else []
    reached = {name: module for name, module in modules.items() if not is_within(name, unreached)}
    if adapter.targets == "all-linear":
        wanted = (
            _matching(pattern, reached)
            if (pattern := adapter.target_pattern)
            else _linear_layers(adapter, model, reached, begun_with)
        )
        targets = _short_names(
            [name for name in wanted if not is_within(name, excluded)], reached, excluded
        )
    else:
        check_names(adapter.targets, modules, ADAPTABLE, "adapter.targets", model)
        targets = list(adapter.targets)
    hit = [name for name in modules if matches(name, targets)]
    chosen = [name for name in hit if not is_within(name, [*excluded, *unreached])]
    if not chosen and not adapter.expert_r:
        cause = (
            "adapter.targets are all in a vision or audio tower"
            if targets
            else "PEFT can load LoRA on no layer"
        )
        cause = "adapter.exclude leaves no layer" if excluded else cause
        raise UserError(f"{cause}, so there is nothing that rows of text could train.")
    if adapter.expert_r or adapter.target_pattern or _experts_stay_frozen(adapter, model, excluded):
        targets = _apart_from_experts(targets, chosen)
    patterns = [
        re.escape(tower) for tower in unreached if any(is_within(name, [tower]) for name in hit)
    ]
    patterns += [rf"(.*\.)?{re.escape(name)}" for name in adapter.exclude]
    return targets, rf"({'|'.join(patterns)})(\..*)?" if patterns else None


def _matching(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    layers = [name for name, module in modules.items() if isinstance(module, ADAPTABLE)]
    if not (found := [name for name in layers if re.fullmatch(pattern, name)]):
        raise UserError(
            f"adapter.target_pattern matches no layer's whole path. One of them is {layers[len(layers) // 2]}."
        )
    return found


def _linear_layers(
    adapter: AdapterSection,
    model: PreTrainedModel,
    modules: dict[str, nn.Module],
    begun_with: Collection[str],
) -> list[str]:
    """PEFT's "all-linear", without what it gets wrong: routers and others that only inherit from a linear layer."""
    head = set(head_of(model).modules())
    lost = peft_loses(model, [name for name, module in modules.items() if _is_linear(module)])
    return [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D)
        and (
            name in begun_with
            or (_is_linear(module) and (name not in lost or adapter.method == "ia3"))
        )
        and module not in head
        and (".pooler." not in name or model.config.problem_type)  # only a head reads it
        and (adapter.method == "ia3" or not peft_refuses(model, name.rpartition(".")[2]))
    ]


def _is_linear(module: nn.Module) -> bool:
    return is_plain_linear(module) or type(module).forward is nn.Linear.forward


def _short_names(
    wanted: list[str], modules: dict[str, nn.Module], excluded: list[str]
) -> list[str]:
    """A layer's last name where that matches no other kind of module, else its path."""
    rest = [name for name in modules.keys() - set(wanted) if not is_within(name, excluded)]
    rest = [name for name in rest if ".pooler." not in name and not name.startswith("classifier.")]
    taken = {name.rpartition(".")[2] for name in rest}
    ends = {name: name.rpartition(".")[2] for name in wanted}
    return sorted({name if end in taken or end.isdigit() else end for name, end in ends.items()})


def expert_targets(adapter: AdapterSection, model: PreTrainedModel) -> Json:
    """More of PEFT's LoRA config, for `expert_r`. Alpha follows the rank, so that the scaling is the other layers'."""
    if not adapter.expert_r:
        return {}
    left_out = [
        *towers(model),
        *(name for name, _ in model.named_modules() if matches(name, adapter.exclude)),
    ]
    every = [
        f"{path}.{name}"
        for path, module in expert_modules(model).items()
        for name in stack_names(module)
    ]
    wanted = [name for name in every if not is_within(name, left_out)]
    if not wanted:
        cause = (
            "adapter.exclude leaves none"
            if every
            else f"{model.config.model_type} has none. Set it to null"
        )
        raise UserError(
            f"adapter.expert_r is for routed experts in transformers' usual layout, and {cause}."
        )
    if peft_loses(model, [name.rpartition(".")[0] for name in wanted]):
        raise UserError(
            f"adapter.expert_r: PEFT cannot load adapters on {model.config.model_type}'s experts back."
        )
    short = sorted({".".join(name.split(".")[-2:]) for name in wanted})
    only_those = [name for name, _ in model.named_parameters() if matches(name, short)] == wanted
    ratio = adapter.expert_r / adapter.r
    alpha = adapter.alpha * (ratio**0.5 if adapter.rslora else ratio)
    return {
        "target_parameters": short if only_those else wanted,
        "rank_pattern": dict.fromkeys(map(re.escape, short), adapter.expert_r),
        "alpha_pattern": dict.fromkeys(
            map(re.escape, short), int(alpha) if alpha.is_integer() else alpha
        ),
    }


def _experts_stay_frozen(
    adapter: AdapterSection, model: PreTrainedModel, excluded: list[str]
) -> bool:
    """PEFT's adapters on a stack of experts are plain LoRA only, and take no notice of `exclude_modules`."""
    plain = adapter.method == "lora" and not adapter.dropout and adapter.init == "default"
    return any(not plain or is_within(stack, excluded) for stack in expert_modules(model))


def _apart_from_experts(targets: list[str], chosen: list[str]) -> list[str]:
    """PEFT takes `down_proj` to mean the routed experts' as well, but not `mlp.down_proj`."""
    shared = [name for name in targets if name in EXPERT_LAYERS]
    longer = {".".join(name.split(".")[-2:]) for name in chosen if matches(name, shared)}
    return sorted({*targets, *longer} - set(shared))


def check_names(
    names: Iterable[str],
    modules: dict[str, nn.Module],
    kinds: type | tuple,
    key: str,
    model: PreTrainedModel,
) -> None:
    """PEFT ignores a name that matches nothing as long as another one matches."""
    fit = [
        name
        for name, m in modules.items()
        if name and any(True for _ in m.parameters()) and isinstance(m, kinds)
    ]
    for wanted in names:
        if not any(matches(name, [wanted]) for name in fit):
            known = sorted({end for name in fit if not (end := name.rpartition(".")[2]).isdigit()})
            hint = modality_of(model.config).renamed_layers.get(wanted) or did_you_mean(
                wanted, known
            )
            if wanted.rpartition(".")[2] in (
                *EXPERT_LAYERS,
                "gate_up_proj",
                "experts",
            ) and expert_modules(model):
                hint = " Routed experts get their adapters from adapter.expert_r."
            raise UserError(
                f"{key}: no layer is called {wanted}.{hint} There are: {', '.join(known)}."
            )
