"""A recompute sees the forward context of its own pass, whichever passes have run since."""

import gc
import weakref

import pytest
import torch
from torch import nn

from safetune.model.context import NO_PASS, ForwardContext, current_context
from safetune.model.forwards import BlockWrapping, wrap_block
from safetune.recipe.memory import MemorySection

WRAPPINGS = {
    "checkpoint": {},
    "MLP tiles": {"mlp_tiles": True},
    "row tiles": {"row_tile": 1},
    "row tiles around MLP tiles": {"row_tile": 1, "mlp_tiles": True},
}


class ScaledMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return (self.linear(x) * current_context().balancing_scale).sin()


class Block(nn.Module):
    """Its result depends on the context, and it counts tokens as the experts' load does."""

    def __init__(self):
        super().__init__()
        self.mlp = ScaledMLP()
        self.counted = 0

    def forward(self, hidden):
        context = current_context()
        if context.counts_routes:
            self.counted += int(context.real_tokens.sum())
        return hidden + self.mlp(hidden * context.real_tokens[..., None])


def wrapped(block, options):
    wrap_block(block, BlockWrapping(MemorySection(tile_tokens=2), max_tokens=15, **options))
    return block


def gradients_of_two_passes(block):
    """Both forward passes run before either backward, each under a context of its own."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3, 5, 4, generator=generator, requires_grad=True)
    losses = []
    for scale in (1.0, 3.0):
        real_tokens = torch.rand(3, 5, generator=generator) < 0.7
        context = ForwardContext(real_tokens=real_tokens, counts_routes=True, balancing_scale=scale)
        with context.active():
            losses.append(block(hidden).square().sum())
    assert current_context() is NO_PASS
    for loss in losses:
        loss.backward()
    return [hidden.grad, *(parameter.grad for parameter in block.parameters())]


@pytest.mark.parametrize("name", WRAPPINGS)
def test_a_recompute_sees_its_own_pass_and_counts_nothing_twice(name):
    plain = Block()
    block = Block()
    block.load_state_dict(plain.state_dict())
    gradients = gradients_of_two_passes(wrapped(block, WRAPPINGS[name]))
    torch.testing.assert_close(gradients, gradients_of_two_passes(plain))
    assert block.counted == plain.counted > 0


@pytest.mark.parametrize("name", WRAPPINGS)
def test_a_loss_that_the_context_holds_does_not_keep_itself_alive(name):
    block = wrapped(Block(), WRAPPINGS[name])

    def run():
        losses = []
        context = ForwardContext(head=losses.append, real_tokens=torch.ones(3, 5, dtype=torch.bool))
        with context.active():
            losses.append(block(torch.ones(3, 5, 4)).sum())
        return weakref.ref(losses[0])

    gc.disable()
    try:
        assert run()() is None
    finally:
        gc.enable()
