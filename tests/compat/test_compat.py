"""What safetune/compat relies on in other libraries, each by what it does.

A failure says what an upgrade changed.
"""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from models import LLAMA
from support import jobs
from torch import nn

from safetune.compat import deepspeed as zero
from safetune.compat import peft, transformers
from safetune.compat.torch import CpuGauge, DispatchMode, collectives_entered, set_nccl_timeout
from safetune.compat.versions import dataset_fingerprint
from safetune.execution.layout import layout_for
from safetune.recipe.load import default_recipe
from safetune.zero.engine import backward, start_engine, update
from safetune.zero.gathers import Gathers
from safetune.zero.settings import deepspeed_config
from safetune.zero.storage import give_storage

VALUES = torch.arange(15.0).view(5, 3) / 16


def engine_for(*overrides, resident=False, gathered=True):
    """Three layers, each with a weight of 15 known values, which two ranks cannot share evenly."""
    ranks, recipe = jobs.ranks_here(), default_recipe("unused", ["model.dtype=fp32", *overrides])
    model = nn.Sequential(*(nn.Linear(3, 5, bias=False) for _ in range(3)))
    for layer in model:
        layer.weight.data = VALUES.to(
            torch.float16 if recipe.model.dtype == "fp16" else torch.float32, copy=True
        )
    whole = set(model.parameters() if resident else ())
    layout = layout_for(recipe, ranks.size)
    config = deepspeed_config(recipe, layout, [model], pin_memory=False)
    list(give_storage(list(model.parameters()), whole, config, ranks.device))
    engine = start_engine(recipe, model, config)
    engine.gathers = Gathers(layout, ranks.device)
    if gathered:
        engine.gathers.attach_other_modules(engine.module)
    return engine, model


def take_a_step(engine, model):
    engine.set_gradient_accumulation_boundary(True)
    x = torch.ones(3, dtype=model[0].weight.dtype, requires_grad=True)
    backward(engine, engine(lambda: sum(layer(x).float().sum() for layer in model)))
    engine.gathers.release()
    return update(engine, 0.0)


def is_whole(layer):
    return layer.weight.numel() == 15


def a_shard_is_an_even_slice_with_padding():
    weight, rank = engine_for()[1][0].weight, dist.get_rank()
    assert (
        zero.is_sharded(weight)
        and zero.shard_of(weight).numel() == 8
        and zero.full_shape(weight) == (5, 3)
    )
    start, part = zero.local_part(weight)
    assert (
        start == 8 * rank
        and torch.equal(part, VALUES.view(-1).split(8)[rank])
        and not zero.is_resident(weight)
    )


def resident_weights_come_in_one_gather_and_stay_until_released():
    (engine, model), gathers = engine_for(resident=True), []
    zero.release_all(engine)
    zero.replace_all_gather(
        lambda *args, **more: gathers.append(1) or zero._gather_by_broadcasts(*args, **more)
    )
    zero.gather_together(list(model.parameters()))
    with torch.no_grad():
        engine(lambda: model[0](torch.ones(3)))
    assert len(gathers) == 1 and all(torch.equal(layer.weight, VALUES) for layer in model)
    zero.release_all(engine)
    assert not any(map(is_whole, model))


def deepspeed_fetches_nothing_when_a_layer_is_called_or_read():
    engine, model = engine_for(gathered=False)
    model[0].forward = lambda: is_whole(model[0]) or is_whole(model[1])
    assert not engine(model[0])


def the_optimizers_parts_make_up_each_weight():
    for overrides in (
        *([f"zero.stage={stage}"] for stage in range(4)),
        ["zero.stage=0", "model.dtype=fp16"],
    ):
        engine, model = engine_for(*overrides)
        whole = torch.zeros(15)
        if found := zero.master_part(engine, model[1].weight):
            start, flat, span = found
            assert (
                any(flat is tensor for tensor in zero.stepped_tensors(engine))
                and flat.dtype == torch.float32
            )
            whole[start:][: span.stop - span.start] = flat.detach().view(-1)[span]
        dist.all_reduce(whole, dist.ReduceOp.MAX)
        assert torch.equal(whole, VALUES.view(-1)), overrides


def an_offloaded_optimizer_holds_weights_gradients_and_moments():
    engine, model = engine_for("zero.offload_optimizer=true")
    take_a_step(engine, model)
    assert sum(tensor.numel() == 3 * 8 for tensor in zero.host_tensors(engine)) >= 4


def the_loss_scale_is_live():
    assert zero.loss_scaler(engine_for()[0]) == {}
    for stage in 0, 3:
        engine, model = engine_for("model.dtype=fp16", f"zero.stage={stage}")
        zero.loss_scaler(engine)["cur_scale"] = 2.0**20  # past what 16 bits hold
        assert take_a_step(engine, model) is None
        zero.loss_scaler(engine)["cur_scale"] = 2.0
        assert take_a_step(engine, model) == pytest.approx(45**0.5, rel=1e-3)


def a_destroyed_engine_gives_up_its_shards():
    engine, _ = engine_for()
    shard = torch.multiprocessing.reductions.StorageWeakRef(
        zero.stepped_tensors(engine)[0].untyped_storage()
    )
    engine.destroy()
    assert not shard.expired()
    zero.free_storage(engine)
    assert shard.expired()


def collectives_are_counted():
    before = collectives_entered(), collectives_entered(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    jobs.ranks_here().gather(None)  # two, in another group
    assert (collectives_entered(), collectives_entered(dist.group.WORLD)) == (
        before[0] + 3,
        before[1] + 1,
    )


ON_RANKS = [
    a_shard_is_an_even_slice_with_padding,
    resident_weights_come_in_one_gather_and_stay_until_released,
    deepspeed_fetches_nothing_when_a_layer_is_called_or_read,
    the_optimizers_parts_make_up_each_weight,
    an_offloaded_optimizer_holds_weights_gradients_and_moments,
    the_loss_scale_is_live,
    a_destroyed_engine_gives_up_its_shards,
    collectives_are_counted,
]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return jobs.on_ranks(
        2, tmp_path_factory.mktemp("compat"), {check: (check,) for check in ON_RANKS}
    )


@pytest.mark.parametrize("check", ON_RANKS)
def test_on_two_ranks(ran, check):
    assert ran[check] == [None, None], ran[check][0]["error"]


def test_the_cpu_gauge_counts_bytes_freed_by_any_thread():
    gauge = CpuGauge()
    start = gauge.read("")[1]
    held = [torch.empty(2**20, dtype=torch.uint8), torch.empty(2**21, dtype=torch.uint8)]
    thread = threading.Thread(target=held.pop)
    thread.start()
    thread.join()
    peak, live = gauge.read("")
    gauge.close()
    assert (peak - start, live - start) == pytest.approx((3 * 2**20, 2**20), abs=64)


def test_operators_are_told_apart():
    class Kinds(DispatchMode):
        def dispatch(self, op, args, kwargs):
            seen[op.name] = op.kind, op.takes_device
            return op.call(*args, **kwargs)

    seen = {}
    with Kinds():
        torch.ones(4).view(2, 2).add_(1)
    assert seen == {"ones": ("compute", True), "view": ("view", False), "add_": ("write", False)}


def test_later_nccl_groups_get_our_timeout(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "default_pg_nccl_timeout", None)
    set_nccl_timeout(timedelta(seconds=7))
    assert dist.distributed_c10d._get_default_timeout("nccl") == timedelta(seconds=7)


def test_what_transformers_keeps_wide_and_overlooks_is_what_it_loads_so(tiny):
    class Particular(hf.LlamaForCausalLM):
        _keep_in_fp32_modules = ["input_layernorm"]
        _keys_to_ignore_on_load_unexpected = [r"layers\.1\."]

    model, report = Particular.from_pretrained(
        tiny("llama"), dtype=torch.float16, num_hidden_layers=1, output_loading_info=True
    )
    wide = [name.split(".")[-2] for name, p in model.named_parameters() if p.dtype == torch.float32]
    assert (
        wide
        == transformers.kept_in_fp32(model, torch.float16)
        == transformers.never_quantized(model)
        != []
    )
    assert not report["unexpected_keys"] and r"layers\.1\." in transformers.ignored_on_load(
        model, "unexpected"
    )


def test_a_models_own_initialisation_attention_and_checkpointing():
    model, layer, calls = (
        hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)).train(),
        nn.Linear(99, 99),
        [],
    )
    transformers.initialise(model, layer)
    assert layer.weight.std().item() == pytest.approx(LLAMA["initializer_range"], rel=0.1)
    hf.AttentionInterface.register(
        "counted", lambda module, query, *_, **__: (calls.append(1) or query, None)
    )
    transformers.set_attention(model.config, "counted")
    transformers.enable_checkpointing(model)
    model(torch.tensor([[5, 6]]), use_cache=False).logits.sum().backward()
    assert (
        transformers.attention_of(model.config) == "counted"
        and len(calls) == 2 * LLAMA["num_hidden_layers"]
    )


def test_peft_refuses_only_what_mambas_kernels_read():
    model = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1))
    assert [peft.peft_refuses(model, name) for name in ("out_proj", "in_proj")] == [True, False]
    assert not peft.peft_loses(
        model, ["backbone.layers.0.mixer.in_proj"]
    )  # test_families.py has one that it loses


def test_a_data_sets_fingerprint_follows_its_rows():
    from datasets import Dataset

    one, same, other = (dataset_fingerprint(Dataset.from_dict({"text": [text]})) for text in "aab")
    assert one == same != other


@pytest.mark.parametrize("width", [6, 8], ids=["unaligned", "aligned"])
def test_grouped_products_take_fp32_rows_under_autocast(width):
    from safetune.compat.transformers import grouped_mm

    # Small whole numbers, so that bf16 rounds nothing.
    rows = torch.randint(-3, 4, (5, width)).float().requires_grad_()
    matrices = torch.randint(-3, 4, (2, width, 8)).float()
    with torch.autocast("cpu", torch.bfloat16):
        product = grouped_mm(rows, matrices.bfloat16(), torch.tensor([2, 5], dtype=torch.int32))
    product.backward(torch.ones_like(product))
    own_matrices = matrices[[0, 0, 1, 1, 1]]
    assert product.dtype == torch.bfloat16
    assert torch.equal(product.float(), torch.einsum("ri,rio->ro", rows, own_matrices))
    assert torch.equal(rows.grad, own_matrices.sum(-1))
