"""Finds the source of each of a model's tensors: its checkpoint, or else its own initialisation."""

from collections.abc import Callable

from transformers import PreTrainedModel

from safetune.cluster.topology import tell
from safetune.compat.transformers import ignored_on_load
from safetune.modalities import modality_of
from safetune.model.base import (
    Base,
    encoder_section,
    in_label_order,
    joining_modules,
    new_parts,
    output_tensors,
)
from safetune.model.hub import model_folder
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.files import open_checkpoint
from safetune.model.weights.formats.supported import join_quantized
from safetune.model.weights.matching import match_sources
from safetune.model.weights.seeded import SeededWeights
from safetune.model.weights.stored import Stored, in_memory, with_mean_rows
from safetune.recipe.schema import ModelSection


def find_sources(
    base: Base, model: PreTrainedModel, seed: int, say: Callable[[str], None] = tell
) -> dict[str, Stored]:
    """Return a source for each tensor of the skeleton `model`, by name.

    The weights are downloaded if need be. Those that no checkpoint can have are drawn from
    `seed`. Notes for the user go to `say`.
    """
    sources = _stored_tensors(base.section, model)
    if modality_of(model.config).has_its_own_head() and "shared.weight" in sources:
        sources.setdefault("lm_head.weight", sources["shared.weight"])
    _fit_head_to_labels(sources, base, model, say)

    seeded = SeededWeights(model, seed)
    new_modules = _modules_that_may_be_new(base, model)
    for name, parameter in model.named_parameters():
        if name in sources:
            if sources[name].shape[:1] == (base.stored_vocabulary,):
                sources[name] = with_mean_rows(sources[name], len(parameter))
        elif not base.section.pretrained or new_modules.intersection(name.split(".")):
            sources[name] = seeded.source(name, tuple(parameter.shape))
    return match_sources(model, sources, base.section.path, say)


def open_weights(section: ModelSection, model: PreTrainedModel) -> Conversion:
    """Open the checkpoint that `section` names, as the weights of the skeleton `model`."""
    tensors = open_checkpoint(model_folder(section, weights=True))
    return Conversion(model, join_quantized(tensors, model))


def _stored_tensors(section: ModelSection, model: PreTrainedModel) -> dict[str, Stored]:
    """Return the tensors that have values already, under the model's names."""
    if not section.pretrained:
        buffers = dict(model.named_buffers())
        tensors = model.state_dict()
        return {name: in_memory(tensor) for name, tensor in tensors.items() if name in buffers}
    if not section.encoder:
        return open_weights(section, model).under_model_names()
    sources = {}
    for prefix, part in ("encoder", encoder_section(section)), ("decoder", section):
        conversion = open_weights(part, model.get_submodule(prefix))
        for name, stored in conversion.under_model_names().items():
            sources[f"{prefix}.{name}"] = stored
    return sources


def _fit_head_to_labels(
    sources: dict[str, Stored], base: Base, model: PreTrainedModel, say: Callable[[str], None]
) -> None:
    """Put a stored head's rows in the order of this job's labels, or drop it if it cannot fit."""
    head_paths = new_parts(model).keys()
    with_a_row_per_label = set(output_tensors(model))
    for name, parameter in model.named_parameters():
        if name not in sources:
            continue
        if parameter in with_a_row_per_label:
            labels = list(model.config.id2label.values())
            sources[name] = in_label_order(sources[name], base.stored_labels, labels)
        is_in_head = name.partition(".")[0] in head_paths
        if is_in_head and sources[name].shape != tuple(parameter.shape):
            say(
                f"The checkpoint's {name} is for another number of labels, so a new one is trained."
            )
            del sources[name]


def _modules_that_may_be_new(base: Base, model: PreTrainedModel) -> set[str]:
    """Return the names of the modules whose weights a pretrained checkpoint may lack."""
    names = {*joining_modules(base, model), *new_parts(model)}
    names.add("pooler")  # a language model never uses its pooler
    if any("embed_positions" in pattern for pattern in ignored_on_load(model, "missing")):
        names.add("embed_positions")  # Marian computes its table of positions, and never saves it
    return names
