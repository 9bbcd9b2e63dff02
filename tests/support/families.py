"""Shrinks any family by rule, and judges a run on it against plain PEFT. benchmarks/families.py tries them all."""

import contextlib
import io
import json
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MULTIMODAL,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as TEXT_TO_TEXT,
)

import safetune
from safetune.model.thin import thin_config
from support import jobs, plain, seeing
from support.models import byte_tokenizer, token_rows, write_rows

ROWS, HELD_OUT = token_rows(10, 20), token_rows(3, 20, seed=1)
PROMPTS = [
    {"prompt": f"Say {at}" + " again" * (at % 4), "completion": str(at) * (1 + at % 5)}
    for at in range(13)
]
UNSTABLE = "The second step's gradient is not judged: plain PEFT's own moves further when its weights move by 1e-7."
NUDGED = "Plain PEFT's second loss jumps when its weights move by 1e-7, and the run equals the moved one."
MROPE = "glm4v", "glm_ocr", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "paddleocr"
USUAL = {
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocabulary_map": {"<image>": 5},
}


@dataclass(frozen=True)
class Task:
    """What a family is tried on: the rows to train on and to hold out, and plain transformers' loss on one."""

    rows: list
    held_out: list
    loss: Callable


# A Gemma 4 whose later layers reuse the keys and values of earlier ones.
SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def auto_class(config):
    if config.is_encoder_decoder and config.model_type in TEXT_TO_TEXT:
        return hf.AutoModelForSeq2SeqLM
    return (
        hf.AutoModelForImageTextToText
        if config.model_type in MULTIMODAL
        else hf.AutoModelForCausalLM
    )


def _completed(values):
    """Some default configs leave out what every checkpoint gives."""
    values = {
        key: _completed(v) if isinstance(v, dict) and "model_type" in v else v
        for key, v in values.items()
    }
    if (
        values.get("model_type", "").startswith(MROPE)
        and "vocab_size" in values
        and values.get("rope_parameters")
    ):
        values["rope_parameters"].setdefault("mrope_section", [8, 12, 12])
    if (
        values.get("model_type", "").startswith(("hunyuan", "ministral"))
        and values.get("head_dim", 0) is None
    ):
        values["head_dim"] = 128
    if values.get("model_type") == "nemotron":
        values["num_key_value_heads"] = values["num_attention_heads"]
    return values | {key: value for key, value in USUAL.items() if values.get(key, 0) is None}


def _shallow(values, least):
    """With few blocks, of every kind that the family has."""
    values = {
        key: _shallow(v, least) if isinstance(v, dict) and "model_type" in v else v
        for key, v in values.items()
    }
    key = next(
        (
            key
            for key in (
                "num_layers_per_stack",
                "num_hidden_layers",
                "n_layer",
                "num_layers",
                "depth",
            )
            if values.get(key)
        ),
        None,
    )
    if key is None:
        return values
    lists = {
        name: v for name, v in values.items() if isinstance(v, list) and len(v) == values[key] > 3
    }
    kinds = [v for v in lists.values() if isinstance(v[0], str)]
    depth = min(
        max(
            [
                least,
                (values.get("first_k_dense_replace") or 0) + 1,
                *(v.index(kind) + 1 for v in kinds for kind in v),
            ]
        ),
        values[key],
    )
    shared = {"num_kv_shared_layers": depth} if values.get("num_kv_shared_layers") else {}
    depth *= 2 if shared else 1
    shared |= {"num_blocks": depth} if "num_blocks" in values else {}
    if values.get("per_layer_config"):
        values["per_layer_config"] = {
            at: own for at, own in values["per_layer_config"].items() if int(at) < depth
        }
    return values | {name: v[:depth] for name, v in lists.items()} | {key: depth} | shared


def write_family(family, folder, changes=None, depth=4, reads="tokens"):
    """Returns why no small model of this family runs in plain transformers, or None. It `reads` one of `task_in`'s."""
    causes = []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shallow, narrow in (True, True), (False, True), (True, False):
        try:
            config = hf.AutoConfig.for_model(
                family, **changes or (seeing.CONFIGS.get(family, {}) if reads == "images" else {})
            )
            config = thin_config(type(config).from_dict(_completed(config.to_dict())), narrow)
            config = (
                type(config).from_dict(_shallow(config.to_dict(), depth)) if shallow else config
            )
            if reads == "images":
                seeing.write_processor(seeing.with_small_images(config), folder)
            elif reads == "prompts":
                _with_usual_tokens(config)
            elif config.model_type not in MULTIMODAL:  # the decoder alone
                config.is_encoder_decoder = False
            with torch.device("meta"):
                if (count := auto_class(config).from_config(config).num_parameters()) > 6e7:
                    raise MemoryError(f"{count:,} parameters")
            torch.manual_seed(0)
            model = auto_class(config).from_config(config, dtype=torch.float32)
            for parameter in model.parameters():  # what starts at zero or one would hide a fault
                size = (
                    0.05
                    if parameter.dim() > 1
                    else min(0.1, 0.1 * float(parameter.data.abs().mean()) or 0.1)
                )
                parameter.data += size * torch.randn_like(parameter)
            model.save_pretrained(folder)
            if reads != "images":
                byte_tokenizer(closes=reads == "prompts").save_pretrained(folder)
            task = task_in(Path(folder).parent, reads)
            assert all(task.loss(load(folder), row)[0].isfinite() for row in task.rows[:3]), (
                "the loss is not finite"
            )
            return None
        except Exception as error:
            causes.append(f"{type(error).__name__}: {' '.join(str(error).split())[:150]}")
    return causes[0]


def load(folder):
    model, report = auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    return model


def summed_loss(model, row):
    """From the logits, since some families add to their own loss, or do not shift their labels."""
    ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), int(
        (labels != -100).sum()
    )


def answer_loss(model, row):
    """Of an encoder-decoder model, which shifts its labels itself."""
    tokenizer = byte_tokenizer(closes=True)
    inputs = tokenizer(row["prompt"], text_target=row["completion"], return_tensors="pt")
    logits = model(**inputs, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, inputs["labels"][0], reduction="sum"), len(
        logits
    )


def _with_usual_tokens(config):
    for part in config, *filter(None, map(vars(config).get, config.sub_configs)):
        part.pad_token_id, part.bos_token_id, part.eos_token_id = 0, 1, 2
    config.decoder_start_token_id = None if config.model_type in ("mbart", "plbart") else 1


def task_in(folder, reads="tokens"):
    """It writes the rows there."""
    files = folder / "rows.jsonl", folder / "held_out.jsonl"
    if reads == "images":  # in each batch of five, one of two ranks gets no image
        rows = (
            seeing.write_chats(files[0], [2, 0, 1, 0, 1, 0, 0, 2, 0, 0]),
            seeing.write_chats(files[1], [1, 2, 0], 10),
        )
        return Task(*rows, seeing.summed_loss)
    task = (
        Task(PROMPTS[:10], PROMPTS[10:], answer_loss)
        if reads == "prompts"
        else Task(ROWS, HELD_OUT, summed_loss)
    )
    for file, rows in zip(files, (task.rows, task.held_out), strict=True):
        write_rows(file, rows)
    return task


def held_out_loss(model):
    return plain.mean_loss(model, HELD_OUT, summed_loss)


def write_job(folder, **sections):
    rows, held_out = str(folder / "rows.jsonl"), str(folder / "held_out.jsonl")
    common = {"train": {"steps": 2, "micro_batch": "auto"}, "memory": {"preflight": True}}
    sections = common | sections | {"data": {"eval": held_out} | sections.get("data", {})}
    return jobs.write_recipe(folder / "run.yaml", folder / "base", rows, **sections)


def train_and_evaluate(recipe):
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        run = jobs.train(recipe)
        jobs.ranks_here().gather(None)
        result = run if isinstance(run, dict) else jobs.evaluate(run)
    lines = dict.fromkeys(said.getvalue().splitlines())
    return result | {
        "notes": [line for line in lines if line.startswith(("This model", "No thin"))]
    }


def judge(folder, ran, excuse_unstable=False, reads="tokens"):
    """A status and a remark."""
    folder = Path(folder)
    if "error" in ran:
        refused = ran["code"] == 2 and not (folder / "run/metrics.jsonl").exists()
        return [
            "refused" if refused else "crashes",
            ran["error"].replace(str(folder / "base"), "It"),
        ]
    try:
        remarks = compare(folder, task_in(folder, reads), ran["eval_loss"], excuse_unstable)
    except AssertionError as error:
        return ["wrong", str(error)]
    except Exception:
        return ["crashes", traceback.format_exc()]
    return ["works", " ".join(ran["notes"] + remarks)]


def _close(what, found, expected, tolerance):
    assert abs(found / expected - 1) < tolerance, f"{what} is {found}, not {expected}"


def _reference(folder, task, nudge=0.0):
    config = peft.PeftConfig.from_pretrained(folder / "run/adapter")
    config.inference_mode = False
    base, draw = load(folder / "base"), torch.Generator().manual_seed(0)
    for parameter in base.parameters():
        parameter.data *= 1 + nudge * torch.randn(parameter.shape, generator=draw)
    model = plain.adapted(base, config)
    return model, plain.train(model, plain.in_batches(task.rows, 5, 2), loss=task.loss)


def _second_norm_is_unstable(folder, task, found, expected):
    _, (_, (_, nudged)) = _reference(folder, task, 1e-7)
    return abs(nudged - expected) > abs(found - expected)


def compare(folder, task, evaluated, excuse_unstable):
    """Returns remarks on what could not be compared. Only the sweep excuses anything."""
    lines, adapter, remarks = jobs.metrics(folder / "run"), folder / "run/adapter", []
    model, steps = _reference(folder, task)
    if (
        excuse_unstable and abs(lines[-1]["loss"] / steps[-1][0] - 1) >= 1e-4
    ):  # rounding can decide a router's choice
        model, steps = _reference(folder, task, 1e-7)
        remarks.append(NUDGED)
    held_out_loss = partial(plain.mean_loss, rows=task.held_out, loss=task.loss)
    for line, (loss, norm) in zip(lines, steps, strict=True):
        _close("a loss", line["loss"], loss, 1e-4)
        try:
            _close("a gradient's norm", line["grad_norm"], norm, 2e-3)
        except AssertionError:
            if not (
                excuse_unstable
                and line["step"] == 2
                and _second_norm_is_unstable(folder, task, line["grad_norm"], norm)
            ):
                raise
            remarks.append(UNSTABLE)

    expected = lines[-1]["eval_loss"]
    _close("plain PEFT's own result", held_out_loss(model), expected, 1e-3)
    _close("eval's loss", evaluated, expected, 1e-5)
    _close(
        "the adapter's loss",
        held_out_loss(peft.PeftModel.from_pretrained(load(folder / "base"), adapter)),
        expected,
        1e-5,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        safetune.merge(folder / "run", folder / "merged")
    _close("the merged loss", held_out_loss(load(folder / "merged")), expected, 2e-5)
    base, merged = (
        {k: t.shape for k, t in load_file(folder / f"{n}/model.safetensors").items()}
        for n in ("base", "merged")
    )
    names = Counter(
        p
        for name, p in load(folder / "base").named_parameters(remove_duplicate=False)
        if "layers" in name
    )
    if (
        max(names.values(), default=1) > 1
    ):  # tied blocks have an adapter each, so merging must part them
        assert base.items() <= merged.items(), "the merged model lacks tensors"
        return remarks
    assert base == merged, (
        f"the merged tensors differ in {sorted(base.items() ^ merged.items())[:3]}"
    )
    configs = [
        json.loads((folder / name / "config.json").read_text()) for name in ("base", "merged")
    ]
    assert configs[0] == configs[1], (
        f"the merged config differs in {[k for k in configs[1] if configs[0].get(k) != configs[1][k]]}"
    )
    return remarks
