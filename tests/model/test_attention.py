"""Attention without a mask gives what transformers gives each row alone, with no host wait."""

import random
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import token_rows
from support import jobs, plain
from torch.utils._python_dispatch import TorchDispatchMode

from safetune.compat.torch import flash_backward, flash_forward
from safetune.compat.transformers import packs_not_looked_for
from safetune.data.sample import Example
from safetune.modalities.text import Modality
from safetune.model.activations.long_rows import token_tiles
from safetune.model.attention import blocks, causal, flash
from safetune.model.attention.context_parallel import ContextParallelGroup
from safetune.model.attention.function import Attention
from safetune.model.attention.interface import use_mask_free_attention
from safetune.model.attention.metadata import AttentionMetadata, Spans
from safetune.model.context import ForwardContext

CPU = torch.device("cpu")


@contextmanager
def without_masks(metadata):
    """As `Policy` runs the model. With no metadata, transformers is left to itself."""
    if metadata is None:
        yield
        return
    with ForwardContext(attention=metadata).active(), packs_not_looked_for():
        yield


def two_packs(rows):
    """Of unequal length, so that one is padded."""
    packs = [[row["input_ids"] for row in part] for part in (rows[:3], rows[3:])]
    ids = [np.concatenate(pack) for pack in packs]
    positions = [np.concatenate([np.arange(len(row)) for row in pack]) for pack in packs]
    return Modality(None).collate(
        [Example(i, i, p) for i, p in zip(ids, positions, strict=True)]
    ), map(len, ids)


def lean_logits(model, batch, device=CPU):
    with without_masks(AttentionMetadata.from_inputs(batch, device)):
        return model(
            **{key: value.to(device) for key, value in batch.items()}, use_cache=False
        ).logits


def logits_and_gradient(model, logits):
    return logits.float(), torch.autograd.grad(
        logits.float().sin().mean(), model.get_input_embeddings().weight
    )[0]


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2", "neox", "opt"])
def test_packed_rows_equal_rows_alone(tiny, family):
    compare_packed_rows(tiny(family), "cpu", torch.float32, 1e-5)


def compare_packed_rows_on_a_card(folder):
    compare_packed_rows(folder, "cuda", torch.bfloat16, 0.1)


@pytest.mark.gpu
@pytest.mark.long
def test_packed_rows_equal_rows_alone_on_a_card(tiny, tmp_path):
    calls = {
        family: (compare_packed_rows_on_a_card, tiny(family)) for family in ("qwen3", "gemma2")
    }
    assert jobs.on_ranks(1, tmp_path, calls, gpu=True) == {"qwen3": [None], "gemma2": [None]}


def compare_packed_rows(folder, device, dtype, tolerance):
    model, rows = plain.base_model(folder).to(device, dtype), token_rows(5, 20)
    alone = [
        model(input_ids=torch.tensor([row["input_ids"]], device=device)).logits[0] for row in rows
    ]
    expected = logits_and_gradient(model, torch.cat(alone))

    use_mask_free_attention(model)
    batch, lengths = two_packs(rows)
    logits = lean_logits(model, batch, torch.device(device))
    found = logits_and_gradient(
        model, torch.cat([pack[:length] for pack, length in zip(logits, lengths, strict=True)])
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    for ours, theirs in zip(
        found, expected, strict=True
    ):  # gradients are too small for that to bind
        assert (ours - theirs).float().norm() < tolerance * theirs.float().norm()


@pytest.mark.parametrize(("dtype", "grouped"), [(torch.float32, False), (torch.bfloat16, True)])
def test_grouped_heads_reach_only_a_kernel_that_fuses_them(tiny, monkeypatch, dtype, grouped):
    model, kernel, seen = (
        plain.base_model(tiny("llama")).to(dtype),
        F.scaled_dot_product_attention,
        set(),
    )
    monkeypatch.setattr(
        F,
        "scaled_dot_product_attention",
        lambda q, k, v, **o: seen.add(q.shape != k.shape) or kernel(q, k, v, **o),
    )
    use_mask_free_attention(model)
    lean_logits(model, {"input_ids": torch.tensor([[5, 6, 7]])})
    assert seen == {grouped}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_caller_with_a_mask_of_their_own_gets_it(tiny, family):
    model = plain.base_model(tiny(family))
    batch = {
        "input_ids": torch.tensor([[0, 0, 5, 6, 7]]),
        "attention_mask": torch.tensor([[0, 0, 1, 1, 1]]),
    }
    expected = model(**batch).logits
    use_mask_free_attention(model)
    assert torch.equal(model(**batch).logits, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_pass_reads_no_value_back_from_the_device(tiny, family):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function.name() in (
                "aten::_local_scalar_dense",
                "aten::nonzero",
                "aten::equal",
            )
            return function(*args, **kwargs or {})

    def reads(batch, lean):
        with (
            without_masks(AttentionMetadata.from_inputs(batch, CPU) if lean else None),
            Reads() as mode,
        ):
            model(**batch, use_cache=False).logits.sum().backward()
        return mode.count

    model, batches = (
        plain.base_model(tiny(family)),
        [{"input_ids": torch.tensor([[5, 6, 7]])}, two_packs(token_rows(5))[0]],
    )
    assert all(reads(batch, False) for batch in batches)
    use_mask_free_attention(model)
    assert not any(reads(batch, True) for batch in batches)


def scores_of(query, key, query_edges, key_edges, causal, window, scale):
    """[heads, queries, keys], spelt out as the flash kernel's documentation has it."""
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(query_edges), pairwise(key_edges), strict=True):
        behind = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)
        seen[a:b, c:d] = ((behind >= 0) | (not causal)) & (behind < (window or d))
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return scale * torch.einsum("qhw,khw->hqk", query, key), seen.log()


def weighted(shares, value):
    return torch.einsum(
        "hqk,khw->qhw", shares, value.repeat_interleave(len(shares) // value.shape[1], 1)
    )


def flash_on_the_cpu(monkeypatch, fault=None):
    def forward(states, rows, causal, window, scale):
        if fault == "fails":
            raise RuntimeError("no kernel image is available")
        window = None if fault == "no window" else window
        scores = sum(
            scores_of(*states[:2], rows[0].tolist(), rows[1].tolist(), causal, window, scale)
        )
        return weighted(scores.softmax(-1), states[2]), scores.logsumexp(-1)

    @torch.enable_grad()
    def backward(states, rows, causal, window, scale):
        grad, *leaves, output, lse = states
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        scores = sum(
            scores_of(*leaves[:2], rows[0].tolist(), rows[1].tolist(), causal, window, scale)
        )
        shares = (scores - lse[..., None]).exp()
        total = (weighted(shares, leaves[2]) * grad).sum() - (
            shares.sum(-1).T * (grad * output).sum(-1).detach()
        ).sum()
        return torch.autograd.grad(total * (0.5 if fault == "gradient" else 1), leaves)

    monkeypatch.setattr(flash, "flash_forward", forward)
    monkeypatch.setattr(flash, "flash_backward", backward)


@pytest.mark.parametrize("seed", range(24))
def test_both_kernels_give_spelt_out_attention(monkeypatch, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    queries, window = (
        [draw.randint(1, 12) for _ in range(draw.randint(1, 3))],
        draw.choice([None, 1, 5]),
    )
    keys, cap = (
        [queries[0] + draw.choice([0, 3, 17]), *queries[1:]],
        draw.choice([None, 1.5]) if seed % 2 else None,
    )
    spans, key_heads = Spans(queries, keys, window, CPU), draw.choice([1, 2, 6])
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr(blocks, "MIN_BLOCK_SIDE", draw.choice([3, 7, 64]))
    flash_on_the_cpu(monkeypatch)
    shapes = (sum(queries), 6, 8), (sum(keys), key_heads, 8), (sum(keys), key_heads, 8), (6,)
    leaves, grad = (
        [torch.randn(shape, requires_grad=True) for shape in shapes],
        torch.randn(shapes[0]),
    )

    scores, mask = scores_of(
        *leaves[:2], [0, *accumulate(queries)], [0, *accumulate(keys)], True, window, 0.3
    )
    scores = (cap * (scores / cap).tanh() if cap else scores) + mask
    with_sinks = torch.cat([scores, leaves[3][:, None, None].expand(-1, sum(queries), 1)], -1)
    expected = weighted(with_sinks.softmax(-1)[..., :-1], leaves[2])
    kernel = blocks.BlockKernel(spans, 0.3, cap) if seed % 2 else flash.FlashKernel(spans, 0.3, 5)
    found = Attention.apply(kernel, *leaves, None)
    results = [(output, *torch.autograd.grad(output, leaves, grad)) for output in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_dropout_draws_the_same_in_backward(monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr(blocks, "MIN_BLOCK_SIDE", 3)
    torch.manual_seed(0)
    (query, key), spans = torch.randn(2, 8, 1, 8, requires_grad=True), Spans([8], [8], 5, CPU)
    value = torch.eye(8)[:, None].requires_grad_()  # so that the output shows what was dropped
    found = Attention.apply(
        blocks.BlockKernel(spans, 0.3, None, 0.4, 7), query, key, value, None, None
    )
    shares = sum(scores_of(query, key, [0, 8], [0, 8], True, 5, 0.3)).softmax(-1)
    kept = found[:, 0] != 0
    assert 0 < kept.sum() < (shares > 0).sum()
    expected, grad = weighted(shares * kept / 0.6, value), torch.randn(8, 1, 8)
    torch.testing.assert_close(
        *[(o, *torch.autograd.grad(o, [query, key, value], grad)) for o in (found, expected)]
    )


@pytest.mark.parametrize(
    ("fault", "said"),
    [(None, ""), ("fails", "no kernel image"), ("gradient", "50% off"), ("no window", "% off")],
)
def test_the_flash_kernel_proves_itself_or_steps_aside(tiny, monkeypatch, capsys, fault, said):
    model, batch = plain.base_model(tiny("mistral")), two_packs(token_rows(5))[0]
    use_mask_free_attention(model)
    expected = logits_and_gradient(model, lean_logits(model, batch))
    flash_on_the_cpu(monkeypatch, fault)
    monkeypatch.setattr(causal, "has_flash_kernel", lambda query: True)
    flash.flash_works.cache_clear()
    capsys.readouterr()
    torch.testing.assert_close(
        logits_and_gradient(model, lean_logits(model, batch)), expected, atol=1e-5, rtol=1e-4
    )
    assert [said in line for line in capsys.readouterr().err.splitlines()] == (
        [True] if said else []
    )
    assert flash.flash_works(4, 2, 10, torch.float32, CPU) == (not said)
    flash.flash_works.cache_clear()


def test_the_installed_flash_kernel_takes_our_calls():
    query, key = (
        torch.empty(9, heads, 32, dtype=torch.bfloat16, device="meta") for heads in (4, 2)
    )
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    output, lse = flash_forward((query, key, key), rows := (offsets, offsets, 5, 5), True, 3, 0.1)
    assert output.shape == query.shape and lse.shape == (4, 9)
    assert (
        flash_backward((output, query, key, key, output, lse), rows, True, 3, 0.1)[1].shape
        == key.shape
    )


@pytest.mark.parametrize("seed", range(30))
def test_tiles_take_each_token_once_and_are_linked_where_they_cut_a_row(seed):
    draw = random.Random(seed)
    split = draw.choice([None, ContextParallelGroup(2), ContextParallelGroup(3)])
    count, length, size = (
        1 if split else draw.randint(1, 3),
        draw.randint(6, 40),
        draw.randint(1, 30),
    )
    edges = sorted({*range(0, count * length + 1, length), *draw.sample(range(count * length), 3)})
    held = np.concatenate(split.local_chunks(length)) if split else np.arange(count * length)
    tiles = list(
        token_tiles(
            AttentionMetadata(edges, range(edges[-1]), CPU, split),
            torch.Size([count, length]),
            size,
        )
    )
    assert sorted(token for tile in tiles for token in tile.tokens) == list(range(count * length))
    for tile in tiles:
        assert (
            held.reshape(count, -1)[tile.index].flatten().tolist() == list(tile.tokens)
            and len(tile.tokens) <= size
        )
        assert tile.linked == bool(split or not {tile.tokens.start, tile.tokens.stop} <= set(edges))


@pytest.mark.parametrize("size", [2, 3, 8])
def test_the_ranks_of_a_group_attend_to_as_many_keys(size):
    chunks = ContextParallelGroup(size).chunks(10_007)
    work = [sum(sum(chunk) for owner, chunk in chunks if owner == rank) for rank in range(size)]
    assert max(work) < 1.01 * min(work)
