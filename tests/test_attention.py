"""Attention without a mask gives what transformers gives each row alone, and never asks the device a question."""

import numpy as np
import plain
import pytest
import torch
import torch.nn.functional as F
from models import token_rows
from torch.utils._python_dispatch import TorchDispatchMode

from safetune.data.example import Example
from safetune.model.attention import FAMILIES, in_place_of_a_mask, use_row_attention
from safetune.workloads.text import CausalText

CPU = torch.device("cpu")


def two_packs(rows):
    """Of unequal length, so that one is padded."""
    packs = [[row["input_ids"] for row in part] for part in (rows[:3], rows[3:])]
    ids = [np.concatenate(pack) for pack in packs]
    positions = [np.concatenate([np.arange(len(row)) for row in pack]) for pack in packs]
    return CausalText().collate([Example(i, i, p) for i, p in zip(ids, positions, strict=True)])[0], map(len, ids)


def logits_and_gradient(model, logits):
    return logits.float(), torch.autograd.grad(logits.float().sin().mean(), model.get_input_embeddings().weight)[0]


@pytest.mark.parametrize(
    ("family", "longest", "device", "dtype", "tolerance"),
    [
        *((family, 7, "cpu", torch.float32, 1e-5) for family in FAMILIES),
        ("mistral", 20, "cpu", torch.float32, 1e-5),  # longer than its window, so it needs its mask
        pytest.param("qwen3", 20, "cuda", torch.bfloat16, 0.1, marks=pytest.mark.gpu),  # the flash kernel
    ],
)
def test_packed_rows_equal_rows_alone(tiny, family, longest, device, dtype, tolerance):
    model, rows = plain.base_model(tiny(family)).to(device, dtype), token_rows(5, longest)
    alone = [model(input_ids=torch.tensor([row["input_ids"]], device=device)).logits[0] for row in rows]
    expected = logits_and_gradient(model, torch.cat(alone))

    use_row_attention(model.config)
    batch, lengths = two_packs(rows)
    more = in_place_of_a_mask(model.config, batch, torch.device(device))
    assert bool(more) == ((family, longest) != ("mistral", 20))
    logits = model(**{key: value.to(device) for key, value in batch.items()}, **more, use_cache=False).logits
    found = logits_and_gradient(model, torch.cat([pack[:length] for pack, length in zip(logits, lengths, strict=True)]))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    for ours, theirs in zip(found, expected, strict=True):  # gradients are too small for that to bind
        assert (ours - theirs).float().norm() < tolerance * theirs.float().norm()


@pytest.mark.parametrize(("dtype", "grouped"), [(torch.float32, False), (torch.bfloat16, True)])
def test_grouped_heads_reach_only_a_kernel_that_fuses_them(tiny, monkeypatch, dtype, grouped):
    model, kernel, seen = plain.base_model(tiny("llama")).to(dtype), F.scaled_dot_product_attention, set()
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, v, **o: seen.add(q.shape != k.shape) or kernel(q, k, v, **o)
    )
    use_row_attention(model.config)
    model(input_ids=torch.tensor([[5, 6, 7]]))
    assert seen == {grouped}


def test_a_caller_with_a_mask_of_their_own_gets_it(tiny):
    model = plain.base_model(tiny("llama"))
    batch = {"input_ids": torch.tensor([[0, 0, 5, 6, 7]]), "attention_mask": torch.tensor([[0, 0, 1, 1, 1]])}
    expected = model(**batch).logits
    use_row_attention(model.config)
    assert torch.equal(model(**batch).logits, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_pass_reads_no_value_back_from_the_device(tiny, family):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function.name() in ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
            return function(*args, **kwargs or {})

    def reads(batch):
        more = in_place_of_a_mask(model.config, batch, CPU)
        with Reads() as mode:
            model(**batch, **more, use_cache=False).logits.sum().backward()
        return mode.count

    model, batches = (
        plain.base_model(tiny(family)),
        [{"input_ids": torch.tensor([[5, 6, 7]])}, two_packs(token_rows(5))[0]],
    )
    assert all(map(reads, batches))
    use_row_attention(model.config)
    assert not any(map(reads, batches))
