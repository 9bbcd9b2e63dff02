"""Decides which layers get an adapter, and says so in the terms of PEFT's config.

A *path* is a module's whole dotted name. A *name* in PEFT's lists matches every path that ends
in it.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.compat.peft import peft_loses, peft_refuses
from safetune.errors import UserError, did_you_mean
from safetune.modalities import modality_of
from safetune.model.experts.stacks import expert_modules, stack_names
from safetune.model.skeleton import has_parameters, head_of
from safetune.model.towers import frozen_towers, is_within, projectors, towers
from safetune.model.weights.linear import is_plain_linear
from safetune.recipe.schema import AdapterSection, Json

ADAPTABLE = nn.Linear, Conv1D, nn.Embedding
EXPERT_LAYERS = "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"  # as checkpoints name them
HEADS = "classifier", "score", "pre_classifier"  # PEFT lists all, and trains those that exist
# PEFT's "all-linear" can take in the routed experts. With so many in a layer, their adapters would
# dwarf all others: DeepSeek-V3's have 7 billion parameters at the default rank.
TOO_MANY_EXPERTS = 256


class PeftTargets(NamedTuple):
    """The two keys of PEFT's config that select layers."""

    target_modules: list[str]
    exclude_modules: str | None  # a regular expression


def matches(path: str, names: Iterable[str]) -> bool:
    """Match a path against a list of names as PEFT does: by whole parts, from the end."""
    return any(f".{path}".endswith(f".{name}") for name in names)


def int_if_whole(number: float) -> float:
    """Return 32 for 32.0, since PEFT declares alpha as an integer."""
    if float(number).is_integer():
        return int(number)
    return number


def choose_targets(
    adapter: AdapterSection, model: PreTrainedModel, already_adapted: Collection[str]
) -> PeftTargets:
    """Return the targets that make PEFT adapt just the layers that the recipe means.

    `already_adapted` are the paths of the layers that a stored run has adapters on. It keeps them.
    """
    paths = [path for path, _ in model.named_modules()]
    check_names(adapter.exclude, model, kinds=nn.Module, key="adapter.exclude")
    excluded = [path for path in paths if matches(path, adapter.exclude)]
    off_limits = _parts_without_adapters(adapter, model, already_adapted)

    if adapter.targets == "all-linear":
        candidates = {
            path: module
            for path, module in model.named_modules()
            if not is_within(path, off_limits)
        }
        if adapter.target_pattern:
            wanted = _layers_matching(adapter.target_pattern, candidates)
        else:
            wanted = _linear_layers(adapter, model, candidates, already_adapted)
        kept = [path for path in candidates if not is_within(path, excluded)]
        targets = _short_names(set(wanted).intersection(kept), kept)
    else:
        check_names(adapter.targets, model, kinds=ADAPTABLE, key="adapter.targets")
        targets = list(adapter.targets)

    matched = [path for path in paths if matches(path, targets)]
    chosen = [path for path in matched if not is_within(path, [*excluded, *off_limits])]
    if not chosen and not adapter.expert_r:
        raise _nothing_to_train(targets, excluded)
    experts_stay_frozen = _experts_stay_frozen(adapter, model, excluded, already_adapted)
    if adapter.expert_r or adapter.target_pattern or experts_stay_frozen:
        targets = _apart_from_experts(targets, chosen)
    return PeftTargets(targets, _exclusion_pattern(adapter.exclude, off_limits, matched))


def targets_for(wanted: set[str], model: PreTrainedModel) -> list[str]:
    """Return PEFT's `target_modules` for exactly the layers at these paths."""
    paths = [path for path, _ in model.named_modules()]
    names = _short_names(wanted, paths)
    if expert_modules(model):
        names = _apart_from_experts(names, sorted(wanted))
    if {path for path in paths if matches(path, names)} == wanted:
        return names
    return sorted(wanted)


def _parts_without_adapters(
    adapter: AdapterSection, model: PreTrainedModel, already_adapted: Collection[str]
) -> list[str]:
    """Return the paths of the frozen towers, and of the projectors if those are trained whole."""
    parts = []
    for tower in frozen_towers(model, adapter):
        if not any(is_within(path, [tower]) for path in already_adapted):
            parts.append(tower)
    if adapter.train_projector:
        parts += projectors(model)
    return parts


def _nothing_to_train(targets: list[str], excluded: list[str]) -> UserError:
    if excluded:
        cause = "adapter.exclude leaves no layer"
    elif targets:
        cause = "adapter.targets are all in a vision or audio tower"
    else:
        cause = "PEFT can load LoRA on no layer"
    return UserError(f"{cause}, so there is nothing that rows of text could train.")


def _exclusion_pattern(
    excluded_names: Iterable[str], off_limits: list[str], matched: list[str]
) -> str | None:
    """Return a pattern for all that lies in an excluded module, or in a part that is off limits."""
    patterns = []
    for part in off_limits:
        if any(is_within(path, [part]) for path in matched):
            patterns.append(re.escape(part))
    for name in excluded_names:
        patterns.append(rf"(.*\.)?{re.escape(name)}")
    if not patterns:
        return None
    return rf"({'|'.join(patterns)})(\..*)?"


def _layers_matching(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    layers = [path for path, module in modules.items() if isinstance(module, ADAPTABLE)]
    matching = [path for path in layers if re.fullmatch(pattern, path)]
    if not matching:
        raise UserError(
            "adapter.target_pattern matches no layer's whole path. "
            f"One of them is {layers[len(layers) // 2]}."
        )
    return matching


def _linear_layers(
    adapter: AdapterSection,
    model: PreTrainedModel,
    modules: dict[str, nn.Module],
    already_adapted: Collection[str],
) -> list[str]:
    """Return PEFT's "all-linear", without routers and others that only inherit from one."""
    in_head = set(head_of(model).modules())
    is_lora = adapter.method != "ia3"
    linear = [path for path, module in modules.items() if _computes_as_linear(module)]
    suitable = set(linear)
    if is_lora:
        suitable.difference_update(peft_loses(model, linear))

    layers = []
    for path, module in modules.items():
        if not isinstance(module, nn.Linear | Conv1D) or module in in_head:
            continue
        if path not in suitable and path not in already_adapted:
            continue
        if ".pooler." in path and not model.config.problem_type:
            continue  # only a head for scores reads a pooler
        if is_lora and peft_refuses(model, _last_part(path)):
            continue
        layers.append(path)
    return layers


def _computes_as_linear(module: nn.Module) -> bool:
    return is_plain_linear(module) or type(module).forward is nn.Linear.forward


def _short_names(wanted: set[str], paths: list[str]) -> list[str]:
    """Name each wanted layer by its last part if no other of `paths` ends so, else by its path."""
    ambiguous = set()
    for path in paths:
        if path not in wanted and ".pooler." not in path and not path.startswith("classifier."):
            ambiguous.add(_last_part(path))
    names = set()
    for path in wanted:
        last_part = _last_part(path)
        if last_part in ambiguous or last_part.isdigit():
            names.add(path)
        else:
            names.add(last_part)
    return sorted(names)


def expert_targets(adapter: AdapterSection, model: PreTrainedModel) -> Json:
    """Return the options of PEFT's LoRA config that put `adapter.expert_r` on the routed experts.

    Alpha follows the rank, so that the scaling is that of the other layers.
    """
    if not adapter.expert_r:
        return {}
    stacks = _stacks_to_adapt(adapter, model)
    short_names = sorted({_last_two_parts(path) for path in stacks})
    matched = [path for path, _ in model.named_parameters() if matches(path, short_names)]
    ratio = adapter.expert_r / adapter.r
    if adapter.rslora:
        ratio = ratio**0.5
    patterns = [re.escape(name) for name in short_names]
    return {
        "target_parameters": short_names if matched == stacks else stacks,
        "rank_pattern": dict.fromkeys(patterns, adapter.expert_r),
        "alpha_pattern": dict.fromkeys(patterns, int_if_whole(adapter.alpha * ratio)),
    }


def _stacks_to_adapt(adapter: AdapterSection, model: PreTrainedModel) -> list[str]:
    """Return the paths of the stacks that get an adapter, or refuse the recipe."""
    model_type = model.config.model_type
    stacks = []
    for path, module in expert_modules(model).items():
        stacks += [f"{path}.{name}" for name in stack_names(module)]
    excluded = [path for path, _ in model.named_modules() if matches(path, adapter.exclude)]
    left_out = towers(model) + excluded
    wanted = [path for path in stacks if not is_within(path, left_out)]

    if not stacks:
        raise UserError(
            "adapter.expert_r is for routed experts in transformers' usual layout, "
            f"and {model_type} has none. Set it to null."
        )
    if not wanted:
        raise UserError(
            "adapter.expert_r is for routed experts in transformers' usual layout, "
            "and adapter.exclude leaves none."
        )
    if peft_loses(model, [path.rpartition(".")[0] for path in wanted]):
        raise UserError(
            f"adapter.expert_r: PEFT cannot load adapters on {model_type}'s experts back."
        )
    return wanted


def _experts_stay_frozen(
    adapter: AdapterSection,
    model: PreTrainedModel,
    excluded: list[str],
    already_adapted: Collection[str],
) -> bool:
    """Return whether PEFT must be kept from adapting the experts.

    Its adapters on a stack are plain LoRA only, and take no notice of `exclude_modules`.
    """
    experts = expert_modules(model)
    is_plain_lora = adapter.method == "lora" and not adapter.dropout and adapter.init == "default"
    if not is_plain_lora:
        return bool(experts)
    if any(is_within(path, excluded) for path in experts):
        return True
    if adapter.targets != "all-linear" or any(is_within(path, experts) for path in already_adapted):
        return False
    stacks = [getattr(module, stack_names(module)[0]) for module in experts.values()]
    return any(len(stack) >= TOO_MANY_EXPERTS for stack in stacks)


def _apart_from_experts(targets: list[str], chosen: list[str]) -> list[str]:
    """Lengthen `down_proj`, which PEFT takes for the routed experts' too, to `mlp.down_proj`."""
    ambiguous = {name for name in targets if name in EXPERT_LAYERS}
    longer = {_last_two_parts(path) for path in chosen if matches(path, ambiguous)}
    return sorted((set(targets) | longer) - ambiguous)


def check_names(
    names: Iterable[str], model: PreTrainedModel, *, kinds: type | tuple, key: str
) -> None:
    """Refuse a name that matches no module of these `kinds`. `key` begins the message.

    PEFT ignores such a name as long as another one matches.
    """
    paths = [
        path
        for path, module in model.named_modules()
        if path and isinstance(module, kinds) and has_parameters(module)
    ]
    for name in names:
        if any(matches(path, [name]) for path in paths):
            continue
        last_parts = {_last_part(path) for path in paths}
        known = sorted(part for part in last_parts if not part.isdigit())
        raise UserError(
            f"{key}: no layer is called {name}.{_hint(name, known, model)} "
            f"There are: {', '.join(known)}."
        )


def _hint(name: str, known: list[str], model: PreTrainedModel) -> str:
    if _last_part(name) in (*EXPERT_LAYERS, "gate_up_proj", "experts") and expert_modules(model):
        return " Routed experts get their adapters from adapter.expert_r."
    return modality_of(model.config).renamed_layers.get(name) or did_you_mean(name, known)


def _last_part(path: str) -> str:
    return path.rpartition(".")[2]


def _last_two_parts(path: str) -> str:
    return ".".join(path.split(".")[-2:])
