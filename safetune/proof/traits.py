"""Traits of a model family that show when its thin copy runs."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from safetune.cluster.device import CPU
from safetune.execution.optimizations import Optimization
from safetune.model.assemble import assemble
from safetune.model.skeleton import find_blocks
from safetune.objectives.policy import Policy
from safetune.proof.thin_copy import ThinCopy
from safetune.proof.trial import trial_plan

PRIME_LENGTH = 37  # of a row, so that no width of a thin copy is mistaken for it


@torch.no_grad()
def sees_later_tokens(thin: ThinCopy, model: nn.Module) -> bool:
    """Whether changing a row's last tokens changes the logits of the tokens before them."""
    for seed in (0, 1):
        row = thin.rows(seed)[0]
        other_ids = row.input_ids.copy()
        other_ids[-4:-1] -= 1  # not the very last, which mBART's decoder begins with
        before = thin.logits(model, row)[:-3]
        after = thin.logits(model, replace(row, input_ids=other_ids))[:-3]
        if (before - after).norm() <= 1e-4 * before.norm():
            return False
    return True


@torch.no_grad()
def has_another_loss(thin: ThinCopy, model: nn.Module) -> bool:
    """Whether the model's own loss is more than the next token's cross-entropy."""
    row = thin.rows(0)[0]
    ids = torch.from_numpy(row.input_ids)
    try:
        own_loss = model(input_ids=ids[None], labels=ids[None], use_cache=False).loss
    except Exception:  # it has no loss for rows of text
        return False
    if own_loss is None:
        return False
    cross_entropy = F.cross_entropy(thin.logits(model, row), ids[1:])
    return not torch.allclose(own_loss, cross_entropy, rtol=1e-4)


@torch.no_grad()
def is_deterministic(thin: ThinCopy, model: nn.Module) -> bool:
    """Whether the model gives the same logits twice, in its present mode."""
    row = thin.micro_batches(0)[-1][0]
    return torch.equal(thin.logits(model, row), thin.logits(model, row))


@torch.no_grad()
def calls_same_modules_for_any_media(thin: ThinCopy, model: nn.Module) -> bool:
    """Whether all rows call the same modules in the same order, as ranks that gather must."""
    inside_blocks: set[nn.Module] = set()
    for block in find_blocks(model):
        inside_blocks |= set(block.modules()) - {block}

    calls_by_row: list[list[nn.Module]] = []

    def record_call(module: nn.Module, args: tuple) -> None:
        calls_by_row[-1].append(module)

    with ExitStack() as hooks:
        for module in model.modules():
            if module not in inside_blocks and list(module.parameters()):
                hooks.enter_context(module.register_forward_pre_hook(record_call))
        for row in thin.rows(0):
            calls_by_row.append([])
            thin.logits(model, row)
    return all(calls == calls_by_row[0] for calls in calls_by_row)


def is_quadratic(thin: ThinCopy, without: Collection[Optimization]) -> bool:
    """Whether a pass without these optimizations makes a tensor of the row's length squared."""
    built = assemble(thin.recipe, thin.base, trial_plan(thin, without), lambda skeleton: {})
    thin.fill(built.model, built.inner)
    policy = Policy(built.model, thin.modality, CPU, torch.float32)
    detector = _SquareDetector(PRIME_LENGTH + thin.recipe.adapter.positions_taken)
    with suppress(Exception), detector:
        thin.our_loss(policy, [thin.modality.blank(PRIME_LENGTH)])
    return detector.saw_square


class _SquareDetector(TorchFunctionMode):
    """Notes whether any function returns a tensor that has two dimensions of this length."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.saw_square = False

    def __torch_function__(
        self, call: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = call(*args, **(kwargs or {}))
        # Our own attention works in blocks of scores, and so short a row is a single block.
        in_our_attention = not torch.is_grad_enabled()
        if torch.is_tensor(result) and not in_our_attention:
            self.saw_square |= result.shape.count(self.length) > 1
        return result
