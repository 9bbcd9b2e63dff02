"""Streams, `train.best_by` and callbacks, in real runs. The sample rows are model-written."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from models import token_rows, write_rows
from support import jobs, plain

import safetune
from safetune.errors import SafetuneError, UserError
from safetune.recipe.load import load_recipe
from safetune.results.summary import Summary, ranked
from safetune.run import Run
from safetune.training.callbacks import checked_callback

USER_CODE = """
import json

def length(completions, references, topic):
    assert topic == ["post"] * len(references)
    return [-abs(len(text) - 1) for text in completions]

def second_is_best(metrics):
    second_is_best.calls = getattr(second_is_best, "calls", 0) + 1
    return -abs(second_is_best.calls - 3)

def odd(prompts, completion_ids, size=None, **columns):
    for prompt, number in zip(prompts, size or [None] * len(prompts)):
        assert prompt == f"a{number}" or (prompt[0] == "b" and number is None)
    return [ids[0] % 2 for ids in completion_ids]

def needs_a_column(completions, colour):
    return 0

class Watch:
    def on_step(self, run, metrics):
        run.log(twice=2 * metrics["loss"], loss=0)
        self.note(run, "step", metrics["step"])

    def on_eval(self, run, metrics):
        self.note(run, "eval", metrics["eval_loss"])
        if run.step == 4 and run.rank == 1:
            run.stop()

    def on_save(self, run, folder):
        self.note(run, "save", (folder / "state.json").exists() and folder.name)

    def note(self, run, *entry):
        with open(f"{run.folder}.{run.rank}", "a") as file:
            print(json.dumps(entry), file=file)

class Broken:
    def on_step(self, run, metrics):
        if run.step == 3 and run.rank == 1:
            raise KeyError("no such figure")
"""
# The model learns to say "y" with ever more confidence. That is right for most held-out rows, so
# their score rises. The long answers make their loss rise too.
SAYING_YES = [{"prompt": f"q{number}", "completion": "y"} for number in range(20)]
HELD_OUT = [
    {"prompt": f"q{number}", "completion": answer, "topic": "post"}
    for number, answer in enumerate(["y", "y", "y", "NO, NEVER; ASK AT THE DESK!"], 30)
]


def cut_off_after(step, source, target):
    """Leave in `target` what a kill soon after the step would have left of `source`."""
    if jobs.ranks_here().first:
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("adapter", "finished.json"))
        for checkpoint in Run(Path(target)).checkpoints():
            if checkpoint.name != f"step-{step}":
                shutil.rmtree(checkpoint)
    jobs.ranks_here().gather(None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("day")
    (folder / "mine.py").write_text(USER_CODE)
    return folder


@pytest.fixture(scope="module")
def results(folder, tiny, rows_file):
    def recipe(name, data=rows_file, /, **sections):
        return jobs.write_recipe(folder / f"{name}.yaml", tiny("llama"), data, **sections)

    def train(name, file, *overrides):
        return {name: (jobs.train, file, f"output={folder / name}", *overrides)}

    def resume(name, step, source, file, *overrides):
        copy = (cut_off_after, step, str(folder / source), str(folder / name))
        return {f"copy {name}": copy} | train(name, file, *overrides)

    mixture = [
        {"path": write_rows(folder / "a.jsonl", token_rows(200, seed=1)), "share": 0.7},
        {"path": write_rows(folder / "b.jsonl", token_rows(9, seed=2)), "share": 0.3},
    ]
    held_out = [
        write_rows(folder / "c.jsonl", token_rows(7, seed=3)),
        write_rows(folder / "d.jsonl", token_rows(2, seed=4)),
    ]
    streaming = {"streaming": True, "shuffle": True, "shuffle_buffer": 16}
    saving = {"steps": 8, "save_every": 2, "keep_checkpoints": 9}
    stream = recipe(
        "stream",
        data=streaming | {"train": mixture, "eval": held_out, "packing": True, "max_length": 64},
        train=saving,
    )
    pairs = [{"prompt": f"p{n}", "chosen": f"yes {n}", "rejected": "no"} for n in range(60)]
    dpo = recipe(
        "dpo",
        write_rows(folder / "pairs.jsonl", pairs),
        data=streaming | {"eval": 6},
        objective={"kind": "dpo"},
        train=saving | {"best_by": "reward_margin"},
    )
    answering = recipe(
        "answering",
        write_rows(folder / "yes.jsonl", SAYING_YES),
        data={"eval": write_rows(folder / "held.jsonl", HELD_OUT), "max_length": 200},
        adapter={"modules_to_save": ["lm_head"]},
        train={"steps": 9, "eval_every": 3, "lr": 0.02, "best_by": "exact_match"},
    )
    watched = recipe("watched", data={"eval": 0.25}, train=saving | {"eval_every": 2})
    asked = [{"prompt": f"a{number}", "size": number} for number in range(40)]
    few = [{"prompt": f"b{number}"} for number in range(3)]
    prompts = [
        {"path": write_rows(folder / "asked.jsonl", asked), "share": 0.4},
        {"path": write_rows(folder / "few.jsonl", few), "share": 0.6},
    ]
    rewards = [f"{folder}/mine.py:odd"]
    grpo = recipe(
        "grpo",
        data=streaming | {"train": prompts, "eval": 2},
        objective={"kind": "grpo", "rewards": rewards, "generations": 2, "max_new_tokens": 2},
        train=saving,
    )
    own = f"train.best_by={folder}/mine.py"

    on_one = train("stream", stream) | train("dpo", dpo) | train("grpo", grpo)
    on_one |= train("by score", answering)
    on_one["score of best"] = (
        jobs.judge,
        f"{folder}/by score/best",
        [],
        {"metrics": ["exact_match"]},
    )
    on_one |= train("by length", answering, f"{own}:length", "train.steps=3")
    on_one |= train("no column", answering, f"{own}:needs_a_column")
    on_two = resume("stream on 2", 6, "stream", stream) | resume("dpo on 2", 6, "dpo", dpo)
    on_two |= resume("grpo on 2", 6, "grpo", grpo)
    on_two["eval of dpo"] = (jobs.evaluate, f"{folder}/dpo")
    on_two |= train("watched", watched, f"callbacks=[{folder}/mine.py:Watch]")
    on_two |= train("patient", watched, f"{own}:second_is_best", "train.patience=1")
    results = jobs.on_ranks(1, folder, on_one) | jobs.on_ranks(2, folder, on_two)
    return {name: by_rank[0] for name, by_rank in results.items()}


def column(results, name, key):
    assert isinstance(results[name], str), results[name]["error"]
    return [line[key] for line in jobs.metrics(results[name]) if key in line]


@pytest.mark.parametrize("name", ["stream", "dpo", "grpo"])
def test_a_stream_resumes_on_other_ranks_with_the_same_losses(results, name):
    for key in "loss", "total_tokens", "eval_loss":
        resumed = column(results, f"{name} on 2", key)
        assert resumed == pytest.approx(column(results, name, key), rel=1e-4, abs=1e-6)
    state = json.loads(Path(results[name], "checkpoints/step-6/state.json").read_text())
    assert state["position"]["stream"]["batches"] == 3


def test_eval_draws_the_held_out_rows_of_a_stream_again(results):
    [in_training] = column(results, "dpo", "eval_loss")
    assert results["eval of dpo"]["eval_loss"] == pytest.approx(in_training, rel=1e-4)


def test_each_held_out_source_has_its_own_loss(results, tiny):
    model = plain.base_model(tiny("llama"))
    first, second = token_rows(7, seed=3), token_rows(2, seed=4)
    expected = {"": first + second, "/c.jsonl": first, "/d.jsonl": second}
    for name, rows in expected.items():
        [loss] = column(results, "stream", f"base_eval_loss{name}")
        assert loss == pytest.approx(plain.mean_loss(model, rows), rel=1e-5)


def test_the_best_score_is_kept_where_the_loss_disagrees(results):
    scores = column(results, "by score", "eval_exact_match")
    losses = column(results, "by score", "eval_loss")
    best = scores.index(max(scores))
    assert max(scores) == 0.75 > scores[losses.index(min(losses))], (scores, losses)
    assert results["score of best"]["exact_match"] == 0.75
    assert results["score of best"]["eval_loss"] == pytest.approx(losses[best], rel=1e-5)
    summary = Summary.of(Run(Path(results["by score"])))
    assert (summary.best_by, summary.best_step) == ("eval_exact_match", 3 * (best + 1))
    report = safetune.report(results["by score"]).read_text()
    assert f"best/ holds step {summary.best_step}" in report


def test_a_function_gets_the_answers_and_the_columns_that_it_names(results):
    [before] = column(results, "by length", "base_eval_length")
    [after] = column(results, "by length", "eval_length")
    assert before < after <= 0
    assert "missing a required argument: 'colour'" in results["no column"]["error"]


def test_patience_goes_by_the_chosen_figure(results):
    assert column(results, "patient", "eval_second_is_best") == [-1, 0, -1]
    run = Path(results["patient"])
    assert json.loads((run / "evaluations.json").read_text())["result_step"] == 4
    assert plain.distance(plain.adapter_in(run / "adapter"), plain.adapter_in(run / "best")) == 0


def test_runs_are_ranked_by_their_figure(tmp_path):
    runs = []
    for name, loss, score in ("a", 1.0, 0.2), ("b", 2.0, 0.9), ("c", 0.5, 0.4):
        lines = [{"step": 1, "eval_loss": loss, "eval_bleu": score}]
        runs.append(Summary(Run(tmp_path / name), {"train.best_by": "bleu"}, lines, {}, {}))
    assert [run.run.folder.name for run in ranked(runs)] == ["b", "c", "a"]


def test_callbacks_run_on_every_rank_and_one_rank_can_stop_the_run(results):
    first, second = column(results, "watched", "eval_loss")
    expected = [["step", 1], ["step", 2], ["eval", first], ["save", "step-2"]]
    expected += [["step", 3], ["step", 4], ["eval", second], ["save", "step-4"]]
    for rank in 0, 1:
        lines = Path(f"{results['watched']}.{rank}").read_text().splitlines()
        assert list(map(json.loads, lines)) == expected
    losses = column(results, "watched", "loss")
    assert column(results, "watched", "twice") == [2 * loss for loss in losses] != [0] * 4
    assert Run(Path(results["watched"])).read("finished.json") == {"step": 4, "total": 8}
    assert plain.adapter_in(f"{results['watched']}/adapter")


class Recorder:
    def __init__(self):
        self.steps = []
        self.saved = []

    def on_step(self, run, metrics):
        self.steps.append(metrics["step"])
        run.log(seen=len(self.steps))
        if metrics["step"] == 5:
            run.stop()

    def on_save(self, run, folder):
        self.saved.append(folder.name)


def test_a_callback_that_raises_ends_all_ranks_and_a_programs_own_runs_in_it(
    folder, tiny, rows_file
):
    settings = {"steps": 8, "save_every": 2}
    recipe = jobs.write_recipe(folder / "broken.yaml", tiny("llama"), rows_file, train=settings)
    recorder = Recorder()
    on_every_rank = SimpleNamespace(on_step=lambda run, metrics: run.log(seen=-1))
    with_an_object = {"extends": recipe, "callbacks": [on_every_rank]}
    with pytest.raises(SafetuneError, match=r"Broken.on_step failed at step 3: .*mine.py line"):
        safetune.train(with_an_object, num_gpus=2, cpu=True, callbacks=[f"{folder}/mine.py:Broken"])
    run = safetune.train(recipe, num_gpus=2, cpu=True, callbacks=[recorder])
    assert (recorder.steps, recorder.saved) == ([3, 4, 5], ["step-4", "step-5"])
    assert [line.get("seen") for line in jobs.metrics(run)] == [-1, -1, 1, 2, 3]


def test_what_would_never_be_called_is_refused():
    class ForTransformers:
        def on_step_end(self, args, state, control):
            raise AssertionError

    with pytest.raises(UserError, match="has on_step_end, which nothing would call"):
        checked_callback(ForTransformers, "it")
    with pytest.raises(UserError, match="must be an object or a class"):
        checked_callback(print, "it")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.best_by=exact_mach"], "Did you mean exact_match"),
        (["train.best_by=accuracy"], "sft has no figure accuracy"),
        (["train.best_by=bleu", "data.eval=null", "train.eval_every=null"], "needs data.eval"),
        (["callbacks=[mine]"], "FILE.py:name"),
    ],
)
def test_a_wrong_key_is_refused_with_the_recipe(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", overrides)
