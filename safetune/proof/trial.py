"""One trial of the proof: a thin copy's loss and gradients, ours against plain PEFT's."""

import textwrap
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from safetune.cluster.device import CPU
from safetune.cluster.topology import topology
from safetune.errors import UserError, first_line
from safetune.execution.batching import Batching
from safetune.execution.layout import layout_for
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import Activations, ExecutionPlan
from safetune.model.adapters.config import adapter_config
from safetune.model.adapters.inject import add_adapters
from safetune.model.assemble import assemble
from safetune.model.attention.context_parallel import ContextParallelGroup
from safetune.model.experts.forward import routed_experts
from safetune.model.forwards import wrap_blocks, wrap_head
from safetune.model.thin import WINDOW
from safetune.objectives.policy import Policy
from safetune.proof.thin_copy import ROW_LENGTHS, TILE_TOKENS, ThinCopy

# Relative errors that count as equal, by the words that a note uses for them.
TOLERANCES = {"its loss": 1e-4, "a gradient": 1e-3}
# With random weights some families amplify rounding. Moving the weights by about one rounding
# error shows how much, and an error up to `ROUNDING_FACTOR` times that is no fault.
NUDGE = 3e-7
ROUNDING_FACTOR = 10
# Where that would excuse even a missing gradient, the copy proves nothing. Such a family multiplies
# up its scaling weights, so this and all later trials have those at their usual first value.
CHAOTIC_ERROR = 1 / ROUNDING_FACTOR
SMALL_GAIN = 0.02


@dataclass(frozen=True)
class LossAndGradients:
    """The result of one trial. There is a gradient for each of the model's parameters."""

    loss: float
    gradients: list[torch.Tensor]


@dataclass
class Trial:
    """Compares our forward and backward passes on a thin copy with plain PEFT's."""

    thin: ThinCopy
    training: bool  # the model's mode
    _references: dict[tuple[int, float], LossAndGradients] = field(default_factory=dict)
    _faults: dict[tuple[int, frozenset[Optimization]], str | None] = field(default_factory=dict)

    def fault_without(self, without: Collection[Optimization]) -> str | None:
        """Return what goes wrong with all optimizations but these, or None if nothing does."""
        if self._remembered_fault(0, frozenset(without)) is None:
            return None
        # Rounding can tip a router's choice of an expert, so a fault must show on other tokens too.
        return self._remembered_fault(1, frozenset(without))

    def _remembered_fault(self, seed: int, without: frozenset[Optimization]) -> str | None:
        if (seed, without) not in self._faults:
            self._faults[seed, without] = self._find_fault(seed, without)
        return self._faults[seed, without]

    def _find_fault(self, seed: int, without: frozenset[Optimization]) -> str | None:
        """Run both sides on this seed's rows, and say what differs by more than rounding."""
        expected = self._reference(seed)
        try:
            ours = _run_optimized(self.thin, self.training, seed, without)
            errors = _relative_errors(ours, expected)
        except Exception as error:  # a family's code may raise anything under an optimization
            return f"it fails ({textwrap.shorten(first_line(error), 90)})"

        for what, size in errors.items():
            if size <= TOLERANCES[what]:
                continue
            rounding = _relative_errors(self._reference(seed, NUDGE), expected)
            if rounding["a gradient"] > CHAOTIC_ERROR and self.thin.gain != SMALL_GAIN:
                self.thin = replace(self.thin, gain=SMALL_GAIN)
                self._references.clear()
                return self._find_fault(seed, without)
            if size <= ROUNDING_FACTOR * rounding[what]:
                continue
            return f"{what} is {size:.2%} off"
        return None

    def _reference(self, seed: int, nudge: float = 0.0) -> LossAndGradients:
        if (seed, nudge) not in self._references:
            self._references[seed, nudge] = _run_plain(self.thin, self.training, seed, nudge)
        return self._references[seed, nudge]


def trial_plan(thin: ThinCopy, without: Collection[Optimization]) -> ExecutionPlan:
    """Return a plan that uses all optimizations but these, with tiles that cut the thin rows."""
    optimizations = set(Optimization) - set(without)
    if not thin.recipe.memory.checkpointing:
        optimizations.discard(Optimization.CHECKPOINTING)

    row_tile = None
    if Optimization.LAYER_MAJOR in optimizations:
        row_tile = 1  # so each row is a tile
    token_tile = None
    if Optimization.TOKEN_TILES in optimizations:
        token_tile = (WINDOW - 2) * thin.scale
    batching = Batching(
        rows=None,
        padding_free=Optimization.PADDING_FREE in optimizations,
        row_tile=row_tile,
        token_tile=token_tile,
    )
    layout = layout_for(thin.recipe, topology().size)
    # A recompute that is right without attention's kernel is right with it too.
    activations = Activations(keep_attention=Optimization.KEPT_ATTENTION in optimizations)
    return ExecutionPlan(layout, batching, activations, frozenset(optimizations))


def _run_plain(thin: ThinCopy, training: bool, seed: int, nudge: float) -> LossAndGradients:
    """Run PEFT on the transformers model as it is, with each row alone."""
    inner = thin.base.skeleton()
    model = inner
    if thin.recipe.adapter.method != "none":
        model, _ = add_adapters(inner, adapter_config(thin.recipe.adapter, thin.base, inner))
    thin.fill(model.train(training), inner, nudge)

    try:
        loss = torch.stack([thin.plain_loss(model, row) for row in thin.rows(seed)]).sum()
        loss.backward()
    except Exception as error:
        message = f"{thin.recipe.model.path} fails in plain PEFT too ({first_line(error)})."
        if model is not inner:
            message += " Change adapter.targets or adapter.method."
        raise UserError(message) from None
    return LossAndGradients(loss.item(), _gradients(model))


def _run_optimized(
    thin: ThinCopy, training: bool, seed: int, without: Collection[Optimization]
) -> LossAndGradients:
    """Run the model as training would, with all optimizations but those named."""
    execution = trial_plan(thin, without)
    built = assemble(thin.recipe, thin.base, execution, lambda skeleton: {})
    model = built.model
    thin.fill(model.train(training), built.inner)

    micro_batches = thin.micro_batches(seed)
    memory = thin.recipe.memory
    if not execution.uses(Optimization.MASK_FREE_PADDING):
        micro_batches = [[row] for row in thin.rows(seed)]
        # A row alone is shorter than the usual tile, and would not be tiled.
        memory = memory.model_copy(update={"tile_tokens": TILE_TOKENS * thin.scale // 2})
    block_tokens = sum(ROW_LENGTHS[0]) * thin.scale
    wrap_blocks(built.inner, execution, memory, block_tokens)
    wrap_head(built.inner)

    policy = Policy(model, thin.modality, CPU, torch.float32, execution.batching.padding_free)
    if execution.uses(Optimization.CONTEXT_PARALLEL):
        policy.context_parallel = ContextParallelGroup(2)
    if execution.uses(Optimization.CHUNKED_LOSS) and thin.modality.generates:
        with torch.no_grad():
            policy.probe()

    arrivals = Counter[nn.Parameter]()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: arrivals.update([p]))

    # Each micro-batch runs twice, since a recompute skips products only from its second time on.
    # The verdict must hold on any device, so experts take padded tiles in one of those two runs.
    first_runs = [(rows, index % 2 == 0) for index, rows in enumerate(micro_batches)]
    second_runs = [(rows, not padded) for rows, padded in first_runs]
    total_loss = 0.0
    for rows, padded in first_runs + second_runs:
        for experts in routed_experts(built.inner):
            experts.always_padded = padded
        loss = thin.our_loss(policy, rows) / 2
        arrivals.clear()
        loss.backward()
        # If a block runs twice, each of its checkpoints has a backward pass of its own.
        if max(arrivals.values()) > 1:
            raise RuntimeError("ZeRO would be given a gradient twice")
        total_loss += loss.item()
    return LossAndGradients(total_loss, _gradients(model))


def _gradients(model: nn.Module) -> list[torch.Tensor]:
    return [torch.zeros(()) if p.grad is None else p.grad for p in model.parameters()]


def _relative_errors(ours: LossAndGradients, plain: LossAndGradients) -> dict[str, float]:
    """Compare gradients tensor by tensor, so that one block's fault does not drown in the rest."""
    pairs = zip(ours.gradients, plain.gradients, strict=True)
    errors = torch.stack([(gradient - expected).norm() for gradient, expected in pairs])
    norms = torch.stack([expected.norm() for expected in plain.gradients])
    # A gradient near zero holds only rounding, so it is measured against the largest.
    smallest_norm = 1e-2 * norms.max() + 1e-30
    worst = (errors / norms.clamp_min(smallest_norm)).max()
    return {"its loss": abs(ours.loss / plain.loss - 1), "a gradient": float(worst)}
