"""Before any weight is loaded, a thin copy of the model shows that the memory savers leave its result as it is.

On a copy the verdict is the same in a plan and on every rank, costs a GPU nothing, and can be held to a tolerance
that 16 bits and dropout would not meet.
"""

import textwrap
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from safetune.cluster.device import CPU, seeded
from safetune.compat.transformers import use_checked_grouped_mm
from safetune.errors import UserError, first_line
from safetune.modalities.text import Modality
from safetune.model.adapters.config import adapter_config, add_adapters
from safetune.model.attention.interface import takes_lean_attention
from safetune.model.attention.split import SequenceGroup
from safetune.model.base import Base
from safetune.model.build import assemble
from safetune.model.savers import (
    ATTENTION,
    CHECKPOINTS,
    JOINING,
    LOSS,
    PADDING,
    ROW_TILES,
    SAVERS,
    SPLITTING,
    TOKEN_TILES,
    TOWERS,
    save_activations,
)
from safetune.model.skeleton import build_skeleton, find_blocks
from safetune.model.thin import WINDOW
from safetune.objectives.policy import Policy
from safetune.proof.thin_copy import LENGTHS, TILE, ThinCopy, find_thin_copy, thin_copy_with_media
from safetune.recipe.schema import Recipe
from safetune.resolve.batching import may_tile_rows

TOLERANCES = {"its loss": 1e-4, "a gradient": 1e-3}
NUDGE = 3e-7
LEAN = ATTENTION, JOINING, TOKEN_TILES, SPLITTING
EVERY_SAVER = sorted({*SAVERS, *LEAN, ROW_TILES})
UNCHECKED = "so its memory savers could not be checked, and are off. That costs memory and time."
OWN_LOSS = "This model's own loss is not the next token's cross-entropy alone; safetune's is."
SEES_AHEAD = (
    "lets each token see the later ones, so it would learn to copy the next token and not to predict it. "
    "Use a causal language model, or objective.kind: classify or reward."
)


@dataclass(frozen=True)
class Verdict:
    dropped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checked: bool = True
    square: bool = False  # whether some tensor still grows with the square of a row's length


@dataclass(frozen=True)
class LossAndGradients:
    loss: float
    gradients: list[torch.Tensor]


def prove(recipe: Recipe, base: Base, modality: Modality | None = None) -> Verdict:
    """Raises `UserError` for a model that sees ahead, or that is wrong even with no saver."""
    use_checked_grouped_mm()  # or experts of an odd width would have no thin copy
    with seeded(CPU, 0), torch.enable_grad():
        verdict = _on_text(recipe, base)
        return (
            _on_media(recipe, base, modality, verdict)
            if modality and modality.most_media
            else verdict
        )


def _on_text(recipe: Recipe, base: Base) -> Verdict:
    found = find_thin_copy(recipe, base)
    if isinstance(found, str):
        build_skeleton(
            recipe.model, base.config, torch.float32
        )  # which refuses what no size would mend
        return Verdict(
            EVERY_SAVER, [f"No thin copy of this model runs ({found}), {UNCHECKED}"], checked=False
        )
    thin, bare = found
    # Some draw noise in training that their config does not name.
    generates, decoder_only = thin.modality.generates, thin.modality.decoder_only
    training = next(
        (mode for mode in (True, False) if not (generates and _sees_ahead(thin, bare.train(mode)))),
        None,
    )
    if training is None:
        raise UserError(f"{recipe.model.path} ({base.config.model_type}) {SEES_AHEAD}")
    notes = (
        [OWN_LOSS] if generates and decoder_only and _has_another_loss(thin, bare.eval()) else []
    )
    # PEFT lengthens the mask for a learnt prompt, so that needs a real one.
    lean = recipe.model.attn_implementation == "auto" and not recipe.adapter.positions_taken
    lean = lean and decoder_only and thin.modality.causal and takes_lean_attention(bare)
    del found, bare
    unused = (
        set() if lean else {*LEAN, *([ROW_TILES] if thin.modality.row_encoder.has_source else [])}
    )
    dropped = _savers_at_fault(recipe, unused, _trial(thin, training), notes)
    named = recipe.model.attn_implementation not in (
        "auto",
        "sdpa",
        "eager",
    )  # the thin copy lacks that kernel
    square = not named and SPLITTING in dropped  # a row that can be split is never in one place
    return Verdict(sorted(dropped), notes, square=square and _makes_a_square(thin, dropped))


def _on_media(recipe: Recipe, base: Base, modality: Modality, on_text: Verdict) -> Verdict:
    """Rows with images are padded, not joined, and a tower takes all the images of a micro-batch at once."""
    dropped, notes = {*on_text.dropped, JOINING, SPLITTING, ROW_TILES}, list(on_text.notes)
    if isinstance(found := thin_copy_with_media(recipe, base, modality), str):
        if base.folder is None:
            cause = f"does not run on what its family's default processor makes ({found})"
            raise UserError(
                f"model.shape {cause}. Give its sizes in model.processor, or set model.shape=null."
            )
        notes.append(f"No thin copy of this model runs on images ({found}), {UNCHECKED}")
        return Verdict([*EVERY_SAVER, TOWERS], notes, False, on_text.square)
    thin, bare = found
    if not _runs_alike(thin, bare):
        dropped.add(TOWERS)
        notes.append(
            f"This model does without {TOWERS}, whose work depends on the images: each rank holds them whole."
        )
    training = _is_steady(thin, bare.train())
    del found, bare
    dropped = _savers_at_fault(recipe, dropped, _trial(thin, training), notes)
    return Verdict(sorted(dropped), notes, on_text.checked, on_text.square)


@torch.no_grad()
def _runs_alike(thin: ThinCopy, model: nn.Module) -> bool:
    """Whether rows with other images call the same modules in the same order, as ranks that gather together must."""
    inside = {module for block in find_blocks(model) for module in list(block.modules())[1:]}
    calls: list[list[nn.Module]] = []
    with ExitStack() as hooks:
        for module in (
            each for each in model.modules() if each not in inside and list(each.parameters())
        ):
            hooks.enter_context(
                module.register_forward_pre_hook(lambda module, args: calls[-1].append(module))
            )
        for row in chain(*thin.micro_batches(0)):
            calls.append([])
            thin.logits(model, row)
    return all(each == calls[0] for each in calls)


@torch.no_grad()
def _is_steady(thin: ThinCopy, model: nn.Module) -> bool:
    row = thin.micro_batches(0)[-1][0]
    return torch.equal(thin.logits(model, row), thin.logits(model, row))


def _trial(thin: ThinCopy, training: bool) -> Callable[[Collection[str]], str | None]:
    """A function that says what goes wrong when all savers but the named ones are used."""
    expected = cache(lambda seed: _plain(thin, training, seed))
    # With random weights some families amplify rounding. How much shows when the weights move by as little.
    rounding = cache(
        lambda seed: _errors(_plain(thin, training, seed, nudge=NUDGE), expected(seed))
    )

    @cache
    def fault_on(seed: int, without: frozenset[str]) -> str | None:
        plain = expected(seed)
        try:
            errors = _errors(_ours(thin, training, seed, without), plain)
        except Exception as error:
            return f"it fails ({textwrap.shorten(first_line(error), 90)})"
        for what, size in errors.items():
            if not (size <= TOLERANCES[what] or size <= 10 * rounding(seed)[what]):
                return f"{what} is {size:.2%} off"
        return None

    # Rounding can tip a router's choice between two experts, so a fault must show on other tokens too.
    return lambda without: fault_on(0, frozenset(without)) and fault_on(1, frozenset(without))


def _savers_at_fault(
    recipe: Recipe,
    dropped: set[str],
    fault: Callable[[Collection[str]], str | None],
    notes: list[str],
) -> set[str]:
    """Those that take the place of the checkpoints have trials of their own."""
    unjoined = {JOINING} if recipe.train.micro_batch != "auto" else set()

    def plain_fault(without: Collection[str]) -> str | None:
        return fault({*without, *unjoined, ROW_TILES, TOKEN_TILES, SPLITTING})

    if plain_fault(dropped):
        dropped |= _one_by_one(
            recipe, dropped, lambda without: plain_fault({*without, JOINING}), notes
        )
        if dropped & {ATTENTION, PADDING} or (
            not unjoined and plain_fault(dropped)
        ):  # which only costs some padding
            dropped.add(JOINING)
    if dropped & {ATTENTION, CHECKPOINTS, TOKEN_TILES} or not (
        recipe.memory.checkpointing or recipe.memory.budget
    ):
        dropped |= {TOKEN_TILES, SPLITTING}
    elif JOINING in dropped or fault(dropped | {ROW_TILES}):
        dropped.add(SPLITTING)
        if cause := fault(dropped | unjoined | {ROW_TILES}):
            dropped.add(TOKEN_TILES)
            note = f"This model does without {TOKEN_TILES}, with which {cause}: each goes through a block whole."
            notes += (
                [note] if recipe.data.max_length > recipe.memory.attention_tile_tokens > 0 else []
            )
    tiles_rows = may_tile_rows(recipe) and not dropped & {CHECKPOINTS, PADDING, ROW_TILES}
    if tiles_rows and (cause := fault(dropped | {TOKEN_TILES, SPLITTING})):
        dropped.add(ROW_TILES)
        note = f"This model does without {ROW_TILES}, with which {cause}: offloading sends no less."
        notes += [note] if recipe.memory.offload_activations else []
    return dropped


def _one_by_one(
    recipe: Recipe,
    unused: set[str],
    fault: Callable[[Collection[str]], str | None],
    notes: list[str],
) -> set[str]:
    if not fault(unused):
        return set()
    dropped = set(SAVERS)
    if cause := fault(dropped):
        raise UserError(
            f"{recipe.model.path} cannot be trained right: even with no memory saver, {cause}."
        )
    for saver in [saver for saver in SAVERS if saver not in unused]:
        if not (cause := fault(dropped - {saver})):
            dropped.remove(saver)
        elif saver != ATTENTION:  # a plan says whether that leaves a square
            notes.append(f"This model does without {saver}, with which {cause}: {SAVERS[saver]}.")
    return dropped


def _makes_a_square(thin: ThinCopy, without: Collection[str]) -> bool:
    """On a row whose length, a prime, is none of the copy's widths."""
    found, length = [], 37 + thin.recipe.adapter.positions_taken

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, call: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
        ) -> Any:
            result = call(*args, **kwargs or {})
            in_our_kernel = not torch.is_grad_enabled()  # where a block of scores is this whole row
            found.append(
                not in_our_kernel and torch.is_tensor(result) and result.shape.count(length) > 1
            )
            return result

    built = assemble(
        thin.recipe, replace(thin.base, dropped_savers=frozenset(without)), lambda skeleton: {}
    )
    thin.fill(built.model, built.inner)
    with suppress(Exception), Watch():
        thin.our_loss(
            Policy(built.model, thin.modality, CPU, torch.float32), [thin.modality.blank(37)]
        )
    return any(found)


@torch.no_grad()
def _sees_ahead(thin: ThinCopy, model: nn.Module) -> bool:
    def moved(seed: int) -> bool:
        row = thin.micro_batches(seed)[0][0]
        ids = row.input_ids.copy()
        ids[-4:-1] -= 1  # not the last, which mBART's decoder begins with
        other = replace(row, input_ids=ids)
        one, two = (thin.logits(model, each)[:-3] for each in (row, other))
        return not (one - two).norm() <= 1e-4 * one.norm()

    return moved(0) and moved(1)


@torch.no_grad()
def _has_another_loss(thin: ThinCopy, model: nn.Module) -> bool:
    row = thin.micro_batches(0)[0][0]
    ids = torch.from_numpy(row.input_ids)
    try:
        own = model(input_ids=ids[None], labels=ids[None], use_cache=False).loss
    except Exception:  # it has none for rows of text
        return False
    return own is not None and not torch.allclose(
        own, F.cross_entropy(thin.logits(model, row), ids[1:]), 1e-4
    )


def _plain(thin: ThinCopy, training: bool, seed: int, nudge: float = 0.0) -> LossAndGradients:
    """PEFT on the transformers model as it is, with each row alone."""
    model = inner = thin.base.skeleton()
    if thin.recipe.adapter.method != "none":
        model, _ = add_adapters(inner, adapter_config(thin.recipe.adapter, thin.base, inner))
    thin.fill(model.train(training), inner, nudge)
    try:
        loss = torch.stack(
            [thin.plain_loss(model, row) for rows in thin.micro_batches(seed) for row in rows]
        ).sum()
        loss.backward()
    except Exception as error:
        cure = " Change adapter.targets or adapter.method." if model is not inner else ""
        raise UserError(
            f"{thin.recipe.model.path} fails in plain PEFT too ({first_line(error)}).{cure}"
        ) from None
    return LossAndGradients(loss.item(), _gradients(model))


def _ours(thin: ThinCopy, training: bool, seed: int, without: Collection[str]) -> LossAndGradients:
    base = replace(thin.base, dropped_savers=frozenset(without))
    built = assemble(thin.recipe, base, lambda skeleton: {})
    model, batches = built.model, thin.micro_batches(seed)
    thin.fill(model.train(training), built.inner)
    row_tile = None if ROW_TILES in without else 1
    memory, token_tile = (
        thin.recipe.memory,
        None if TOKEN_TILES in without else (WINDOW - 2) * thin.scale,
    )
    if PADDING in without:
        batches = [[row] for rows in batches for row in rows]
        memory = memory.model_copy(
            update={"tile_tokens": TILE * thin.scale // 2}
        )  # or no row alone would be tiled
    save_activations(
        built.inner,
        memory,
        without,
        lambda count: [],
        sum(LENGTHS[0]) * thin.scale,
        row_tile,
        token_tile,
    )
    policy = Policy(model, thin.modality, CPU, torch.float32, JOINING not in without)
    policy.split = None if SPLITTING in without else SequenceGroup(2)
    if LOSS not in without and thin.modality.generates:
        with torch.no_grad():
            policy.probe()
    total, arrived = 0.0, Counter[nn.Parameter]()
    for parameter in [p for p in model.parameters() if p.requires_grad]:
        parameter.register_post_accumulate_grad_hook(lambda p: arrived.update([p]))
    for rows in 2 * batches:  # a recompute skips products only from its second time on
        loss = thin.our_loss(policy, rows) / 2
        arrived.clear()
        loss.backward()
        if (
            max(arrived.values()) > 1
        ):  # each checkpoint of a block that runs twice has a backward pass of its own
            raise RuntimeError("ZeRO would be given a gradient twice")
        total += loss.item()
    return LossAndGradients(total, _gradients(model))


def _gradients(model: nn.Module) -> list[torch.Tensor]:
    return [torch.zeros(()) if p.grad is None else p.grad for p in model.parameters()]


def _errors(ours: LossAndGradients, plain: LossAndGradients) -> dict[str, float]:
    """Relative. Gradients go tensor by tensor, so that a fault in one block does not drown in the others."""
    norms = torch.stack([gradient.norm() for gradient in plain.gradients])
    errors = torch.stack(
        [(one - other).norm() for one, other in zip(ours.gradients, plain.gradients, strict=True)]
    )
    worst = (
        errors / norms.clamp_min(1e-2 * norms.max() + 1e-30)
    ).max()  # those near zero hold only rounding
    return {"its loss": abs(ours.loss / plain.loss - 1), "a gradient": float(worst)}
