"""The parts of a multimodal model that rows of text never reach: its vision and audio towers and their projectors."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from transformers import PreTrainedModel

from safetune.modalities import modality_of
from safetune.model.skeleton import head_of

T = TypeVar("T")


def text_model(model: PreTrainedModel) -> str:
    """The path of the language model inside a multimodal one, else the empty path."""
    text = type(model.config.get_text_config(decoder=True))
    inside = (name for name, module in model.named_modules() if type(getattr(module, "config", None)) is text)
    return next(inside, "") if modality_of(model.config).towers() else ""


def towers(model: PreTrainedModel) -> list[str]:
    """Their paths, outermost only."""
    kinds = tuple(type(getattr(model.config, key)) for key in modality_of(model.config).towers())
    text, head = text_model(model), head_of(model)
    found: list[str] = []
    for name, module in model.named_modules() if kinds else ():
        if text:
            apart = name and not is_within(name, [text]) and not is_within(text, [name]) and module is not head
        else:  # the language model has no module of its own
            apart = isinstance(getattr(module, "config", None), kinds)
        if apart and not is_within(name, found) and any(True for _ in module.parameters()):
            found.append(name)
    return found


def is_within(name: str, paths: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def on_whole_model(saved: Mapping[str, T], names: Iterable[str], model: PreTrainedModel) -> dict[str, T]:
    """Tensors that were saved from a multimodal checkpoint's text-only class, under the whole model's `names`."""
    holder = text_model(model).rpartition(".")[2]
    longer = {name.replace(f"{holder}.", "", 1): name for name in names} if holder else {}
    return {longer.get(name, name): value for name, value in saved.items()}
