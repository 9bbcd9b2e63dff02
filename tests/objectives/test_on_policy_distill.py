"""On-policy distillation on real ranks, against its formula on the run's own rollouts."""

import pytest
import torch
from models import write_rows
from support import grpo, jobs, plain, vllm_server

from safetune import UserError
from safetune.api.consent import refuse_server_of_run
from safetune.recipe.load import load_recipe

RATE = 3e-3
HELD_OUT = [{"prompt": f"Count down from {number}"} for number in range(8)]


def recipe_for(path, student, teacher, objective=(), **sections):
    rows = write_rows(
        path.parent / "prompts.jsonl", [{"prompt": row["prompt"]} for row in grpo.ROWS]
    )
    usual = {"kind": "on_policy_distill", "teacher": teacher, "max_new_tokens": 6, "generations": 2}
    sections["train"] = {"steps": 3, "global_batch": 4, "lr": RATE} | sections.get("train", {})
    sections["data"] = {"max_length": 48} | sections.get("data", {})
    return jobs.write_recipe(path, student, rows, objective=usual | dict(objective), **sections)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return grpo.write_ending_model("llama", tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny, student):
    folder = tmp_path_factory.mktemp("on policy")
    teacher = tiny("gemma2")
    held_out = {"eval": write_rows(folder / "held_out.jsonl", HELD_OUT)}
    learning = {"steps": 12, "lr": 1e-2, "eval_every": 12, "micro_batch": "auto"}
    with (
        vllm_server.serving(teacher) as server,
        vllm_server.serving(teacher, max_length=9) as short,
    ):
        on_three = {
            "beside": recipe_for(folder / "beside.yaml", student, teacher, {"temperature": 0.8})
        }
        on_one = {
            "server": recipe_for(folder / "server.yaml", student, server.url),
            "short": recipe_for(folder / "short.yaml", student, short.url),
            "learns": recipe_for(
                folder / "learns.yaml",
                student,
                teacher,
                {"generations": 8},
                train=learning,
                data=held_out,
            ),
        }
        results = {}
        for count, recipes in ((3, on_three), (1, on_one)):
            calls = {name: (jobs.train, path) for name, path in recipes.items()}
            if count == 1:
                calls["eval"] = (jobs.evaluate, str(folder / "learns"))
            results |= jobs.on_ranks(count, folder, calls)
    return {name: by_rank[0] for name, by_rank in results.items()}


def replay(model, teacher, lines, temperature, known_tokens):
    """Return each step's mean of d = log q − log p, and the norm of the mean of d × ∇log q."""
    parameters = [parameter for parameter in model.eval().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, RATE, weight_decay=0, eps=1e-6)
    steps = []
    for of_step in grpo.sets_of(lines):
        ours, theirs = [], []
        for line in of_step:
            ids = line["completion_ids"]
            known = next((n for n, token in enumerate(ids) if token >= known_tokens), len(ids))
            ours.append(grpo.log_probs_and_entropies(model, line, temperature)[0][:known])
            theirs.append(grpo.log_probs_and_entropies(teacher, line, temperature)[0][:known])
        log_probs = torch.cat(ours)
        differences = (log_probs - torch.cat(theirs)).detach()
        (differences * log_probs).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        steps.append((differences.mean().item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return steps


@pytest.mark.parametrize(
    ("name", "temperature", "known_tokens"), [("beside", 0.8, 263), ("server", 1.0, 259)]
)
def test_the_gradient_is_the_formulas_on_the_runs_own_rollouts(
    runs, tiny, student, name, temperature, known_tokens
):
    model = plain.adapted(plain.base_model(student))
    teacher = plain.base_model(tiny("gemma2"))
    expected = replay(model, teacher, grpo.rollouts(runs[name]), temperature, known_tokens)
    ours = [(line["loss"], line["grad_norm"]) for line in jobs.metrics(runs[name])]
    assert len(ours) == 3 and ours == [pytest.approx(step, rel=1e-4) for step in expected]


def test_held_out_reverse_kl_falls_and_eval_finds_the_same(runs):
    lines = jobs.metrics(runs["learns"])
    assert lines[-1]["eval_kl"] < 0.9 * lines[0]["base_eval_kl"]
    assert runs["eval"]["eval_kl"] == pytest.approx(lines[-1]["eval_kl"], rel=1e-4)


def test_a_server_that_is_too_short_or_named_only_by_a_run_is_refused(runs):
    assert "objective.teacher takes only 8" in runs["short"]["error"]
    recipe = load_recipe(f"{runs['server']}/recipe.yaml")
    refuse_server_of_run(recipe, [f"objective.teacher={recipe.objective.teacher}"])
    with pytest.raises(UserError, match="would be sent the rows"):
        refuse_server_of_run(recipe, [])
