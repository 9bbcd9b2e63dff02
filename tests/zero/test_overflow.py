"""Stages 1 and 2 check all gradients for overflow at once."""

from support import jobs

FP16 = "model.dtype=fp16", "train.steps=1", "memory.preflight=false", "memory.meter=false"


def test_only_a_step_whose_gradients_overflow_is_skipped(tmp_path, tiny, rows_file):
    calls = {}
    for power in 4, 30:
        recipe = jobs.write_recipe(tmp_path / f"{power}.yaml", tiny("llama"), rows_file)
        scale = f"zero.config={{fp16: {{initial_scale_power: {power}}}}}"
        calls[f"2 to the {power}"] = (jobs.train, recipe, "zero.stage=2", scale, *FP16)
    runs = [of_ranks[0] for of_ranks in jobs.on_ranks(1, tmp_path, calls).values()]
    assert [bool(jobs.metrics(run)[0].get("skipped")) for run in runs] == [False, True]
