"""From a recipe to a resolved job: everything but the weights."""

import gc
import inspect
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from safetune.cluster.cards import Target
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell, topology
from safetune.data.batches import Batching
from safetune.data.corpus import Data, Trained, load_data
from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.sample import Example, Sample
from safetune.data.templates import own_template
from safetune.data.tokenizer import load_tokenizer
from safetune.errors import UserError
from safetune.export.side_files import generation_values
from safetune.modalities import modality_of
from safetune.modalities.text import Modality
from safetune.model.adapters.config import adopt_adapter, labels_at_start
from safetune.model.base import Base, encoder_section, find_sources, open_base
from safetune.model.hub import model_folder, revision_of
from safetune.model.skeleton import position_limit
from safetune.model.vocabulary import refuse_untrained_tokens
from safetune.model.weights.quantize import adopt_quantization
from safetune.model.weights.scaled import as_released
from safetune.model.weights.stored import Stored, zeros
from safetune.objectives.choose import choose_objective
from safetune.objectives.objective import Objective
from safetune.proof.prove import Verdict, prove
from safetune.recipe.deepspeed_json import with_batch_for
from safetune.recipe.schema import Changes, Recipe, size_in_bytes
from safetune.recipe.versions import Rules
from safetune.resolve.batching import batching_for, checkpointed_values, why_not_split


@dataclass(frozen=True)
class Job:
    """Its recipe leaves nothing to the hardware or the model any more. Only `resolve` makes one."""

    recipe: Recipe
    base: Base
    modality: Modality
    objective: Objective
    tokenizer: PreTrainedTokenizerBase  # None in a job from a shape alone
    checkpointed_values: int  # a token's, in the whole model: a plan builds only a few blocks
    templated: bool = False  # whether the rows to train on go through the chat template
    verdict: Verdict | None = None
    base_template: str | None = None  # the chat template that the base came with
    rules: Rules = Rules.CURRENT  # a stored run's are those that it began with
    trained: Trained = field(default_factory=Trained)

    @property
    def stops(self) -> tuple[int, ...]:
        """The stop tokens of the base's generation config."""
        stops = generation_values(self.base).get("eos_token_id") or []
        return tuple(stops) if isinstance(stops, list) else (stops,)

    @cached_property
    def encoder(self) -> Encoder:
        """For prompts, the one that gave the training rows their tokens."""
        encoding = Encoding(
            self.recipe,
            self.rules,
            self.stops,
            self.positions,
            self.base_template,
            self.modality.processor,
        )
        encoding = replace(encoding, opens_reasoning=self.trained.has_reasoning)
        return self.modality.encoder_for(self.recipe.objective)(self.tokenizer, encoding)

    def changed(self, changes: Changes) -> "Job":
        return replace(self, recipe=self.recipe.changed(changes))

    def with_media(self, count: int) -> "Job":
        """For rows of up to so many images."""
        return replace(self, modality=self.modality.with_media(self.recipe, count))

    def with_data(self, data: Data) -> "Job":
        """With what only the rows to train on can tell: whether they have images, and a classifier's labels."""
        idle = [key for key in self.recipe.keys_for_images() if not data.most_media]
        if idle:
            raise UserError(
                f"{idle[0]}: no row has an image. Remove it, or name their column in data.columns.images."
            )
        job = replace(self, rules=data.rules, trained=data.trained)
        if self.recipe.objective.kind != "classify":
            return job.with_media(data.most_media if self.modality.processor else 0)
        recipe = self.recipe.changed({"objective.labels": list(data.labels)})
        base = self.base.with_head(recipe.objective, self.base.text_config.pad_token_id)
        return replace(job, recipe=recipe, base=base, modality=modality_of(base.config))

    @property
    def recipe_to_plan(self) -> Recipe:
        """With what `with_data` found. Images are planned by the model's own processor, which its `shape` lacks."""
        count = self.modality.most_media
        return self.recipe.changed(
            {"data.max_images": count} | ({"model.shape": None} if count else {})
        )

    @property
    def positions(self) -> int:
        """The most tokens that a sequence can have."""
        return (position_limit(self.base.config) or 2**31) - self.recipe.adapter.positions_taken

    def room_after(self, prompt: Example) -> int:
        """For an answer, in tokens."""
        return self.positions - self.modality.answer_start(len(prompt.input_ids))

    @property
    def batching(self) -> Batching:
        return batching_for(
            self.recipe, self.base, self.modality, self.positions, self.checkpointed_values
        )

    def worst_lengths(self, ranks: int, longest: int) -> list[list[int]]:
        """See `Batching.worst`."""
        batching, rows = self.batching, self.recipe.train.global_batch
        worst = batching.worst(rows, ranks, longest)
        return worst + (
            [] if batching.rows else self.modality.more_worst_cases(worst[0], -(-rows // ranks))
        )

    def worst_case(self, length: int) -> Sample:
        # A pack has two rows, so that a model that masks packs does, and one of them as long as can be.
        positions = np.arange(length) % max(length - 1, 1) if self.recipe.data.packing else None
        return self.objective.worst_case(
            replace(self.modality.heaviest(length), position_ids=positions)
        )

    def proven(self, ranks: Ranks) -> "Job":
        """With the verdict on its memory savers. The first rank finds it, so that all follow the same."""
        if self.verdict:
            return self
        verdict = Verdict(
            **ranks.first_only(lambda: asdict(prove(self.recipe, self.base, self.modality)))
        )
        gc.collect()  # the thin copies, before the meter starts
        for note in () if self.base.shape_only else verdict.notes:
            tell(note)
        base = replace(self.base, dropped_savers=frozenset(verdict.dropped))
        if self.recipe.zero.sequence_parallel > 1 and (cause := why_not_split(self.recipe, base)):
            raise UserError(f"zero.sequence_parallel cannot work: {cause}. Set it to 1.")
        return replace(self, base=base, verdict=verdict)

    def warning_for(self, longest: int) -> str | None:
        """If rows of this length go beyond the positions that the model's rope is set for."""
        config = self.base.text_config
        rope, trained = (
            getattr(config, "rope_parameters", None),
            getattr(config, "max_position_embeddings", None),
        )
        if not (rope and trained):
            return None
        stretched = rope.get("rope_type") in ("linear", "dynamic")
        original = rope.get("original_max_position_embeddings", trained if stretched else 0)
        if longest <= max(trained, original * (rope.get("factor") or 1)):
            return None
        return (
            f"Warning: sequences have up to {longest:,} tokens, and this model was trained on {trained:,} positions. "
            "To go beyond them, stretch its rope with model.config.rope_parameters, for example by YaRN."
        )


def resolve(
    recipe: Recipe, target: Target, shape_only: bool = False, resumed_batch: int | None = None
) -> Job:
    """Decide what the recipe leaves open: the dtype, the batch, the revision, and what stored weights dictate.

    With `shape_only`, for a plan or a rehearsal, no file but a config is read.
    """
    if target.ranks % recipe.zero.sequence_parallel:
        sizes = f"{recipe.zero.sequence_parallel}, which does not divide the number of ranks, {target.ranks}"
        raise UserError(f"zero.sequence_parallel is {sizes}.")
    recipe = with_batch_for(recipe, target.ranks, resumed_batch)
    recipe = recipe.changed({"model.dtype": target.dtype_for(recipe.model.dtype)})
    recipe = _within_free_ram(recipe, target)
    base = open_base(recipe.model, shape_only)
    recipe = adopt_adapter(adopt_quantization(recipe, base.config))
    tokenizer, processor, vocab_size = None, None, base.text_config.vocab_size
    new_tokens = list(range(vocab_size, vocab_size + len(recipe.model.new_tokens)))
    if base.folder and not shape_only:
        recipe = recipe.changed({"model.revision": revision_of(recipe.model, base.folder)})
        tokenizer, processor = (
            load_tokenizer(recipe, str(base.folder)),
            model_folder(encoder_section(recipe.model)),
        )
        new_tokens = tokenizer.convert_tokens_to_ids(recipe.model.new_tokens)
        generation_values(base)  # saving needs them, so a damaged file is refused now
    base = replace(base, section=recipe.model).with_new_tokens(new_tokens)
    base = base.with_head(recipe.objective, tokenizer.pad_token_id if tokenizer else None)
    modality = modality_of(base.config, processor)
    modality = modality.for_recipe(
        recipe, base.folder, partial(load_tokenizer, recipe, str(base.folder))
    )
    _refuse_what_cannot_work(recipe, base, modality, target.ranks)
    objective = choose_objective(recipe, position_limit(base.config))
    values = checkpointed_values(base.text_config)
    base_template = own_template(tokenizer) if tokenizer is not None else None
    return Job(recipe, base, modality, objective, tokenizer, values, base_template=base_template)


def _refuse_what_cannot_work(recipe: Recipe, base: Base, modality: Modality, ranks: int) -> None:
    if not recipe.objective.is_supervised and not modality.decoder_only:
        raise UserError(
            f"objective.kind: {recipe.objective.kind} does not work on encoder-decoder models."
        )
    if recipe.model.new_tokens and modality.row_encoder.has_source:
        raise UserError("model.new_tokens does not work on encoder-decoder text models.")
    skipping = {
        key: 0.0 for key, value in vars(base.config).items() if key.endswith("layerdrop") and value
    }
    if skipping and ranks > 1 and not recipe.objective.without_dropout:
        cure = f"Set model.config={json.dumps(skipping)}."
        raise UserError(
            f"{recipe.model.path} skips blocks at random, so ranks would not stay in step. {cure}"
        )


def _within_free_ram(recipe: Recipe, target: Target) -> Recipe:
    """Half of it, since pinned memory can round up to twice its size."""
    memory, most = recipe.memory, int((target.host_mib or 0) / 2)
    may_offload = target.host_mib is not None and (memory.offload_activations or memory.budget)
    too_much = may_offload and size_in_bytes(memory.host_budget) > most * 2**20
    return recipe.changed({"memory.host_budget": f"{most}MiB"}) if too_much else recipe


def read_data(
    job: Job,
    progress: bool,
    rules: Rules | None = None,
    keep_template: bool = False,
    only_eval: bool = False,
    new_files: bool = False,
) -> Data:
    """The options are those of `load_data`. By default the `rules` are the job's."""
    recipe = job.recipe
    return load_data(
        recipe,
        job.tokenizer,
        job.base.text_config.vocab_size,
        job.positions,
        progress,
        client_column=recipe.federated.column if recipe.federated and not only_eval else None,
        keep_template=keep_template,
        only_eval=only_eval,
        stops=job.stops,
        rules=job.rules if rules is None else rules,
        encoder=job.modality.encoder_for(recipe.objective),
        processor=job.modality.processor,
        head_labels=labels_at_start(recipe.adapter, job.base),
        base_template=job.base_template,
        trained=job.trained,
        new_files=new_files,
    )


def find_weights(job: Job, ranks: Ranks, skeleton: PreTrainedModel) -> dict[str, Stored]:
    """The checkpoint's, or for a shape alone zeros: memory depends on no value."""
    recipe, base, adapter = job.recipe, job.base, job.recipe.adapter
    if base.shape_only:
        dense = {
            name: zeros(tuple(like.shape), like.dtype)
            for name, like in skeleton.state_dict().items()
        }
        return {name: as_released(skeleton, name, like) for name, like in dense.items()}
    if recipe.data.packing and "position_ids" not in inspect.signature(skeleton.forward).parameters:
        raise UserError(f"data.packing: {type(skeleton).__name__} cannot keep packed rows apart.")
    if job.modality.generates and base.folder and (base.folder / "generation_config.json").exists():
        skeleton.generation_config = GenerationConfig.from_pretrained(base.folder)
    if (
        topology().local_rank == 0 and recipe.model.pretrained
    ):  # one download a node, with its progress
        for section in recipe.model, encoder_section(recipe.model):
            model_folder(section, weights=True)
    ranks.gather(None)
    sources, embedding = (
        find_sources(base, skeleton, recipe.train.seed),
        skeleton.get_input_embeddings(),
    )
    if job.templated and adapter.method != "none" and not adapter.init_from:
        name = next(name for name, module in skeleton.named_modules() if module is embedding)
        if name.rpartition(".")[2] not in [*adapter.targets, *adapter.modules_to_save]:
            refuse_untrained_tokens(job.tokenizer, sources[f"{name}.weight"], base.new_tokens)
    return sources
