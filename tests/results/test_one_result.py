"""For every adapter, training, `eval`, plain PEFT and the merge give one held-out loss."""

import random
import shutil

import peft
import pytest
import torch
import transformers as hf
from models import token_rows, write_rows
from safetensors.torch import save_file
from support import jobs, plain

import safetune
from safetune.export.card import how_to_use
from safetune.modalities.text import Modality
from safetune.recipe.load import load_recipe
from safetune.results import gguf
from safetune.results.llama_cpp import LlamaCpp

LAYERS = {
    "llama": (["q_proj", "o_proj", "up_proj", "down_proj"], "embed_tokens", "norm"),
    "qwen2": (["k_proj", "v_proj", "down_proj"], "embed_tokens", "norm"),  # tied, with biases
    "gpt2": (["c_attn", "c_fc", "c_proj"], "wte", "ln_f"),  # tied, with weights stored transposed
}
NEW = ["<a>", "<b>", "<c>", "<d>", "<e>", "<f>"]  # the tiny models have room for four


def drawn(seed):
    """A family, and either a recipe's sections or the config of an adapter that PEFT made."""
    draw = random.Random(seed)
    family = draw.choice(sorted(LAYERS))
    linear, embedding, norm = LAYERS[family]
    method, foreign = draw.choice(["lora", "lora", "dora", "ia3", "pissa"]), seed % 2
    ends = {"lora": [embedding, "lm_head"], "ia3": ["lm_head"], "dora": ["lm_head"], "pissa": []}[
        method
    ]
    targets = draw.sample(linear, draw.randint(1, 2)) + [
        name for name in ends if draw.random() < 0.4
    ]
    whole = [
        name
        for name in (embedding, "lm_head", norm)
        if name not in targets and draw.random() < 0.25
    ]
    if not foreign:
        adapter = {
            "method": method.replace("pissa", "lora"),
            "targets": targets,
            "modules_to_save": whole,
        }
        adapter |= {"init": "pissa"} if method == "pissa" else {}
        adapter |= {"rslora": draw.random() < 0.3} if method != "ia3" else {}
        tokens = (
            method != "ia3"
            and not {embedding, "lm_head"} & {*targets, *whole}
            and draw.random() < 0.7
        )
        return family, {"adapter": adapter, "model": {"new_tokens": NEW if tokens else []}}, None
    shared = {
        "target_modules": targets,
        "modules_to_save": whole or None,
        "fan_in_fan_out": family == "gpt2",
    }
    if method == "ia3":
        return (
            family,
            {},
            peft.IA3Config(**shared, feedforward_modules=targets[:1], task_type="CAUSAL_LM"),
        )
    bias = draw.choice(["none", "all", "lora_only"]) if family != "llama" else "none"
    more = {
        "bias": bias,
        "use_dora": method == "dora",
        "rank_pattern": {targets[0]: 3},
        "alpha_pattern": {targets[-1]: 5},
    }
    return family, {}, peft.LoraConfig(**shared, **more, r=2, task_type="CAUSAL_LM")


def lora(**options):
    return peft.LoraConfig(
        **{"r": 2, "task_type": "CAUSAL_LM", "target_modules": ["k_proj"]} | options
    )


CASES = {f"seed {seed}": drawn(seed) for seed in range(12)} | {
    "bias all": ("qwen2", {}, lora(bias="all")),
    "bias lora_only": ("qwen2", {}, lora(bias="lora_only")),
    "a bias of LoRA's own": ("qwen2", {}, lora(lora_bias=True)),
    "saved embeddings": ("llama", {}, lora(target_modules=["k_proj", "embed_tokens", "lm_head"])),
    "token rows": ("qwen2", {}, lora(trainable_token_indices=[5, 9])),
    "copies that stay tied": (
        "qwen2",
        {},
        lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    ),
    "routed experts": (
        "mixtral",
        {},
        lora(target_parameters=["experts.down_proj", "experts.gate_up_proj"]),
    ),
    "pissa on a head of its own": (
        "llama",
        {"adapter": {"init": "pissa", "targets": ["lm_head"]}},
        None,
    ),
}
NF4 = {"quantize": "nf4"}
ROUNDED = {
    "nf4": ("llama", NF4, {}),
    "dora on fp4": ("gpt2", {"quantize": "fp4", "double_quant": False}, {"method": "dora"}),
    "pissa on nf4": ("llama", NF4, {"init": "pissa"}),
    "pissa on transposed weights": (
        "gpt2",
        NF4,
        {"init": "pissa", "rslora": True, "targets": ["c_attn"]},
    ),
}
REFUSED = {
    "pissa on a tied head": (
        "gpt2",
        {"adapter": {"init": "pissa", "targets": ["c_attn", "lm_head"]}},
        None,
    ),
    "pissa on an embedding": (
        "llama",
        {"adapter": {"init": "pissa", "targets": ["q_proj", "embed_tokens"]}},
        None,
    ),
    "adapters that stay tied": (
        "qwen2",
        {},
        lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
    ),
}


def held_out(new_tokens):
    rows = token_rows(4, seed=3)
    for row in rows if new_tokens else ():
        row["input_ids"][-2:] = row["labels"][-2:] = 260, 264
    return rows


def write_foreign(base, config, folder):
    """As another tool might have trained it.

    Whatever it saves of the base differs from the base.
    """
    model = plain.adapted(plain.base_model(base), config)
    saves_embeddings = "embed_tokens" in config.target_modules
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or (saves_embeddings and "embed_tokens.base_layer" in name):
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return {"init_from": str(folder)}


def train_and_evaluate(recipe):
    run = jobs.train(recipe)
    jobs.ranks_here().gather(None)
    return run if isinstance(run, dict) else jobs.evaluate(run)


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny):
    folder, calls = tmp_path_factory.mktemp("one"), {}
    for name, (family, sections, foreign) in (CASES | REFUSED).items():
        rows = write_rows(
            folder / f"{name}.jsonl", held_out(sections.get("model", {}).get("new_tokens"))
        )
        sections = sections | {"train": {"steps": 2}, "data": {"eval": rows}}
        if foreign:
            sections["adapter"] = write_foreign(tiny(family), foreign, folder / f"{name} start")
        calls[name] = (
            train_and_evaluate,
            jobs.write_recipe(folder / f"{name}.yaml", tiny(family), rows, **sections),
        )
    rows = write_rows(folder / "rounded.jsonl", held_out(False))
    for name, (family, model, adapter) in ROUNDED.items():
        sections = {
            "model": model,
            "adapter": adapter,
            "train": {"steps": 2},
            "data": {"eval": rows},
        }
        calls[name] = (
            train_and_evaluate,
            jobs.write_recipe(folder / f"{name}.yaml", tiny(family), rows, **sections),
        )
    onward = {"init_from": str(folder / "pissa on nf4/adapter")}
    sections = {"model": NF4, "adapter": onward, "train": {"steps": 2}, "data": {"eval": rows}}
    calls["onward"] = (
        train_and_evaluate,
        jobs.write_recipe(folder / "onward.yaml", tiny("llama"), rows, **sections),
    )
    return folder, {name: outcome[0] for name, outcome in jobs.on_ranks(2, folder, calls).items()}


@pytest.mark.parametrize("name", CASES)
def test_one_held_out_loss(ran, tiny, tmp_path, name):
    (family, sections, foreign), run = CASES[name], ran[0] / name
    assert "error" not in ran[1][name], (CASES[name], ran[1][name]["error"])
    rows, lines = (
        held_out(new_tokens := sections.get("model", {}).get("new_tokens")),
        jobs.metrics(run),
    )

    def with_adapter(folder):
        base = plain.base_model(tiny(family))
        if new_tokens:
            base.resize_token_embeddings(265)
        return peft.PeftModel.from_pretrained(base, folder)

    losses = {
        "eval": ran[1][name]["eval_loss"],
        "plain PEFT": plain.mean_loss(with_adapter(run / "adapter"), rows),
    }
    is_pissa = sections.get("adapter", {}).get("init") == "pissa"
    for source in ["adapter"] if is_pissa else ["adapter", "checkpoints/step-2"]:
        merged = safetune.merge(run / source, tmp_path / source)
        model, report = hf.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
        assert not any(report.values())
        losses[f"merged {source}"] = plain.mean_loss(model, rows)
    assert losses == pytest.approx(dict.fromkeys(losses, lines[-1]["eval_loss"]), rel=2e-5), CASES[
        name
    ]
    assert lines[-1]["eval_loss"] < lines[0]["loss"]
    if foreign:
        assert lines[0]["loss"] == pytest.approx(
            plain.mean_loss(with_adapter(f"{run} start"), rows), rel=2e-5
        )


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_give_two_is_refused_before_loading(ran, name):
    assert (
        ran[1][name]["code"] == 2
        and "tied" in ran[1][name]["error"]
        and not jobs.metrics(ran[0] / name)
    )


@pytest.mark.parametrize("name", [*ROUNDED, "onward"])
def test_after_qlora_the_merge_is_the_model_that_was_trained(ran, tmp_path, name):
    """Also from the adapter's folder alone, as it is sent to others."""
    run, trained = ran[0] / name, jobs.metrics(ran[0] / name)[-1]["eval_loss"]
    losses = [ran[1][name]["eval_loss"]]
    for source in run, shutil.copytree(run / "adapter", tmp_path / "sent"):
        merged = safetune.merge(source, tmp_path / f"{source.name} merged")
        losses.append(plain.mean_loss(plain.base_model(merged), held_out(False)))
    assert losses == pytest.approx([trained] * 3, abs=1e-5)


def test_a_run_goes_on_from_pissa_on_four_bits_where_it_ended(ran):
    ended, began = jobs.metrics(ran[0] / "pissa on nf4")[-1], jobs.metrics(ran[0] / "onward")[0]
    assert began["base_eval_loss"] == pytest.approx(ended["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(("name", "apart"), [("nf4", False), ("nf4", True), ("pissa on nf4", True)])
def test_after_qlora_llama_cpps_converters_are_given_the_trained_model(
    ran, tmp_path, monkeypatch, name, apart
):
    """In their place, the folders that they would read are kept."""

    def keep(tools, script, folder, *arguments):
        shutil.copytree(folder, arguments[arguments.index("--outfile") + 1])

    monkeypatch.setattr(gguf, "find_llama_cpp", lambda *given: LlamaCpp(tmp_path, None))
    monkeypatch.setattr(LlamaCpp, "_script", keep)
    folder = safetune.gguf(ran[0] / name, tmp_path / "out", adapter=apart)
    model = plain.base_model(folder / "model.gguf")
    if apart:
        model = peft.PeftModel.from_pretrained(model, folder / "adapter.gguf")
    assert plain.mean_loss(model, held_out(False)) == pytest.approx(
        ran[1][name]["eval_loss"], abs=1e-5
    )


@pytest.mark.parametrize("name", ["nf4", "pissa on nf4"])
def test_no_dequantized_merges_into_the_original_weights(ran, tiny, tmp_path, name):
    merged = plain.base_model(safetune.merge(ran[0] / name, tmp_path / "merged", dequantized=False))
    model = peft.PeftModel.from_pretrained(
        plain.base_model(tiny("llama")), ran[0] / name / "adapter"
    )
    assert plain.mean_loss(merged, held_out(False)) == pytest.approx(
        plain.mean_loss(model, held_out(False)), abs=1e-5
    )


def test_the_printed_lines_give_the_trained_model_or_say_to_merge(ran):
    def printed(name, config):
        return how_to_use(
            load_recipe(ran[0] / name / "recipe.yaml"), ran[0] / name / "adapter", Modality(config)
        )

    code, _, serving = printed("nf4", hf.LlamaConfig()).partition("\n")[2].partition("\nTo serve")
    exec(code.replace("    ", ""), scope := {})
    for layer in scope["model"].modules():  # on some CPUs bitsandbytes would compute in bf16
        layer.support_avx512bf16_for_cpu = False
    assert plain.mean_loss(scope["model"], held_out(False)) == pytest.approx(
        ran[1]["nf4"]["eval_loss"], abs=1e-4
    )
    assert "safetune merge" in serving
    for text in printed("pissa on nf4", hf.LlamaConfig()), printed("nf4", hf.MixtralConfig()):
        assert "safetune merge" in text and "from_pretrained" not in text


@pytest.mark.parametrize("change", ["one more", "one less"])
def test_a_merge_accounts_for_every_tensor_of_the_adapter(ran, tmp_path, change):
    run = shutil.copytree(ran[0] / "bias all", tmp_path / "run")
    tensors = plain.adapter_in(run / "adapter")
    name = "base_model.model.extra.weight" if change == "one more" else next(iter(tensors))
    tensors = (
        tensors | {name: torch.ones(2)}
        if change == "one more"
        else {k: t for k, t in tensors.items() if k != name}
    )
    save_file(
        {key: tensor.clone() for key, tensor in tensors.items()},
        run / "adapter/adapter_model.safetensors",
    )
    with pytest.raises(safetune.UserError, match=f"{name} is .* in the file"):
        safetune.merge(run, tmp_path / "merged")
