"""A whole recipe: its top-level keys, its sections, and the checks that span sections."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from safetune.recipe.adapter import PROMPT_METHODS, AdapterSection
from safetune.recipe.best_by import Criterion, check_best_by, criterion_of
from safetune.recipe.data import DataSection
from safetune.recipe.federated import FederatedSection
from safetune.recipe.hardware import HardwareSection
from safetune.recipe.memory import LEAN, MemorySection
from safetune.recipe.model import ModelSection
from safetune.recipe.objective import ObjectiveSection, RowKind, default_rate, traits_of
from safetune.recipe.section import Json, Section
from safetune.recipe.train import TrainSection
from safetune.recipe.user_code import is_reference
from safetune.recipe.zero import ZeroSection

Changes = dict[str, object]  # new values for a recipe's dotted keys
SampleChat = str | list[Json] | Json  # a prompt, its messages, or `messages` and `tools`
SAMPLE_TOKENS = 40  # the longest answer to one of `samples`
ANSWER_TOKENS = 128  # the least room that `eval` and `generate` give an answer by default
PROMPT_TOKENS = 512  # the room for a prompt whose answers are sampled, by default
TEACHER_LAYOUT_KEYS = (
    "zero.offload_teacher",
    "memory.teacher_tokens",
    "memory.offload_teacher_head",
)
# Only a vision-language model that trains on rows with images can honour these.
IMAGE_KEYS = (
    "adapter.train_tower",
    "adapter.train_projector",
    "model.processor",
    "data.max_pixels",
    "data.fetch_urls",
)


class Recipe(Section):
    """Every setting of a training run."""

    output: str = "runs/recipe"
    """The folder that the run writes to. It may refer to other keys, as in
    `runs/lr${train.lr}`."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """The experiment trackers that receive metrics, which always go to `metrics.jsonl` too. Each
    of `tensorboard`, `wandb` and `mlflow` needs the package extra of its name."""
    push_to_hub: str | None = None
    """A Hugging Face Hub repository, such as `name/model`, to which the result is uploaded when
    training ends. If unset, nothing is uploaded."""
    push_to_hub_public: bool = False
    """Whether the `push_to_hub` repository is public. A new repository is created with this
    visibility, and an existing one must have it already."""
    samples: list[SampleChat] = []
    """Prompts that the model answers before training and at each evaluation. Each is a string, or
    a chat given as a list of messages."""
    callbacks: list[str] = []
    """Your own [callbacks](runs.md#callbacks), each as `FILE.py:name`. They run on every rank."""
    hardware: HardwareSection = HardwareSection()
    model: ModelSection
    adapter: AdapterSection = AdapterSection()
    objective: ObjectiveSection = ObjectiveSection()
    data: DataSection
    train: TrainSection = TrainSection()
    zero: ZeroSection = ZeroSection()
    memory: MemorySection = MemorySection()
    federated: FederatedSection | None = None

    @property
    def samples_per_step(self) -> int:
        """The samples in a full global batch. Each completion of a prompt is one."""
        if self.objective.samples_answers:
            return self.train.global_batch * self.objective.generations
        return self.train.global_batch

    @property
    def criterion(self) -> Criterion:
        """The held-out figure by which one evaluation is better than another."""
        return criterion_of(self.train.best_by, self.objective.kind)

    @property
    def offloads_teacher_head(self) -> bool:
        """What `memory.offload_teacher_head` comes to, once the budget is resolved."""
        if self.memory.offload_teacher_head is not None:
            return self.memory.offload_teacher_head
        return self.memory.budget == LEAN or bool(self.zero.offload_params)

    def value(self, key: str) -> Any:
        """Return a dotted key's value as plain data, or None if its section is absent."""
        section_name, _, name = key.rpartition(".")
        section = self
        if section_name:
            section = getattr(self, section_name)
        if section is None:
            return None
        return section.model_dump(include={name})[name]

    def is_set(self, key: str) -> bool:
        """Return whether a section's dotted key was given a value, even if that is its default."""
        section_name, _, name = key.partition(".")
        section = getattr(self, section_name)
        return name in section.model_fields_set and getattr(section, name) is not None

    def given_values(self) -> Json:
        """Return the keys that were given, by section. They validate to this recipe again.

        A full dump would not, since it would make every key count as set.
        """
        return self.model_dump(exclude_unset=True)

    def changed(self, changes: Mapping[str, object]) -> "Recipe":
        """Return a checked copy with new values for dotted keys, such as `{"train.lr": 1e-4}`."""
        values = self.given_values()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            if section:
                values.setdefault(section, {})[name] = value
            else:
                values[name] = value
        return Recipe.model_validate(values)

    def keys_for_images(self) -> list[str]:
        """Return those of `IMAGE_KEYS` that this recipe sets."""
        return [key for key in IMAGE_KEYS if self.value(key)]

    @model_validator(mode="before")
    @classmethod
    def _fill_in_learning_rate(cls, values: Any) -> Any:
        """The default learning rate depends on the objective and on the adapter's method."""
        if not isinstance(values, dict):
            return values
        objective = values.get("objective", {})
        adapter = values.get("adapter", {})
        train = values.get("train", {})
        if not all(isinstance(section, dict) for section in (objective, adapter, train)):
            return values
        learning_rate = default_rate(objective.get("kind"), adapter.get("method"))
        return {**values, "train": {"lr": learning_rate, **train}}

    @model_validator(mode="before")
    @classmethod
    def _fill_in_max_length(cls, values: Any) -> Any:
        """By default a sequence has room for a prompt and for its longest completion."""
        if not isinstance(values, dict):
            return values
        objective = values.get("objective")
        data = values.get("data")
        if not (isinstance(objective, dict) and isinstance(data, dict)):
            return values
        new_tokens = objective.get("max_new_tokens")
        samples_answers = traits_of(objective.get("kind")).rows is RowKind.PROMPTS
        if not (samples_answers and isinstance(new_tokens, int) and new_tokens > 0):
            return values
        return {**values, "data": {"max_length": PROMPT_TOKENS + new_tokens, **data}}

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if not self.objective.has_server:
            return self
        obstacles = {
            f"adapter.method: {self.adapter.method}": self.adapter.method != "lora",
            "adapter.modules_to_save": bool(self.adapter.modules_to_save),
            "model.new_tokens": bool(self.model.new_tokens),
        }
        found = [setting for setting, is_set in obstacles.items() if is_set]
        if found:
            raise ValueError(
                f"a server can be sent only LoRA matrices, so it cannot work with {found[0]}. "
                "Set objective.sampler to local"
            )
        return self

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        objective = self.objective
        if not objective.samples_answers:
            return self
        if objective.max_new_tokens >= self.data.max_length:
            raise ValueError(
                f"data.max_length is {self.data.max_length}, and must hold a prompt and the "
                f"{objective.max_new_tokens} tokens of objective.max_new_tokens. Raise the first, "
                "or lower the second"
            )
        if self.data.too_long == "truncate":
            raise ValueError(
                "data.too_long: truncate would cut off the end of a question. Set it to drop"
            )
        if self.federated:
            raise ValueError(f"objective.kind: {objective.kind} works with no federated rounds")
        if self.train.steps and self.train.steps % objective.num_iterations:
            raise ValueError("train.steps must be a multiple of objective.num_iterations")
        if objective.has_kl_term and self.adapter.method == "none":
            raise ValueError(
                "objective.beta would need a second copy of the model in full fine-tuning. "
                "Train an adapter, or set it to 0"
            )
        return self

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        kind = self.objective.kind
        if self.objective.is_supervised:
            return self
        if self.data.packing:
            raise ValueError(
                f"objective.kind: {kind} takes no packs. Set data.packing=false: its micro-batches "
                "are filled without packing"
            )
        if self.model.encoder:
            raise ValueError(
                f"objective.kind: {kind} works on text alone, so model.encoder cannot work"
            )
        if self.objective.has_head and self.adapter.method in PROMPT_METHODS:
            raise ValueError(
                f"objective.kind: {kind} trains a head, which adapter.method: "
                f"{self.adapter.method} cannot save"
            )
        lacks_other_rows = self.federated or self.train.global_batch < 2
        if self.objective.traits.scores_other_rows and lacks_other_rows:
            raise ValueError(
                f"{kind} compares the rows of a global batch: it needs two or more in "
                "train.global_batch, and no federated rounds"
            )
        if self.memory.pairs_apart and self.objective.sequences == 1:
            raise ValueError(
                f"memory.pairs_apart has no meaning with objective.kind: {kind}, which has no pairs"
            )
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        for key in TEACHER_LAYOUT_KEYS:
            if self.is_set(key) and not self.objective.loads_teacher:
                raise ValueError(f"{key} needs a model in objective.teacher")
        if self.is_set("memory.offload_teacher_head") and not self.objective.needs_teacher_head:
            raise ValueError(
                "memory.offload_teacher_head needs objective.kind: distill, with no top_k"
            )
        return self

    @model_validator(mode="after")
    def _check_prerequisites(self) -> Self:
        for key in ("eval_every", "patience"):
            if getattr(self.train, key) and self.data.eval is None:
                raise ValueError(f"train.{key} needs data.eval: a file, or a fraction such as 0.05")
        if self.push_to_hub_public and not self.push_to_hub:
            raise ValueError(
                "push_to_hub_public needs push_to_hub: a repository such as name/model"
            )
        return self

    @model_validator(mode="after")
    def _check_judging(self) -> Self:
        check_best_by(self.train.best_by, self.objective)
        if self.train.best_by not in ("loss", "eval_loss") and self.data.eval is None:
            raise ValueError("train.best_by needs data.eval: a file, or a fraction such as 0.05")
        for name in self.callbacks:
            if not is_reference(name):
                raise ValueError(f"callbacks: {name} is not of the form FILE.py:name")
        return self

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        config = self.zero.config
        if self.train.min_lr_ratio and isinstance(config, dict) and config.get("scheduler"):
            raise ValueError("train.min_lr_ratio clashes with zero.config's scheduler. Remove one")
        return self

    @model_validator(mode="after")
    def _check_order_of_rows(self) -> Self:
        if self.federated and (self.data.shares or self.data.streaming):
            raise ValueError(
                "federated clients each draw from rows of their own, so shares and data.streaming "
                "cannot work"
            )
        if not self.data.streaming:
            return self
        if not self.train.steps:
            raise ValueError(
                "a stream's rows are never counted, so data.streaming needs train.steps"
            )
        if self.train.patience and not self.train.eval_every:
            raise ValueError("a stream has no epochs, so train.patience needs train.eval_every")
        if self.objective.rows is RowKind.CLASSES and not self.objective.labels:
            raise ValueError(
                "a stream's labels cannot be found before the run. List them in objective.labels"
            )
        return self

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        method = self.adapter.method
        if method == "none" and self.model.quantize != "none":
            raise ValueError("full fine-tuning cannot train 4-bit weights: set model.quantize=none")
        if method == "none" and self.zero.shard_within == "node":
            raise ValueError(
                "full fine-tuning has no frozen weights to keep in a node: set "
                "zero.shard_within=world"
            )
        if method == "prefix" and self.memory.checkpointing:
            raise ValueError(
                "prefix tuning passes its prefix as a key-value cache, which blocks cannot "
                "recompute: set memory.checkpointing=false"
            )
        if method in PROMPT_METHODS and self.data.packing:
            raise ValueError(
                f"adapter.method: {method} gives a sequence one prompt, so data.packing cannot work"
            )
        if method not in ("lora", "dora", "none") and self.model.new_tokens:
            raise ValueError(f"adapter.method: {method} cannot train model.new_tokens")
        if method != "none" and not self.model.pretrained:
            raise ValueError(
                "an adapter is of no use with model.pretrained: false. Set adapter.method=none"
            )
        return self

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        on_disk = self.zero.weights_on_disk
        if self.memory.tokens_per_read and not on_disk:
            raise ValueError("memory.tokens_per_read needs zero.offload_params: disk")
        if self.memory.stream_experts and not on_disk:
            raise ValueError("memory.stream_experts needs zero.offload_params: disk")
        if on_disk and self.adapter.method == "none":
            raise ValueError(
                "full fine-tuning has no frozen weights to leave on disk: set "
                "zero.offload_params=true"
            )
        if on_disk and self.adapter.init == "pissa":
            raise ValueError(
                "adapter.init: pissa rewrites the weights, so they cannot stay on disk: set "
                "zero.offload_params=true, or adapter.init=default"
            )
        return self

    @model_validator(mode="after")
    def _check_sequence_parallel(self) -> Self:
        if self.zero.sequence_parallel == 1:
            return self
        if self.memory.plain_blocks or not self.memory.checkpointing:
            raise ValueError(
                "zero.sequence_parallel needs memory.checkpointing: true and memory.plain_blocks: 0"
            )
        if self.adapter.method in PROMPT_METHODS or self.model.attn_implementation != "auto":
            raise ValueError(
                "zero.sequence_parallel works with no learnt prompt or prefix, and only with "
                "model.attn_implementation: auto"
            )
        return self

    @model_validator(mode="after")
    def _check_federated(self) -> Self:
        if self.federated is None:
            return self
        if self.train.steps or self.train.epochs != 1:
            raise ValueError(
                "federated rounds set the run's length: remove train.steps and train.epochs"
            )
        if self.adapter.method == "none":
            raise ValueError(
                "federated rounds average adapters, so adapter.method: none cannot work"
            )
        if self.federated.aggregate == "svd" and self.adapter.method != "lora":
            raise ValueError("federated.aggregate: svd needs adapter.method: lora")
        return self


def as_overrides(changes: Changes) -> str:
    """Write changes as they are typed on the command line, such as `train.lr=0.001`."""
    if not changes:
        return "the settings as they are"
    overrides = []
    for key, value in changes.items():
        if isinstance(value, str):
            overrides.append(f"{key}={value}")
        else:
            overrides.append(f"{key}={json.dumps(value)}")
    return " ".join(overrides)
