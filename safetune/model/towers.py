"""The parts of a multimodal model that rows of text never reach: its vision and audio towers and their projectors."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from safetune.errors import UserError
from safetune.modalities import modality_of
from safetune.model.skeleton import find_blocks, head_of
from safetune.recipe.schema import AdapterSection

T = TypeVar("T")
PROJECTOR = re.compile(
    r"projector|connector|merger|aligner|adapter|resampler|embed_vision|(visual|vision)_projection"
)
OTHER_SENSES = re.compile("audio|speech|sound|video_tower")


def text_model(model: PreTrainedModel) -> str:
    """The path of the language model inside a multimodal one, else the empty path."""
    text = type(model.config.get_text_config(decoder=True))
    inside = (
        name
        for name, module in model.named_modules()
        if type(getattr(module, "config", None)) is text
    )
    return next(inside, "") if modality_of(model.config).towers() else ""


def towers(model: PreTrainedModel) -> list[str]:
    """Their paths, outermost only."""
    kinds = tuple(type(getattr(model.config, key)) for key in modality_of(model.config).towers())
    text, head = text_model(model), head_of(model)
    found: list[str] = []
    for name, module in model.named_modules() if kinds else ():
        if text:
            apart = (
                name
                and not is_within(name, [text])
                and not is_within(text, [name])
                and module is not head
            )
        else:  # the language model has no module of its own
            apart = isinstance(getattr(module, "config", None), kinds)
        if apart and not is_within(name, found) and any(True for _ in module.parameters()):
            found.append(name)
    return found


def is_within(name: str, paths: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def on_whole_model(
    saved: Mapping[str, T], names: Iterable[str], model: PreTrainedModel
) -> dict[str, T]:
    """Tensors that were saved from a multimodal checkpoint's text-only class, under the whole model's `names`."""
    holder = text_model(model).rpartition(".")[2]
    longer = {name.replace(f"{holder}.", "", 1): name for name in names} if holder else {}
    return {longer.get(name, name): value for name, value in saved.items()}


def projectors(model: PreTrainedModel) -> list[str]:
    """The paths of the modules that bring the vision tower's output to the language model's width."""
    seeing, blocks = (
        seeing_parts(model),
        {module for block in find_blocks(model) for module in block.modules()},
    )
    found: list[str] = []
    for name, module in model.named_modules():
        named = (
            is_within(name, seeing)
            and PROJECTOR.search(name)
            and not isinstance(module, nn.ModuleList)
        )
        if (
            named
            and not is_within(name, found)
            and blocks.isdisjoint(module.modules())
            and list(module.parameters())
        ):
            found.append(name)
    if not found:
        raise UserError(
            f"adapter.train_projector: {model.config.model_type} has no module that is named as one."
        )
    return found


def seeing_parts(model: PreTrainedModel) -> list[str]:
    """Those of `towers` that images reach."""
    return [name for name in towers(model) if not OTHER_SENSES.search(name)]


def frozen_towers(model: PreTrainedModel, adapter: AdapterSection) -> list[str]:
    return [
        name for name in towers(model) if not (adapter.train_tower and name in seeing_parts(model))
    ]


def towers_learn(model: PreTrainedModel) -> bool:
    paths = towers(model)
    return any(
        parameter.requires_grad and is_within(name, paths)
        for name, parameter in model.named_parameters()
    )


def tower_blocks(model: PreTrainedModel) -> list[nn.Module]:
    inside = {module for name in towers(model) for module in model.get_submodule(name).modules()}
    return [block for block in find_blocks(model) if block in inside]
