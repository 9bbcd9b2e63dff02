"""A tuned model is its base's folder with other values in it."""

import json
import shutil
from pathlib import Path

import families
import pytest
import torch
import transformers as hf
from models import token_rows, write_model, write_rows
from safetensors.torch import load_file, save_file
from support import jobs, plain

import safetune
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.files import open_checkpoint

SIDE_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.model",
    "LICENSE",
    "licences/terms.txt",
)
NOT_THE_MODELS = {
    "pytorch_model.bin",
    "original/weights.pth",
    "customers.jsonl",
    "data/rows.json",
    "deploy.py",
}
NOT_THE_MODELS |= {"tokenizer_corpus.txt", "license_keys.csv", "trainer_state.json"}
CODE = {"modeling_own.py": "from .layers_own import Block", "layers_own.py": ""}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
OLD_STYLE = {
    "rope_theta": 100000,
    "rope_scaling": None,
    "torch_dtype": "bfloat16",
    "of_the_publisher": [1],
}


def edit(path, drop=(), **values):
    old = json.loads(path.read_text())
    path.write_text(
        json.dumps({key: value for key, value in old.items() if key not in drop} | values)
    )


def tensors_in(folder):
    return {
        key: tensor
        for file in Path(folder).glob("*.safetensors")
        for key, tensor in load_file(file).items()
    }


def publishers_folder(folder):
    """In shards and 16 bits, with an older config and tokenizer, and one unread tensor."""
    write_model("llama", folder, max_shard_size="60KB")
    for index, file in enumerate(sorted(folder.glob("*.safetensors"))):
        extra = {} if index else {"mtp.weight": torch.ones(3)}
        save_file(
            {key: t.bfloat16() for key, t in load_file(file).items()} | extra,
            file,
            {"format": "pt"},
        )
    edit(folder / "config.json", ["rope_parameters", "dtype"], **OLD_STYLE)
    edit(folder / "tokenizer_config.json", ["backend"], tokenizer_class="PreTrainedTokenizerFast")
    edit(
        folder / "generation_config.json", temperature=0.6
    )  # without do_sample, which transformers refuses to save
    for name in *SIDE_FILES, *NOT_THE_MODELS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    edit(
        folder / "config.json", auto_map={"AutoModelForQuestionAnswering": "modeling_own.Answerer"}
    )
    for name, code in CODE.items():
        (folder / name).write_text(code)
    return folder


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("saving")
    base = publishers_folder(folder / "base")
    words = write_rows(
        folder / "words.jsonl", [{"prompt": f"say {n}", "completion": "ok"} for n in range(9)]
    )
    (folder / "chat.jinja").write_text(TEMPLATE)
    bare = shutil.copytree(tiny("gpt2"), folder / "bare")
    save_file(
        {k.removeprefix("transformer."): t for k, t in tensors_in(bare).items()},
        bare / "model.safetensors",
    )
    assert families.write_family("qwen3_moe", folder / "experts") is None
    chat = {"model": {"new_tokens": ["<|end|>"]}, "data": {"template": str(folder / "chat.jinja")}}
    runs = {
        "lora": (base, rows_file, {"adapter": {"targets": ["q_proj"]}}),
        "bf16": (base, rows_file, {"model": {"dtype": "bf16"}, "train": {"steps": 1}}),
        "full": (base, rows_file, {"adapter": {"method": "none"}}),
        "full experts": (
            folder / "experts",
            rows_file,
            {"adapter": {"method": "none"}, "data": {"eval": rows_file}},
        ),
        "changed": (
            base,
            rows_file,
            {"model": {"config": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}}},
        ),
        "chat": (
            base,
            words,
            chat | {"adapter": {"modules_to_save": ["norm"]}, "train": {"steps": 30, "lr": 3e-2}},
        ),
        "untied": (bare, rows_file, {"adapter": {"targets": ["lm_head"]}}),
    }
    calls = {
        name: (jobs.train, jobs.write_recipe(folder / f"{name}.yaml", *run[:2], **run[2]))
        for name, run in runs.items()
    }
    calls["answer"] = jobs.generate, str(folder / "chat"), "say 3"
    results = {name: outcome[0] for name, outcome in jobs.on_ranks(1, folder, calls).items()}
    return folder, results


def result(ran, name, tmp_path):
    assert ran[1][name] == str(ran[0] / name), ran[1][name]["error"]
    return (
        ran[0] / name / "model"
        if name.startswith("full")
        else safetune.merge(ran[0] / name, tmp_path / "merged")
    )


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("name", ["lora", "full"])
def test_it_has_the_files_keys_and_tensors_of_its_base(ran, tmp_path, name):
    base, tuned = ran[0] / "base", result(ran, name, tmp_path)
    there, here = (
        {str(path.relative_to(f)) for path in f.rglob("*") if path.is_file()} for f in (base, tuned)
    )
    assert here - {"README.md"} == there - NOT_THE_MODELS
    for file in *SIDE_FILES, "tokenizer.json", "tokenizer_config.json":
        assert (tuned / file).read_bytes() == (base / file).read_bytes()
    assert read(tuned, "config.json") == read(base, "config.json") | {
        "torch_dtype": "float32"
    }  # as it was trained
    assert read(tuned, "generation_config.json")["temperature"] == 0.6
    before, after = tensors_in(base), tensors_in(tuned)
    changed = {
        key
        for key in before
        if before[key].dtype != after[key].dtype or not torch.equal(before[key], after[key])
    }
    assert before.keys() == after.keys()
    assert changed == {
        key for key in before if ("q_proj" in key if name == "lora" else key != "mtp.weight")
    }


def test_trained_in_its_own_precision_it_keeps_its_config(ran, tmp_path):
    merged = result(ran, "bf16", tmp_path)
    assert read(merged, "config.json") == read(ran[0] / "base", "config.json")
    assert {t.dtype for key, t in tensors_in(merged).items() if key != "mtp.weight"} == {
        torch.bfloat16
    }


def test_a_change_to_the_config_is_written_in_the_manner_of_the_file(ran, tmp_path):
    config = read(result(ran, "changed", tmp_path), "config.json")
    assert config["rope_theta"] == 5e5 and "rope_parameters" not in config


def test_fully_tuned_experts_are_saved_one_by_one_as_the_base_has_them(ran):
    tuned, base = tensors_in(ran[0] / "full experts/model"), tensors_in(ran[0] / "experts")
    assert {k: t.shape for k, t in tuned.items()} == {
        k: t.shape for k, t in base.items()
    } and "experts.3.up" in str(base)
    loss = plain.mean_loss(
        families.load(ran[0] / "full experts/model"), token_rows(), families.summed_loss
    )
    assert loss == pytest.approx(jobs.metrics(ran[0] / "full experts")[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_each_conversion_is_undone_exactly(tmp_path, family):
    assert families.write_family(family, tmp_path) is None
    model, stored = families.load(tmp_path), tensors_in(tmp_path)
    conversion = Conversion(model, open_checkpoint(tmp_path))
    assert conversion.groups
    for group, members in conversion.groups.items():
        found = conversion.reverted(
            group, {name: model.state_dict()[name] for name in conversion.shapes(group)}
        )
        assert all(torch.equal(found[key], stored[key]) for key, _ in members)


def test_it_stops_on_the_token_that_closed_its_turns(ran, tmp_path):
    merged = result(ran, "chat", tmp_path)
    for folder in merged, ran[0] / "chat/adapter":
        assert read(folder, "generation_config.json")["eos_token_id"] == [2, 259]
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode("<|end|>") == [259] and tokenizer.chat_template == TEMPLATE
    assert ran[1]["answer"] == "ok"


def test_a_head_that_parts_from_a_bare_body_loads(ran, tmp_path):
    merged = result(ran, "untied", tmp_path)
    assert {key.partition(".")[0] for key in tensors_in(merged)} == {"transformer", "lm_head"}
    model = families.load(merged)
    assert not torch.equal(model.lm_head.weight, model.transformer.wte.weight)


def test_an_empty_folder_is_filled_and_not_replaced(ran, tmp_path):
    """A mount point cannot be replaced, and is known by its staying the same folder."""
    for name in "mount", "far":
        (tmp_path / name / "lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far")
    for name in "mount", "link":
        before = (tmp_path / name).stat().st_ino
        safetune.merge(ran[0] / "lora", tmp_path / name)
        assert (tmp_path / name).stat().st_ino == before and not list((tmp_path / name).glob(".*"))
    assert (tmp_path / "link").is_symlink() and (tmp_path / "far/config.json").exists()
