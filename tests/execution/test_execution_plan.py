"""`safetune plan` and a run show one execution plan, and the run's steps do what it says."""

import pytest
from models import write_rows
from support import jobs, observed

import safetune
from safetune.execution.plan import ExecutionPlan

RANKS = 2
ROW_TOKENS = 32
ROWS = [{"input_ids": [3 + (i * n) % 250 for i in range(ROW_TOKENS)]} for n in range(1, 9)]
AUTO = {"micro_batch": "auto"}
# Each rank has four of the rows in a step. By case: the recipe, the shapes of a rank's passes, the
# optimizations that only this case uses, and how often a step gathers a block's weight.
CASES = {
    "rows": ({"train": {"micro_batch": 2}}, [[2, 32]] * 2, {"mask_free_padding"}, 4),
    "tokens": ({"train": AUTO | {"micro_batch_tokens": 64}}, [[1, 64]] * 2, {"padding_free"}, 4),
    "layer-major": (
        {"train": AUTO, "memory": {"offload_activations": True, "host_budget": "1MiB"}},
        [[1, 128]],
        {"padding_free", "layer_major"},
        2,
    ),
    "whole weights": ({"train": AUTO, "zero": {"stage": 2}}, [[1, 32]] * 4, set(), 0),
}
ALWAYS = {"chunked_loss", "mask_free_attention", "fused_layers", "checkpointing"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("execution")
    rows = write_rows(folder / "rows.jsonl", ROWS)
    calls = {}
    for name, (sections, *_) in CASES.items():
        sections = sections | {"data": {"max_length": ROW_TOKENS}}
        sections["train"] = sections["train"] | {"global_batch": len(ROWS), "steps": 2}
        recipe = jobs.write_recipe(folder / f"{name}.yaml", tiny("llama"), rows, **sections)
        calls[name] = observed.train, recipe, "memory.meter=false"
    for name, results in jobs.on_ranks(RANKS, folder, calls).items():
        assert results[0] == str(folder / name), results[0]
    return folder


@pytest.mark.parametrize("name", ["tokens", "layer-major"])
def test_the_plan_and_the_run_show_the_same(folder, name):
    plan = safetune.plan(folder / f"{name}.yaml", num_gpus=RANKS)
    assert plan["execution"] == observed.plan_of(folder / name)
    assert ExecutionPlan.from_json(plan["execution"]).to_json() == plan["execution"]


@pytest.mark.parametrize("name", CASES)
def test_the_run_does_what_its_plan_says(folder, name):
    _, shapes, optimizations, gathers = CASES[name]
    plan = ExecutionPlan.from_json(observed.plan_of(folder / name))
    planned_passes = plan.batching.split([ROW_TOKENS] * len(ROWS), RANKS)
    assert len(planned_passes) == len(shapes)
    assert plan.layout.gathers_weights == bool(gathers)

    observed.check_optimizations(folder / name, ALWAYS | optimizations)
    for step in observed.steps_of(folder / name):
        assert step.passes == shapes
        for layer in "self_attn.q_proj", "mlp.down_proj":
            weight = f"base_model.model.model.layers.1.{layer}.base_layer.weight"
            assert step.gathers.get(weight, 0) == gathers
