"""Plans for long rows and for mixtures, against real runs and hand arithmetic."""

import json

import pytest
import transformers as hf
from models import LLAMA, write_rows
from support import jobs, mixtures

import safetune
from safetune.cluster.gpus import Target, gpu_ranks
from safetune.recipe.load import default_recipe
from safetune.sizing.child import plan_in_child
from safetune.sizing.depth import scaling_of, with_only

WIDTH, OFFLOAD = 1024, "memory.offload_activations=true"
WIDE = {
    "hidden_size": WIDTH,
    "intermediate_size": 4 * WIDTH,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
WIDE = LLAMA | WIDE | {"num_hidden_layers": 8, "max_position_embeddings": 2**17}
REAL = {
    "whole": ("gemma2", {"memory": {"attention_tile_tokens": 128}}),
    "split": (
        "gemma2",
        {"memory": {"attention_tile_tokens": 128}, "zero": {"sequence_parallel": 2}},
    ),
    "mixture": ("qwen3_moe", {"model": {"quantize": "nf4"}, "adapter": {"expert_r": 2}}),
}


def plan_of(folder, config, length, *overrides, target=None, limits=False):
    config.save_pretrained(folder)
    one_row = [f"data.max_length={length}", "train.global_batch=1", "memory.budget=min"]
    recipe = default_recipe(str(folder), [*one_row, *overrides])
    return plan_in_child(recipe, target or gpu_ranks("a100-80", 1), limits)


def test_real_runs_peak_at_their_plans(tmp_path, tiny):
    rows = write_rows(
        tmp_path / "rows.jsonl",
        [{"input_ids": [3 + i * n % 250 for i in range(1500)]} for n in (1, 7)],
    )
    bases, calls = (
        {
            "gemma2": tiny("gemma2"),
            "qwen3_moe": mixtures.write_mixture("qwen3_moe", tmp_path / "base"),
        },
        {},
    )
    for name, (family, sections) in REAL.items():
        recipe = jobs.write_recipe(tmp_path / f"{name}.yaml", bases[family], rows, **sections)
        same = (
            "memory.preflight=true",
            "data.max_length=1500",
            "train.steps=2",
            "train.global_batch=2",
        )
        calls[name] = jobs.train, recipe, *same
    jobs.on_ranks(2, tmp_path, calls)
    for name in REAL:
        record = json.loads((tmp_path / name / "memory.json").read_text())
        assert record["peak_mib"] == pytest.approx(record["plan"]["peak_mib"], rel=0.05), name


@pytest.mark.parametrize("gpu", ["a100-80", "t4"])
def test_a_token_costs_a_few_hidden_states_past_a_window(tmp_path, gpu):
    """A token costs the input, two gradients and the next input.

    Its keys and values add a quarter each, and their sums are in fp32.
    """
    config, target = hf.MistralConfig(**WIDE, sliding_window=1000), gpu_ranks(gpu, 1)
    short, long = (
        plan_of(tmp_path, config, length, OFFLOAD, target=target) for length in (2**15, 2**16)
    )
    states = (long["peak_mib"] - short["peak_mib"]) * 2**20 / 2**15 / (2 * WIDTH)
    assert 4 + 1.5 <= states < 6 and not long["quadratic"]


def test_a_plan_says_where_a_square_remains_and_where_the_rope_ends(tmp_path):
    bloom = plan_of(tmp_path, hf.BloomConfig(n_layer=2), 64, limits=True)
    assert bloom["quadratic"] and any("square" in line for line in bloom["advice"])
    advice = plan_of(tmp_path, hf.LlamaConfig(**LLAMA), 513, limits=True)["advice"]
    assert [
        line
        for line in advice
        if "512 positions" in line and "model.config.rope_parameters" in line
    ]


def test_a_row_that_fits_no_card_alone_is_split(tmp_path):
    config, small = hf.LlamaConfig(**WIDE), gpu_ranks("2.7GiB", 4)
    plan = plan_of(tmp_path, config, 2**17, OFFLOAD, target=small)
    assert not plan["fits"] and any("zero.sequence_parallel=" in line for line in plan["advice"])
    assert (
        plan_of(tmp_path, config, plan["max_length"], OFFLOAD, target=small)["fits"]
        and plan["max_length"] > 2**15
    )
    chosen = plan_of(tmp_path, config, 2**17, "memory.budget=auto", target=small)
    assert chosen["fits"] and chosen["chosen"]["zero.sequence_parallel"] > 1


def test_the_longest_row_fits_the_host_too(tmp_path):
    plan = plan_of(
        tmp_path,
        hf.LlamaConfig(**WIDE),
        2048,
        OFFLOAD,
        target=Target("a100-80", 1, 81_000, True, 2000),
        limits=True,
    )
    assert plan["max_length"] == pytest.approx(
        (2000 - 1250) / 1.5 * 2**20 / (8 * WIDTH * 2), rel=0.01
    )


@pytest.mark.parametrize(
    "config",
    [
        hf.Gemma3TextConfig(num_hidden_layers=62),
        hf.GptOssConfig(),
        hf.Qwen3MoeConfig(decoder_sparse_step=3),
    ],
    ids=["windows", "alternating", "experts now and then"],
)
def test_the_rehearsed_blocks_add_up_to_the_models(config):
    def counts(config):
        kinds, step = (
            getattr(config, "layer_types", None) or [],
            getattr(config, "decoder_sparse_step", 1),
        )
        return [
            config.num_hidden_layers,
            kinds.count("full_attention"),
            config.num_hidden_layers // step,
        ]

    scaling = scaling_of(config)
    total = small = counts(with_only(config, scaling.small))
    for deeper in scaling.deeper:
        total = [
            t + deeper.times * (d - s)
            for t, d, s in zip(total, counts(with_only(config, deeper.blocks)), small, strict=True)
        ]
    assert total == pytest.approx(counts(config)) and small[0] <= 3


def test_a_deeper_prefetch_costs_its_window_once_and_not_for_each_block(tmp_path):
    """T5's blocks are gathered whole, so the window grows from two of them to three."""
    sizes = {"d_model": 256, "d_ff": 1024, "d_kv": 32, "num_heads": 8, "vocab_size": 100}
    config = hf.T5Config(**sizes, num_layers=12, decoder_start_token_id=0)
    target = gpu_ranks("a100-80", 2)
    usual = plan_of(tmp_path, config, 16, target=target)
    deeper = plan_of(tmp_path, config, 16, "zero.prefetch=2", target=target)
    decoder_block_mib = 2 * (8 * 256**2 + 2 * 256 * 1024) / 2**20
    more_mib = deeper["phases"]["backward"] - usual["phases"]["backward"]
    assert more_mib == pytest.approx(decoder_block_mib, rel=0.2)


@pytest.mark.parametrize(
    ("method", "bytes_a_value"), [("mxfp4", 1 / 2 + 1 / 32), ("fp8", 1 + 4 / 128**2)]
)
def test_released_experts_are_planned_at_their_stored_size(tmp_path, method, bytes_a_value):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "vocab_size": 100,
    }
    stored = {"quant_method": method, "modules_to_not_convert": ["model.layers.*.self_attn"]}
    dense, packed = (
        plan_of(tmp_path, hf.GptOssConfig(**sizes, **more), 16)["parts"]["weight shard"]
        for more in ({}, {"quantization_config": stored})
    )
    assert dense - packed == pytest.approx(
        2 * 128 * 3 * 512**2 * (2 - bytes_a_value) / 2**20, abs=0.2
    )


def test_another_format_is_refused_with_advice(tmp_path):
    hf.LlamaConfig(**LLAMA, quantization_config={"quant_method": "hqq"}).save_pretrained(tmp_path)
    with pytest.raises(safetune.UserError, match=r"hqq.*its release in 16 bits"):
        safetune.plan(tmp_path)
