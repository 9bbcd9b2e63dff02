"""The base model that a recipe names: its config, and the parts that its checkpoint lacks."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from safetune.cluster.device import DTYPES
from safetune.errors import UserError
from safetune.modalities.captions import join_configs
from safetune.modalities.scores import CLASSES, REWARD
from safetune.model.hub import model_folder
from safetune.model.skeleton import build_skeleton, head_of, load_config
from safetune.model.weights.stored import Stored, in_memory
from safetune.recipe.objective import ObjectiveSection, RowKind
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
    """All that is known of the base model before any of its weights is read."""

    section: ModelSection
    config: PreTrainedConfig
    # Holds the tokenizer. It is None when the recipe's `model.shape` stands in for the files.
    folder: Path | None
    # True for a plan or a rehearsal, which reads no weights.
    shape_only: bool = False
    # The ids of `model.new_tokens`, and with those the number of embedding rows in the checkpoint.
    new_tokens: tuple[int, ...] = ()
    stored_vocabulary: int | None = None
    # The paths of the layers that a stored run has adapters on. It keeps them, whatever its
    # targets would mean for a new run.
    adapted: frozenset[str] = frozenset()
    # If the checkpoint is a classifier: its labels, in the order of its outputs.
    stored_labels: tuple[str, ...] = ()

    @property
    def text_config(self) -> PreTrainedConfig:
        """The language model's config. For a text-only model that is `config` itself."""
        return self.config.get_text_config(decoder=True)

    @property
    def is_one_checkpoint(self) -> bool:
        """False for random weights, for two checkpoints that are joined, and for a shape alone."""
        return not self.shape_only and self.section.pretrained and not self.section.encoder

    def skeleton(self) -> PreTrainedModel:
        """Build a new model of this config, whose parameters have no storage."""
        return build_skeleton(self.section, copy.deepcopy(self.config), DTYPES[self.section.dtype])

    def with_head(self, objective: ObjectiveSection, padding: int | None) -> "Base":
        """Return this base with the head that the objective needs.

        The config's `problem_type` is then set if, and only if, the model gives scores.
        `padding` is the id of the tokenizer's padding token.
        """
        config = copy.deepcopy(self.config)
        config.problem_type = None
        if not objective.has_head:
            return replace(self, config=config)

        if objective.rows is RowKind.SCORED_PAIRS:
            config.problem_type = REWARD
            labels = ["reward"]
        else:
            config.problem_type = CLASSES
            # A plan reads no data, and the number of labels makes next to no difference to it.
            labels = objective.labels or ["0", "1"]
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        text_config = config.get_text_config(decoder=True)
        if padding is None:
            padding = getattr(text_config, "pad_token_id", None) or 0
        text_config.pad_token_id = padding
        return replace(self, config=config)

    def with_new_tokens(self, ids: list[int]) -> "Base":
        """Return this base with these new tokens, and an embedding that has rows for them."""
        if not ids:
            return self
        stored_rows = self.text_config.vocab_size
        config = copy.deepcopy(self.config)
        config.get_text_config(decoder=True).vocab_size = max(stored_rows, max(ids) + 1)
        return replace(self, config=config, new_tokens=tuple(ids), stored_vocabulary=stored_rows)


def open_base(model: ModelSection, shape_only: bool = False) -> Base:
    """Read the config of the recipe's model, and no weights.

    With `shape_only`, a recipe that carries the model's shape needs no files at all.
    """
    folder = None
    if not (shape_only and model.shape):
        folder = model_folder(model)
    config = load_config(model, folder)
    if model.encoder:
        if not hasattr(config, "add_cross_attention"):
            raise UserError(
                f"model.encoder: {model.path} cannot attend to an encoder. GPT-2 can, for example."
            )
        encoder = encoder_section(model)
        config = join_configs(load_config(encoder, model_folder(encoder)), config)
    return Base(model, config, folder, shape_only, stored_labels=_stored_labels(config))


def _stored_labels(config: PreTrainedConfig) -> tuple[str, ...]:
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return ()
    labels = config.id2label or {}
    return tuple(str(labels[index]) for index in sorted(labels))


def encoder_section(model: ModelSection) -> ModelSection:
    """Return the section that names the image encoder's checkpoint: its own, or the model's."""
    if not model.encoder:
        return model
    return ModelSection(path=model.encoder, trust_remote_code=model.trust_remote_code)


def joining_modules(base: Base, model: PreTrainedModel) -> list[str]:
    """Return the names of the modules that join a separate encoder and decoder.

    Neither checkpoint has weights for them.
    """
    if not base.section.encoder:
        return []
    present = {path.rpartition(".")[2] for path, _ in model.named_modules()}
    return [name for name in JOINING_MODULES if name in present]


def new_parts(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return, by path, the head and the pooler of a model that gives scores.

    A language model's checkpoint may lack them. Any other model has no new parts.
    """
    if not model.config.problem_type:
        return {}
    parts = {name: child for name, child in model.named_children() if child is not model.base_model}
    for path, module in model.named_modules():
        if path.endswith(".pooler"):
            parts[path] = module
    return parts


def output_tensors(model: PreTrainedModel) -> list[nn.Parameter]:
    """Return a classifier's weight and bias that have a row for each label."""
    if model.config.problem_type != CLASSES:
        return []
    layers = [module for module in head_of(model).modules() if isinstance(module, nn.Linear)]
    return list(layers[-1].parameters())


def in_label_order(outputs: Stored, learnt: Sequence[str], wanted: Sequence[str]) -> Stored:
    """Reorder one of `output_tensors`, which has a row for each `learnt` label, to the `wanted`.

    It stays as it is unless it knows all the wanted labels by name.
    """
    if outputs.shape[:1] != (len(learnt),):
        return outputs
    row_of_label = {label.casefold(): row for row, label in enumerate(learnt)}
    rows = [row_of_label.get(label.casefold()) for label in wanted]
    if None in rows:
        return outputs
    return in_memory(outputs.whole()[rows])
