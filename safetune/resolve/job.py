"""From a recipe to a resolved job: everything but the weights."""

import gc
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from transformers import PreTrainedTokenizerBase

from safetune.cluster.gpus import Target
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.corpus import Data, TrainingSummary
from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.images.processor import image_token_id
from safetune.data.sample import Example, Sample
from safetune.data.templates import own_template
from safetune.data.tokenizer import load_tokenizer
from safetune.errors import UserError
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.modalities import modality_of
from safetune.modalities.text import Modality
from safetune.model.adapters.init_from import adopt_adapter
from safetune.model.base import Base, encoder_section, open_base
from safetune.model.generation_config import generation_values
from safetune.model.hub import model_folder, revision_of
from safetune.model.kernels.start_up import why_no_compiler
from safetune.model.skeleton import position_limit
from safetune.model.weights.formats.supported import adopt_quantization
from safetune.objectives.choose import choose_objective
from safetune.objectives.objective import Objective
from safetune.proof.prove import prove
from safetune.proof.verdict import Verdict
from safetune.recipe.deepspeed_json import with_batch_for
from safetune.recipe.experts import check_dense_only, without_dense_only
from safetune.recipe.memory import LEAN, size_in_bytes
from safetune.recipe.objective import RowKind
from safetune.recipe.schema import Changes, Json, Recipe
from safetune.recipe.versions import Rules
from safetune.resolve.cache import cached
from safetune.resolve.compiling import saved_seconds_per_token, tokens_of_run
from safetune.resolve.execution import (
    CheckpointedValues,
    ModelFacts,
    checkpointed_values,
    plan_execution,
    why_no_context_parallel,
)

NO_POSITION_LIMIT = 2**31


@dataclass(frozen=True)
class Job:
    """A recipe that leaves nothing open, with the model's config, its tokenizer and the objective.

    `resolve` makes one, `with_data` adds what only the rows can tell, and `proven` adds the verdict
    of the start-up proof. From then on the job has an `execution` plan.
    """

    recipe: Recipe
    ranks: int
    base: Base
    modality: Modality
    objective: Objective
    tokenizer: PreTrainedTokenizerBase  # None in a job from a shape alone
    # A token's share of the activation checkpoints. It is kept here, since the planner puts a
    # config of a few blocks in `base`.
    checkpointed_values: CheckpointedValues
    saved_seconds_per_token: float = 0  # by compiled kernels, and kept for the same reason
    run_tokens: float | None = None  # that all ranks train on, once the rows have been read
    templated: bool = False  # whether the rows to train on go through the chat template
    verdict: Verdict | None = None
    base_template: str | None = None  # the chat template that the base came with
    rules: Rules = Rules.CURRENT  # a stored run keeps those that it began with
    trained: TrainingSummary = field(default_factory=TrainingSummary)
    teacher: "Job | None" = None  # `with_teacher` adds it
    reward_model: "Job | None" = None  # only for a plan. A run loads its own with the rewards

    def changed(self, changes: Changes) -> "Job":
        """Return the job with other values for these recipe keys, such as a budget's choices."""
        return replace(self, recipe=self.recipe.changed(changes))

    def with_media(self, count: int) -> "Job":
        """Return the job for rows of up to so many images."""
        return replace(self, modality=self.modality.with_media(self.recipe, count))

    def with_data(self, data: Data) -> "Job":
        """Return the job with what its rows tell: their images, and a classifier's labels."""
        media_keys = self.recipe.keys_for_images()
        if media_keys and not data.most_media:
            raise UserError(
                f"{media_keys[0]}: no row has an image. "
                "Remove it, or name their column in data.columns.images."
            )
        run_tokens = tokens_of_run(self.recipe, data.train)
        job = replace(self, rules=data.rules, trained=data.trained, run_tokens=run_tokens)
        if self.recipe.objective.rows is RowKind.CLASSES:
            recipe = self.recipe.changed({"objective.labels": list(data.labels)})
            base = self.base.with_head(recipe.objective, self.base.text_config.pad_token_id)
            modality = self.modality.with_config(base.config)
            job = replace(job, recipe=recipe, base=base, modality=modality)
        if not self.modality.processor:
            return job.with_media(0)
        return job.with_media(data.most_media)

    def proven(self, ranks: Ranks) -> "Job":
        """Return the job with its verdict. The first rank finds it, so that all follow the same."""
        if self.verdict:
            return self
        verdict = Verdict.from_json(ranks.first_only(self._verdict_as_json))
        gc.collect()  # frees the thin copies before the meter starts
        if not self.base.shape_only:
            for note in verdict.notes:
                tell(note)

        job = _for_toolchain(replace(self, verdict=verdict), ranks)
        if self.recipe.zero.sequence_parallel > 1:
            cause = why_no_context_parallel(self.recipe, job.model_facts)
            if cause:
                raise UserError(f"zero.sequence_parallel cannot work: {cause}. Set it to 1.")
        has_our_attention = verdict.allows(Optimization.MASK_FREE_ATTENTION)
        if self.recipe.memory.keep_attention and not has_our_attention:
            raise UserError(
                "memory.keep_attention cannot work: this job uses transformers' own attention, as "
                "do all with a learnt prompt, an encoder or a model.attn_implementation. "
                "Set it to false."
            )
        return job

    def _verdict_as_json(self) -> Json:
        """Run the proof, unless the cache has its verdict, as it has for the job's own plan."""
        base = self.base
        inputs = {
            "verdict on": base.config.to_json_string(use_diff=False),
            "folder": base.folder,
            "adapted": sorted(base.adapted),
            "ranks": self.ranks,
        }
        changes: Changes = {"data.max_images": self.modality.most_media, "model.kernels": "auto"}
        if base.folder:  # whose files then count, and not the shape
            changes["model.shape"] = None
        recipe = self.recipe.changed(changes)
        return cached(recipe, inputs, lambda: prove(self.recipe, base, self.modality).to_json())

    @cached_property
    def execution(self) -> ExecutionPlan:
        """How the job runs. Only a `proven` job has a plan."""
        return plan_execution(self.recipe, self.ranks, self.model_facts)

    @property
    def model_facts(self) -> ModelFacts:
        assert self.verdict, "Call `proven` first."
        run_tokens = self.run_tokens or tokens_of_run(self.recipe)
        return ModelFacts(
            model_type=self.base.config.model_type,
            text_config=self.base.text_config,
            modality=self.modality,
            verdict=self.verdict,
            max_positions=self.positions,
            checkpointed_values=self.checkpointed_values,
            compiled_gain=self.saved_seconds_per_token * run_tokens / self.ranks,
        )

    @property
    def recipe_to_plan(self) -> Recipe:
        """The recipe with what `with_data` found, for the planner, which reads no rows."""
        changes: Changes = {"data.max_images": self.modality.most_media}
        if self.modality.most_media:  # images need the model's own processor, which a shape lacks
            changes["model.shape"] = None
        if self.verdict:  # whether compiling pays depends on the rows too
            is_compiled = self.execution.uses(Optimization.COMPILED_KERNELS)
            changes["model.kernels"] = "compiled" if is_compiled else "torch"
        return self.recipe.changed(changes)

    @property
    def stops(self) -> tuple[int, ...]:
        """The stop tokens of the base's generation config."""
        stops = generation_values(self.base).get("eos_token_id") or []
        if isinstance(stops, list):
            return tuple(stops)
        return (stops,)

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder that gave the training rows their tokens. Prompts go through it too."""
        encoding = Encoding(
            self.recipe,
            self.rules,
            self.stops,
            self.positions,
            self.base_template,
            self.modality.processor,
            opens_reasoning=self.trained.has_reasoning,
        )
        return self.modality.encoder_for(self.recipe.objective)(self.tokenizer, encoding)

    @property
    def positions(self) -> int:
        """The most tokens that a sequence can have."""
        limit = position_limit(self.base.config) or NO_POSITION_LIMIT
        return limit - self.recipe.adapter.positions_taken

    def room_after(self, prompt: Example) -> int:
        """Return the most tokens that an answer to this prompt can have."""
        return self.positions - self.modality.answer_start(len(prompt.input_ids))

    def worst_lengths(self, longest: int) -> list[list[int]]:
        """Return the micro-batches that may take the most memory, each as its rows' lengths.

        The first has the most tokens. No row is longer than `longest`.
        """
        batching = self.execution.batching
        global_batch = self.recipe.samples_per_step
        worst = batching.worst_cases(global_batch, self.ranks, longest)
        if batching.rows:
            return worst
        rows_per_rank = math.ceil(global_batch / self.ranks)
        return worst + self.modality.more_worst_cases(worst[0], rows_per_rank)

    def worst_micro_batches(self, longest: int) -> Iterator[list[Sample]]:
        """Yield meaningless samples for each micro-batch of `worst_lengths`."""
        for lengths in self.worst_lengths(longest):
            if self.modality.row_encoder.has_source and len(lengths) > 1 and lengths[-1] > 2:
                # An encoder makes a mask for each row only if some row is padded.
                lengths = [*lengths[:-1], lengths[-1] - 1]
            yield [self.worst_case(length) for length in lengths]

    def worst_text_micro_batches(self, longest: int) -> Iterator[list[Sample]]:
        """Yield the worst micro-batches of the rows that have no image, in a job with images.

        Such rows train in micro-batches of their own, which may take more memory than those with
        images: all their tokens can be supervised, and they may go to another attention kernel.
        """
        if not self.modality.most_media:
            return
        global_batch = self.recipe.train.global_batch
        for lengths in self.execution.batching.worst_cases(global_batch, self.ranks, longest):
            yield [self._worst_sample(self.modality.blank(length)) for length in lengths]

    def worst_case(self, length: int) -> Sample:
        """Return a meaningless sample of this length, with the heaviest images that it can have."""
        return self._worst_sample(self.modality.heaviest(length))

    def _worst_sample(self, example: Example) -> Sample:
        length = len(example.input_ids)
        positions = None
        if self.recipe.data.packing:
            # A pack of two rows, so that a model that masks packs does. One is as long as can be.
            positions = np.arange(length) % max(length - 1, 1)
        return self.objective.worst_case(replace(example, position_ids=positions))

    def warning_for(self, longest: int) -> str | None:
        """Return a warning if rows this long go beyond the positions that the rope is set for."""
        config = self.base.text_config
        rope = getattr(config, "rope_parameters", None)
        trained_positions = getattr(config, "max_position_embeddings", None)
        if not (rope and trained_positions):
            return None

        unscaled_positions = 0
        if "original_max_position_embeddings" in rope:
            unscaled_positions = rope["original_max_position_embeddings"]
        elif rope.get("rope_type") in ("linear", "dynamic"):
            unscaled_positions = trained_positions
        scaled_positions = unscaled_positions * (rope.get("factor") or 1)
        if longest <= max(trained_positions, scaled_positions):
            return None
        return (
            f"Warning: sequences have up to {longest:,} tokens, and this model was trained on "
            f"{trained_positions:,} positions. To go beyond them, stretch its rope with "
            "model.config.rope_parameters, for example by YaRN."
        )


def resolve(
    recipe: Recipe, target: Target, shape_only: bool = False, resumed_batch: int | None = None
) -> Job:
    """Decide what the recipe leaves open, by the hardware and by the model's and adapter's files.

    With `shape_only`, for a plan or a rehearsal, no file but a config is read. `resumed_batch` is
    the global batch of the run that this job resumes.
    """
    has_cpu_defaults = target.gpu is None and recipe.memory.budget is None
    recipe = _for_hardware(recipe, target, resumed_batch)
    base = open_base(without_dense_only(recipe).model, shape_only)
    check_dense_only(recipe, base.config.to_dict())
    recipe = without_dense_only(recipe)
    recipe = adopt_adapter(adopt_quantization(recipe, base.config))

    tokenizer = None
    processor_folder = None
    base_template = None
    pad_token = None
    vocab_size = base.text_config.vocab_size
    new_tokens = list(range(vocab_size, vocab_size + len(recipe.model.new_tokens)))
    if base.folder and not shape_only:
        recipe = recipe.changed({"model.revision": revision_of(recipe.model, base.folder)})
        tokenizer = load_tokenizer(recipe, str(base.folder))
        processor_folder = model_folder(encoder_section(recipe.model))
        base_template = own_template(tokenizer)
        pad_token = tokenizer.pad_token_id
        new_tokens = tokenizer.convert_tokens_to_ids(recipe.model.new_tokens)
        generation_values(base)  # saving needs them, so a damaged file is refused now

    base = replace(base, section=recipe.model)
    base = base.with_new_tokens(new_tokens).with_head(recipe.objective, pad_token)
    open_tokenizer = partial(load_tokenizer, recipe, str(base.folder))
    modality = modality_of(base.config, processor_folder)
    modality = modality.for_recipe(recipe, base.folder, open_tokenizer)
    _refuse_what_cannot_work(recipe, base, modality, target.ranks)
    is_encoder = not modality.generates and not modality.causal
    if has_cpu_defaults and is_encoder and not _asks_for_checkpoints(recipe):
        # An encoder is small and its rows are short, so a recompute costs more than it saves.
        recipe = recipe.changed({"memory.checkpointing": False})
    return Job(
        recipe=recipe,
        ranks=target.ranks,
        base=base,
        modality=modality,
        objective=choose_objective(
            recipe, position_limit(base.config), image_token_id(base.config)
        ),
        tokenizer=tokenizer,
        checkpointed_values=checkpointed_values(base.text_config),
        saved_seconds_per_token=saved_seconds_per_token(recipe, base.text_config, target),
        base_template=base_template,
    )


def _asks_for_checkpoints(recipe: Recipe) -> bool:
    memory = recipe.memory
    needs_them = memory.offload_activations or memory.plain_blocks or memory.keep_attention
    return bool(needs_them or memory.tile_tokens or recipe.is_set("memory.checkpointing"))


def _for_toolchain(job: Job, ranks: Ranks) -> Job:
    """Do without compiled kernels if a run wants them and some rank has no compiler."""
    assert job.verdict
    if job.run_tokens is None or not job.execution.uses(Optimization.COMPILED_KERNELS):
        return job
    causes = list(filter(None, ranks.gather(why_no_compiler(ranks.device))))
    if not causes:
        return job
    tell(f"Kernels run without compiling, since {causes[0]}. That only costs time.")
    dropped = job.verdict.dropped | {Optimization.COMPILED_KERNELS}
    return replace(job, verdict=replace(job.verdict, dropped=dropped))


def _for_hardware(recipe: Recipe, target: Target, resumed_batch: int | None) -> Recipe:
    """Settle the global batch, the dtype, the budget and the host memory for offloading."""
    if target.ranks % recipe.zero.sequence_parallel:
        raise UserError(
            f"zero.sequence_parallel is {recipe.zero.sequence_parallel}, "
            f"which does not divide the number of ranks, {target.ranks}."
        )
    recipe = with_batch_for(recipe, target.ranks, resumed_batch)
    dtype = target.dtype_for(recipe.model.dtype)
    budget = recipe.memory.budget_on(target.gpu)
    recipe = recipe.changed({"model.dtype": dtype, "memory.budget": budget})
    # Each read of a block serves all of a step's rows, whose inputs the device could not keep.
    is_open = recipe.memory.checkpointing and not recipe.is_set("memory.offload_activations")
    if recipe.zero.weights_on_disk and is_open:
        recipe = recipe.changed({"memory.offload_activations": True})

    memory = recipe.memory
    may_offload = memory.offload_activations or memory.budget != LEAN
    if target.host_mib is None or not may_offload:
        return recipe
    limit_mib = int(target.host_mib / 2)  # pinned memory can round up to twice its size
    if size_in_bytes(memory.host_budget) <= limit_mib * 2**20:
        return recipe
    return recipe.changed({"memory.host_budget": f"{limit_mib}MiB"})


def _refuse_what_cannot_work(recipe: Recipe, base: Base, modality: Modality, ranks: int) -> None:
    if recipe.memory.tokens_per_read and recipe.train.micro_batch != "auto":
        raise UserError("memory.tokens_per_read needs train.micro_batch: auto. Remove one of them.")
    if not recipe.objective.is_supervised and not modality.decoder_only:
        raise UserError(
            f"objective.kind: {recipe.objective.kind} does not work on encoder-decoder models."
        )
    if recipe.model.new_tokens and modality.row_encoder.has_source:
        raise UserError("model.new_tokens does not work on encoder-decoder text models.")

    config = vars(base.config)
    layerdrop_keys = [key for key in config if key.endswith("layerdrop") and config[key]]
    if layerdrop_keys and ranks > 1 and not recipe.objective.without_dropout:
        turned_off = json.dumps(dict.fromkeys(layerdrop_keys, 0.0))
        raise UserError(
            f"{recipe.model.path} skips blocks at random, so ranks would not stay in step. "
            f"Set model.config={turned_off}."
        )
