"""The gather engine on toy models: what it holds under each limit, and the uses that it follows."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import jobs
from torch import nn

from safetune.cluster.gpus import gpu_ranks
from safetune.cluster.rehearsal import rehearsing
from safetune.compat.torch import DispatchMode
from safetune.errors import SafetuneError
from safetune.execution.layout import layout_for
from safetune.model.forwards import BlockWrapping, wrap_block
from safetune.model.units import resident_parameters
from safetune.recipe.load import default_recipe
from safetune.sizing.fake.dry_run import DryRun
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
    def __init__(self, depth=4):
        super().__init__()
        self.embedding = nn.Embedding(5, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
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

    def __init__(self, model, overrides, indivisible=(), wrapping=None):
        ranks = jobs.ranks_here()
        recipe = default_recipe("unused", ["model.dtype=fp32", "train.clip=0", *overrides])
        layout = layout_for(recipe, ranks.size)
        config = deepspeed_config(recipe, layout, model.blocks, pin_memory=False)
        list(give_storage(list(model.parameters()), set(), config, ranks.device))
        self.model = model
        self.gathers = Gathers(layout, ranks.device)
        for block in model.blocks:
            if wrapping is None:
                self.gathers.attach_block(block, row_tiles=False)
                continue
            gather = partial(self.gathers.attach_block, row_tiles="row_tile" in wrapping)
            wrap_block(block, BlockWrapping(recipe.memory, IDS.numel(), gather=gather, **wrapping))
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


def waits_for_the_link(depth, wrapping, *overrides):
    """Return how long compute waits in a second step, on a plan's timeline.

    Gathering an element of a weight takes one second, and so does each product with it. Reducing
    gradients takes none, but has to wait for the link.
    """
    model = Plain(depth)
    sharded = Sharded(model, overrides, wrapping=wrapping)
    sharded.gathers.prefetch_head(model.head)
    sharded.gathers.reduce_between_gathers(sharded.engine)
    sharded.step()
    rates = replace(gpu_ranks("a100-40", 2).rates("bf16"), tflops=1e-12, link_gb_per_s=1e-9)
    dry_run = DryRun(gpu_ranks("a100-40", 2), rates=rates)
    timeline = dry_run.timeline

    def on_gather(buffers, group_size):
        timeline.send(sum(buffer.numel() for buffer in buffers), across_nodes=False)

    class Timed(DispatchMode):
        def dispatch(self, op, args, kwargs):
            if op.name == "mm":
                elements = args[0].numel() * args[1].shape[1] // IDS.numel()
                timeline.run_kernel(elements, bytes_moved=0, is_attention=False, repeats=1)
            if op.kind == "collective" and not timeline.is_overlapping:
                timeline.send(0, across_nodes=False)
            return op.call(*args, **kwargs)

    with rehearsing(replace(dry_run.rehearsal, on_gather=on_gather)), Timed():
        sharded.step()
    return round(timeline.work.seconds.link_wait)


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
    "zero.prefetch=2": [2 * BLOCK, BLOCK],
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

MLP_SIZE = BLOCK - ATTENTION
PLAIN = {"checkpoint": False}
ROW_TILES = {"row_tile": IDS.numel()}
SMALL_BUCKET = f"zero.config={{zero_optimization: {{reduce_bucket_size: {BLOCK + ATTENTION}}}}}"
# The waits of one more block. A trained weight has one product in forward and two in backward.
# With prefetch 1, only attention's compute is left to hide the gather of an MLP.
IN_FORWARD = MLP_SIZE - ATTENTION
WAITS = {
    "checkpointed": ({}, 1, IN_FORWARD + MLP_SIZE - 3 * ATTENTION),
    "plain": (PLAIN, 1, IN_FORWARD + MLP_SIZE - 2 * ATTENTION),
    "checkpointed, prefetch 2": ({}, 2, 0),
    "plain, prefetch 2": (PLAIN, 2, 0),
    "row tiles, prefetch 2": (ROW_TILES, 2, 0),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    calls = {("held", limit): (held_in_the_blocks, limit) for limit in LIMITS}
    calls |= {("awkward", limit): (worst_gradient_error, limit) for limit in AWKWARD_LIMITS}
    for name, (wrapping, prefetch, _) in WAITS.items():
        for depth in (3, 4):
            overrides = f"zero.prefetch={prefetch}", SMALL_BUCKET
            calls["waits", name, depth] = (waits_for_the_link, depth, wrapping, *overrides)
    calls["indivisible"] = (unlike_calls_inside_an_indivisible_module,)
    calls["frozen read"] = (a_frozen_weight_read_outside_every_module,)
    calls["one order"] = (blocks_called_in_an_order, False)
    calls["two orders"] = (blocks_called_in_an_order, True)
    return jobs.on_ranks(2, tmp_path_factory.mktemp("gathers"), calls)


@pytest.mark.parametrize("limit", LIMITS)
def test_each_limit_sets_what_is_held(ran, limit):
    assert ran["held", limit] == [LIMITS[limit]] * 2


@pytest.mark.parametrize("name", WAITS)
def test_compute_hides_as_much_of_a_gather_as_the_window_allows(ran, name):
    *_, for_each_block = WAITS[name]
    assert ran["waits", name, 4][0] - ran["waits", name, 3][0] == for_each_block


@pytest.mark.parametrize("name", [name for name in WAITS if "prefetch 2" in name])
def test_with_room_for_two_blocks_only_what_no_compute_precedes_is_waited_for(ran, name):
    embedding = 2 * 5 * WIDTH  # it is trained, and so is gathered for its backward too
    first_block = BLOCK
    if WAITS[name][0] is not ROW_TILES:  # those need a trained MLP before they begin
        first_block -= ATTENTION
    assert ran["waits", name, 4][0] == embedding + first_block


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
