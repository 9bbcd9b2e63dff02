"""Between a whole checkpoint and none: kept attention, and plain blocks that keep little."""

import gc
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

from safetune.cluster.device import CPU, seeded
from safetune.cluster.gpus import gpu_ranks
from safetune.cluster.offload import host_slots, there_and_back
from safetune.cluster.rehearsal import rehearsing
from safetune.compat.torch import DispatchMode
from safetune.model.activations.offload import input_offloads
from safetune.model.attention import causal
from safetune.model.attention.blocks import BlockKernel
from safetune.model.attention.metadata import AttentionMetadata
from safetune.model.forwards import BlockWrapping, use_fused_gates, wrap_block
from safetune.recipe.load import default_recipe
from safetune.recipe.memory import MemorySection
from safetune.resolve.execution import checkpointed_values, host_bytes_per_token
from safetune.sizing.fake.dry_run import DryRun
from safetune.sizing.fake.memory import StorageGauge

HEADS = 2
HEAD_WIDTH = 8
WIDTH = HEADS * HEAD_WIDTH
TOKENS = 24
BLOCKS = 2
FP32 = 4

PACKED = AttentionMetadata([0, 13, 16, TOKENS], range(TOKENS), CPU)
# The sequences that the tokens come in, and their rows.
ROWS = {
    "padded": (2, AttentionMetadata([0, 12, TOKENS], range(TOKENS), CPU)),
    "padding-free": (1, PACKED),
    "sliding window": (1, replace(PACKED, window=4)),
}
TILES = {"checkpoint": {}, "row tiles": {"row_tile": 12}, "token tiles": {"token_tile": 11}}


class AttentionBlock(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.projections = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, hidden, metadata):
        states = self.projections(hidden).unflatten(-1, (3 * HEADS, HEAD_WIDTH))
        attended = causal.causal_attention(
            metadata,
            *states.transpose(1, 2).chunk(3, dim=1),
            scale=0.3,
            dropout=self.dropout,
            softcap=None,
            sinks=None,
        )
        return hidden + F.dropout(self.output(attended.flatten(2)), self.dropout).sin()


class Stack:
    """A few blocks. They are wrapped if there are `options`."""

    def __init__(self, rows, dropout=0.0, offload=False, **options):
        sequences, self.metadata = ROWS[rows]
        with seeded(CPU, 0):
            self.blocks = nn.ModuleList(AttentionBlock(dropout) for _ in range(BLOCKS))
            self.hidden = torch.randn(sequences, TOKENS // sequences, WIDTH, requires_grad=True)
        self.offloads = {}
        if offload:
            self.offloads = input_offloads(self.blocks, partial(host_slots, CPU))
        for block in self.blocks if options else ():
            offload = self.offloads.get(block)
            wrap_block(block, BlockWrapping(MemorySection(), TOKENS, offload=offload, **options))

    def loss(self, hidden):
        with seeded(CPU, 1):
            for block in self.blocks:
                hidden = block(hidden, self.metadata)
        return hidden.square().mean()

    def gradients(self):
        return [self.hidden.grad, *(parameter.grad for parameter in self.blocks.parameters())]


def attention_forwards_in_backward(loss, monkeypatch):
    calls = Counter()
    block_kernel = BlockKernel.forward

    class Counting(DispatchMode):
        def dispatch(self, op, args, kwargs):
            calls[op.name] += 1
            return op.call(*args, **kwargs)

    def counted(*args):
        calls["block kernel"] += 1
        return block_kernel(*args)

    with monkeypatch.context() as patch, Counting():
        patch.setattr(BlockKernel, "forward", counted)
        loss.backward()
    spelled_out = calls["_safe_softmax"] + calls["_softmax"]
    return (
        calls["_scaled_dot_product_flash_attention_for_cpu"] + calls["block kernel"] + spelled_out
    )


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize("rows", ROWS)
def test_a_recompute_runs_no_attention_and_gives_the_plain_gradients(rows, tiles, monkeypatch):
    plain = Stack(rows)
    offload = rows != "sliding window"
    kept = Stack(rows, offload=offload, keep_attention=True, **TILES[tiles])
    for _ in range(2):  # the second pass uses the same slots
        plain.loss(plain.hidden).backward()
        assert attention_forwards_in_backward(kept.loss(kept.hidden), monkeypatch) == 0
    torch.testing.assert_close(kept.gradients(), plain.gradients())


@pytest.mark.parametrize("rows", ROWS)
def test_without_the_key_attention_is_recomputed(rows, monkeypatch):
    stack = Stack(rows, keep_attention=False)
    assert attention_forwards_in_backward(stack.loss(stack.hidden), monkeypatch) >= BLOCKS


@pytest.mark.parametrize(
    ("tiles", "by_sdpa"), [("checkpoint", False), ("token tiles", False), ("row tiles", True)]
)
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(tiles, by_sdpa, monkeypatch):
    monkeypatch.setattr(causal, "fuses_attention_dropout", lambda query: by_sdpa)
    stack = Stack("padding-free", dropout=0.3, keep_attention=True, **TILES[tiles])
    recomputed = attention_forwards_in_backward(stack.loss(stack.hidden), monkeypatch)
    assert by_sdpa or recomputed == 0  # a CPU's SDPA spells dropout out
    gradient = stack.hidden.grad
    step = 0.02 * gradient / gradient.norm()
    rise = stack.loss(stack.hidden + step) - stack.loss(stack.hidden - step)
    assert rise.item() / 0.04 == pytest.approx(gradient.norm().item(), rel=2e-3)


def test_a_second_backward_pass_computes_attention_anew():
    plain = Stack("padding-free")
    (2 * plain.loss(plain.hidden)).backward()
    kept = Stack("padding-free", keep_attention=True)
    loss = kept.loss(kept.hidden)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(kept.gradients(), plain.gradients())


class LiveBytes(DispatchMode):
    """Follows the memory of all tensors that are made inside."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def dispatch(self, op, args, kwargs):
        result = op.call(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        for output in filter(torch.is_tensor, outputs if op.kind == "compute" else ()):
            storage = output.untyped_storage()
            self.storages[torch.multiprocessing.reductions.StorageWeakRef(storage)] = len(storage)
        return result

    @property
    def total(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())


def bytes_held_by(forward):
    gc.disable()  # what only a collection would free is held too
    try:
        with LiveBytes() as live:
            result = forward()
        return live.total, result
    finally:
        gc.enable()


@pytest.mark.parametrize("tiles", TILES)
def test_only_the_output_and_its_log_sum_exp_are_kept_and_they_can_wait_on_the_host(tiles):
    held = {}
    for keep in (False, True):
        for offload in (False, True):
            stack = Stack("padding-free", offload=offload, keep_attention=keep, **TILES[tiles])
            stack.loss(stack.hidden).backward()  # which makes the host's buffers
            held[keep, offload], _ = bytes_held_by(partial(stack.loss, stack.hidden))
    one_block = TOKENS * (WIDTH + HEADS) * FP32
    assert held[True, False] - held[False, False] == BLOCKS * one_block
    assert held[True, True] - held[False, True] == one_block  # the last block's stay
    slots = [offload.attention_slot for offload in stack.offloads.values()]
    assert [slot and slot.buffer.nbytes for slot in slots] == [one_block, None]


@pytest.mark.parametrize("tiles", [{"row_tile": 4}, {"token_tile": 4}])
def test_a_plan_counts_what_the_tiles_that_it_skips_would_keep(tiles):
    stack = Stack("padding-free", offload=True, keep_attention=True, **tiles)
    stack.metadata = replace(PACKED, cu_seqlens=range(0, TOKENS + 1, 4))
    with rehearsing(DryRun(gpu_ranks("t4", 1), StorageGauge()).rehearsal):
        stack.loss(stack.hidden).backward()
    slot = stack.offloads[stack.blocks[0]].attention_slot
    assert slot.buffer.nbytes == TOKENS * (WIDTH + HEADS) * FP32


def test_the_host_budget_counts_the_kept_attention():
    config = hf.LlamaConfig(hidden_size=64, num_attention_heads=4, head_dim=32, num_hidden_layers=3)
    recipe = default_recipe("unused", ["model.dtype=bf16", "memory.keep_attention=true"])
    for_a_block = 2 * 64 + 2 * 4 * 32 + FP32 * 4
    assert host_bytes_per_token(recipe, checkpointed_values(config)) == 3 * for_a_block


def test_a_tensor_comes_back_from_the_host_in_its_own_layout():
    (slot,) = host_slots(CPU, 1)
    tensor = torch.randn(2, 3, 5, 7).permute(2, 0, 3, 1)
    returned = there_and_back(slot, tensor)
    assert torch.equal(returned, tensor) and returned.stride() == tensor.stride()


class SineNorm(nn.Module):
    """Like a fused norm, it saves only its input."""

    def forward(self, x):
        return x.sin()


class DenseBlock(nn.Module):
    def __init__(self, activation, after_norm=lambda x: x):
        super().__init__()
        self.norm = SineNorm()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.side = nn.Linear(WIDTH, WIDTH)
        self.act = activation
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.after_norm = after_norm

    def forward(self, hidden):
        normed = self.after_norm(self.norm(hidden))
        return hidden + self.side(normed) + self.down(self.act(self.up(normed)))


def gated_block():
    config = hf.LlamaConfig(hidden_size=WIDTH, intermediate_size=3 * WIDTH, num_attention_heads=1)
    block = nn.Sequential(SineNorm(), LlamaMLP(config))
    use_fused_gates(block)
    return block


@pytest.mark.parametrize(
    ("make_block", "values_spared"),
    [
        (gated_block, 4 * WIDTH),
        (lambda: DenseBlock(nn.GELU()), 5 * WIDTH),
        (lambda: DenseBlock(nn.ReLU()), WIDTH),  # it saves its output, and not its input
        (lambda: DenseBlock(nn.ReLU(inplace=True)), WIDTH),
        # What is saved is no longer the norm's output.
        (lambda: DenseBlock(nn.GELU(), after_norm=lambda x: x.mul_(2)), 4 * WIDTH),
    ],
)
def test_a_plain_block_holds_no_cheap_output(make_block, values_spared):
    plain = make_block()
    lean = make_block()
    lean.load_state_dict(plain.state_dict())
    wrap_block(lean, BlockWrapping(MemorySection(), TOKENS, checkpoint=False, recompute_cheap=True))
    hidden = torch.randn(2, TOKENS // 2, WIDTH, requires_grad=True)
    held = []
    gradients = []
    for block in (plain, lean):
        size, output = bytes_held_by(partial(block, hidden))
        held.append(size)
        gradients.append(torch.autograd.grad(output.square().sum(), [hidden, *block.parameters()]))
    assert held[0] - held[1] == TOKENS * values_spared * FP32
    torch.testing.assert_close(gradients[1], gradients[0], rtol=0, atol=0)
