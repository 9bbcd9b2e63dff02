"""Matches a checkpoint's tensors to a model's, and refuses a checkpoint that does not fit."""

import re
from collections.abc import Callable, Mapping

import torch
from transformers import PreTrainedModel

from safetune.compat.transformers import ignored_on_load
from safetune.errors import UserError
from safetune.model.weights.stored import Stored

# Older checkpoints hold these buffers, which models now compute.
OLD_BUFFERS = (
    r"rotary_emb\.inv_freq$",
    r"position_ids$",
    r"\.(attn|attention|crossattention)\.(masked_)?bias$",
)
SHOWN_IN_MESSAGES = 5
COMPARED_ELEMENTS = 4096  # of two tensors that should be tied


def tied_names(model: PreTrainedModel) -> list[list[str]]:
    """Return, for each distinct tensor of the model, all the names that it has."""
    names_by_id: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names_by_id.setdefault(id(tensor), []).append(name)
    return list(names_by_id.values())


def match_sources(
    model: PreTrainedModel,
    available: Mapping[str, Stored],
    model_path: str,
    say: Callable[[str], None],
) -> dict[str, Stored]:
    """Return the source of each of the model's tensors, under every name of a tied one.

    `available` holds the checkpoint's tensors under the model's names. A missing or misshapen
    tensor is refused by name, and unused ones are reported through `say`.
    """
    tensors = model.state_dict(keep_vars=True)
    sources: dict[str, Stored] = {}
    faults = []
    for names in tied_names(model):
        tensor = tensors[names[0]]
        present = {name: available[name] for name in names if name in available}
        if present:
            fault = _fault_of_copies(tensor, present)
            sources |= dict.fromkeys(names, next(iter(present.values())))
        else:
            fault = _fault_if_missing(model, names[0], tensor)
        if fault:
            faults.append(fault)
    if faults:
        shown = faults[:SHOWN_IN_MESSAGES]
        if len(faults) > len(shown):
            shown.append(f"and {len(faults) - len(shown)} more")
        raise UserError(f"The weights in {model_path} do not fit its config: {'; '.join(shown)}.")
    _report_unused(model, sorted(available.keys() - tensors.keys()), model_path, say)
    return sources


def _fault_if_missing(model: PreTrainedModel, name: str, tensor: torch.Tensor) -> str | None:
    """Return the fault of a checkpoint that lacks this tensor, or None if it may lack it."""
    if not any(re.search(pattern, name) for pattern in ignored_on_load(model, "missing")):
        return f"{name} is missing"
    if isinstance(tensor, torch.nn.Parameter):
        return f"{name} is missing, and would be random"
    return None


def _fault_of_copies(tensor: torch.Tensor, present: Mapping[str, Stored]) -> str | None:
    """Return what is wrong with the stored copies of one tensor, or None if they fit it."""
    name, *other_names = present
    stored = present[name]
    if stored.shape != tuple(tensor.shape):
        return f"{name} is {list(stored.shape)}, not {list(tensor.shape)}"
    if any(_differ(stored, present[other]) for other in other_names):
        return f"{' and '.join(present)} are tied but differ (see tie_word_embeddings)"
    return None


def _differ(one: Stored, other: Stored) -> bool:
    if one.shape != other.shape:
        return True
    count = min(one.numel, COMPARED_ELEMENTS)
    return not torch.equal(one.read(0, count), other.read(0, count))


def _report_unused(
    model: PreTrainedModel, names: list[str], model_path: str, say: Callable[[str], None]
) -> None:
    harmless = "|".join([*OLD_BUFFERS, *ignored_on_load(model, "unexpected")])
    unused = [name for name in names if not re.search(harmless, name)]
    for name in unused:
        if "weight_scale" in name:
            raise UserError(
                f"{model_path} has quantized weights ({name}), which its config does not say."
            )
    if unused:
        say(
            f"{len(unused)} tensors of the checkpoint have no place in the model: "
            f"{', '.join(unused[:SHOWN_IN_MESSAGES])}"
        )
