"""The gather engine on toy models: what it holds under each limit, and the uses that it follows."""

import copy

import pytest
import torch
from support import jobs
from torch import nn

from safetune.errors import SafetuneError
from safetune.execution.layout import layout_for
from safetune.model.units import resident_parameters
from safetune.recipe.load import default_recipe
from safetune.zero.engine import backward, start_engine, update
from safetune.zero.gathers import Gathers
from safetune.zero.settings import deepspeed_config
from safetune.zero.state import TrainableState
from safetune.zero.storage import give_storage

WIDTH = 8
ATTENTION = WIDTH * WIDTH  # elements
BLOCK = 5 * ATTENTION
IDS = torch.tensor([[1, 4, 2]])


class MLP(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = MLP()

    def forward(self, hidden):
        hidden = hidden + self.attention(hidden)
        return hidden + self.mlp(hidden.tanh())


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 5, bias=False)

    def embed(self, ids):
        return self.embedding(ids)

    def forward(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden.tanh()).square().mean()


class ReturnsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, WIDTH))

    def forward(self):
        return self.weight


class Awkward(Plain):
    """Uses its weights in each of the odd ways that some family does."""

    def __init__(self):
        super().__init__()
        self.head.weight = self.embedding.weight
        self.blocks[2].mlp = self.blocks[1].mlp
        self.positions = nn.Embedding(3, WIDTH)
        self.projector = nn.Linear(WIDTH, WIDTH)
        self.projector.weight = self.blocks[0].attention.weight
        self.scale = ReturnsItsWeight()

    def embed(self, ids):
        hidden = self.projector(self.embedding(ids))
        hidden += self.positions.weight  # in place on a view, and a read without a call
        return hidden * self.scale()


class Sharded:
    """A toy model under DeepSpeed, with every parameter sharded and trained."""

    def __init__(self, model, overrides, indivisible=()):
        ranks = jobs.ranks_here()
        recipe = default_recipe("unused", ["model.dtype=fp32", "train.clip=0", *overrides])
        layout = layout_for(recipe, ranks.size)
        config = deepspeed_config(recipe, layout, model.blocks, pin_memory=False)
        list(give_storage(list(model.parameters()), set(), config, ranks.device))
        self.model = model
        self.gathers = Gathers(layout, ranks.device)
        for block in model.blocks:
            self.gathers.attach_block(block, row_tiles=False)
        self.engine = start_engine(recipe, model, config)
        self.gathers.attach_other_modules(self.engine.module, indivisible)

    def step(self):
        self.engine.set_gradient_accumulation_boundary(True)
        backward(self.engine, self.engine(lambda: self.model(IDS)))
        self.gathers.release()
        assert held(self.model) == 0
        update(self.engine, lr=0.0)


def held(module):
    """The elements that are gathered, or on their way."""
    return sum(p.ds_numel for p in module.parameters() if getattr(p, "gather_lease", None))


def held_in_the_blocks(*overrides):
    """While the first block and the head run, in the second step, when the order is known."""
    model = Plain()
    sharded = Sharded(model, overrides)
    sharded.step()
    counts = []
    for module in model.blocks[0], model.head:
        module.register_forward_pre_hook(lambda *_: counts.append(held(model.blocks)))
    sharded.step()
    return counts


def worst_gradient_error(*overrides):
    torch.manual_seed(0)
    model = Awkward()
    reference = copy.deepcopy(model)
    reference(IDS).backward()
    sharded = Sharded(model, overrides)
    state = TrainableState(sharded.engine, dict(model.named_parameters()))
    sharded.step()
    sharded.step()
    share = 1 - 0.9**2  # of a constant gradient in Adam's first moment, after two steps
    return max(
        float((state.read(name, "exp_avg") / share - parameter.grad).abs().max())
        for name, parameter in reference.named_parameters()
    )


def unlike_calls_inside_an_indivisible_module():
    torch.manual_seed(0)
    model = Plain()
    mlp = model.head = MLP()
    expected = mlp[0](torch.ones(WIDTH))
    calls = 1 + jobs.ranks_here().rank
    mlp.forward = lambda x: sum(mlp[0](x) for _ in range(calls))
    sharded = Sharded(model, [], indivisible=[mlp])
    with torch.no_grad():
        output = sharded.engine(lambda: mlp(torch.ones(WIDTH)))
    return torch.allclose(output, calls * expected) and held(model) == 0


def a_frozen_weight_read_outside_every_module():
    torch.manual_seed(0)
    model = Plain().requires_grad_(False)
    model.blocks.requires_grad_(True)
    expected = model.head.weight.clone()
    sharded = Sharded(model, [])
    with torch.no_grad():
        read = sharded.engine(lambda: model.head.weight.clone())
    return torch.equal(read, expected) and held(model) == 0


def blocks_called_in_an_order(differs_by_rank):
    """Returns the error of the check, if it has one. The blocks are of one size, so none hangs."""
    torch.manual_seed(0)
    model = Plain()
    blocks = list(model.blocks)
    if differs_by_rank and jobs.ranks_here().first:
        blocks.reverse()
    sharded = Sharded(model, [])
    with torch.no_grad():
        sharded.engine(lambda: nn.Sequential(*blocks)(torch.ones(WIDTH)))
    try:
        sharded.gathers.order.check(jobs.ranks_here())
    except SafetuneError as error:
        return str(error)
    return None


def sizes(**values):
    listed = ", ".join(f"stage3_{key}: {value}" for key, value in values.items())
    return f"zero.config={{zero_optimization: {{{listed}}}}}"


LARGE = 10**9
LIMITS = {
    "zero.prefetch=1": [BLOCK + ATTENTION, 0],
    "zero.prefetch=0.5": [BLOCK, 0],
    "zero.prefetch=2": [2 * BLOCK, 0],
    f"zero.reuse_distance={BLOCK - 1}": [BLOCK + ATTENTION, 0],
    f"zero.reuse_distance={BLOCK}": [BLOCK + ATTENTION, BLOCK],
    f"zero.reuse_distance={3 * BLOCK}": [BLOCK + ATTENTION, 2 * BLOCK],
    sizes(max_reuse_distance=LARGE): [BLOCK + ATTENTION, 4 * BLOCK],
    sizes(max_live_parameters=0): [BLOCK, 0],
    sizes(max_live_parameters=3 * BLOCK): [3 * BLOCK, 0],
    sizes(max_live_parameters=LARGE): [4 * BLOCK, 0],
    sizes(max_live_parameters=LARGE, prefetch_bucket_size=BLOCK): [2 * BLOCK, 0],
    sizes(prefetch_bucket_size=0): [BLOCK, 0],
}
AWKWARD_LIMITS = ["zero.prefetch=0.5", "zero.prefetch=9", f"zero.reuse_distance={LARGE}"]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    calls = {("held", limit): (held_in_the_blocks, limit) for limit in LIMITS}
    calls |= {("awkward", limit): (worst_gradient_error, limit) for limit in AWKWARD_LIMITS}
    calls["indivisible"] = (unlike_calls_inside_an_indivisible_module,)
    calls["frozen read"] = (a_frozen_weight_read_outside_every_module,)
    calls["one order"] = (blocks_called_in_an_order, False)
    calls["two orders"] = (blocks_called_in_an_order, True)
    return jobs.on_ranks(2, tmp_path_factory.mktemp("gathers"), calls)


@pytest.mark.parametrize("limit", LIMITS)
def test_each_limit_sets_what_is_held(ran, limit):
    assert ran["held", limit] == [LIMITS[limit]] * 2


@pytest.mark.parametrize("limit", AWKWARD_LIMITS)
def test_tied_shared_and_directly_read_weights_get_the_plain_gradient(ran, limit):
    assert ran["awkward", limit] == pytest.approx([0, 0], abs=1e-5)


def test_ranks_may_call_an_indivisible_modules_children_unlike_often(ran):
    assert ran["indivisible"] == [True, True]


def test_a_pass_may_read_a_frozen_weight_without_calling_the_model(ran):
    assert ran["frozen read"] == [True, True]


def test_ranks_that_gather_in_different_orders_are_stopped(ran):
    assert ran["one order"] == [None, None]
    assert all("the same order" in error for error in ran["two orders"])


def test_the_persistence_threshold_keeps_small_weights_whole():
    model = Block()
    recipe = default_recipe("unused", [sizes(param_persistence_threshold=ATTENTION)])
    assert resident_parameters(layout_for(recipe, 2), model, []) == {model.attention.weight}
