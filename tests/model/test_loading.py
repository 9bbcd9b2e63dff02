"""Every kind of checkpoint loads to the model of `from_pretrained`, or is refused by name."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from models import byte_tokenizer, token_rows, write_model
from safetensors.torch import load_file, save_file
from support import jobs, plain

import safetune
from safetune import UserError
from safetune.model.vocabulary import refuse_untrained_tokens
from safetune.model.weights.stored import in_memory


class Payload:
    pass


def edited(source, folder, change=None, **config):
    shutil.copytree(source, folder)
    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | config)
    )
    return folder


def as_bin(source, folder, extra=None):
    shutil.copytree(source, folder)
    tensors = {
        name.removeprefix("transformer."): t
        for name, t in load_file(folder / "model.safetensors").items()
    }
    torch.save(tensors | (extra or {}), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def with_unknown_logits(recipe):
    """Train a Llama that bends its logits in a way that safetune has never heard of."""
    from unittest.mock import patch

    with patch.object(hf.LlamaForCausalLM, "forward", bent(hf.LlamaForCausalLM.forward)):
        return jobs.train(recipe)


def bent(forward):
    def changed(self, input_ids=None, labels=None, **options):
        output = forward(self, input_ids=input_ids, **options)
        logits = output.logits + 0.3 * output.logits.sin()
        loss = (
            None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        )
        return type(output)(loss=loss, logits=logits)

    return changed


def packed_bytes(recipe):
    import deepspeed

    import safetune

    job = safetune.prepare(recipe)
    weights = [p for p in job.model.parameters() if p.dtype == torch.uint8]
    assert job.ranks.size == 1 or all(
        p.ds_tensor.numel() == -(-p.ds_numel // job.ranks.size) for p in weights
    )
    with deepspeed.zero.GatheredParameters(weights):
        found = [bytes(p.tolist()).hex() for p in weights]
    job.close()
    return found


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder, llama = tmp_path_factory.mktemp("loading"), tiny("llama")
    name = "model.layers.1.mlp.up_proj.weight"
    bits = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    hf.AutoModelForCausalLM.from_pretrained(
        tiny("deep"), quantization_config=bits, device_map="cpu"
    ).save_pretrained(folder / "4bit")
    hf.AutoTokenizer.from_pretrained(llama).save_pretrained(folder / "4bit")
    start = plain.adapted(
        plain.base_model(llama),
        init_lora_weights=False,
        r=3,
        lora_alpha=5,
        target_modules=["embed_tokens", "v_proj"],
    )
    start.save_pretrained(folder / "start")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    plain.adapted(plain.base_model(llama), prompt).save_pretrained(folder / "inside/adapter")
    cut = edited(llama, folder / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    models = {
        "sharded": write_model("llama", folder / "shards", max_shard_size="20KB"),
        "bin": as_bin(tiny("gpt2"), folder / "old", {"h.0.attn.bias": torch.ones(3)}),
        "prequantized": folder / "4bit",
        "missing": edited(llama, folder / "less", lambda tensors: tensors.pop(name)),
        "misshapen": edited(
            llama, folder / "other", lambda tensors: tensors.update({name: torch.zeros(40, 67)})
        ),
        "scaled": edited(
            llama, folder / "fp8", lambda tensors: tensors.update({f"{name}_scale": torch.ones(1)})
        ),
        "untied": edited(llama, folder / "tied", tie_word_embeddings=True),
        "code": as_bin(tiny("gpt2"), folder / "pickled", {"x": Payload()}),
        "cut short": cut,
        "gptq": edited(
            llama, folder / "gptq-model", quantization_config={"quant_method": "gptq", "bits": 4}
        ),
        "remote": edited(
            llama, folder / "custom", model_type="mine", auto_map={"AutoConfig": "mine.Config"}
        ),
    }
    others = {
        "init_from": (llama, {"adapter": {"init_from": str(folder / "start")}}),
        "foreign adapter": (tiny("deep"), {"adapter": {"init_from": str(folder / "start")}}),
        "untrained rows": (
            llama,
            {"adapter": {"init_from": str(folder / "start")}, "model": {"new_tokens": ["<x>"]}},
        ),
        "packed prompt": (
            llama,
            {"adapter": {"init_from": str(folder / "inside/adapter")}, "data": {"packing": True}},
        ),
        "inside": (llama, {"adapter": {"init_from": str(folder / "inside/adapter")}}),
        "target": (llama, {"adapter": {"targets": ["q_proj", "k_prj"]}}),
        "tf32": (tiny("llama"), {"train": {"tf32": True}}),
        "packing": (tiny("bloom"), {"data": {"packing": True}}),
        "pissa": (tiny("gpt2"), {"adapter": {"init": "pissa"}}),
        "pissa on nf4": (llama, {"adapter": {"init": "pissa"}, "model": {"quantize": "nf4"}}),
        "seeded": (
            tiny("gpt2"),
            {
                "adapter": {"method": "none"},
                "train": {"lr": 0, "steps": 1},
                "model": {"pretrained": False, "config": {"n_embd": 80}},
            },
        ),
        "bent": (llama, {}),
        "bytes": (llama, {"model": {"quantize": "nf4"}}),
    }
    specs = {name: (model, {}) for name, model in models.items()} | others
    special = {"bent": with_unknown_logits, "bytes": packed_bytes}
    calls = {
        name: (
            special.get(name, jobs.train),
            jobs.write_recipe(folder / f"{name}.yaml", model, rows_file, **sections),
        )
        for name, (model, sections) in specs.items()
    }
    calls["prequantized"] += ("train.steps=1",)
    return folder, jobs.on_ranks(3, folder, calls)


def assert_learnt_as(model, run):
    lines = jobs.metrics(run)
    expected = plain.train(model, plain.in_batches(token_rows(), 5, len(lines)))
    assert [(line["loss"], line["grad_norm"]) for line in lines] == [
        pytest.approx(step, rel=1e-3) for step in expected
    ]


@pytest.mark.parametrize(("name", "family"), [("sharded", "llama"), ("bin", "gpt2")])
def test_other_layouts_of_the_same_weights(ran, tiny, name, family):
    assert len(list(ran[0].glob("shards/*.safetensors"))) > 3
    assert_learnt_as(plain.adapted(plain.base_model(tiny(family))), ran[0] / name)


def test_a_checkpoint_in_four_bits_loads_and_takes_the_adapter(ran, tiny):
    assert_learnt_as(
        reference := plain.adapted(plain.base_model(tiny("deep"), "nf4")), ran[0] / "prequantized"
    )
    base = hf.AutoModelForCausalLM.from_pretrained(ran[0] / "4bit", device_map="cpu")
    loaded, ids = (
        peft.PeftModel.from_pretrained(base, ran[0] / "prequantized/adapter"),
        torch.tensor([[5, 6, 7, 8]]),
    )
    assert any(type(module).__module__.startswith("bitsandbytes") for module in loaded.modules())
    # In training mode, since on some CPUs bitsandbytes evaluates in bf16.
    torch.testing.assert_close(
        loaded.train()(ids).logits, reference(ids).logits, atol=0.02, rtol=0.01
    )


def test_a_checkpoint_in_four_bits_is_merged_as_it_is_stored(ran, tiny, tmp_path):
    merged = plain.base_model(safetune.merge(ran[0] / "prequantized", tmp_path / "merged"))
    model = peft.PeftModel.from_pretrained(
        plain.base_model(tiny("deep"), "nf4"), ran[0] / "prequantized/adapter"
    )
    assert plain.mean_loss(merged, token_rows(2)) == pytest.approx(
        plain.mean_loss(model, token_rows(2)), abs=1e-4
    )
    with pytest.raises(safetune.UserError, match="only in 4 bits"):
        safetune.merge(ran[0] / "prequantized", tmp_path / "other", dequantized=False)


def test_quantized_bytes_do_not_depend_on_the_ranks(ran, tmp_path):
    alone = jobs.on_ranks(1, tmp_path, {"bytes": (packed_bytes, str(ran[0] / "bytes.yaml"))})[
        "bytes"
    ][0]
    assert len(alone) == 14 and ran[1]["bytes"] == [alone] * 3


def test_init_from_takes_the_adapters_own_settings(ran, tiny):
    model = peft.PeftModel.from_pretrained(
        plain.base_model(tiny("llama")), ran[0] / "start", is_trainable=True
    )
    assert_learnt_as(model, ran[0] / "init_from")


def test_an_unknown_change_to_the_logits_is_trained_through(ran, tiny, monkeypatch):
    monkeypatch.setattr(hf.LlamaForCausalLM, "forward", bent(hf.LlamaForCausalLM.forward))
    assert_learnt_as(plain.adapted(plain.base_model(tiny("llama"))), ran[0] / "bent")


def test_pissa_loads_on_the_original_base(ran, tiny):
    assert_learnt_as(
        model := plain.adapted(plain.base_model(tiny("gpt2")), init_lora_weights="pissa"),
        ran[0] / "pissa",
    )
    loaded = peft.PeftModel.from_pretrained(
        plain.base_model(tiny("gpt2")), ran[0] / "pissa/adapter"
    )
    assert plain.mean_loss(loaded, token_rows()) == pytest.approx(
        plain.mean_loss(model, token_rows()), rel=1e-3
    )


def test_pissa_on_four_bits_quantizes_what_remains(ran, tiny):
    model = plain.adapted(plain.base_model(tiny("llama")), init_lora_weights="pissa")
    plain.round_to_four_bits(
        [module.base_layer for module in model.modules() if hasattr(module, "base_layer")],
        "nf4",
        True,
    )
    assert_learnt_as(model, ran[0] / "pissa on nf4")


def test_seeded_weights_follow_the_models_own_initialisation(ran):
    weights = load_file(ran[0] / "seeded/model/model.safetensors")
    theirs = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.from_pretrained(ran[0] / "seeded/model")
    )
    for name, parameter in theirs.named_parameters():
        assert (weights[name].std(), weights[name].mean()) == pytest.approx(
            (parameter.std().item(), parameter.mean().item()), abs=0.006
        )
    assert not torch.equal(
        weights["transformer.h.0.mlp.c_fc.weight"], weights["transformer.h.1.mlp.c_fc.weight"]
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing", "model.layers.1.mlp.up_proj.weight is missing"),
        ("misshapen", "model.layers.1.mlp.up_proj.weight is [40, 67], not [67, 40]"),
        ("scaled", "has quantized weights"),
        ("untied", "are tied but differ"),
        ("code", "holds more than weights"),
        ("cut short", "model.safetensors is missing or damaged"),
        ("gptq", "quantized with gptq"),
        ("remote", "model.trust_remote_code=true"),
        (
            "foreign adapter",
            "lora_embedding_B is [40, 3] in the file|base_layer.weight is [263, 40] in the file",
        ),
        (
            "target",
            "no layer is called k_prj. Did you mean k_proj? There are: down_proj, embed_tokens",
        ),
        ("untrained rows", "has no rows for them, so they would not be trained"),
        (
            "packed prompt",
            "is a prompt adapter, and adapter.method: prompt gives a sequence one prompt",
        ),
        ("inside", "is where this run writes"),
        (
            "tf32",
            "train.tf32 needs model.dtype=fp32 on an Ampere or later GPU, and this is fp32 on cpu",
        ),
        ("packing", "BloomForCausalLM cannot keep packed rows apart"),
    ],
)
def test_refused_by_name(ran, name, words):
    outcome = ran[1][name][0]
    assert outcome["code"] == 2 and any(part in outcome["error"] for part in words.split("|")), (
        outcome["error"]
    )
    assert not Path(ran[0], name, "recipe.yaml").exists()


@pytest.mark.parametrize("fault", [None, "zero", "twin"])
def test_a_templates_tokens_must_have_been_learnt(fault):
    tokenizer, table = byte_tokenizer(), torch.randn(263, 8)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>", "<spare>"]})
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}</s>{% endfor %}"
    table[259] = {None: table[259], "zero": 1e-21, "twin": table[260]}[fault]
    assert refuse_untrained_tokens(tokenizer, in_memory(table), trained=(259,)) is None
    with pytest.raises(UserError, match="uses <turn>, which") if fault else nullcontext():
        refuse_untrained_tokens(tokenizer, in_memory(table), trained=())
