import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from support import jobs
from transformers import GPT2Config

from safetune import UserError, show
from safetune.export.card import how_to_use
from safetune.export.model_card import training_facts
from safetune.modalities.text import Modality
from safetune.recipe.copy import copy_recipe
from safetune.recipe.deepspeed_json import with_batch_for
from safetune.recipe.files import read_recipe_file, shipped_recipes, to_yaml
from safetune.recipe.load import load_recipe

LEAST = "model: {path: some/model}\ndata: {train: rows.jsonl}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "least.yaml").write_text(LEAST)
    return tmp_path


def test_later_files_and_overrides_win(folder):
    (folder / "middle.yaml").write_text(
        "extends: least\ntrain: {lr: 1e-3, seed: 010}\ndata: {columns: {text: a}}"
    )
    (folder / "top.yaml").write_text(
        "extends: middle.yaml\noutput: runs/lr${train.lr}-r${adapter.r}\ntrain:\n"
    )
    recipe = load_recipe(
        "top", ["train.lr=1e-4", "data.columns={prompt: mr}", "data.columns.completion=ref"]
    )
    assert (recipe.train.lr, recipe.train.seed, recipe.output) == (0.0001, 10, "runs/lr0.0001-r16")
    assert recipe.data.columns == {"prompt": "mr", "completion": "ref"}
    assert load_recipe("least", ["output=007"]).output == "007"
    assert load_recipe("middle").output == "runs/middle"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "train: {warmup_step: 3}",
            ["bad.yaml", "train.warmup_step", "Did you mean train.warmup_steps?"],
        ),
        ("trian: {lr: 1}", ["Did you mean train?"]),
        ("eval_strategy: steps", ["write train.eval_every"]),
        ("logging_steps: 5", ["remove it, since every step is logged"]),
        ("lr: 1", ["Did you mean train.lr?"]),
        ("train: {gradient_accumulation_steps: 4}", ["write train.global_batch"]),
        ("lora_r: 8", ["write adapter.r"]),
        ("train: {lr: fast}", ["bad.yaml", "train.lr", "number", "'fast'"]),
        ("train: {steps: true}", ["train.steps", "integer"]),
        ("train: {schedule: cosin}", ["Did you mean cosine?"]),
        ("train: {lr: 1}\ntrain: {seed: 1}", ["line 3", "train is given twice"]),
        ("train:\n\tlr: 1", ["line 3", "tab"]),
        ("train: 3", ["train is a section"]),
        ("output: ${train.rate}", ["output", "train.rate"]),
        ("data: {train: {path: a, splt: b}}", ["data.train", "splt"]),
        ("memory: {budget: '10'}", ["memory.budget", "10GiB"]),
        ("train: {patience: 2}", ["needs data.eval"]),
        ("zero: {stage: 2, offload_params: true}", ["needs stage 3"]),
        ("adapter: {method: prompt, r: 8}", ["r has no meaning"]),
        ("adapter: {method: dora, init: pissa}", ["init has no meaning"]),
        ("adapter: {method: prefix}", ["memory.checkpointing=false"]),
        ("adapter: {method: prompt}\ndata: {packing: true}", ["packing cannot work"]),
        ("adapter: {method: ia3}\nmodel: {new_tokens: [x]}", ["cannot train model.new_tokens"]),
        ("adapter: {method: none}\nmodel: {quantize: nf4}", ["4-bit"]),
        ("federated: {clients: 2, rounds: 1}", ["federated.local_steps is required"]),
        (
            "zero: {config: {zero_optimization: {zero_hpz_partition_size: 2}}}",
            ["cannot honour", "zero_hpz"],
        ),
        ("zero: {config: {optimizer: {type: Lamb}}}", ["optimizer.type", "Lamb"]),
        (
            "zero: {stage: 3, config: {zero_optimization: {stage: 2}}}",
            ["zero.stage is 3", "makes it 2"],
        ),
    ],
)
def test_a_fault_is_named_with_its_cure(folder, text, words):
    (folder / "bad.yaml").write_text(f"extends: least\n{text}\n")
    with pytest.raises(UserError) as caught:
        load_recipe("bad.yaml")
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_cycle_is_refused(folder):
    (folder / "a.yaml").write_text("extends: b")
    (folder / "b.yaml").write_text("extends: a")
    with pytest.raises(UserError, match=r"cycle: a\.yaml -> b\.yaml -> a\.yaml"):
        load_recipe("a.yaml")


def test_a_mistake_exits_2_before_torch_is_imported():
    code = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        "import safetune.__main__"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "train", "least", "train.lrr=1"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "False\n")
    assert done.stderr == "safetune: command line: unknown key train.lrr. Did you mean train.lr?\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [("least --learning_rate 1e-4", "write train.lr"), ("least.yml", "Did you mean least.yaml?")],
)
def test_a_command_from_habit_gets_advice(words, advice):
    done = subprocess.run(
        [sys.executable, "-m", "safetune", "train", *words.split()], capture_output=True, text=True
    )
    assert done.returncode == 2 and advice in done.stderr


def test_the_closing_words_repeat_the_prompt_template():
    recipe = load_recipe("least", ['data.prompt_template="Review: {prompt}\\nMood:"'])
    assert how_to_use(recipe, Path("run/adapter"), Modality(GPT2Config())).endswith(
        '"Review: {prompt}\\nMood:"'
    )
    assert "Review: {prompt}" in training_facts(recipe, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_editors_save_it(folder, encoding):
    text = "extends: least\t\r\noutput: café\r\ntrain:\r\n  lr:\t1e-4 \r\n"
    (folder / "saved.yaml").write_bytes(text.encode(encoding))
    assert load_recipe("saved") == load_recipe("least", ["output=café", "train.lr=0.0001"])


def test_a_values_spaces_are_never_rewritten(folder):
    text = (
        "extends: least\ndata:\n  prompt_template: |\n    Question:\xa0{prompt}\t\n"
        "    \xa0Réponse\xa0:\t!\xa0\n"
    )
    (folder / "typed.yaml").write_text(text)
    assert (
        load_recipe("typed").data.prompt_template
        == "Question:\xa0{prompt}\t\n\xa0Réponse\xa0:\t!\xa0\n"
    )


@pytest.mark.parametrize("pasted", ["train:\n\xa0\xa0lr: 1e-4\n", "\noutput:\xa0a\ntrain: {}\n"])
def test_a_no_break_space_in_the_layout_is_named(folder, pasted):
    (folder / "pasted.yaml").write_text("extends: least\n" + pasted)
    with pytest.raises(UserError, match="Line 3 has a no-break space"):
        load_recipe("pasted")


def test_inputs_are_found_here_and_then_beside_the_recipe(folder):
    (folder / "sub").mkdir()
    (folder / "sub/r.yaml").write_text(LEAST)
    (folder / "sub/rows.jsonl").touch()
    assert load_recipe("sub/r").data.train == str(folder / "sub/rows.jsonl")
    (folder / "rows.jsonl").touch()
    assert load_recipe("sub/r").data.train == str(folder / "rows.jsonl")


def test_any_text_survives_being_shown_and_loaded(folder):
    draw, pieces = (
        random.Random(0),
        [
            "${",
            "}",
            "\\",
            "1e3",
            "007",
            "null",
            "no",
            ": ",
            "#",
            "\n",
            "é",
            "'",
            " ",
            "\t",
            ":\xa0",
            "\xa0",
            "😀",
        ],
    )
    for _ in range(100):
        texts = ["".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(3)]
        recipe = load_recipe("least").changed({"samples": texts})
        (folder / "shown.yaml").write_text(to_yaml(recipe.model_dump()))
        assert load_recipe("shown") == recipe


@pytest.mark.parametrize("path", shipped_recipes(), ids=lambda path: path.stem)
def test_shipped_recipes_are_found_shown_and_copied(folder, path):
    recipe = load_recipe(f"recipes/{path.name}")
    (folder / "shown.yaml").write_text(show(path.stem))
    assert load_recipe("shown") == recipe
    assert load_recipe(copy_recipe(path.stem, folder / "mine.yaml")) == recipe.changed(
        {"output": "runs/mine"}
    )
    with pytest.raises(UserError, match="exists already"):
        copy_recipe(path.stem, folder / "mine.yaml")


def test_editors_get_a_schema_that_takes_our_recipes_and_marks_mistakes():
    schema = json.loads(jobs.safetune("schema").stdout)
    Draft202012Validator.check_schema(schema)
    valid = Draft202012Validator(schema).is_valid
    assert [path.name for path in shipped_recipes() if not valid(read_recipe_file(path))] == []
    assert valid(
        {"extends": "quickstart", "adapter": {"alpha": "${adapter.r}"}, "federated": {"rounds": 2}}
    )
    mistakes = (
        {"train": {"learning_rate": 1}},
        {"train": {"lr": "fast"}},
        {"zero": {"stage": 4}},
        {"lr": 1},
    )
    assert not any(map(valid, mistakes))


def test_help_imports_no_heavy_library():
    probe = (
        "import sys, safetune.cli; print(sorted({'torch', 'pydantic', 'numpy', "
        "'omegaconf'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"


def test_ls_names_each_recipe_and_its_hardware():
    assert "llama30b_qlora" in (listed := jobs.safetune("ls").stdout) and "8 × rtx3080" in listed


def test_a_shape_goes_with_its_model(folder):
    assert load_recipe("llama7b_lora_zero3", ["model.path=other/model"]).model.shape is None
    copy = copy_recipe("llama7b_lora_zero3", folder / "mine.yaml")
    copy.write_text(copy.read_text().replace("  path: huggyllama/llama-7b", "  path: other/model"))
    assert load_recipe(copy).model.shape is None


def test_a_deepspeed_json_beats_inherited_values_and_leaves_auto_alone(folder):
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
    }
    config |= {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-6}},
        "wall_clock_breakdown": False,
    }
    (folder / "ds.json").write_text(json.dumps(config))
    (folder / "r.yaml").write_text("extends: quickstart\nzero: {config: ds.json}")
    recipe = with_batch_for(load_recipe("r"), 5)
    assert (recipe.train.micro_batch, recipe.train.global_batch, recipe.model.dtype) == (
        3,
        30,
        "bf16",
    )
    assert (recipe.train.lr, recipe.train.eps) == (2e-3, 1e-6)
    with pytest.raises(UserError, match=r"global batch is 8, but .* is 30"):
        with_batch_for(load_recipe("r", ["train.global_batch=8"]), 5)
    with pytest.raises(UserError, match=r"global batch is 16"):  # although that is the default
        with_batch_for(load_recipe("r", ["train.global_batch=16"]), 5)
    assert (
        with_batch_for(
            load_recipe("r", ["train.global_batch=30"]), 2, resumed=30
        ).train.global_batch
        == 30
    )
    with pytest.raises(UserError, match=r"zero\.config is a file"):
        load_recipe("r", ["zero.config.gradient_clipping=0.5"])


def test_a_deepspeed_jsons_rows_clash_with_a_number_of_tokens(folder):
    config = {"train_batch_size": 8, "gradient_accumulation_steps": 2}
    values = {"extends": "least", "zero": {"config": config}, "train": {"micro_batch_tokens": 64}}
    (folder / "r.yaml").write_text(json.dumps(values))
    with pytest.raises(UserError, match=r"train\.micro_batch_tokens cannot"):
        with_batch_for(load_recipe("r"), 2)


@pytest.mark.parametrize("warmup", ["auto", 100])
def test_a_run_with_a_deepspeed_json_loads_again_after_a_budget_changed_it(folder, warmup):
    from safetune.training.schedule import learning_rates

    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": False}}
    config |= {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": warmup}}}
    (folder / "base.yaml").write_text(
        f"extends: least\ntrain: {{schedule: linear, warmup_ratio: {0.1 * (warmup == 100)}}}"
    )
    (folder / "r.yaml").write_text(json.dumps({"extends": "base", "zero": {"config": config}}))
    recipe = with_batch_for(load_recipe("r"), 2).changed({"train.micro_batch": 1})
    (folder / "saved.yaml").write_text(to_yaml(recipe.model_dump()))
    assert load_recipe("saved") == recipe and recipe.model.dtype == "fp32"
    assert learning_rates(recipe, 200)(150) == recipe.train.lr


def test_the_later_length_wins_and_a_tilde_is_home(folder):
    recipe = load_recipe("quickstart", ["train.epochs=3", "output=~/runs/x"])
    assert (recipe.train.steps, recipe.train.epochs, recipe.output) == (
        None,
        3,
        str(Path.home() / "runs/x"),
    )


def test_a_default_is_written_alike_whether_or_not_it_was_given():
    recipe = load_recipe("quickstart")
    spelt_out = type(recipe).model_validate(recipe.model_dump())
    assert repr(recipe.model_dump()) == repr(spelt_out.model_dump())


@pytest.mark.parametrize("rate", [object(), np.arange(3)], ids=["object", "array"])
def test_a_python_value_of_a_wrong_type_is_refused_by_its_key(rate):
    recipe = {"model": {"path": "gpt2"}, "data": {"train": "rows.jsonl"}, "train": {"lr": rate}}
    with pytest.raises(UserError, match=r"train\.lr should be a valid number"):
        load_recipe(recipe)
