"""Every key of a recipe, with its type, default and meaning."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from safetune.recipe.data import DataSection
from safetune.recipe.objective import ObjectiveSection, default_rate
from safetune.recipe.section import Section

Json = dict[
    str, Any
]  # an object whose keys we do not fix: a library's settings, or a line of metrics
Changes = dict[str, object]  # new values for a recipe's dotted keys
SampleChat = str | list[Json] | Json  # a prompt, its messages, or `messages` and `tools`
UNITS = {"mib": 2**20, "gib": 2**30, "mb": 10**6, "gb": 10**9}
SAMPLE_TOKENS = 40  # the longest answer to one of `samples`
ANSWER_TOKENS = 128  # the least room that `eval` and `generate` give an answer by default
PROMPT_METHODS = "prompt", "prefix", "p_tuning"
TOWER_KEYS = " train_tower train_projector"
METHOD_KEYS = {
    "lora": "r expert_r alpha dropout target_pattern targets exclude modules_to_save init_from rslora lr_ratio init"
    + TOWER_KEYS,
    "dora": "r alpha dropout target_pattern targets exclude modules_to_save init_from rslora lr_ratio"
    + TOWER_KEYS,
    "ia3": "targets exclude modules_to_save init_from",
    "none": TOWER_KEYS,
} | dict.fromkeys(PROMPT_METHODS, "virtual_tokens init_from")


class HardwareSection(Section):
    gpu: str | None = None
    """The card that the recipe is written for, such as `a100-80` or `rtx3080`."""
    num_gpus: int | None = Field(None, ge=1)
    """How many of them."""
    gpus_per_node: int = Field(8, ge=1)
    """For plans of more than one node."""
    tflops: float | None = Field(None, gt=0)
    """For the estimate of time: what a rank sustains in matrix products. By default [the card's](cards.md)."""
    link_gb_per_s: float | None = Field(None, gt=0)
    """The same, for what a rank sends in gathers within its node."""
    network_gb_per_s: float | None = Field(None, gt=0)
    """The same, in gathers across nodes."""
    offload_gb_per_s: float | None = Field(None, gt=0)
    """The same, for copies from host memory."""
    operations_per_s: float | None = Field(None, gt=0)
    """The same, for how many operations Python can start."""


class ModelSection(Section):
    path: str
    """A hub id or a folder."""
    encoder: str | None = None
    """An image encoder to join to the language model in `path`, with new cross-attention."""
    pretrained: bool = True
    """`false` takes only the config and tokenizer from `path`, and starts from seeded weights."""
    revision: str | None = None
    """A branch, tag or commit on the hub. A run records the commit that it used."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 on GPUs that have it, fp16 on other GPUs and fp32 on a CPU."""
    attn_implementation: str = "auto"
    """The attention kernel, by its name in transformers: `sdpa`, `eager`, `flash_attention_2`, ...

    `auto` is the family's default, without a mask where that is known to be safe."""
    kernels: Literal["auto", "liger", "torch"] = "auto"
    """For norms, rotary embeddings, gated activations and the loss. `auto` is Liger's on a GPU, if it is installed."""
    quantize: Literal["none", "nf4", "fp4"] = "none"
    """Hold the frozen linear layers in 4 bits (QLoRA)."""
    quantize_experts: bool = True
    """With `quantize`, hold routed experts in 4 bits too."""
    double_quant: bool = True
    """Quantize the 4-bit scales too."""
    new_tokens: list[str] = []
    """Tokens to add to the vocabulary. Only their embedding rows are trained."""
    config: Json = {}
    """Changes to the model's `config.json`, such as `{attn_pdrop: 0.0}`."""
    processor: Json = {}
    """Changes to a vision-language model's processor, such as `{do_image_splitting: false}`. The result has them."""
    shape: Json | None = None
    """A copy of `config.json`, for planning offline. With `of: MODEL` in it, it applies only to that `path`."""


class AdapterSection(Section):
    method: Literal["lora", "dora", "ia3", "prompt", "prefix", "p_tuning", "none"] = "lora"
    """What is trained. `none` is full fine-tuning."""
    r: int = Field(16, ge=1)
    """LoRA's rank."""
    expert_r: int | None = Field(None, ge=1)
    """LoRA of this rank on each routed expert, with the same scaling as the other layers."""
    alpha: float = Field(32, gt=0)
    """LoRA's update is scaled by `alpha / r`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    targets: Literal["all-linear"] | list[str] = "all-linear"
    """Every linear layer but the head, or a list of module names. Embeddings can be listed.

    In a multimodal model, only those of its language model, unless `train_tower` is set."""
    target_pattern: str | None = None
    """A regular expression that a layer's whole path must match, in place of `targets`."""
    train_tower: bool = False
    """`targets` reach the vision tower and its projector too. In full fine-tuning, these are trained too."""
    train_projector: bool = False
    """Train the projector between the vision tower and the language model whole, and save it with the adapter."""
    exclude: list[str] = []
    """Modules that get no adapter, with all that is in them, such as `[layers.0, experts]`."""
    modules_to_save: list[str] = []
    """Modules that are trained whole and saved with the adapter."""
    init_from: str | None = None
    """A PEFT adapter folder to start from. Its settings then apply."""
    rslora: bool = False
    """Scale the update by `alpha / sqrt(r)`."""
    init: Literal["default", "pissa"] = "default"
    """`pissa` starts from each weight's largest singular vectors."""
    lr_ratio: float = Field(1.0, gt=0)
    """LoRA+: the B matrices learn this many times as fast."""
    virtual_tokens: int = Field(20, ge=1)
    """The length of the learnt prompt or prefix."""

    @property
    def positions_taken(self) -> int:
        """By a learnt prompt, out of those that the model has."""
        return self.virtual_tokens if self.method in PROMPT_METHODS else 0

    @property
    def names_blocks(self) -> bool:
        """Whether it picks blocks by their number, which a model with fewer of them cannot follow."""
        names = *self.targets, *self.exclude, *self.modules_to_save
        by_pattern = bool(re.search(r"(?<![\w{])\d", self.target_pattern or ""))
        return by_pattern or any(part.isdigit() for name in names for part in name.split("."))

    @model_validator(mode="after")
    def keys_fit_the_method(self) -> Self:
        for key, field in type(self).model_fields.items():
            if (
                key not in ("method", *METHOD_KEYS[self.method].split())
                and getattr(self, key) != field.default
            ):
                raise ValueError(f"{key} has no meaning with method: {self.method}")
        if self.target_pattern and self.targets != "all-linear":
            raise ValueError("give targets or target_pattern, not both")
        try:
            re.compile(self.target_pattern or "")
        except re.error as error:
            raise ValueError(f"target_pattern is no regular expression ({error})") from None
        if not (self.targets or self.expert_r):
            raise ValueError("targets is empty")
        if self.expert_r and (self.dropout or self.init != "default"):
            raise ValueError(
                "expert_r needs dropout: 0 and init: default, since PEFT has no other on experts"
            )
        return self


class TrainSection(Section):
    steps: int | None = Field(None, ge=1)
    """Optimizer steps. Without it, `epochs` sets the length."""
    epochs: float = Field(1, gt=0)
    """Passes over the data. Setting it clears `steps` that were inherited."""
    global_batch: int = Field(16, ge=1)
    """Rows, pairs or packs per optimizer step, whatever the hardware."""
    micro_batch: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """At most this many of them on a rank at once, padded. `auto` [fills micro-batches by tokens](speed.md)."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """With `auto`, the tokens that are computed at once, though never less than a row. By default `data.max_length`."""
    lr: float = Field(2e-4, ge=0)
    """The peak learning rate. Other objectives than `sft` have [defaults of their own](objectives.md)."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after warm-up, as in the schedules of transformers."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises from 0."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The same, as a fraction of the run."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decay, applied to every trained tensor."""
    betas: list[float] = Field([0.9, 0.999], min_length=2, max_length=2)
    """AdamW's betas."""
    eps: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""
    clip: float | None = Field(1.0, ge=0)
    """The largest gradient norm. 0 or null turns clipping off."""
    router_aux_loss_coef: float = Field(0.0, ge=0)
    """The weight of the routers' [balancing loss](experts.md#load-and-balance), taken over the global batch."""
    tf32: bool = False
    """With `model.dtype: fp32` on an Ampere or later GPU, multiply matrices faster with a 10-bit mantissa."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the adapters, the order of rows and dropout."""
    save_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. By default every 15 minutes, and at the end."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many checkpoints stay on disk."""
    eval_every: int | None = Field(None, ge=1)
    """Steps between evaluations. By default after each epoch, and at the end."""
    patience: int | None = Field(None, ge=1)
    """Evaluations without improvement before stopping early. The result is then the best evaluation."""
    timeout: float = Field(1800, gt=0)
    """Seconds without progress after which a hung rank is named and the job ends."""

    @model_validator(mode="after")
    def consistent(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, and set the other to 0")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")
        if self.micro_batch_tokens and self.micro_batch != "auto":
            raise ValueError("micro_batch_tokens needs micro_batch: auto")
        return self


class ZeroSection(Section):
    stage: Literal[0, 1, 2, 3] = 3
    """What is sharded: 1 the optimizer, 2 also gradients, 3 also weights."""
    offload_params: bool = False
    """Keep the weight shard in host memory (stage 3)."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in host memory, and step there (stages 1 to 3)."""
    shard_within: Literal["world", "node"] = "world"
    """`node` shards the frozen weights within each node, so that they never cross nodes (stage 3)."""
    sequence_parallel: int = Field(1, ge=1)
    """This many ranks [share each row](long-rows.md#one-row-on-several-ranks). It may change on resuming."""
    prefetch: float = Field(1.0, gt=0)
    """Beside a block, 1 gathers the next one's attention, and each 1 more an MLP's worth. Below 1, only the block."""
    reuse_distance: int = Field(0, ge=0)
    """A weight that is needed again within this many elements stays gathered."""
    resident_adapters: bool | None = None
    """Keep adapters whole on each rank, and gather them once a step. By default if under 512 MiB."""
    config: str | Json | None = None
    """A DeepSpeed JSON of your own, as a file or inline. It beats defaults and inherited values."""

    @model_validator(mode="after")
    def offload_has_something_to_move(self) -> Self:
        if self.offload_params and self.stage < 3:
            raise ValueError("offload_params needs stage 3")
        if self.shard_within == "node" and self.stage < 3:
            raise ValueError("shard_within: node needs stage 3")
        if self.offload_optimizer and self.stage == 0:
            raise ValueError("offload_optimizer needs stage 1, 2 or 3")
        return self


class MemorySection(Section):
    checkpointing: bool = True
    """Keep only each block's input, and rebuild its activations in backward."""
    plain_blocks: int = Field(0, ge=0)
    """This many of the last blocks are not checkpointed, which is faster and takes more memory."""
    tile_tokens: int | None = Field(None, ge=0)
    """Checkpointed MLPs take this many tokens at a time. 0 turns tiling off. By default from the MLP's width."""
    attention_tile_tokens: int = Field(4096, ge=0)
    """With longer rows, a whole block takes this many tokens at a time. 0 turns that off, as `tile_tokens: 0` does."""
    dequantize_once: bool = True
    """A tiled MLP in 4 bits is dequantized once for all its tiles. `false` holds one matrix at a time."""
    offload_activations: bool = False
    """Move the checkpointed inputs to host memory. A block then runs all of a rank's rows while it is gathered."""
    host_budget: str = "8GiB"
    """A rank's host memory for those inputs, with `train.micro_batch: auto`. It always allows one row."""
    pairs_apart: bool | None = None
    """A pair too large for a micro-batch goes [a side at a time](objectives.md#memory). By default with offload."""
    budget: str | None = None
    """Such as `10GiB`, or `auto`: the whole process on a GPU, tensor bytes on a CPU."""
    preflight: bool = True
    """`train` plans the job before loading, and refuses it if it cannot fit. `false` starts it anyway."""
    meter: bool = True
    """`false` gives no memory figures and no leak guard, so that a profiler can run."""
    on_leak: Literal["warn", "stop"] = "warn"
    """What the leak guard does when resting memory grows."""

    @field_validator("budget")
    @classmethod
    def has_a_unit(cls, budget: str | None) -> str | None:
        if budget not in (None, "auto"):
            size_in_bytes(str(budget))
        return budget

    @field_validator("host_budget")
    @classmethod
    def is_a_size(cls, size: str) -> str:
        size_in_bytes(size)
        return size

    @model_validator(mode="after")
    def needs_checkpoints(self) -> Self:
        for key in "offload_activations", "plain_blocks", "tile_tokens":
            if getattr(self, key) and not self.checkpointing:
                raise ValueError(f"{key} needs checkpointing: true")
        if self.on_leak == "stop" and not self.meter:
            raise ValueError("on_leak: stop needs meter: true")
        return self


class FederatedSection(Section):
    clients: int = Field(ge=1)
    """How many clients the rows are split among."""
    per_round: int | None = Field(None, ge=1)
    """How many are drawn for each round. By default all."""
    rounds: int = Field(ge=1)
    """Rounds of local training and aggregation."""
    local_steps: int = Field(ge=1)
    """Optimizer steps that a client takes in a round."""
    split: Literal["iid", "column", "dirichlet"] = "iid"
    """At random; each value of `column` to one client; or each value spread by Dirichlet shares."""
    column: str | None = None
    """The column that `split` goes by."""
    concentration: float = Field(0.5, gt=0)
    """Dirichlet's parameter. Smaller is more skewed."""
    aggregate: Literal["fedavg", "svd"] = "fedavg"
    """Average each tensor, or take the best rank-r approximation of the mean update."""

    @model_validator(mode="after")
    def consistent(self) -> Self:
        if (self.per_round or 0) > self.clients:
            raise ValueError("per_round is more than clients")
        if (self.split == "iid") != (self.column is None):
            raise ValueError(
                "split: column and split: dirichlet need a column, and split: iid takes none"
            )
        return self


class Recipe(Section):
    output: str = "runs/recipe"
    """The run's folder, by default `runs/<recipe name>`. It may interpolate: `runs/lr${train.lr}`."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Where metrics go besides `metrics.jsonl`. Each needs the extra of its name."""
    push_to_hub: str | None = None
    """A repository such as `name/model`. The result is uploaded there when training ends."""
    push_to_hub_public: bool = False
    """Whether that repository is public. A new one is made so, and one that exists must be so."""
    samples: list[SampleChat] = []
    """Prompts, or chats as lists of messages. They are answered before training and at each evaluation."""
    hardware: HardwareSection = HardwareSection()
    model: ModelSection
    adapter: AdapterSection = AdapterSection()
    objective: ObjectiveSection = ObjectiveSection()
    data: DataSection
    train: TrainSection = TrainSection()
    zero: ZeroSection = ZeroSection()
    memory: MemorySection = MemorySection()
    federated: FederatedSection | None = None

    @model_validator(mode="before")
    @classmethod
    def rate_follows_the_objective(cls, values: Any) -> Any:
        sections = [
            values.get(key, {})
            for key in ("objective", "adapter", "train")
            if isinstance(values, dict)
        ]
        if not (sections and all(isinstance(section, dict) for section in sections)):
            return values
        objective, adapter, train = sections
        return values | {
            "train": {"lr": default_rate(objective.get("kind"), adapter.get("method"))} | train
        }

    @model_validator(mode="after")
    def objective_can_work(self) -> Self:
        kind, method = self.objective.kind, self.adapter.method
        if kind != "sft" and self.data.packing:
            raise ValueError(
                f"objective.kind: {kind} takes no packs, and fills micro-batches without data.packing"
            )
        if kind != "sft" and self.model.encoder:
            raise ValueError(
                f"objective.kind: {kind} works on text alone, so model.encoder cannot work"
            )
        if self.objective.has_head and method in PROMPT_METHODS:
            raise ValueError(
                f"objective.kind: {kind} trains a head, which adapter.method: {method} cannot save"
            )
        if kind == "kto" and (self.federated or self.train.global_batch < 2):
            raise ValueError(
                "kto compares the rows of a global batch: it needs two or more, and no federated rounds"
            )
        if self.memory.pairs_apart and self.objective.sequences == 1 and kind != "sft":
            raise ValueError(
                f"memory.pairs_apart has no meaning with objective.kind: {kind}, which has no pairs"
            )
        return self

    @model_validator(mode="after")
    def sections_agree(self) -> Self:
        for key in "eval_every", "patience":
            if getattr(self.train, key) and self.data.eval is None:
                raise ValueError(f"train.{key} needs data.eval: a file, or a fraction such as 0.05")
        if self.push_to_hub_public and not self.push_to_hub:
            raise ValueError(
                "push_to_hub_public needs push_to_hub: a repository such as name/model"
            )
        model, method = self.model, self.adapter.method
        if method == "none" and model.quantize != "none":
            raise ValueError("full fine-tuning cannot train 4-bit weights: set model.quantize=none")
        if method == "none" and self.zero.shard_within == "node":
            raise ValueError(
                "full fine-tuning has no frozen weights to keep in a node: set zero.shard_within=world"
            )
        if method == "prefix" and self.memory.checkpointing:
            raise ValueError(
                "a prefix is a cache, which blocks cannot recompute: set memory.checkpointing=false"
            )
        if self.zero.sequence_parallel > 1 and (
            self.memory.plain_blocks or not self.memory.checkpointing
        ):
            raise ValueError(
                "zero.sequence_parallel needs memory.checkpointing: true and memory.plain_blocks: 0"
            )
        if self.zero.sequence_parallel > 1 and (
            method in PROMPT_METHODS or model.attn_implementation != "auto"
        ):
            raise ValueError(
                "zero.sequence_parallel works with no learnt prompt, and model.attn_implementation: auto"
            )
        if method in PROMPT_METHODS and self.data.packing:
            raise ValueError(
                f"adapter.method: {method} gives a sequence one prompt, so data.packing cannot work"
            )
        if method not in ("lora", "dora", "none") and model.new_tokens:
            raise ValueError(f"adapter.method: {method} cannot train model.new_tokens")
        if method != "none" and not model.pretrained:
            raise ValueError(
                "an adapter is of no use with model.pretrained: false. Set adapter.method=none"
            )
        if self.federated and (self.train.steps or self.train.epochs != 1):
            raise ValueError(
                "federated rounds set the run's length: remove train.steps and train.epochs"
            )
        if self.federated and method == "none":
            raise ValueError(
                "federated rounds average adapters, so adapter.method: none cannot work"
            )
        if self.federated and self.federated.aggregate == "svd" and method != "lora":
            raise ValueError("federated.aggregate: svd needs adapter.method: lora")
        return self

    def keys_for_images(self) -> list[str]:
        """Those that are set, of the keys that only a vision-language model on rows with images can honour."""
        keys = (
            "adapter.train_tower",
            "adapter.train_projector",
            "model.processor",
            "data.max_pixels",
            "data.fetch_urls",
        )
        return list(filter(self.value, keys))

    def value(self, key: str) -> Any:
        """A dotted key's value as plain data. None in a section that is absent."""
        section, _, name = key.rpartition(".")
        owner = getattr(self, section) if section else self
        return owner and owner.model_dump(include={name})[name]

    def changed(self, changes: Mapping[str, object]) -> "Recipe":
        """A copy with new values for dotted keys, such as `{"train.micro_batch": 2}`."""
        values = self.model_dump()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
        return Recipe.model_validate(values)


def size_in_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MG]i?B)\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size. Write one such as 10GiB or 900MiB")
    return int(float(match[1]) * UNITS[match[2].lower()])


def as_overrides(changes: Changes) -> str:
    words = (
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in changes.items()
    )
    return " ".join(words) or "the settings as they are"
