"""What vLLM and Ollama are told. The right values come from their source: neither is run here."""

import json
import shlex

import pytest
import transformers as hf
from models import byte_tokenizer
from support import plain

import safetune
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.export.card import how_to_use
from safetune.modalities.text import Modality
from safetune.recipe.load import load_recipe
from safetune.results.modelfile import modelfile, ollama_can_prompt

CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}</s>{% endfor %}[assistant]"


def recipe_with(*settings):
    return load_recipe({"model": {"path": "a/model"}, "data": {"train": "rows.jsonl"}}, settings)


@pytest.fixture
def advice(tiny, tmp_path):
    """The closing words for an adapter that PEFT wrote."""

    def words(*settings, family="llama", **lora):
        plain.adapted(plain.base_model(tiny("llama")), **lora).save_pretrained(
            tmp_path / "an adapter"
        )
        return how_to_use(
            recipe_with(*settings),
            tmp_path / "an adapter",
            Modality(hf.AutoConfig.for_model(family)),
        )

    return words


def command_in(text):
    return shlex.split(text.partition("Serve it:")[2])


def test_vllm_gets_the_bases_revision_and_the_adapters_files(advice, tmp_path):
    folder = str(tmp_path / "an adapter")
    assert command_in(advice("model.revision=abc", "model.trust_remote_code=true", r=20)) == [
        *(
            "vllm",
            "serve",
            "a/model",
            "--revision",
            "abc",
            "--tokenizer",
            folder,
            "--generation-config",
            folder,
        ),
        *(
            "--enable-lora",
            "--max-lora-rank",
            "32",
            "--lora-modules",
            f"tuned={folder}",
            "--trust-remote-code",
        ),
    ]


def test_the_folder_that_vllm_is_given_has_a_generation_config(tiny, rows_file, tmp_path, capfd):
    recipe = {"output": tmp_path, "model.path": tiny("llama"), "memory.preflight": False}
    safetune.train(recipe | {"data": {"train": rows_file, "max_rows": 2}, "train.steps": 1})
    command = command_in(capfd.readouterr().out)
    assert command[command.index("--generation-config") + 1] == str(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/generation_config.json").read_text())[
        "eos_token_id"
    ] == [2]
    assert "--revision" not in command


def test_a_whole_models_own_code_is_trusted_as_in_training(advice):
    text = advice("adapter.method=none", "model.trust_remote_code=true")
    assert "trust_remote_code=True" in text and command_in(text)[-1] == "--trust-remote-code"


def test_an_adapter_that_was_trained_further_needs_no_merge(advice):
    text = advice("adapter.init_from=earlier")
    assert "merge" not in text and "--enable-lora" in command_in(text)


@pytest.mark.parametrize("family", ["gpt2", "falcon", "bloom"])
def test_a_family_that_vllm_cannot_adapt_is_merged(advice, family):
    assert "merge it first" in advice(family=family)


@pytest.mark.parametrize(
    "setting", ["model.config.rms_norm_eps=0.1", "model.processor.do_resize=false"]
)
def test_a_changed_base_is_merged(advice, setting):
    assert "merge it first" in advice(setting)


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ".*(q_proj|lm_head)"},
        {"modules_to_save": ["norm"]},
        {"use_dora": True},
        {"r": 300},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"bias": "all"},
    ],
)
def test_an_adapter_that_holds_more_than_vllm_takes_is_merged(advice, lora):
    assert "merge it first" in advice(**lora)


def modelfile_for(chat_template, prompt_template=None):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = chat_template
    return modelfile(tokenizer, prompt_template, [2], False)


@pytest.mark.parametrize(
    ("chat_template", "parser"),
    [(DEFAULT_TEMPLATE, "passthrough"), (CHAT.replace("</s>", "<|end|><|start|>"), "harmony")],
    ids=["tools and thinking", "channels"],
)
def test_a_parser_is_named_so_that_ollama_keeps_our_template(chat_template, parser):
    assert f"PARSER {parser}" in modelfile_for(chat_template).splitlines()


def test_ollama_fills_the_prompt_template_as_training_did():
    """In each place, trimmed as the chat template trims it, and for the last question alone."""
    last = (
        '{{ "Q: " }}{{ .Content }}{{ " Again: " }}{{ .Content }}{{ " A:" }}{{ "</s>[assistant]" }}'
    )
    earlier = '{{ .Content }}{{ "</s>[assistant]" }}'
    assert last + "{{ else }}" + earlier in modelfile_for(CHAT, " Q: {prompt} Again: {prompt} A:\n")


@pytest.mark.parametrize(
    ("family", "chat_template", "settings", "expected"),
    [
        ("llama", CHAT, ["data.prompt_template='Q {prompt}'"], True),
        ("gemma4_text", CHAT, [], True),
        ("gemma4_text", CHAT, ["data.prompt_template='Q {prompt}'"], False),
        ("gemma4", None, [], False),
        ("nemotron_h", DEFAULT_TEMPLATE, [], False),
    ],
)
def test_ollama_is_not_offered_where_its_own_renderer_would_differ(
    family, chat_template, settings, expected
):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = chat_template
    assert ollama_can_prompt(family, tokenizer, recipe_with(*settings).data) == expected
