"""Other tools' files as recipes, and our files for llama.cpp and Ollama. The files here are model-written."""

import json

import peft
import plain
import pytest
import torch
import yaml
from models import byte_tokenizer

import safetune
from safetune.recipe.load import load_recipe
from safetune.results.gguf import write_plain_lora
from safetune.results.modelfile import modelfile

AXOLOTL = {
    "base_model": "some/model",
    "datasets": [{"path": "some/chats", "type": "chat_template", "split": "train[:5%]", "field_messages": "talk"}],
    "adapter": "qlora",
    "lora_r": 12,
    "lora_alpha": "6",
    "lora_target_modules": r"model.layers.\d+.self_attn.(q|v)_proj",
    "micro_batch_size": 3,
    "gradient_accumulation_steps": 5,
    "learning_rate": "3e-5",
    "val_set_size": 0.1,
    "optimizer": "lion_8bit",
    "neftune_noise_alpha": 5,
    "logging_steps": 1,
    "made_up\ntrain: 1": "x",
}


def converted(tmp_path, values, *overrides, num_gpus=None):
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(values))
    (tmp_path / "ours.yaml").write_text(text := safetune.convert(tmp_path / "theirs.yaml", overrides, num_gpus))
    return load_recipe(tmp_path / "ours.yaml"), text


def assert_has(recipe, expected):
    assert {key: recipe.value(key) for key in expected} == expected


def test_axolotl(tmp_path):
    recipe, text = converted(tmp_path, AXOLOTL | {"output_dir": "${oc.env:HOME}"}, num_gpus=4)
    assert_has(
        recipe,
        {"model.quantize": "nf4", "adapter.r": 12, "adapter.alpha": 6, "train.global_batch": 60, "train.lr": 3e-5},
    )
    assert_has(recipe, {"data.eval": 0.1, "data.max_length": 512, "data.too_long": "drop", "output": "${oc.env:HOME}"})
    assert (recipe.data.train[0].split, recipe.data.train[0].columns) == ("train[:5%]", {"messages": "talk"})
    assert recipe.adapter.target_pattern == AXOLOTL["lora_target_modules"]
    lost, _, needless = text.partition("Not needed")
    assert all(key in lost for key in ("lion_8bit", "neftune_noise_alpha", "made_up")) and "logging_steps" in needless
    shared = converted(tmp_path, AXOLOTL | {"context_parallel_size": 2}, num_gpus=8)[0]
    assert_has(shared, {"train.global_batch": 60, "zero.sequence_parallel": 2})


def test_llama_factory_finds_its_data_sets(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/pairs.json").write_text("[]")
    info = {"mine": {"file_name": "pairs.json", "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}}}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(info | {"far": {"hf_hub_url": "a/b", "subset": "c"}}))
    given = {
        "model_name_or_path": "some/model",
        "stage": "dpo",
        "pref_loss": "ipo",
        "dataset": "mine, far",
        "lora_rank": 4,
    }
    recipe, _ = converted(
        tmp_path, given | {"lora_target": "q_proj,k_proj", "gradient_accumulation_steps": 2, "max_samples": 9}
    )
    assert_has(
        recipe,
        {"objective.kind": "ipo", "adapter.alpha": 8, "adapter.targets": ["q_proj", "k_proj"], "data.max_rows": 9},
    )
    assert_has(recipe, {"train.global_batch": 16, "train.lr": 5e-5, "train.epochs": 3, "train.schedule": "linear"})
    mine, far = recipe.data.train
    assert (mine.path, mine.columns, far.path, far.subset) == (
        str(tmp_path / "data/pairs.json"),
        info["mine"]["columns"],
        "a/b",
        "c",
    )


def test_trl(tmp_path):
    given = {
        "model_name_or_path": "some/model",
        "dataset_name": "a/b",
        "use_peft": True,
        "lora_target_modules": "all-linear",
    }
    given |= {"eval_strategy": "steps", "eval_steps": 50, "max_steps": 70, "warmup_steps": 0.1, "load_in_4bit": True}
    recipe, text = converted(tmp_path, given)
    assert_has(recipe, {"adapter.dropout": 0.05, "model.double_quant": False, "train.lr": 2e-5, "train.eval_every": 50})
    assert_has(recipe, {"train.steps": 70, "train.warmup_ratio": 0.1, "objective.kind": "sft"})
    assert recipe.data.eval[0].split == "test" and "only the assistant's turns" in text
    assert_has(converted(tmp_path, given, "objective.kind=dpo")[0], {"objective.kind": "dpo", "train.lr": 1e-6})


def test_all_that_cannot_be_converted_is_said_at_once(tmp_path):
    with pytest.raises(safetune.UserError, match=r"(?s)rl: grpo.*gptq.*the type mine\.transform.*neftune_noise_alpha"):
        converted(
            tmp_path, AXOLOTL | {"rl": "grpo", "gptq": True, "datasets": [{"path": "a", "type": "mine.transform"}]}
        )
    with pytest.raises(safetune.UserError, match="micro_batch_size has a value that Axolotl would not take"):
        converted(tmp_path, AXOLOTL | {"micro_batch_size": "many"})


def test_a_recipes_mistakes_are_all_reported_at_once(tmp_path):
    with pytest.raises(safetune.UserError, match=r"(?s)4 mistakes.*train\.rl.*data\.evl.*model\.dtype.*adapter\.r "):
        load_recipe("quickstart", ["train.rl=1", "adapter.r=0", "data.evl=1", "model.dtype=half"])
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(AXOLOTL))
    with pytest.raises(safetune.UserError, match=r"(?s)learning_rate.*lora_r\..*safetune convert"):
        load_recipe(tmp_path / "theirs.yaml")


def test_a_pattern_and_a_number_of_rows_choose_as_they_say(tiny, rows_file, tmp_path):
    recipe = {"output": tmp_path / "run", "model.path": tiny("llama"), "memory.preflight": False}
    recipe |= {"data": {"train": rows_file, "max_rows": 3}, "adapter.target_pattern": r".*\.1\.self_attn\.(q|v)_proj"}
    run = safetune.train(recipe)
    model = plain.adapted(plain.base_model(tiny("llama")), target_modules=recipe["adapter.target_pattern"])
    assert plain.adapter_in(run / "adapter").keys() == plain.adapter_of(model).keys()
    assert json.loads((run / "identity.json").read_text())["rows"] == {"train": 3}


def test_an_adapter_for_llama_cpp_needs_only_alpha_over_each_rank(tiny, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}
    model = plain.adapted(plain.base_model(tiny("llama")), init_lora_weights=False, use_rslora=True, **patterns)
    model.save_pretrained(tmp_path / "theirs")
    write_plain_lora(tmp_path / "theirs", tmp_path / "plain")
    found = plain.adapter_in(tmp_path / "plain")
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            a, b = (found[f"{name}.lora_{side}.weight"] for side in "AB")
            assert torch.allclose(32 / len(a) * b @ a, layer.get_delta_weight("default"), atol=1e-5)
    plain.adapted(plain.base_model(tiny("llama")), use_dora=True).save_pretrained(tmp_path / "dora")
    with pytest.raises(safetune.UserError, match="Leave --adapter out"):
        write_plain_lora(tmp_path / "dora", tmp_path / "other")


def test_a_modelfile_keeps_a_users_text_as_text():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"
    text = modelfile(tokenizer, 'Q """ {{{{ .System }}}}\n{prompt}', [2], True)
    first, adapter, template, _, stop = text.splitlines()
    assert (first, adapter, stop) == ("FROM ./model.gguf", "ADAPTER ./adapter.gguf", 'PARAMETER stop "</s>"')
    assert template.count('"""') == 2 and r'{{ "Q \"\"\" {{ .System }}\n" }}{{ .Content }}' in template
    assert '{{ if .System }}{{ "[system]" }}{{ .System }}{{ "</s>[user]" }}{{ else }}{{ "[user]" }}' in template
