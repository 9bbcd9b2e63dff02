"""Rows past their window, in tiles, and split across ranks, beside eager plain PEFT."""

from contextlib import closing
from functools import cache

import families
import pytest
import torch
import transformers as hf
from models import token_rows, write_rows
from support import jobs, mixtures, observed, plain
from support.proofs import verdict

import safetune
from safetune.execution.optimizations import Optimization

ROWS = token_rows(10, 41)
AUTO, TILES = {"train": {"micro_batch": "auto"}}, {"memory": {"attention_tile_tokens": 8}}
OFFLOAD = {"memory": {"attention_tile_tokens": 8, "offload_activations": True}}
KEPT = {"memory": OFFLOAD["memory"] | {"keep_attention": True}}
PACKED = {"data": {"packing": True, "max_length": 64}, "train": {"global_batch": 9}}
NF4, FULL = {"model": {"quantize": "nf4"}}, {"adapter": {"method": "none"}}
WINDOWED = "gemma2", "gemma3_text", "gpt_oss", "mistral"
CHANGES = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "llama4_text": {"attn_temperature_tuning": False},
    "llama4_text that counts its tokens": {"no_rope_layer_interval": 2},
}


def split(size, **more):
    return {"zero": {"sequence_parallel": size} | more}


CASES = {
    **{family: (2, family, {}) for family in WINDOWED},
    **{f"{family}, packed and tiled": (2, family, PACKED | TILES) for family in WINDOWED},
    "chunked attention": (2, "llama4_text", AUTO | OFFLOAD),
    "narrower values": (2, "deepseek_v3", AUTO | TILES),
    "recurrent blocks between": (2, "jamba", TILES),
    "llama over 2": (2, "llama", split(2)),
    "mistral over 2": (2, "mistral", split(2, offload_params=True) | AUTO | OFFLOAD | NF4),
    "gpt_oss over 2, full": (2, "gpt_oss", split(2) | FULL | TILES),
    "gpt_oss over 2, attention kept": (2, "gpt_oss", split(2) | AUTO | KEPT),
    "llama over 3": (3, "llama", split(3) | PACKED | TILES),
    "mistral over 3": (3, "mistral", split(3, resident_adapters=False) | AUTO),
    "llama in two groups": (4, "llama", split(2) | AUTO | OFFLOAD),
    "mistral in two groups": (
        4,
        "mistral",
        split(2) | TILES,
    ),  # with five rows, one group gets a filler
}
REFUSED = {
    "does not divide the number of ranks, 2": (2, "llama", split(3)),
    "jamba does not give the same result": (2, "jamba", split(2)),
    "llama4_text does not give the same result": (
        2,
        "llama4_text that counts its tokens",
        split(2),
    ),
    "bloom does not give the same result": (2, "bloom", split(2)),
    "memory.keep_attention cannot work": (2, "bloom", KEPT),
}


def resumed_with_other_splits(recipe):
    for steps, size in (1, 2), (2, 1), (3, 4):
        run = jobs.train(recipe, f"train.steps={steps}", f"zero.sequence_parallel={size}")
    return run


def own_objective(recipe, size):
    """Train with a loss that is not linear in the log-probabilities.

    Its dropout is too rare to drop anything.
    """

    class Squared:
        def weight(self, sample):
            return 1

        def loss(self, policy, samples):
            return {
                "loss": policy.log_probs([sample.sequences[0] for sample in samples])
                .sum(1)
                .square()
                .sum()
            }

    overrides = [
        f"zero.sequence_parallel={size}",
        "adapter.dropout=1e-9",
        "train.router_aux_loss_coef=100",
    ]
    with closing(safetune.prepare(recipe, overrides)) as tuner:
        steps = [
            tuner.step(rows, objective=Squared()) for rows in (ROWS[:3], [{"input_ids": [5, 6, 7]}])
        ]
        scores = [score for (score,) in tuner.score(ROWS[:3])]
        return [
            *scores,
            *(
                value
                for step in steps
                for value in (step.loss, step.grad_norm, *step.metrics.values())
            ),
        ]


@pytest.fixture(scope="module")
def base(tmp_path_factory, tiny):
    @cache
    def folder_of(family):
        if family in mixtures.CONFIGS:
            return mixtures.write_mixture(family, tmp_path_factory.mktemp(family))
        if family in ("gemma2", "mistral", "llama", "bloom"):
            return tiny(family)
        folder = tmp_path_factory.mktemp("family")
        assert (
            families.write_family(family.split()[0], folder, CHANGES.get(family), depth=2) is None
        )
        return folder

    return folder_of


@pytest.fixture(scope="module")
def ran(tmp_path_factory, base):
    @cache
    def launch(ranks):
        folder, calls = tmp_path_factory.mktemp("long"), {}
        rows, held_out = (
            write_rows(folder / "rows.jsonl", ROWS),
            write_rows(folder / "held_out.jsonl", ROWS[:3]),
        )

        def recipe(name, family, sections):
            sections = sections | {"train": {"steps": 3} | sections.get("train", {})}
            sections |= {"data": {"eval": held_out} | sections.get("data", {})}
            sections |= {"memory": {"meter": False} | sections.get("memory", {})}
            return jobs.write_recipe(folder / f"{name}.yaml", base(family), rows, **sections)

        for name, (count, *case) in (CASES | REFUSED).items():
            calls |= {name: (observed.train, recipe(name, *case))} if count == ranks else {}
        if ranks == 4:
            calls["resumed"] = resumed_with_other_splits, recipe("resumed", "llama", {})
        if ranks == 2:
            calls |= {
                f"own over {size}": (own_objective, recipe("own", "qwen3_moe", {}), size)
                for size in (1, 2)
            }
        return folder, {
            name: outcome[0] for name, outcome in jobs.on_ranks(ranks, folder, calls).items()
        }

    return launch


def check(run, folder, sections):
    model = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    if "model" in sections:
        plain.round_to_four_bits(
            [m for m in model.model.modules() if isinstance(m, torch.nn.Linear)], "nf4", True
        )
    model = model if "adapter" in sections else mixtures.like_the_run(model, run / "adapter")
    batches = (
        [ROWS] * 3 if "data" in sections else plain.in_batches(ROWS, 5, 3)
    )  # all packs make one batch
    expected, lines = plain.train(model, batches, loss=families.summed_loss), jobs.metrics(run)
    assert [line["loss"] for line in lines] == pytest.approx(
        [loss for loss, _ in expected], rel=1e-4
    )
    assert [line["grad_norm"] for line in lines] == pytest.approx(
        [norm for _, norm in expected], rel=1e-3
    )
    assert (
        "adapter" in sections
        or plain.distance(plain.adapter_in(run / "adapter"), plain.adapter_of(model)) < 1e-3
    )
    assert lines[-1]["eval_loss"] == pytest.approx(
        plain.mean_loss(model, ROWS[:3], families.summed_loss), rel=1e-4
    )
    return lines[-1]["eval_loss"]


@pytest.mark.parametrize("name", CASES)
def test_it_learns_what_plain_peft_does_with_eager_attention(ran, base, name):
    ranks, family, sections = CASES[name]
    folder, results = ran(ranks)
    assert results[name] == str(folder / name), results[name]["error"]
    check(folder / name, base(family), sections)
    expected = {"mask_free_attention"}
    if "attention_tile_tokens" in sections.get("memory", {}):
        expected.add("token_tiles")
    if "sequence_parallel" in sections.get("zero", {}):
        expected.add("context_parallel")
    if "keep_attention" in sections.get("memory", {}):
        expected.add("kept_attention")
    observed.check_optimizations(folder / name, expected)


@pytest.mark.parametrize("family", sorted({family for _, family, _ in CASES.values()}))
def test_these_families_keep_every_optimization(base, family):
    found = verdict(base(family))
    assert (
        found.dropped
        == (
            {Optimization.PADDING_FREE, Optimization.CONTEXT_PARALLEL}
            if family == "jamba"
            else set()
        )
        and not found.quadratic
    )


def test_a_run_resumes_with_another_split_and_is_evaluated_on_fewer_ranks(ran, base):
    run = ran(4)[0] / "resumed"
    assert ran(4)[1]["resumed"] == str(run)
    assert safetune.evaluate(run, num_gpus=1)["eval_loss"] == pytest.approx(
        check(run, base("llama"), {}), rel=1e-5
    )


def test_log_probabilities_and_the_experts_load_do_not_depend_on_the_split(ran):
    assert len(ran(2)[1]["own over 1"]) == 13 and ran(2)[1]["own over 2"] == pytest.approx(
        ran(2)[1]["own over 1"], rel=1e-4
    )


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_work_is_refused(ran, words):
    assert words in ran(2)[1][words]["error"] and ran(2)[1][words]["code"] == 2
