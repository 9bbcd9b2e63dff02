"""Recipes as mappings, rows from memory, and grids of runs."""

import json
import random
import shutil
from functools import partial

import datasets
import nbclient
import nbformat
import numpy as np
import pandas
import pytest
from PIL import Image
from support import jobs

import safetune
from safetune.api.sweeps import choices, run_sweep
from safetune.cli import main
from safetune.cluster.gpus import cpu_ranks
from safetune.data.in_memory import with_rows_written
from safetune.disk import cache_folder
from safetune.recipe.load import load_recipe
from safetune.resolve.inputs import read_data
from safetune.resolve.job import resolve

ROWS = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(6)]


def mapping(tiny, output, rows=ROWS):
    values = {
        "output": output,
        "model": {"path": tiny("llama")},
        "data": {"train": rows, "eval": ROWS[:2]},
    }
    return values | {
        "train": {"steps": 2, "global_batch": 2, "schedule": "constant"},
        "memory.preflight": False,
    }


@pytest.mark.long
def test_the_notebook_goes_from_a_data_frame_to_scores(tiny, tmp_path):
    text = (
        (jobs.ROOT / "examples/notebook.ipynb")
        .read_text()
        .replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny("llama"))
    )
    notebook = nbformat.reads(text, 4)
    # As in the other tests, ranks are forked.
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell("from support import forks\nforks.stand_in_for_processes()")
    )
    notebook.cells.append(nbformat.v4.new_code_cell("import json\nprint(json.dumps(scores))"))
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}
    ).execute()
    shown = [
        "".join(output.get("text", "") for output in cell.get("outputs", ()))
        for cell in notebook.cells
    ]
    scores = json.loads(shown[-1])
    assert (
        scores["eval_loss"] < scores["base_eval_loss"]
        and scores["rows"] == 12
        and "exact_match" in scores
    )
    assert "\rstep 12/24  " + "█" * 10 + "░" * 10 in "".join(shown) and "\x1b" not in "".join(shown)
    assert "Exact match" in (tmp_path / "runs/tickets/report.html").read_text()


def test_rows_from_memory_are_one_file_whatever_holds_them(tmp_path, monkeypatch):
    sources = ROWS, pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS).with_format("numpy")
    [path] = {with_rows_written({"data": {"train": each}})["data"]["train"] for each in sources}
    assert with_rows_written({"data.train": [{"path": ROWS, "weight": 2}, "a.csv"]}) == {
        "data.train": [{"path": path, "weight": 2}, "a.csv"]
    }
    assert with_rows_written({"data.train": [{"path": "a.csv"}]}) == {
        "data.train": [{"path": "a.csv"}]
    }
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (2, 2)).save("a.png")
    frame = pandas.DataFrame(
        {"images": [np.array(["a.png"]), [Image.open("a.png")]], "text": ["a.png", np.nan]}
    )
    with open(with_rows_written(frame, "data.train")) as file:
        first, second = map(json.loads, file)
    assert first == {"images": [str(tmp_path / "a.png")], "text": "a.png"}
    assert second["text"] is None and second["images"][0].startswith("data:;base64,iVBOR")


def test_a_run_from_memory_resumes_even_from_its_folder(tiny, tmp_path):
    run = safetune.train(
        mapping(tiny, tmp_path / "run", pandas.DataFrame(ROWS)), {"train.steps": 1}
    )
    with pytest.raises(safetune.UserError, match="the data's content"):
        safetune.train(mapping(tiny, run, ROWS[1:]))
    shutil.rmtree(cache_folder("given_rows"))
    safetune.train(run / "recipe.yaml", ["train.steps=2"])
    assert [line["step"] for line in jobs.metrics(run)] == [1, 2]


def test_a_sweep_ranks_its_runs_goes_on_past_a_failure_and_resumes(tiny, tmp_path, capsys):
    recipe = jobs.write_recipe(
        tmp_path / "grid.yaml",
        tiny("llama"),
        rows := with_rows_written(ROWS, "data.train"),
        data={"eval": rows},
    )
    first = safetune.sweep(recipe, {"train.lr": [0.0, 0.01, -1], "train.steps": 2})
    assert [record["train.lr"] for record in first] == [0.01, 0.0, "-1"] and "train.lr" in first[2][
        "error"
    ]
    assert (
        first[0]["best_eval_loss"]
        < first[1]["best_eval_loss"]
        == pytest.approx(first[1]["base_eval_loss"])
    )
    saved = (tmp_path / "grid/lr=0.01/adapter/adapter_model.safetensors").stat().st_mtime_ns
    (tmp_path / "grid/lr=1").mkdir()
    (tmp_path / "grid/lr=1/metrics.jsonl").write_text("someone else's")
    with pytest.raises(SystemExit, match="1"):
        main(["sweep", recipe, "train.lr=1,0.0,0.01", "train.steps=2"])
    table = capsys.readouterr().out
    assert (
        table.index("1. ") < table.index("lr=0.01 ") < table.index("2. ") and "lr=1 failed" in table
    )
    assert (tmp_path / "grid/lr=0.01/adapter/adapter_model.safetensors").stat().st_mtime_ns == saved
    assert (
        "<th>train.lr</th>" in (page := (tmp_path / "grid/report.html").read_text())
        and "<td>1. lr=0.01</td>" in page
    )
    with pytest.raises(safetune.UserError, match=r"Did you mean train\.lr"):
        safetune.sweep(recipe, ["train.lrr=1,2"])


def test_a_grid_is_split_at_the_commas_outside_brackets_and_quotes():
    draw, values = (
        random.Random(0),
        ["1e-4", "[a,b]", "{a: [1, 2], b: 3}", '"x,]y"', "'p,q'", "null", "a/b.csv"],
    )
    for _ in range(50):
        chosen = draw.sample(values, draw.randint(1, 5))
        assert choices(["key=" + draw.choice([",", ", "]).join(chosen)]) == {"key": chosen}


def test_a_sweep_of_seeds_holds_out_the_same_rows_in_each_run(tiny, rows_file, tmp_path):
    recipe = jobs.write_recipe(tmp_path / "grid.yaml", tiny("llama"), rows_file, data={"eval": 0.3})
    held_out = []

    def read(each):
        held_out.append(read_data(resolve(each, cpu_ranks(1)), progress=False).eval.places())

    run_sweep(partial(load_recipe, recipe), ["train.seed=1,2"], read)
    for change in "train.seed=3", "data.split_seed=1":
        read(load_recipe(recipe, [change]))
    assert held_out[0] == held_out[1] == held_out[2] != held_out[3]
