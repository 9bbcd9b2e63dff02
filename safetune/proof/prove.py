"""The start-up proof: which optimizations leave this model's loss and gradients as they are.

It runs on a thin copy of the model, before any weight is loaded. So the verdict is the same in a
plan and on every rank, costs a GPU nothing, and can be held to a tolerance that 16 bits and dropout
would not meet.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from safetune.cluster.device import CPU, seeded
from safetune.compat.transformers import use_checked_grouped_mm
from safetune.errors import UserError
from safetune.execution.optimizations import Optimization
from safetune.modalities.text import Modality
from safetune.model.attention.interface import takes_mask_free_attention
from safetune.model.base import Base
from safetune.model.experts.stacks import expert_modules
from safetune.model.skeleton import build_skeleton
from safetune.model.towers import towers
from safetune.proof import traits
from safetune.proof.thin_copy import NoThinCopy, ThinCopy, thin_copy_for_media, thin_copy_for_text
from safetune.proof.trial import Trial
from safetune.proof.verdict import Verdict
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Recipe

# The optimizations that are tried one at a time, each with what happens without it. A later one
# may build on an earlier one.
FALLBACKS = {
    Optimization.CHUNKED_LOSS: "logits are computed whole",
    Optimization.MASK_FREE_ATTENTION: "it uses transformers' own",
    Optimization.MASK_FREE_PADDING: "a micro-batch holds one row",
    Optimization.FUSED_LAYERS: "each is computed as transformers and PEFT spell it out",
    Optimization.GROUPED_EXPERTS: "it uses transformers' own, which are never packed",
    Optimization.LEAN_PLAIN_BLOCKS: "they keep every activation",
    Optimization.CHECKPOINTING: "every activation is kept, and none is tiled or offloaded",
    Optimization.MLP_TILES: "MLPs take all their tokens at once",
    Optimization.RECOMPUTE_SKIPPING: "backward recomputes every layer",
    Optimization.KEPT_ATTENTION: "backward recomputes it",
}
# These take the place of a block's plain checkpoint, so each has a trial of its own.
LONG_ROWS = frozenset({Optimization.TOKEN_TILES, Optimization.CONTEXT_PARALLEL})
BLOCK_TILINGS = LONG_ROWS | {Optimization.LAYER_MAJOR}
NEED_OUR_ATTENTION = LONG_ROWS | {Optimization.MASK_FREE_ATTENTION, Optimization.PADDING_FREE}

UNCHECKED = "so its optimizations could not be checked, and are off. That costs memory and time."
OWN_LOSS = "This model's own loss is not the next token's cross-entropy alone; safetune's is."


def prove(recipe: Recipe, base: Base, modality: Modality | None = None) -> Verdict:
    """Return the optimizations that this model must do without under this recipe.

    Raises `UserError` for a model that is not causal, or is wrong even with no optimization.
    """
    use_checked_grouped_mm()  # or experts of an odd width would have no thin copy
    with seeded(CPU, 0), torch.enable_grad(), _on_one_thread():
        verdict = _prove_on_text(recipe, base)
        if modality and modality.most_media:
            verdict = _prove_on_media(recipe, base, modality, verdict)
        # Building the real skeleton also refuses a model that no thin copy could mend.
        skeleton = build_skeleton(recipe.model, copy.deepcopy(base.config), torch.float32)
    return replace(
        verdict, has_experts=bool(expert_modules(skeleton)), has_towers=bool(towers(skeleton))
    )


def may_use_layer_major(recipe: Recipe) -> bool:
    """Whether the job has its weights on disk, or its recipe or budget may offload activations."""
    may_offload = recipe.memory.offload_activations or recipe.memory.budget != LEAN
    return (may_offload or recipe.zero.weights_on_disk) and recipe.train.micro_batch == "auto"


def not_causal_error(recipe: Recipe, base: Base) -> UserError:
    """Return the refusal of a model whose tokens can see later ones."""
    return UserError(
        f"{recipe.model.path} ({base.config.model_type}) lets each token see the later ones, so "
        "it would learn to copy the next token and not to predict it. Use a causal language "
        "model, or objective.kind: classify or reward."
    )


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """A thin copy's tensors are so small that more threads would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _prove_on_text(recipe: Recipe, base: Base) -> Verdict:
    """Return the verdict for rows of text. If no thin copy runs, the optimizations are dropped."""
    try:
        thin, model = thin_copy_for_text(recipe, base)
    except NoThinCopy as cause:
        dropped = frozenset(Optimization) - {Optimization.SHARDED_TOWERS}
        note = f"No thin copy of this model runs ({cause}), {UNCHECKED}"
        return Verdict(dropped, [note], checked=False)

    training = _causal_mode(thin, model)
    if training is None:
        raise not_causal_error(recipe, base)
    search = _FaultSearch(recipe, Trial(thin, training))

    is_causal_lm = thin.modality.generates and thin.modality.decoder_only
    if is_causal_lm and traits.has_another_loss(thin, model.eval()):
        search.notes.append(OWN_LOSS)
    if not _can_use_our_attention(recipe, thin, model):
        search.dropped |= NEED_OUR_ATTENTION
        if thin.modality.row_encoder.has_source:
            search.dropped.add(Optimization.LAYER_MAJOR)
    del model
    search.run()

    # A thin copy lacks a kernel that the recipe names, and a row that ranks can share is never in
    # one place.
    names_a_kernel = recipe.model.attn_implementation not in ("auto", "sdpa", "eager")
    may_be_quadratic = not names_a_kernel and Optimization.CONTEXT_PARALLEL in search.dropped
    quadratic = may_be_quadratic and traits.is_quadratic(thin, search.dropped)
    return Verdict(frozenset(search.dropped), search.notes, quadratic=quadratic)


def _prove_on_media(recipe: Recipe, base: Base, modality: Modality, on_text: Verdict) -> Verdict:
    """Return `on_text`, with the optimizations that fail on rows with images dropped too."""
    try:
        thin, model = thin_copy_for_media(recipe, base, modality)
    except NoThinCopy as cause:
        if base.folder is None:
            raise UserError(
                f"model.shape does not run on what its family's default processor makes ({cause}). "
                "Give its sizes in model.processor, or set model.shape=null."
            ) from None
        notes = [
            *on_text.notes,
            f"No thin copy of this model runs on images ({cause}), {UNCHECKED}",
        ]
        return replace(on_text, dropped=frozenset(Optimization), notes=notes, checked=False)

    # Rows with images are padded, and a tower takes all the images of a micro-batch at once.
    dropped = set(on_text.dropped)
    dropped |= {Optimization.PADDING_FREE, Optimization.CONTEXT_PARALLEL, Optimization.LAYER_MAJOR}
    notes = list(on_text.notes)
    if not traits.calls_same_modules_for_any_media(thin, model):
        dropped.add(Optimization.SHARDED_TOWERS)
        notes.append(
            "This model does without sharding its towers, whose work depends on the images: "
            "each rank holds them whole."
        )
    training = traits.is_deterministic(thin, model.train())
    del model

    search = _FaultSearch(recipe, Trial(thin, training), dropped, notes)
    search.run()
    return replace(on_text, dropped=frozenset(search.dropped), notes=search.notes)


def _causal_mode(thin: ThinCopy, model: nn.Module) -> bool | None:
    """Return the `training` mode in which the model is causal, or None if it is in neither.

    Some families draw noise in training that their config does not name, and fail there.
    """
    if not thin.modality.generates:
        return True
    for training in (True, False):
        if not traits.sees_later_tokens(thin, model.train(training)):
            return training
    return None


def _can_use_our_attention(recipe: Recipe, thin: ThinCopy, model: nn.Module) -> bool:
    if recipe.model.attn_implementation != "auto":
        return False
    if recipe.adapter.positions_taken:  # PEFT lengthens the mask for a learnt prompt
        return False
    return thin.modality.decoder_only and thin.modality.causal and takes_mask_free_attention(model)


@dataclass
class _FaultSearch:
    """Drops optimizations until a thin copy gives plain PEFT's result, in few trials."""

    recipe: Recipe
    trial: Trial
    dropped: set[Optimization] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def run(self) -> None:
        self._check_whole_blocks()
        self._check_plain_blocks()
        self._check_long_rows()
        self._check_layer_major()

    @property
    def _ruled_out_by_batching(self) -> set[Optimization]:
        """The optimizations that the recipe's micro-batches never use, so that no trial needs them.

        A micro-batch of a set number of rows is padded, unless ranks share its rows.
        """
        if self.recipe.train.micro_batch == "auto":
            return set()
        return {Optimization.PADDING_FREE}

    def _fault_without(self, also_off: Collection[Optimization]) -> str | None:
        """Return what goes wrong with these turned off besides the dropped ones, or None."""
        return self.trial.fault_without({*self.dropped, *also_off})

    def _check_whole_blocks(self) -> None:
        """Most models pass this one trial. For the others, find the optimizations at fault."""
        if not self._fault_without(BLOCK_TILINGS | self._ruled_out_by_batching):
            return
        padded = BLOCK_TILINGS | {Optimization.PADDING_FREE}
        if self._fault_without(padded):
            self._check_one_at_a_time(padded)

        # Going without padding-free batches only costs some padding, so it gets no note.
        needed = {Optimization.MASK_FREE_ATTENTION, Optimization.MASK_FREE_PADDING}
        would_be_used = Optimization.PADDING_FREE not in self._ruled_out_by_batching
        if self.dropped & needed or (would_be_used and self._fault_without(BLOCK_TILINGS)):
            self.dropped.add(Optimization.PADDING_FREE)

    def _check_one_at_a_time(self, also_without: frozenset[Optimization]) -> None:
        """Begin with no optimization, and keep each one that leaves the result right."""
        off = set(FALLBACKS)
        cause = self.trial.fault_without(off | also_without)
        if cause:
            raise UserError(
                f"{self.recipe.model.path} cannot be trained right: "
                f"even with no optimization, {cause}."
            )
        for optimization, fallback in FALLBACKS.items():
            if optimization in self.dropped:
                continue
            cause = self.trial.fault_without((off - {optimization}) | also_without)
            if not cause:
                off.remove(optimization)
            elif optimization != Optimization.MASK_FREE_ATTENTION:  # a plan says what that costs
                self._note(optimization, cause, fallback)
        self.dropped |= off

    def _check_plain_blocks(self) -> None:
        """If some blocks may have no checkpoint, check what those recompute."""
        memory = self.recipe.memory
        needed = {Optimization.CHECKPOINTING, Optimization.LEAN_PLAIN_BLOCKS}
        if self.dropped & needed or (memory.budget == LEAN and not memory.plain_blocks):
            return
        unchecked = BLOCK_TILINGS | self._ruled_out_by_batching | {Optimization.CHECKPOINTING}
        cause = self._fault_without(unchecked)
        if cause:
            lean = Optimization.LEAN_PLAIN_BLOCKS
            self.dropped.add(lean)
            self._note(lean, cause, FALLBACKS[lean])

    def _check_long_rows(self) -> None:
        """Drop context parallelism and token tiles, each unless it leaves the result right."""
        memory = self.recipe.memory
        needed = {
            Optimization.MASK_FREE_ATTENTION,
            Optimization.CHECKPOINTING,
            Optimization.TOKEN_TILES,
        }
        may_checkpoint = memory.checkpointing or memory.has_limit
        if self.dropped & needed or not may_checkpoint:
            self.dropped |= LONG_ROWS
            return

        is_padding_free = Optimization.PADDING_FREE not in self.dropped
        if is_padding_free and not self._fault_without({Optimization.LAYER_MAJOR}):
            return
        self.dropped.add(Optimization.CONTEXT_PARALLEL)

        cause = self._fault_without(self._ruled_out_by_batching | {Optimization.LAYER_MAJOR})
        if cause:
            self.dropped.add(Optimization.TOKEN_TILES)
            if self.recipe.data.max_length > memory.attention_tile_tokens > 0:
                self._note(Optimization.TOKEN_TILES, cause, "each goes through a block whole")

    def _check_layer_major(self) -> None:
        """Drop layer-major execution if the job may use it and it changes the result."""
        needed = {
            Optimization.CHECKPOINTING,
            Optimization.MASK_FREE_PADDING,
            Optimization.LAYER_MAJOR,
        }
        if self.dropped & needed or not may_use_layer_major(self.recipe):
            return
        cause = self._fault_without(LONG_ROWS)
        if cause:
            self.dropped.add(Optimization.LAYER_MAJOR)
            if self.recipe.zero.weights_on_disk:
                self._note(Optimization.LAYER_MAJOR, cause, "each micro-batch reads the weights")
            elif self.recipe.memory.offload_activations:
                self._note(Optimization.LAYER_MAJOR, cause, "offloading sends no less")

    def _note(self, optimization: Optimization, cause: str, fallback: str) -> None:
        self.notes.append(
            f"This model does without {optimization.description}, with which {cause}: {fallback}."
        )
