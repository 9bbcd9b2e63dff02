"""The parts of a multimodal model that text never reaches: its towers and their projectors."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from safetune.errors import UserError
from safetune.modalities import modality_of
from safetune.model.skeleton import find_blocks, has_parameters, head_of
from safetune.recipe.schema import AdapterSection

T = TypeVar("T")
PROJECTOR = re.compile(
    r"projector|connector|merger|aligner|adapter|resampler|embed_vision|(visual|vision)_projection"
)
AUDIO_OR_VIDEO = re.compile("audio|speech|sound|video_tower")


def is_within(name: str, paths: Iterable[str]) -> bool:
    """Return whether a module or a tensor is one of the modules at `paths`, or lies inside one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def language_model_path(model: PreTrainedModel) -> str:
    """Return the path of the language model inside a multimodal one, or else the empty path."""
    if not modality_of(model.config).towers():
        return ""
    text_config_class = type(model.config.get_text_config(decoder=True))
    for path, module in model.named_modules():
        if type(getattr(module, "config", None)) is text_config_class:
            return path
    return ""


def towers(model: PreTrainedModel) -> list[str]:
    """Return the paths of the vision and audio towers and their projectors, outermost only."""
    config_keys = modality_of(model.config).towers()
    if not config_keys:
        return []
    config_classes = tuple(type(getattr(model.config, key)) for key in config_keys)
    text_path = language_model_path(model)
    head = head_of(model)

    def is_apart_from_text(path: str, module: nn.Module) -> bool:
        if not text_path:  # the language model has no module of its own
            return isinstance(getattr(module, "config", None), config_classes)
        if not path or module is head:
            return False
        return not is_within(path, [text_path]) and not is_within(text_path, [path])

    paths: list[str] = []
    for path, module in model.named_modules():
        if is_within(path, paths):
            continue
        if is_apart_from_text(path, module) and has_parameters(module):
            paths.append(path)
    return paths


def seeing_parts(model: PreTrainedModel) -> list[str]:
    """Return those of `towers` that images pass through."""
    return [path for path in towers(model) if not AUDIO_OR_VIDEO.search(path)]


def projectors(model: PreTrainedModel) -> list[str]:
    """Return the paths of the modules that bring the vision tower's output to the text's width."""
    seeing = seeing_parts(model)
    in_blocks: set[nn.Module] = set()
    for block in find_blocks(model):
        in_blocks.update(block.modules())

    paths: list[str] = []
    for path, module in model.named_modules():
        if not is_within(path, seeing) or not PROJECTOR.search(path):
            continue
        if isinstance(module, nn.ModuleList) or is_within(path, paths):
            continue
        if in_blocks.isdisjoint(module.modules()) and has_parameters(module):
            paths.append(path)
    if not paths:
        raise UserError(
            f"adapter.train_projector: {model.config.model_type} has no module that is named "
            "as one."
        )
    return paths


def frozen_towers(model: PreTrainedModel, adapter: AdapterSection) -> list[str]:
    """Return those of `towers` that the recipe does not train."""
    trained = seeing_parts(model) if adapter.train_tower else []
    return [path for path in towers(model) if path not in trained]


def towers_learn(model: PreTrainedModel) -> bool:
    """Return whether any parameter of a tower or a projector is trainable."""
    paths = towers(model)
    return any(
        parameter.requires_grad and is_within(name, paths)
        for name, parameter in model.named_parameters()
    )


def tower_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Return those of the model's repeated blocks that lie in a tower."""
    in_towers: set[nn.Module] = set()
    for path in towers(model):
        in_towers.update(model.get_submodule(path).modules())
    return [block for block in find_blocks(model) if block in in_towers]


def on_whole_model(
    saved: Mapping[str, T], names: Iterable[str], model: PreTrainedModel
) -> dict[str, T]:
    """Rename tensors that were saved from a multimodal checkpoint's text-only class.

    Their names lack a part such as `language_model.`, which the whole model's `names` have.
    Any other tensor keeps its name.
    """
    missing_part = language_model_path(model).rpartition(".")[2]
    if not missing_part:
        return dict(saved)
    whole_names = {name.replace(f"{missing_part}.", "", 1): name for name in names}
    return {whole_names.get(name, name): value for name, value in saved.items()}
