"""Chats with images, and encoder-decoder text models, on real ranks and beside plain PEFT."""

import copy
import json
import shutil
from functools import partial
from pathlib import Path

import families
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import write_rows
from PIL import Image
from support import jobs, plain, seeing

import safetune

SEEING = "gemma3", "qwen2_5_vl", "idefics3"  # SmolVLM-256M is an Idefics3
TOWERS = {"frozen": {}, "adapted": {"train_tower": True}}
# In batches of five. The first leaves a rank of three with no image, and the last has none at all.
COUNTS = [2, 0, 1, 0, 0, 1, 1, 2, 0, 1, 0, 0, 0, 0, 0]
LEAN = {"preflight": False, "meter": False}
VARIANTS = {
    "projector": ("gemma3", {"adapter": {"train_projector": True}}),
    "both": ("qwen2_5_vl", {"adapter": {"train_projector": True, "train_tower": True}}),
    "4 bits": ("qwen2_5_vl", {"model": {"quantize": "nf4"}, "adapter": {"train_tower": True}}),
    "offload": (
        "idefics3",
        {
            "adapter": {"train_tower": True},
            "zero": {"offload_optimizer": True},
            "memory": LEAN | {"offload_activations": True},
        },
    ),
    "stage 2": (
        "idefics3",
        {"adapter": {"train_tower": True}, "zero": {"stage": 2}, "train": {"micro_batch": 2}},
    ),
    "t5 in 4 bits": ("t5", {"model": {"quantize": "nf4"}}),
}
CASES = {
    f"{family} {tower}": (family, {"adapter": adapter})
    for family in SEEING
    for tower, adapter in TOWERS.items()
}
CASES["t5"] = "t5", {}
# Each of these begins on two ranks, and is resumed, evaluated and asked on three.
OBJECTIVES = {
    "kto": ("qwen2_5_vl", "unpaired.jsonl"),
    "orpo": ("gemma3", "pairs.jsonl"),
    "reward": ("gemma3", "pairs.jsonl"),
    "classify": ("gemma3", "labelled.jsonl"),
}
# The answers of long rows, of which a third have no image. Without one, Gemma 3's sliding window
# takes another attention kernel, which needs more memory than its tiny tower does.
PARTLY_TEXT = {"sft": {"completion": "Yes"}, "reward": {"chosen": "Yes", "rejected": "No"}}
HEADS = {"reward": ["reward"], "classify": ["cat", "dog", "owl"]}


def decoded_here(recipe):
    """The images that this rank decodes in a run, and whether it was on the thread that trains."""
    import threading

    from safetune.data.images import pixels as images

    own, found = images.scaled_down, []

    def within(image, cap):
        found.append([*image.size, threading.current_thread() is threading.main_thread()])
        return own(image, cap)

    images.scaled_down = within
    jobs.train(recipe)
    images.scaled_down = own
    return found


def save_the_start(recipe, folder):
    """Saves the adapter as a run starts, with its seeded head."""
    tuner = safetune.prepare(recipe)
    tuner.save(folder)
    tuner.close()


def without_fillers(recipe):
    """The fault that fillers guard against: a rank with no row leaves the tower out."""
    from safetune.modalities.vision_language import VisionLanguage

    VisionLanguage.filler = lambda self, sample, with_media=False: sample.filler()
    return jobs.train(recipe)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for family in *SEEING, "t5":
        assert not families.write_family(
            family,
            folder / family / "base",
            depth=2,
            reads="prompts" if family == "t5" else "images",
        )
    chats = seeing.write_chats(folder / "chats.jsonl", COUNTS)
    write_rows(folder / "prompts.jsonl", families.PROMPTS[:10])
    pairs = [
        row | {"rejected": [{"role": "assistant", "content": [{"type": "text", "text": "No"}]}]}
        for row in chats[:10]
    ]
    for index, row in enumerate(pairs):
        row |= {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:]}
        row["kto_tag"] = index % 3 > 0
        row["completion"] = row["chosen"] if row["kto_tag"] else row["rejected"]
        row["label"] = HEADS["classify"][index % 3]
    for name, columns in {
        "pairs": ["prompt", "chosen", "rejected", "images"],
        "unpaired": ["prompt", "completion", "kto_tag", "images"],
        "labelled": ["messages", "label", "images"],
    }.items():
        write_rows(folder / f"{name}.jsonl", [{key: row[key] for key in columns} for row in pairs])
    return folder, chats, pairs


def recipe(folder, name, family, rows=None, **sections):
    rows = folder / (rows or ("prompts.jsonl" if family == "t5" else "chats.jsonl"))
    sections = (
        {"memory": LEAN}
        | sections
        | {"train": {"steps": 2, "micro_batch": "auto"} | sections.get("train", {})}
    )
    return jobs.write_recipe(folder / f"{name}.yaml", folder / family / "base", rows, **sections)


def partly_text_recipe(folder, kind):
    rows = [
        {"prompt": f"{index}{' so' * 65}", "images": ["0.png"] * (index % 3)} | PARTLY_TEXT[kind]
        for index in range(5)
    ]
    return recipe(
        folder,
        f"partly text {kind}",
        "gemma3",
        write_rows(folder / f"partly text {kind}.jsonl", rows),
        objective={"kind": kind},
        data={"max_length": 256},
        memory={},
    )


@pytest.fixture(scope="module")
def ran(made):
    folder = made[0]
    write = partial(recipe, folder)
    calls = {
        ranks: {
            f"{name} {ranks}": (jobs.train, write(f"{name} {ranks}", family, **sections))
            for name, (family, sections) in CASES.items()
        }
        for ranks in (2, 3)
    }
    calls[2] |= {
        f"{name} 2": (jobs.train, write(f"{name} 2", family, **sections))
        for name, (family, sections) in VARIANTS.items()
    }
    for name, more in ("all text", {}), ("all text, offload", {"offload_optimizer": True}):
        calls[2][name] = (
            jobs.train,
            write(name, "gemma3", adapter=TOWERS["adapted"], train={"steps": 3}, zero=more),
        )
    dpo = {"objective": {"kind": "dpo"}, "adapter": TOWERS["adapted"]}
    calls[3]["dpo"] = jobs.train, write("dpo", "qwen2_5_vl", "pairs.jsonl", **dpo)
    calls[2]["dpo apart"] = (
        jobs.train,
        write(
            "dpo apart",
            "qwen2_5_vl",
            "pairs.jsonl",
            **dpo,
            memory=LEAN | {"pairs_apart": True},
            train={"micro_batch": 1},
        ),
    )
    calls[2]["decoded"] = decoded_here, write("decoded", "qwen2_5_vl")
    for family, sections in ("qwen2_5_vl", {"adapter": TOWERS["adapted"]}), ("t5", {}):
        held_out = {"eval": str(folder / ("prompts.jsonl" if family == "t5" else "chats.jsonl"))}
        path = write(f"resumed {family}", family, data=held_out, **sections)
        calls[2][f"begun {family}"] = jobs.train, path, "train.steps=1"
        calls[3][f"resumed {family}"] = jobs.train, path
        calls[3][f"eval {family}"] = jobs.evaluate, str(folder / f"resumed {family}")
    two = [str(folder / "0.png"), str(folder / "1.png")]
    calls[3]["answer qwen2_5_vl"] = (
        jobs.generate,
        str(folder / "resumed qwen2_5_vl"),
        "Is <image> like <image>?",
        two,
    )
    calls[3]["answer t5"] = jobs.generate, str(folder / "resumed t5"), "Say 3"
    for kind, (family, name) in OBJECTIVES.items():
        rows, run = str(folder / name), str(folder / kind)
        sections = {"objective": {"kind": kind}, "adapter": TOWERS["adapted"]}
        path = write(kind, family, name, data={"eval": rows}, **sections)
        calls[2][f"begun {kind}"] = jobs.train, path, "train.steps=1"
        calls[3][f"resumed {kind}"] = jobs.train, path
        calls[3][f"eval {kind}"] = jobs.evaluate, run
        if kind in HEADS:
            calls[2][f"start {kind}"] = save_the_start, path, f"{run} start"
            calls[3][f"file {kind}"] = jobs.generate, run, None, None, None, {"rows": rows}
    for kind in PARTLY_TEXT:
        calls[2][f"partly text {kind}"] = jobs.train, partly_text_recipe(folder, kind)
    calls[3]["typed reward"] = jobs.generate, str(folder / "reward"), "What", two[0], "It is 0"
    return jobs.on_ranks(2, folder, calls[2]) | jobs.on_ranks(3, folder, calls[3])


def reference(made, run, family, quantized=False):
    config = peft.PeftConfig.from_pretrained(made[0] / run / "adapter")
    config.inference_mode, base = False, families.load(made[0] / family / "base")
    if quantized:  # transformers leaves T5's `wo` as it is
        layers = {name: m for name, m in base.named_modules() if isinstance(m, torch.nn.Linear)}
        plain.round_to_four_bits(
            [m for name, m in layers.items() if not name.endswith(("lm_head", ".wo"))], "nf4", True
        )
    return plain.adapted(base, config)


def rows_and_loss(made, family):
    return (
        (families.PROMPTS[:10], families.answer_loss)
        if family == "t5"
        else (made[1], seeing.summed_loss)
    )


def assert_same(run, model, steps, adapter=True):
    found = [value for line in jobs.metrics(run) for value in (line["loss"], line["grad_norm"])]
    assert found == pytest.approx([value for step in steps for value in step], rel=1e-4)
    assert (
        not adapter
        or plain.distance(plain.adapter_in(run / "adapter"), plain.adapter_of(model)) < 1e-3
    )


@pytest.mark.parametrize("name", CASES | VARIANTS)
def test_it_learns_what_plain_peft_does(made, ran, name):
    family, sections = (CASES | VARIANTS)[name]
    model, (rows, loss) = (
        reference(made, f"{name} 2", family, "model" in sections),
        rows_and_loss(made, family),
    )
    steps = plain.train(model, plain.in_batches(rows, 5, 2), loss=loss)
    for ranks in (2, 3) if name in CASES else (2,):
        assert ran[f"{name} {ranks}"][0] == str(made[0] / f"{name} {ranks}")
        assert_same(made[0] / f"{name} {ranks}", model, steps)
    trained, adapter = plain.adapter_in(made[0] / f"{name} 2/adapter"), sections.get("adapter", {})
    assert any("lora_B" in key and ".vis" in key and t.any() for key, t in trained.items()) == (
        "train_tower" in adapter
    )
    assert any("lora" not in key for key in trained) == ("train_projector" in adapter)


@pytest.mark.parametrize("name", ["all text", "all text, offload"])
def test_a_step_with_no_image_gives_the_tower_no_stale_gradient(made, ran, name):
    model = reference(made, name, "gemma3")
    assert_same(
        made[0] / name,
        model,
        plain.train(model, plain.in_batches(made[1], 5, 3), loss=seeing.summed_loss),
        adapter=False,
    )


@pytest.mark.parametrize("name", ["dpo", "dpo apart"])
def test_dpo_on_images(made, ran, name):
    model = reference(made, name, "qwen2_5_vl")

    def margin(row):
        sides = (row | {"messages": row["prompt"] + row[side]} for side in ("chosen", "rejected"))
        chosen, rejected = (seeing.summed_loss(model, side, only_last=True)[0] for side in sides)
        return rejected - chosen

    with torch.no_grad():
        rows = [row | {"start": margin(row)} for row in made[2]]
    steps = plain.train(
        model,
        plain.in_batches(rows, 5, 2),
        loss=lambda _, row: (-F.logsigmoid(0.1 * (margin(row) - row["start"])), 1),
    )
    assert_same(made[0] / name, model, steps)


def answer_log_probs(model, row, answer):
    """The sum over the tokens of an answer to the row's prompt and images, and their number."""
    loss, count = seeing.summed_loss(model, row | {"messages": row["prompt"] + answer}, True)
    return -loss, count


def inputs_for(model, row, messages):
    images = [Image.open(Path(row["folder"], name)) for name in row["images"]]
    return seeing.inputs_of(seeing.load_processor(model.config.name_or_path), messages, images)


def kto_loss(model, start, batch):
    """As in TRL, a prompt keeps its images when it is given the answer of the row before it."""

    def log_ratio(asked, answered):
        now, then = (
            answer_log_probs(policy, asked, answered["completion"])[0] for policy in (model, start)
        )
        return now - then.detach()

    mismatched = [log_ratio(row, batch[index - 1]).item() for index, row in enumerate(batch)]
    divergence = max(sum(mismatched) / len(batch), 0)
    margins = [(log_ratio(row, row) - divergence) * (1 if row["kto_tag"] else -1) for row in batch]
    return (1 - torch.sigmoid(0.1 * torch.stack(margins))).mean()


def orpo_loss(model, start, batch):
    """The SFT term takes every token of the chosen chats, but those of their images."""
    token_losses, odds_losses = [], []
    for row in batch:
        inputs = inputs_for(model, row, row["prompt"] + row["chosen"])
        targets = inputs["input_ids"][0, 1:]
        losses = F.cross_entropy(model(**inputs).logits[0, :-1], targets, reduction="none")
        token_losses.append(losses[targets != model.config.image_token_id])
        log_odds = []
        for side in "chosen", "rejected":
            total, count = answer_log_probs(model, row, row[side])
            log_odds.append(torch.logit((total / count).exp()))
        odds_losses.append(-F.logsigmoid(log_odds[0] - log_odds[1]))
    return torch.cat(token_losses).mean() + 0.1 * torch.stack(odds_losses).mean()


def scores(model, row, messages):
    return model(**inputs_for(model, row, messages)).logits[0]


def rewards(model, row):
    return [scores(model, row, row["prompt"] + row[side])[0] for side in ("chosen", "rejected")]


def reward_loss(model, start, batch):
    pairs = [rewards(model, row) for row in batch]
    return torch.stack([F.softplus(rejected - chosen) for chosen, rejected in pairs]).mean()


def classify_loss(model, start, batch):
    logits = torch.stack([scores(model, row, row["messages"]) for row in batch])
    labels = [HEADS["classify"].index(row["label"]) for row in batch]
    return F.cross_entropy(logits, torch.tensor(labels))


BATCH_LOSSES = {
    "kto": kto_loss,
    "orpo": orpo_loss,
    "reward": reward_loss,
    "classify": classify_loss,
}


@pytest.mark.parametrize("kind", OBJECTIVES)
def test_every_objective_trains_resumes_evaluates_and_merges_on_images(made, ran, kind):
    folder, _, rows = made
    family, _ = OBJECTIVES[kind]
    with_head = hf.AutoModelForSequenceClassification.from_pretrained
    if kind in HEADS:
        base = with_head(folder / family / "base", id2label=dict(enumerate(HEADS[kind])))
        model = peft.PeftModel.from_pretrained(base, folder / f"{kind} start", is_trainable=True)
    else:
        model = reference(made, kind, family)
    start = copy.deepcopy(model)
    batches = plain.in_batches(rows, 5, 2)
    batch_loss = BATCH_LOSSES[kind]
    steps = plain.train(
        model,
        [[batch] for batch in batches],
        loss=lambda model, batch: (batch_loss(model, start, batch), 1),
    )
    assert_same(folder / kind, model, steps)

    merged_folder = safetune.merge(folder / kind, folder / f"merged {kind}")
    merged = with_head(merged_folder) if kind in HEADS else families.load(merged_folder)
    with torch.no_grad():
        held_out = sum(batch_loss(merged, start, batch).item() for batch in batches) / 2
    assert ran[f"eval {kind}"][0]["eval_loss"] == pytest.approx(held_out, rel=1e-4)

    if kind == "reward":
        expected = [reward.item() for row in rows for reward in rewards(merged, row)]
        lines = ran["file reward"][0]
        given = [float(line[f"{side}_reward"]) for line in lines for side in ("chosen", "rejected")]
        assert given == pytest.approx(expected, abs=1e-4)
        typed = seeing.chat(0, 1)["messages"]
        assert float(ran["typed reward"][0]) == pytest.approx(
            scores(merged, rows[0], typed).item(), abs=1e-4
        )
    if kind == "classify":
        expected = [HEADS[kind][scores(merged, row, row["messages"]).argmax()] for row in rows]
        assert [line["answer"] for line in ran["file classify"][0]] == expected


def plans_with_and_without_images(made, kind):
    family, rows = OBJECTIVES[kind]
    sections = {"objective": {"kind": kind}, "data": {"max_length": 256}}
    path = recipe(made[0], f"planned {kind}", family, rows, **sections)
    with_images = safetune.plan(path, num_gpus=2)
    without = safetune.plan(path, ["data.max_images=0"], num_gpus=2)
    return with_images, without


def test_the_plan_of_kto_counts_its_images(made):
    with_images, without = plans_with_and_without_images(made, "kto")
    assert with_images["peak_mib"] > without["peak_mib"]


def test_a_head_is_planned_with_padded_rows_where_they_have_images(made):
    with_images, without = plans_with_and_without_images(made, "reward")
    assert not with_images["execution"]["batching"]["padding_free"]
    assert without["execution"]["batching"]["padding_free"]


@pytest.mark.parametrize("kind", PARTLY_TEXT)
def test_with_some_rows_of_text_alone_the_peak_is_within_the_plan(made, ran, kind):
    run = made[0] / f"partly text {kind}"
    assert ran[run.name][0] == str(run)
    measured = json.loads((run / "memory.json").read_text())
    plan = safetune.plan(f"{run}.yaml", num_gpus=2)
    # The meter also counts what earlier jobs left in the ranks, which adds to every phase alike.
    left_over = measured["phases"]["optimizer"] - plan["phases"]["optimizer"]
    rounding = 0.1  # of the plan's two figures
    assert 0.6 * plan["peak_mib"] < measured["peak_mib"] - left_over <= plan["peak_mib"] + rounding


def test_each_image_is_decoded_by_one_rank_and_off_the_thread_that_trains(ran):
    first, second = ran["decoded"]
    wanted = [
        seeing.SIZES[(2 * row + at) % 5]
        for row, count in enumerate(COUNTS[:10])
        for at in range(count)
    ]
    assert first and second and sorted(first + second) == sorted([*size, False] for size in wanted)


def test_without_fillers_the_ranks_fall_out_of_step(made):
    path = recipe(made[0], "no fillers", "gemma3", train={"global_batch": 1, "steps": 1})
    assert isinstance(
        jobs.on_ranks(2, made[0], {"job": (without_fillers, path)})["job"][0], jobs.Crash
    )


@pytest.mark.parametrize(
    ("family", "whole"), [("qwen2_5_vl", "qwen2_5_vl adapted 2"), ("t5", "t5 2")]
)
def test_it_resumes_on_other_ranks_evaluates_generates_and_merges(made, ran, family, whole):
    folder, (rows, loss) = made[0], rows_and_loss(made, family)
    run = folder / f"resumed {family}"
    assert (
        plain.distance(
            plain.adapter_in(run / "adapter"), plain.adapter_in(folder / whole / "adapter")
        )
        < 1e-4
    )
    merged = families.load(safetune.merge(run, folder / f"merged {family}"))
    assert plain.mean_loss(merged, rows, loss) == pytest.approx(
        ran[f"eval {family}"][0]["eval_loss"], rel=1e-4
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(run / "adapter")
    if family == "t5":
        new = merged.generate(
            **tokenizer("Say 3", return_tensors="pt"), max_new_tokens=8, use_cache=False
        )[0, 1:]
    else:
        parts = [
            {"type": "text", "text": "Is "},
            {"type": "image"},
            {"type": "text", "text": " like "},
            {"type": "image"},
            {"type": "text", "text": "?"},
        ]
        images = [Image.open(folder / name) for name in ("0.png", "1.png")]
        inputs = seeing.inputs_of(
            seeing.load_processor(run / "adapter"),
            [{"role": "user", "content": parts}],
            images,
            add_generation_prompt=True,
        )
        new = merged.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert ran[f"answer {family}"] == 3 * [
        tokenizer.decode(new[new != 2], skip_special_tokens=family == "t5").strip()
    ]


@pytest.mark.parametrize(("family", "adapter"), [("qwen2_5_vl", "frozen"), ("idefics3", "adapted")])
def test_with_images_of_mixed_sizes_the_peak_is_within_the_plan_and_flat(made, family, adapter):
    folder = made[0] / f"mixed {family}"
    folder.mkdir()
    rows = [seeing.chat(index, index % 3) for index in range(24)]
    for number, name in enumerate(name for row in rows for name in row["images"]):
        seeing.picture(number, (60 + 97 * number % 700, 40 + 61 * number % 500)).save(folder / name)
    sections = {
        "data": {"max_pixels": 200**2, "max_length": 256},
        "adapter": TOWERS[adapter],
        "memory": {},
    }
    path = recipe(
        made[0],
        f"mixed run {family}",
        family,
        write_rows(folder / "rows.jsonl", rows),
        **sections,
        train={"steps": 6, "global_batch": 4},
    )
    plan, run = safetune.plan(path, num_gpus=2), safetune.train(path, num_gpus=2)
    peak, lines = json.loads((run / "memory.json").read_text())["peak_mib"], jobs.metrics(run)
    assert 0.6 * plan["peak_mib"] < peak <= plan["peak_mib"]
    assert [line["resting_mib"] for line in lines] == pytest.approx(
        [lines[0]["resting_mib"]] * 6, abs=0.02
    )
    assert plan["peak_mib"] > safetune.plan(path, ["data.max_images=0"], num_gpus=2)["peak_mib"]


def test_the_result_has_the_processor_as_training_changed_it(made):
    shutil.copytree(made[0] / "idefics3", made[0] / "changed")
    path = recipe(
        made[0],
        "changed run",
        "changed",
        model={"processor": {"do_image_splitting": False}},
        train={"steps": 1},
    )
    run = safetune.train(path, num_gpus=1)
    merged = safetune.merge(run, made[0] / "changed/merged")
    assert not any(
        seeing.load_processor(folder).image_processor.do_image_splitting
        for folder in (run / "adapter", merged)
    )
    model = families.load(made[0] / "changed/base")
    model.config.name_or_path = str(merged)  # where the reference finds its processor
    assert jobs.metrics(run)[0]["loss"] == pytest.approx(
        plain.mean_loss(model, made[1][:5], seeing.summed_loss), rel=1e-5
    )
