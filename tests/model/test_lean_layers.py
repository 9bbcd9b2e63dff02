"""Layers, tiles and a loss that move fewer bytes, against PEFT and transformers."""

import copy
from collections import Counter

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.pytorch_utils import Conv1D

from safetune.compat.torch import DispatchMode
from safetune.model.activations.mlp_tiles import tiled_parts
from safetune.model.activations.recompute import GradientSums, Recompute
from safetune.model.adapters import lora, methods
from safetune.model.context import ForwardContext
from safetune.model.forwards import use_fused_norms, use_lean_rotary
from safetune.model.kernels.rotary import lean_rotary
from safetune.model.loss import chunked_loss
from safetune.model.weights.linear import use_sharded_linears
from safetune.recipe.memory import MemorySection

WIDTH = 8
WIDE = 128
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    "biased": lambda: nn.Linear(WIDTH, WIDTH),
    "conv1d": lambda: Conv1D(WIDTH, WIDTH),
    "wide": lambda: nn.Linear(WIDE, WIDE, bias=False),
}


class Operations(DispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def dispatch(self, op, args, kwargs):
        if op.kind != "view":
            self.counts[op.name] += 1
        return op.call(*args, **kwargs)


class Gated(nn.Module):
    def __init__(self, make_layer):
        super().__init__()
        self.gate = make_layer()
        self.up = make_layer()
        self.down = make_layer()

    def forward(self, x):
        return self.down(self.gate(x) * self.up(x))


def pefts_and_ours(kind, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["gate", "up", "down"],
        rank_pattern={"up": 4},
        init_lora_weights=False,
        fan_in_fan_out=kind == "conv1d",
        **options,
    )
    plain = peft.inject_adapter_in_model(config, Gated(LAYERS[kind]))
    ours = copy.deepcopy(plain)
    use_sharded_linears(ours)
    methods.use_lean_forwards(ours)
    lora.share_inputs(ours, set(ours.parameters()))
    return plain, ours


def output_and_gradients(model, x):
    torch.manual_seed(1)
    with ForwardContext().active():
        output = model(x)
    output += 1  # some families add their residual in place
    leaves = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    loss = output.square().sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    return output, first, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize(
    ("kind", "tokens"), [("linear", 5), ("biased", 5), ("conv1d", 5), ("biased", 0)]
)
@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.5}, {"bias": "all"}], ids=str)
@pytest.mark.parametrize("input_learns", [False, True])
def test_a_lora_layer_computes_what_pefts_does(kind, tokens, options, input_learns):
    plain, ours = pefts_and_ours(kind, **options)
    x = torch.randn(2, tokens, WIDTH, requires_grad=input_learns)
    expected = output_and_gradients(plain, x)
    for _ in range(2):  # siblings share their input from the second pass on
        torch.testing.assert_close(output_and_gradients(ours, x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dropout", "expected"),
    [
        # The gate and its two gradients, and the siblings' A's and their gradients side by side.
        (0.0, {"mul": 3, "cat": 2}),
        # Each adapter has a mask of its own, so the two siblings' gradients are added.
        (0.5, {"mul": 3, "native_dropout": 3, "mul_": 3, "add": 1}),
    ],
)
def test_updates_and_input_gradients_are_added_within_the_products(dropout, expected):
    _, ours = pefts_and_ours("linear", lora_dropout=dropout)
    x = torch.randn(5, WIDTH, requires_grad=True)
    output_and_gradients(ours, x)
    grad = torch.ones_like(x)
    with ForwardContext().active(), Operations() as operations:
        ours(x).backward(grad)
    others = {name: count for name, count in operations.counts.items() if "mm" not in name}
    assert others == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_round_no_more_than_in_peft(dtype):
    plain, ours = pefts_and_ours("wide")
    x = torch.randn(64, WIDE).to(dtype)
    grad = torch.randn(64, WIDE).to(dtype)

    def results(model, model_dtype):
        leaf = x.to(model_dtype).detach().requires_grad_()
        with ForwardContext().active():
            output = model.to(model_dtype)(leaf)
        leaves = [leaf, *(p for p in model.parameters() if p.requires_grad)]
        return [output, *torch.autograd.grad(output, leaves, grad.to(model_dtype))]

    def error(found):
        return sum((a.double() - b).norm() / b.norm() for a, b in zip(found, exact, strict=True))

    pefts = results(plain, dtype)
    exact = results(plain, torch.float64)  # of the weights as they were just rounded
    for _ in range(2):
        assert error(results(ours, dtype)) <= error(pefts)


def test_a_recompute_skips_the_last_adapted_product():
    _, ours = pefts_and_ours("linear")
    x = torch.randn(5, WIDTH, requires_grad=True)
    recompute = Recompute(skip_unneeded=True)
    base_products = []
    for _ in range(2):
        with Operations() as operations:
            recompute.run(lambda x: x + ours(x), x)
        base_products.append(operations.counts["addmm_"])
    assert base_products == [3, 2]


@pytest.mark.parametrize("tables", [1, 2])
def test_the_lean_rotary_is_transformers_for_any_tables(tables):
    torch.manual_seed(0)
    query = torch.randn(2, 5, 4, WIDTH, requires_grad=True)
    key = torch.randn(2, 5, 2, WIDTH, requires_grad=True)
    cos, sin = torch.randn(2, tables, 5, WIDTH)  # their halves differ

    def results(rotary):
        rotated = rotary(query.transpose(1, 2), key.transpose(1, 2), cos, sin)
        loss = sum(states.sin().sum() for states in rotated)
        return rotated, torch.autograd.grad(loss, [query, key])

    torch.testing.assert_close(results(lean_rotary), results(modeling_llama.apply_rotary_pos_emb))


def small_llama():
    config = hf.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=16,
    )
    return hf.LlamaModel(config)


def test_llama_takes_the_lean_rotary():
    model = small_llama()
    use_lean_rotary(model)
    with Operations() as operations:
        model(torch.arange(5)[None])
    assert operations.counts["addcmul_"] == 2  # for the query and the key


def test_tiles_do_not_copy_a_fused_norms_output():
    (block,) = small_llama().layers
    use_fused_norms(block)
    forwards = tiled_parts(block, MemorySection(tile_tokens=2), 8, skip_unneeded=True)
    with Operations() as operations:
        forwards[block.input_layernorm](torch.randn(1, 8, WIDTH))
    assert not operations.counts["copy_"]


def test_a_norm_of_the_mlps_output_runs_within_its_tiles():
    torch.manual_seed(0)
    config = hf.Gemma2Config(
        hidden_size=WIDTH, intermediate_size=16, num_hidden_layers=1, head_dim=2, vocab_size=16
    )
    (block,) = hf.Gemma2Model(config).requires_grad_(False).layers
    norm = block.post_feedforward_layernorm
    nn.init.normal_(norm.weight)
    x = torch.randn(1, 8, WIDTH, requires_grad=True)
    grad = torch.randn(1, 8, WIDTH)

    def branch(x):
        return x + norm(block.mlp(x))

    expected_output = branch(x)
    expected = torch.autograd.grad(expected_output, x, grad)
    memory = MemorySection(tile_tokens=4)
    for part, forward in tiled_parts(block, memory, 8, skip_unneeded=True).items():
        part.forward = forward
    torch.testing.assert_close(branch(x), expected_output)

    recompute = Recompute(skip_unneeded=True)
    for _ in range(2):
        with Operations() as operations:
            found = torch.autograd.grad(recompute.run(branch, x), x, grad)
        torch.testing.assert_close(found, expected)
    # Two tiles of three layers, each recomputed once and differentiated once.
    assert operations.counts["mm"] + operations.counts["bmm"] == 2 * 3 * 2


def test_small_gradients_are_summed_over_tiles_as_one_tensor():
    shapes = [(2, 3), (3, 2), (4,)]
    parameters = [nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in shapes]
    ramps = [torch.arange(p.numel()).view(p.shape).bfloat16() for p in parameters]
    tiles = [
        [factor * ramp for ramp in ramps] for factor in (256, 1, -256)
    ]  # bf16 would lose the 1
    sums = GradientSums(parameters, several_tiles=True)
    with Operations() as operations:
        for gradients in tiles:
            sums.add(gradients)
        totals = sums.totals()
    torch.testing.assert_close(totals, ramps, rtol=0, atol=0)
    assert operations.counts == {"cat": 3, "_to_copy": 2, "add_": 2}


@pytest.mark.parametrize("summed", [True, False])
def test_the_loss_reads_the_head_once_for_several_slices(monkeypatch, summed):
    monkeypatch.setattr(chunked_loss, "SLICE_LOGITS", 0)
    torch.manual_seed(0)
    head = nn.Linear(WIDTH, 11)
    hidden = torch.randn(300, WIDTH, requires_grad=True)
    positions = torch.randperm(300)[:270]
    targets = torch.randint(11, (270,))
    weights = torch.ones(270) if summed else torch.rand(270)
    leaves = [hidden, *head.parameters()]
    plain = F.cross_entropy(head(hidden[positions]), targets, reduction="none") @ weights

    chunk_sizes = []
    slice_sizes = []
    head.register_forward_pre_hook(lambda _, args: chunk_sizes.append(len(args[0])))

    def losses_of(logits, place):
        slice_sizes.append(len(logits))
        return F.cross_entropy(logits, targets[place], reduction="none")

    loss = chunked_loss.ChunkedLoss(head, losses_of, positions, 11, leaves[1:])
    ours = loss.summed(hidden) if summed else loss.per_token(hidden) @ weights
    assert chunk_sizes == [192, 78] and slice_sizes == [64, 64, 64, 39, 39]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, leaves), torch.autograd.grad(plain, leaves)
    )
