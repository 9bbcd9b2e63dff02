"""ZeRO ranks learn what plain PEFT does: each step's loss and gradient norm, and the result."""

from dataclasses import dataclass, field
from functools import cache

import peft
import pytest
import torch
from models import token_rows
from safetensors.torch import load_file
from support import cards, jobs, observed, plain

TEXT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
FEW = {"virtual_tokens": 3}
EAGER = {"checkpointing": False}


@dataclass
class Case:
    ranks: int
    family: str = "llama"
    recipe: dict = field(default_factory=dict)
    adapter: object = field(default_factory=dict)
    """LoraConfig's arguments, another PEFT config, or None for full fine-tuning."""
    loop: dict = field(default_factory=dict)


IA3 = peft.IA3Config(
    target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]
)
METHODS = {
    "dora": ({"adapter": {"method": "dora"}}, {"use_dora": True}, {}),
    "rslora": ({"adapter": {"rslora": True}}, {"use_rslora": True}, {}),
    "lora+": ({"adapter": {"lr_ratio": 4}}, {}, {"b_ratio": 4}),
    "ia3": ({"adapter": {"method": "ia3", "targets": sorted(IA3.target_modules)}}, IA3, {}),
    "prompt": ({"adapter": {"method": "prompt"} | FEW}, peft.PromptTuningConfig(**TEXT), {}),
    "p_tuning": ({"adapter": {"method": "p_tuning"} | FEW}, peft.PromptEncoderConfig(**TEXT), {}),
    "prefix": (
        {"adapter": {"method": "prefix"} | FEW, "memory": EAGER},
        peft.PrefixTuningConfig(**TEXT),
        {},
    ),
}
NF4, FULL = {"model": {"quantize": "nf4"}}, {"adapter": {"method": "none"}}
AUTO = {"train": {"micro_batch": "auto"}}
# Several tiles a micro-batch, and ranks with unlike numbers of them.
MANY_ROWS = {
    "train": {"micro_batch": "auto", "micro_batch_tokens": 34},
    "memory": {"offload_activations": True},
}
# The threshold keeps some matrices of the tiny model whole, and not all.
ZERO_SIZES = {
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1000,
}
CASES = {
    **{f"llama on {ranks}": Case(ranks) for ranks in (1, 2, 3)},
    **{family: Case(3, family) for family in ("gpt2", "qwen2", "gemma2", "mistral")},
    **{family: Case(2, family) for family in ("granite", "neox", "bloom", "opt")},
    "mixtral": Case(
        2,
        "mixtral",
        {"adapter": {"targets": ["q_proj", "o_proj"]}},
        {"target_modules": ["q_proj", "o_proj"]},
    ),
    **{f"joined {family}": Case(2, family, AUTO) for family in ("llama", "gpt2")},
    "joined on 1": Case(1, recipe={"train": {"micro_batch": "auto", "micro_batch_tokens": 50}}),
    **{f"like lengths, {family}": Case(2, family, AUTO) for family in ("mistral", "bloom")},
    **{
        f"many rows, {family}": Case(2, family, MANY_ROWS)
        for family in ("llama", "gpt2", "gemma2", "bloom")
    },
    "many rows, tiled nf4": Case(
        2, recipe=MANY_ROWS | NF4 | {"memory": {"offload_activations": True, "tile_tokens": 7}}
    ),
    "many rows, full": Case(
        3, "qwen2", MANY_ROWS | FULL | {"zero": {"offload_params": True}}, None
    ),
    "many rows, sharded adapters": Case(
        3, recipe=MANY_ROWS | {"zero": {"resident_adapters": False}}
    ),
    "many rows, kept for backward": Case(2, recipe=MANY_ROWS | {"zero": {"reuse_distance": 10**9}}),
    "a DeepSpeed JSON's sizes": Case(
        3,
        recipe={
            "zero": {"config": {"zero_optimization": ZERO_SIZES}},
            "memory": {"tile_tokens": 7},
        },
    ),
    "full on 1": Case(1, "gpt2", FULL, None),
    "full, no checkpointing": Case(
        2, "llama", FULL | {"memory": EAGER, "zero": {"prefetch": 0.5}}, None
    ),
    "one row at a time": Case(1, recipe={"train": {"micro_batch": 1}}),
    "fewer rows than ranks": Case(3, recipe={"train": {"global_batch": 1}}),
    "no checkpointing": Case(2, "gpt2", {"memory": EAGER}),
    "one plain block": Case(2, recipe={"memory": {"plain_blocks": 1}}),
    "kept attention, a plain block, prefetch 2": Case(
        2,
        "gpt2",
        FULL | {"memory": {"plain_blocks": 1, "keep_attention": True}, "zero": {"prefetch": 2}},
        None,
    ),
    "many rows, kept attention": Case(
        2, recipe=MANY_ROWS | {"memory": {"offload_activations": True, "keep_attention": True}}
    ),
    "sharded adapters": Case(
        3, recipe={"zero": {"resident_adapters": False}, "memory": {"tile_tokens": 7}}
    ),
    "schedule and decay": Case(
        2,
        recipe={
            "train": {"schedule": "cosine", "warmup_steps": 1, "weight_decay": 0.1, "clip": 0.1}
        },
        loop={"schedule": "cosine", "warmup": 1, "decay": 0.1, "clip": 0.1},
    ),
    "embeddings": Case(
        3,
        "gpt2",
        {"adapter": {"targets": ["wte", "wpe", "c_fc", "lm_head"]}},
        {"target_modules": ["wte", "wpe", "c_fc", "lm_head"]},
    ),
    "modules to save": Case(
        3,
        "qwen2",
        {"adapter": {"modules_to_save": ["lm_head", "norm"]}},
        {"modules_to_save": ["lm_head", "norm"]},
    ),
    **{
        f"tiled {family}": Case(3, family, {"memory": {"tile_tokens": 7}})
        for family in ("llama", "gpt2", "gemma2")
    },
    # One rank tiles and the other does not, and each bucket of gradients holds a tensor or two.
    **{
        f"unlike ranks at stage {stage}": Case(
            2,
            recipe={
                "train": {"global_batch": 1},
                "memory": {"tile_tokens": 7},
                "zero": {
                    "stage": stage,
                    "config": {"zero_optimization": {"reduce_bucket_size": 500}},
                },
            },
        )
        for stage in (2, 3)
    },
    "offloaded activations": Case(2, recipe={"memory": {"offload_activations": True}}),
    "offloaded weights": Case(3, recipe={"zero": {"offload_params": True}}),
    "offloaded weights on 1": Case(1, recipe={"zero": {"offload_params": True}}),
    "offloaded optimizer": Case(2, recipe={"zero": {"offload_optimizer": True}}),
    "nf4": Case(3, recipe=NF4),
    "nf4 with all offloads": Case(
        2,
        recipe=NF4
        | {
            "zero": {"offload_params": True, "offload_optimizer": True},
            "memory": {"offload_activations": True, "tile_tokens": 7},
        },
    ),
    "fp4 gpt2": Case(3, "gpt2", {"model": {"quantize": "fp4", "double_quant": False}}),
    "nf4 at stage 2": Case(2, recipe=NF4 | {"zero": {"stage": 2}}),
    **{f"lora at stage {stage}": Case(2, recipe={"zero": {"stage": stage}}) for stage in (0, 1, 2)},
    **{
        f"full at stage {stage}": Case(2, "gpt2", FULL | {"zero": {"stage": stage}}, None)
        for stage in (0, 1, 2)
    },
    "full at stage 2, offloaded": Case(
        2, "llama", FULL | {"zero": {"stage": 2, "offload_optimizer": True}}, None
    ),
    "full at stage 3": Case(3, "qwen2", FULL | {"memory": {"tile_tokens": 7}}, None),
    **{name: Case(2, "llama", *method) for name, method in METHODS.items()},
    **{
        f"{name} on nf4": Case(2, "llama", method[0] | NF4, *method[1:])
        for name, method in METHODS.items()
    },
    "dora gpt2": Case(2, "gpt2", *METHODS["dora"]),
}
ON_GPU = "llama on 2", "gpt2", "tiled gemma2", "nf4", "nf4 with all offloads", "full at stage 3"
ON_GPU += "joined llama", "many rows, llama", "many rows, full"
ON_GPU += "offloaded weights", "full at stage 2, offloaded", "lora at stage 0", "prompt"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny, rows_file):
    """The folder in which all the cases for a number of ranks have run, in one launch."""

    @cache
    def launch(ranks, gpu=False):
        folder, calls = tmp_path_factory.mktemp("parity"), {}
        for name, case in CASES.items():
            if name in ON_GPU if gpu else case.ranks == ranks:
                calls[name] = (
                    observed.train,
                    jobs.write_recipe(
                        folder / f"{name}.yaml", tiny(case.family), rows_file, **case.recipe
                    ),
                    "memory.meter=false",
                )
        return folder, jobs.on_ranks(ranks, folder, calls, gpu)

    return launch


def optimizations_under_test(case):
    """What the case's recipe calls for. This is worked out here, and not read from the plan."""
    memory = case.recipe.get("memory", {})
    train = case.recipe.get("train", {})
    has_prompt = case.recipe.get("adapter", {}).get("method") in ("prompt", "p_tuning", "prefix")
    has_our_attention = case.family != "bloom" and not has_prompt
    expected = {"chunked_loss"}
    if has_our_attention:
        expected.add("mask_free_attention")
    if case.family in ("llama", "qwen2", "mistral"):
        expected.add("fused_layers")
    if case.family == "mixtral":
        expected.add("grouped_experts")
    if memory.get("checkpointing", True):
        expected.add("checkpointing")
    if memory.get("keep_attention"):
        expected.add("kept_attention")
    if memory.get("plain_blocks"):
        expected.add("lean_plain_blocks")
    if memory.get("tile_tokens"):
        expected.add("mlp_tiles")
    if train.get("micro_batch") == "auto" and has_our_attention:
        expected.add("padding_free")
    # Bloom's ALiBi table cannot be cut by rows, so there the start-up proof drops layer-major.
    can_cut_rows = case.family != "bloom"
    if train.get("micro_batch") == "auto" and memory.get("offload_activations") and can_cut_rows:
        expected.add("layer_major")
    if case.family == "llama" and not case.recipe and not case.adapter:
        expected |= {"recompute_skipping", "mask_free_padding"}
    return expected


def check(name, folder, results, tiny):
    case, run = CASES[name], folder / name
    assert results[name][0] == str(run), results[name][0]["error"]
    observed.check_optimizations(run, optimizations_under_test(case))
    options = case.recipe.get("model", {})
    model = plain.base_model(
        tiny(case.family), options.get("quantize"), options.get("double_quant", True)
    )
    if case.adapter is not None:
        model = (
            plain.adapted(model, **case.adapter)
            if isinstance(case.adapter, dict)
            else plain.adapted(model, case.adapter)
        )
    size = case.recipe.get("train", {}).get("global_batch", 5)
    expected = plain.train(model, plain.in_batches(token_rows(), size, 4), **case.loop)

    lines = jobs.metrics(run)
    assert [line["loss"] for line in lines] == pytest.approx(
        [loss for loss, _ in expected], rel=1e-3
    )
    assert [line["grad_norm"] for line in lines] == pytest.approx(
        [norm for _, norm in expected], rel=1e-3
    )
    if case.adapter is None:
        assert (
            plain.distance(
                load_file(run / "model/model.safetensors"),
                {k: p.detach() for k, p in model.named_parameters()},
            )
            < 1e-3
        )
        loaded = plain.base_model(run / "model")
    else:
        assert plain.distance(plain.adapter_in(run / "adapter"), plain.adapter_of(model)) < 1e-3
        base = plain.base_model(
            tiny(case.family), options.get("quantize"), options.get("double_quant", True)
        )
        loaded = peft.PeftModel.from_pretrained(base, run / "adapter")
    ids = torch.tensor([token_rows()[0]["input_ids"]])
    torch.testing.assert_close(
        loaded.eval()(input_ids=ids).logits,
        model.eval()(input_ids=ids).logits,
        atol=5e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize("name", CASES)
def test_learns_what_plain_peft_learns(name, trained, tiny):
    check(name, *trained(CASES[name].ranks), tiny)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("name", ON_GPU)
def test_learns_the_same_on_cuda(name, trained, tiny):
    check(name, *trained(cards.ranks(3), gpu=True), tiny)
