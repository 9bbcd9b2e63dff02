"""Captioning, federated rounds, a DeepSpeed JSON, 16-bit floats, and every shipped recipe.

The recipes run on shrunken models.
"""

import json

import families
import numpy as np
import pytest
import torch
import transformers as hf
from models import VIT, byte_tokenizer, token_rows, write_rows
from PIL import Image
from support import jobs, mixtures, plain

import safetune
from safetune.export.card import loading_code
from safetune.recipe.files import SHIPPED, shipped_recipes
from safetune.recipe.load import load_recipe

TARGETS = load_recipe("vit_gpt2_lora").adapter.targets
ROUND = {"clients": 2, "rounds": 1, "local_steps": 3, "split": "column", "column": "site"}
ON_GPUS = [path.stem for path in shipped_recipes() if load_recipe(path).hardware.gpu]


def picture(index):
    return Image.fromarray(
        np.random.RandomState(index).randint(0, 255, (16, 16, 3), dtype=np.uint8)
    )


def shrunken(name, folder, tiny, rows):
    """On rows that are all the same, so that the first loss is known whichever are drawn."""
    recipe, family = load_recipe(name), family_of(name)
    data = folder / "same captions.jsonl" if family == "captioner" else rows
    # DPO starts with no margin, and so does a reward model on equal answers.
    if recipe.objective.kind in ("dpo", "reward"):
        pair = {
            "prompt": "Why?",
            "chosen": "So",
            "rejected": "So" if recipe.objective.kind == "reward" else "No",
        }
        data = write_rows(folder / f"{name}.jsonl", [pair] * 14)
    if recipe.objective.kind == "grpo":
        sums = [{"question": f"{number} + 1?", "answer": "#### 100"} for number in range(14)]
        data = write_rows(folder / f"{name}.jsonl", sums)
    changes = [
        f"model.path={tiny(family)}",
        "model.config={}",
        f"data.train={data}",
        "data.columns={}",
    ]
    changes += ["data.max_length=100", "memory.preflight=false", f"output={folder / name}"]
    if recipe.objective.kind == "grpo":  # two bytes are never the right answer
        changes += ["objective.max_new_tokens=2", "objective.sampler=local"]
    if recipe.objective.kind == "distill":
        changes += [f"objective.teacher={tiny(family)}"]
    if recipe.data.max_pixels:
        changes += ["data.max_pixels=null"]
    if family == "t5":
        changes += [
            "data.train="
            + write_rows(folder / "answers.jsonl", [{"prompt": "Why?", "completion": "So"}] * 14)
        ]
        changes += ["train.micro_batch_tokens=null"]
    if not recipe.zero.config:
        changes += ["train.micro_batch=2", "train.global_batch=4"]
    if recipe.zero.sequence_parallel > 1:
        changes.append("zero.sequence_parallel=2")
    if recipe.federated:
        changes += ["federated.clients=5", "federated.rounds=1", "federated.local_steps=1"]
    else:
        changes.append("train.steps=2")
    changes += [f"data.{part}=0.2" for part in ("eval", "test") if recipe.value(f"data.{part}")]
    return jobs.train, name, *changes


def family_of(name):
    kind = load_recipe(name).model.shape["model_type"]
    stand_ins = {
        "vision-encoder-decoder": "captioner",
        "gemma3": "gemma2",
        "qwen2_5_vl": "qwen2",
        "deepseek_v3": "qwen3_moe",
    }
    return stand_ins.get(kind, kind)


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("kinds")
    for index in range(7):
        picture(index).save(folder / f"{index}.png")
    captions = write_rows(
        folder / "captions.jsonl",
        [{"image": f"{i}.png", "completion": "cat" + "s" * i} for i in range(7)],
    )
    sites = write_rows(
        folder / "sites.jsonl", [row | {"site": "ab"[i >= 4]} for i, row in enumerate(token_rows())]
    )
    many = write_rows(
        folder / "many.jsonl", [{"input_ids": list(range(3 + n, 23 + n))} for n in range(200)]
    )
    same = write_rows(folder / "same.jsonl", token_rows(1) * 14)
    write_rows(folder / "same captions.jsonl", [{"image": "2.png", "completion": "catss"}] * 7)
    theirs = json.loads((SHIPPED / "deepspeed/gpt2_10b_zero2.json").read_text())
    (folder / "theirs.json").write_text(json.dumps(theirs))
    (folder / "json.yaml").write_text(
        json.dumps(
            {
                "model": {"path": tiny("gpt2")},
                "adapter": {"method": "none"},
                "data": {"train": rows_file},
                "output": str(folder / "json"),
            }
        )
    )

    def recipe(name, family, data=rows_file, **sections):
        return jobs.train, jobs.write_recipe(
            folder / f"{name}.yaml", tiny(family), data, **sections
        )

    rounds = {"train": {"steps": None, "global_batch": 2}}
    by_json = (
        jobs.train,
        str(folder / "json.yaml"),
        f"zero.config={folder / 'theirs.json'}",
        "memory.preflight=false",
    )
    calls = {
        "captioner": recipe("captioner", "captioner", captions, adapter={"targets": TARGETS}),
        "caption": (jobs.generate, str(folder / "captioner"), "", str(folder / "3.png")),
        "pair": recipe("pair", "gpt2", captions, model={"encoder": tiny("vit")}),
        "old names": recipe(
            "old names", "captioner", captions, adapter={"targets": ["query", "c_attn"]}
        ),
        "fedavg": recipe("fedavg", "llama", sites, federated=ROUND, **rounds),
        "svd": recipe("svd", "llama", sites, federated=ROUND | {"aggregate": "svd"}, **rounds),
        "one round": recipe("two rounds", "llama", sites, federated=ROUND, **rounds),
        "resumed": (jobs.train, str(folder / "two rounds.yaml"), "federated.rounds=2"),
        "unbroken": recipe("unbroken", "llama", sites, federated=ROUND | {"rounds": 2}, **rounds),
        **{
            f"{clients} clients": recipe(
                f"{clients} clients",
                "gpt2",
                many,
                federated={"clients": clients, "per_round": 5, "rounds": count, "local_steps": 1},
                **rounds,
            )
            for clients, count in ((100, 8), (5, 2))
        },
        "json": (*by_json, "train.steps=6"),
        "json resumed": (*by_json, "train.steps=20"),
        **{
            f"{dtype} {stage}": recipe(
                f"{dtype} {stage}",
                "llama",
                model={"dtype": dtype},
                zero={"stage": stage},
                train={"steps": 3, "lr": 1e-3},
            )
            for dtype in ("bf16", "fp16")
            for stage in range(4)
        },
        **{name: shrunken(name, folder, tiny, same) for name in ON_GPUS},
    }
    return folder, {name: outcome[0] for name, outcome in jobs.on_ranks(2, folder, calls).items()}


def caption_rows():
    pixels = [
        torch.from_numpy(np.array(picture(i))).permute(2, 0, 1)[None] / 127.5 - 1 for i in range(7)
    ]
    return [
        (pixels[i], torch.tensor([[*byte_tokenizer().encode("cat" + "s" * i), 2]]))
        for i in range(7)
    ]


def caption_loss(model, row):
    """By hand: the decoder begins with its start token, and each place predicts its own label."""
    pixels, labels = row
    logits = model(
        pixel_values=pixels, decoder_input_ids=torch.cat([torch.tensor([[1]]), labels[:, :-1]], 1)
    ).logits
    return torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="sum"), labels.shape[1]


def test_the_captioner_learns_and_answers_as_in_plain_peft(ran, tiny):
    model = plain.adapted(
        hf.VisionEncoderDecoderModel.from_pretrained(tiny("captioner")),
        target_modules=TARGETS,
        task_type=None,
    )
    expected = plain.train(model, plain.in_batches(caption_rows(), 5, 4), loss=caption_loss)
    assert [(line["loss"], line["grad_norm"]) for line in jobs.metrics(ran[0] / "captioner")] == [
        pytest.approx(step, rel=1e-3) for step in expected
    ]
    assert (
        plain.distance(plain.adapter_in(ran[0] / "captioner/adapter"), plain.adapter_of(model))
        < 1e-3
    )
    ids = model.eval().generate(
        pixel_values=caption_rows()[3][0], max_new_tokens=8, eos_token_id=2
    )[0, 1:]
    assert ran[1]["caption"] == byte_tokenizer().decode(ids).removesuffix("</s>").strip()


@pytest.mark.parametrize("name", ["captioner", "pair"])
def test_a_captioner_merges(ran, tmp_path, name):
    kind, scope = hf.VisionEncoderDecoderModel, {}
    exec(
        loading_code(
            load_recipe(ran[0] / name / "recipe.yaml"),
            str(ran[0] / name / "adapter"),
            kind.__name__,
        ),
        scope,
    )
    loaded = scope["model"].eval()
    merged = kind.from_pretrained(safetune.merge(ran[0] / name, tmp_path / "merged")).eval()
    assert caption_loss(merged, caption_rows()[2])[0].item() == pytest.approx(
        caption_loss(loaded, caption_rows()[2])[0].item(), rel=1e-4
    )
    assert (tmp_path / "merged/preprocessor_config.json").exists()


def test_new_cross_attention_is_trained_and_saved(ran):
    saved, lines = plain.adapter_in(ran[0] / "pair/adapter"), jobs.metrics(ran[0] / "pair")
    assert saved["base_model.model.enc_to_dec_proj.weight"].shape == (35, VIT["hidden_size"])
    assert saved[
        "base_model.model.decoder.transformer.h.1.crossattention.q_attn.bias"
    ].any()  # it starts at 0
    assert lines[2]["loss"] < lines[0]["loss"]


def test_vits_older_names_are_translated(ran):
    assert (
        "no layer is called query. In ViT it is now called q_proj." in ran[1]["old names"]["error"]
    )


def test_a_round_is_clients_trained_apart_and_averaged_by_hand(ran, tiny):
    clients, losses, shares = [], [], [4 / 14, 10 / 14]
    for rows in token_rows()[:4], token_rows()[4:]:
        model = plain.adapted(plain.base_model(tiny("llama")))
        losses += [loss for loss, _ in plain.train(model, plain.in_batches(rows, 2, 3))]
        clients.append(plain.adapter_of(model))
    mean = {
        name: sum(share * client[name] for share, client in zip(shares, clients, strict=True))
        for name in clients[0]
    }
    lines = jobs.metrics(ran[0] / "fedavg")
    assert plain.distance(plain.adapter_in(ran[0] / "fedavg/adapter"), mean) < 1e-3
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    assert [(line["round"], line["client"]) for line in lines] == [(1, 0)] * 3 + [(1, 1)] * 3

    def updates(adapter):
        return {
            name: adapter[name.replace("_A", "_B")] @ adapter[name]
            for name in adapter
            if "lora_A" in name
        }

    true = {
        name: sum(
            share * updates(client)[name] for share, client in zip(shares, clients, strict=True)
        )
        for name in updates(mean)
    }
    errors = [
        plain.distance(updates(plain.adapter_in(ran[0] / name / "adapter")), true)
        for name in ("fedavg", "svd")
    ]
    assert [
        jobs.metrics(ran[0] / name)[-1]["aggregation_error"] for name in ("fedavg", "svd")
    ] == pytest.approx(errors, rel=0.01)
    assert errors[1] < errors[0]


def test_rounds_resume(ran):
    resumed, unbroken = (
        (ran[0] / name / "adapter/adapter_model.safetensors").read_bytes()
        for name in ("two rounds", "unbroken")
    )
    assert resumed == unbroken and len(jobs.metrics(ran[0] / "two rounds")) == 12


def test_no_client_leaves_anything_behind(ran):
    many, few = (
        json.loads((ran[0] / f"{clients} clients/memory.json").read_text()) for clients in (100, 5)
    )
    assert len({line["client"] for line in jobs.metrics(ran[0] / "100 clients")}) > 25
    assert many["peak_mib"] + many["host_mib"] == pytest.approx(
        few["peak_mib"] + few["host_mib"], abs=0.05
    )


def test_a_deepspeed_json_gives_its_schedulers_rates_and_skips_early_overflows(ran):
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    lines, optimizer = jobs.metrics(ran[0] / "json"), torch.optim.SGD([torch.zeros(1)], lr=5e-5)
    scheduler, skipped = (
        WarmupDecayLR(optimizer, 40, 0, 5e-5, 5),
        [bool(line.get("skipped")) for line in lines],
    )
    assert (
        len(lines) == 20
        and skipped[0]
        and skipped == sorted(skipped, reverse=True)
        and sum(skipped) < 10
    )
    for line in lines:
        assert line["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        if not line.get("skipped"):
            scheduler.step()
    recipe = load_recipe(ran[0] / "json/recipe.yaml")
    assert (recipe.train.global_batch, recipe.zero.stage, recipe.model.dtype) == (
        16 * 2 * 2,
        2,
        "fp16",
    )


@pytest.mark.parametrize(
    "name", [f"{dtype} {stage}" for dtype in ("bf16", "fp16") for stage in range(4)]
)
def test_sixteen_bits_follow_fp32(ran, tiny, name):
    assert ran[1][name] == str(ran[0] / name)
    applied = [line for line in jobs.metrics(ran[0] / name) if not line.get("skipped")]
    batches = plain.in_batches(token_rows(), 5, 3)
    expected = plain.train(
        plain.adapted(plain.base_model(tiny("llama"))),
        [batches[line["step"] - 1] for line in applied],
        lr=1e-3,
    )
    assert applied and [(line["loss"], line["grad_norm"]) for line in applied] == [
        pytest.approx(step, rel=0.03) for step in expected
    ]


@pytest.mark.parametrize("name", ON_GPUS)
def test_each_shipped_recipe_trains_a_shrunken_model(ran, tiny, name):
    assert ran[1][name] == str(ran[0] / name)
    settings, family = load_recipe(ran[0] / name / "recipe.yaml").model, family_of(name)
    kind = load_recipe(name).objective.kind
    if kind == "grpo":
        assert [line["reward"] for line in jobs.metrics(ran[0] / name)] == [0, 0]
        expected = 0
    elif kind in ("dpo", "reward"):
        expected = np.log(2)
    elif family == "captioner":
        model = hf.VisionEncoderDecoderModel.from_pretrained(tiny(family))
        expected = plain.mean_loss(model, caption_rows()[2:3], caption_loss)
    elif family == "t5":
        model = hf.T5ForConditionalGeneration.from_pretrained(tiny(family))
        expected = plain.mean_loss(
            model, [{"prompt": "Why?", "completion": "So"}], families.answer_loss
        )
    else:
        # Seeded weights are known only from the result, and warm-up has hardly moved them.
        folder = tiny(family) if settings.pretrained else ran[0] / name / "model"
        quantize = None if settings.quantize == "none" else settings.quantize
        is_mixture = family in mixtures.CONFIGS
        model = (
            mixtures.reference(folder, {"quantize": quantize})
            if is_mixture
            else plain.base_model(folder, quantize)
        )
        expected = plain.mean_loss(model, token_rows(1))
    tolerance = 1e-5 if settings.dtype == "fp32" else 5e-3
    figure = "label_loss" if kind == "distill" else "loss"
    assert jobs.metrics(ran[0] / name)[0][figure] == pytest.approx(expected, rel=tolerance)
    assert any((ran[0] / name).glob("[am]*/*.safetensors"))
