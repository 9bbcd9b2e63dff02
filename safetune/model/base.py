"""The base model that a recipe names: its config, and where each of its tensors comes from."""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.cluster.device import DTYPES, seeded
from safetune.cluster.topology import tell
from safetune.compat.transformers import ignored_on_load, initialise
from safetune.errors import UserError
from safetune.modalities import modality_of
from safetune.modalities.captions import join_configs
from safetune.modalities.scores import CLASSES, REWARD
from safetune.model.hub import model_folder
from safetune.model.skeleton import build_skeleton, head_of, load_config
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.four_bit import join_prepacked
from safetune.model.weights.scaled import join_scaled
from safetune.model.weights.stored import (
    Stored,
    account_for,
    in_memory,
    open_checkpoint,
    with_mean_rows,
)
from safetune.recipe.objective import ObjectiveSection
from safetune.recipe.schema import ModelSection

JOINING_MODULES = (
    "crossattention",
    "ln_cross_attn",
    "encoder_attn",
    "encoder_attn_layer_norm",
    "enc_to_dec_proj",
)


@dataclass(frozen=True)
class Base:
    section: ModelSection
    config: PreTrainedConfig
    folder: Path | None  # holds the tokenizer. None when the recipe's `shape` stands in for it
    shape_only: bool = False  # for a plan or a rehearsal, which reads no weights
    new_tokens: tuple[int, ...] = ()
    stored_vocabulary: int | None = (
        None  # the checkpoint's number of embedding rows, when new tokens need more
    )
    # The layers that a stored run has adapters on. It keeps them, whatever its targets would mean for a new run.
    adapted: frozenset[str] = frozenset()
    stored_labels: tuple[
        str, ...
    ] = ()  # if the checkpoint is a classifier, in the order of its outputs

    @property
    def text_config(self) -> PreTrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def is_one_checkpoint(self) -> bool:
        """And not seeded weights, two checkpoints that are joined, or a shape alone."""
        return not self.shape_only and self.section.pretrained and not self.section.encoder

    def skeleton(self) -> PreTrainedModel:
        return build_skeleton(self.section, copy.deepcopy(self.config), DTYPES[self.section.dtype])

    def with_head(self, objective: ObjectiveSection, padding: int | None) -> "Base":
        """The config's `problem_type` then says whether the model gives scores. `padding` is the tokenizer's."""
        config = copy.deepcopy(self.config)
        config.problem_type = {"reward": REWARD, "classify": CLASSES}.get(objective.kind)
        if objective.has_head:
            # A plan reads no data, and the number of labels makes next to no difference to it.
            labels = ["reward"] if objective.kind == "reward" else objective.labels or ["0", "1"]
            config.id2label, config.label2id = (
                dict(enumerate(labels)),
                {name: at for at, name in enumerate(labels)},
            )
            text = config.get_text_config(decoder=True)
            text.pad_token_id = (
                (getattr(text, "pad_token_id", None) or 0) if padding is None else padding
            )
        return replace(self, config=config)

    def with_new_tokens(self, ids: list[int]) -> "Base":
        if not ids:
            return self
        rows = self.text_config.vocab_size
        grown = replace(
            self, config=copy.deepcopy(self.config), new_tokens=tuple(ids), stored_vocabulary=rows
        )
        grown.text_config.vocab_size = max(self.text_config.vocab_size, max(ids) + 1)
        return grown


def encoder_section(model: ModelSection) -> ModelSection:
    """Where the image encoder is: in a checkpoint of its own, or in the model's."""
    return (
        ModelSection(path=model.encoder, trust_remote_code=model.trust_remote_code)
        if model.encoder
        else model
    )


def open_base(model: ModelSection, shape_only: bool = False) -> Base:
    """Reads configs only. With `shape_only`, a recipe that carries the model's shape needs no files."""
    folder = None if shape_only and model.shape else model_folder(model)
    config = load_config(model, folder)
    if model.encoder:
        if not hasattr(config, "add_cross_attention"):
            raise UserError(
                f"model.encoder: {model.path} cannot attend to an encoder. GPT-2 can, for example."
            )
        encoder = encoder_section(model)
        config = join_configs(load_config(encoder, model_folder(encoder)), config)
    return Base(model, config, folder, shape_only, stored_labels=_labels_of(config))


def _labels_of(config: PreTrainedConfig) -> tuple[str, ...]:
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return ()
    return tuple(str(name) for _, name in sorted((config.id2label or {}).items()))


def in_label_order(outputs: Stored, then: Sequence[str], now: Sequence[str]) -> Stored:
    """A head's weight or bias, whose rows were learnt for the labels `then`, with a row for each of those `now`.

    It stays as it is unless it knows them all by name.
    """
    places = {name.casefold(): place for place, name in enumerate(then)}
    if outputs.shape[:1] != (len(then),) or not all(name.casefold() in places for name in now):
        return outputs
    return in_memory(outputs.whole()[[places[name.casefold()] for name in now]])


def output_tensors(model: PreTrainedModel) -> list[nn.Parameter]:
    """Those of a classifier that have a row for each label."""
    if model.config.problem_type != CLASSES:
        return []
    last = [module for module in head_of(model).modules() if isinstance(module, nn.Linear)][-1]
    return list(last.parameters())


def joining_modules(base: Base, model: PreTrainedModel) -> list[str]:
    """The modules that join a separate encoder and decoder. No checkpoint has weights for them."""
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return [name for name in JOINING_MODULES if base.section.encoder and name in present]


def new_parts(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By path, the modules of a model with a head for scores that a language model's checkpoint may lack."""
    if not model.config.problem_type:
        return {}
    outside = {
        name: child for name, child in model.named_children() if child is not model.base_model
    }
    return outside | {
        name: module for name, module in model.named_modules() if name.endswith(".pooler")
    }


class Seeded(Stored):
    """A tensor that no checkpoint has."""


def find_sources(
    base: Base, model: PreTrainedModel, seed: int, say: Callable[[str], None] = tell
) -> dict[str, Stored]:
    """A source for each tensor of the skeleton `model`, by name. Downloads the weights if need be."""
    section, named = base.section, {}
    if section.pretrained and section.encoder:
        for prefix, part in ("encoder", encoder_section(section)), ("decoder", section):
            found = open_weights(part, getattr(model, prefix)).under_model_names()
            named.update({f"{prefix}.{name}": stored for name, stored in found.items()})
    elif section.pretrained:
        named = open_weights(section, model).under_model_names()
    if modality_of(model.config).has_its_own_head() and "shared.weight" in named:
        named.setdefault("lm_head.weight", named["shared.weight"])
    fresh, head = _seeded_weights(model, seed), new_parts(model)
    new = {
        *joining_modules(base, model),
        *head,
        "pooler",
    }  # a language model's pooler is never used
    # Marian's table of positions is computed, and so left out of its checkpoints.
    new |= (
        {"embed_positions"}
        if any("embed_positions" in key for key in ignored_on_load(model, "missing"))
        else set()
    )
    by_label = set(output_tensors(model))
    for name, parameter in model.named_parameters():
        if parameter in by_label and name in named:
            named[name] = in_label_order(
                named[name], base.stored_labels, list(model.config.id2label.values())
            )
        if (
            name.partition(".")[0] in head
            and name in named
            and named[name].shape != tuple(parameter.shape)
        ):
            say(
                f"The checkpoint's {name} is for another number of labels, so a new one is trained."
            )
            del named[name]
        if name not in named and (not section.pretrained or new & set(name.split("."))):
            named[name] = Seeded(tuple(parameter.shape), partial(fresh, name))
        elif name in named and named[name].shape[:1] == (base.stored_vocabulary,):
            named[name] = with_mean_rows(named[name], len(parameter))
    if not section.pretrained:
        named |= {
            name: in_memory(b)
            for name, b in model.state_dict().items()
            if name in dict(model.named_buffers())
        }
    return account_for(model, named, section.path, say)


def open_weights(section: ModelSection, model: PreTrainedModel) -> Conversion:
    conv1d = any(isinstance(module, Conv1D) for module in model.modules())
    tensors = open_checkpoint(model_folder(section, weights=True))
    return Conversion(model, join_scaled(join_prepacked(tensors, conv1d), model.config))


def _seeded_weights(model: PreTrainedModel, seed: int) -> Callable[[str, int, int], torch.Tensor]:
    """The model's own initialisation, one tensor at a time, each from a seed of its own."""
    kind, config = type(model), copy.deepcopy(model.config)

    @lru_cache(maxsize=1)
    def twin() -> PreTrainedModel:
        with init_empty_weights(include_buffers=True):
            return kind(config)

    @lru_cache(maxsize=1)
    def make(name: str) -> torch.Tensor:
        *path, attribute = name.split(".")
        chain = [twin().get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        owner = next(module for module in reversed(chain) if isinstance(module, PreTrainedModel))
        empty = getattr(chain[-1], attribute)
        setattr(chain[-1], attribute, made := nn.Parameter(torch.full(empty.shape, torch.nan)))
        with torch.no_grad(), seeded(made.device, zlib.crc32(f"{seed} {name}".encode())):
            for module in reversed(
                chain[chain.index(owner) :]
            ):  # a parent may rescale its children
                initialise(owner, module)
        setattr(chain[-1], attribute, empty)
        if made.view(-1)[0].isnan():
            raise UserError(f"{kind.__name__} does not say how to initialise {name}.")
        return made.detach().view(-1)

    return lambda name, start, stop: make(name)[start:stop]
