"""Shrinks any model family by rule, and judges a run on it against plain PEFT.

benchmarks/families.py tries every family that transformers has.
"""

import contextlib
import io
import json
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peft
import torch
import transformers as hf
from models import byte_tokenizer, token_rows, write_rows
from safetensors.torch import load_file
from support import jobs, plain, seeing
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MULTIMODAL,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as TEXT_TO_TEXT,
)

import safetune
from safetune.model.thin import thin_config

ROWS = token_rows(10, 20)
HELD_OUT = token_rows(3, 20, seed=1)
PROMPTS = [
    {"prompt": f"Say {n}" + " again" * (n % 4), "completion": str(n) * (1 + n % 5)}
    for n in range(13)
]
NUDGE = 1e-7
UNSTABLE = (
    "The second step's gradient is not judged: "
    "plain PEFT's own moves further when its weights move by 1e-7."
)
NUDGED = (
    "Plain PEFT's second loss jumps when its weights move by 1e-7, "
    "and the run equals the moved one."
)
MOST_PARAMETERS = 60_000_000
DEPTH_KEYS = "num_layers_per_stack", "num_hidden_layers", "n_layer", "num_layers", "depth"
MROPE = "glm4v", "glm_ocr", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "paddleocr"
USUAL = {
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocabulary_map": {"<image>": 5},
}


@dataclass(frozen=True)
class Task:
    """What a family is tried on."""

    rows: list
    held_out: list
    loss: Callable  # plain transformers' summed loss on one row, and its number of tokens


# A Gemma 4 whose later layers reuse the keys and values of earlier ones.
SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def auto_class(config):
    if config.is_encoder_decoder and config.model_type in TEXT_TO_TEXT:
        return hf.AutoModelForSeq2SeqLM
    if config.model_type in MULTIMODAL:
        return hf.AutoModelForImageTextToText
    return hf.AutoModelForCausalLM


def _with_sub_configs(values, change):
    """Return a copy of a config's values in which each config inside it has been changed."""
    changed = dict(values)
    for key, value in values.items():
        if isinstance(value, dict) and "model_type" in value:
            changed[key] = change(value)
    return changed


def _completed(values):
    """Fill in what every checkpoint gives, and some default configs leave out."""
    values = _with_sub_configs(values, _completed)
    family = values.get("model_type", "")
    if family.startswith(MROPE) and "vocab_size" in values and values.get("rope_parameters"):
        values["rope_parameters"].setdefault("mrope_section", [8, 12, 12])
    if family.startswith(("hunyuan", "ministral")) and values.get("head_dim", 0) is None:
        values["head_dim"] = 128
    if family == "nemotron":
        values["num_key_value_heads"] = values["num_attention_heads"]
    for key, usual in USUAL.items():
        if key in values and values[key] is None:
            values[key] = usual
    return values


def _shallow(values, least):
    """Keep at least `least` blocks, and enough for one of every kind that the family has."""
    values = _with_sub_configs(values, partial(_shallow, least=least))
    depth_key = next((key for key in DEPTH_KEYS if values.get(key)), None)
    if depth_key is None:
        return values
    full_depth = values[depth_key]
    lists_by_block = {
        key: value
        for key, value in values.items()
        if isinstance(value, list) and len(value) == full_depth > 3
    }

    dense_blocks = values.get("first_k_dense_replace") or 0
    depth = max(least, dense_blocks + 1)
    for kinds in lists_by_block.values():
        if isinstance(kinds[0], str):
            last_new_kind = max(kinds.index(kind) for kind in kinds)
            depth = max(depth, last_new_kind + 1)
    depth = min(depth, full_depth)

    if values.get("num_kv_shared_layers"):  # each kind then also has a block that reuses its keys
        values["num_kv_shared_layers"] = depth
        depth *= 2
    if "num_blocks" in values:
        values["num_blocks"] = depth
    if values.get("per_layer_config"):
        by_layer = values["per_layer_config"].items()
        values["per_layer_config"] = {layer: own for layer, own in by_layer if int(layer) < depth}
    for key, value in lists_by_block.items():
        values[key] = value[:depth]
    values[depth_key] = depth
    return values


def write_family(family, folder, changes=None, depth=4, reads="tokens"):
    """Write a small model of this family, for rows of "tokens", "prompts" or "images".

    Returns None, or else why no small model of the family runs in plain transformers.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    if not changes and reads == "images":
        changes = seeing.CONFIGS.get(family)
    causes = []
    for shallow, narrow in (True, True), (False, True), (True, False):
        try:
            config = hf.AutoConfig.for_model(family, **(changes or {}))
            config = thin_config(type(config).from_dict(_completed(config.to_dict())), narrow)
            if shallow:
                config = type(config).from_dict(_shallow(config.to_dict(), depth))
            _write_and_try(config, folder, reads)
            return None
        except Exception as error:
            message = " ".join(str(error).split())
            causes.append(f"{type(error).__name__}: {message[:150]}")
    return causes[0]


def _write_and_try(config, folder, reads):
    if reads == "images":
        seeing.write_processor(seeing.with_small_images(config), folder)
    elif reads == "prompts":
        _with_usual_tokens(config)
    elif config.model_type not in MULTIMODAL:  # the decoder alone
        config.is_encoder_decoder = False
    _random_model(config).save_pretrained(folder)
    if reads != "images":
        byte_tokenizer(closes=reads == "prompts").save_pretrained(folder)

    task = task_in(Path(folder).parent, reads)
    model = load(folder)
    for row in task.rows[:3]:
        loss, _ = task.loss(model, row)
        assert loss.isfinite(), "the loss is not finite"


def _random_model(config):
    with torch.device("meta"):
        count = auto_class(config).from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # what starts at zero or one would hide a fault
        parameter.data += _size_of_noise(parameter) * torch.randn_like(parameter)
    return model


def _size_of_noise(parameter):
    if parameter.dim() > 1:
        return 0.05
    typical = float(parameter.data.abs().mean())
    if typical == 0:
        return 0.1
    return min(0.1, 0.1 * typical)


def load(folder):
    model, report = auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    return model


def summed_loss(model, row):
    """Take the loss from the logits: some families add to their own, or do not shift labels."""
    ids = torch.tensor([row["input_ids"]])
    labels = torch.tensor(row["labels"][1:])
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return loss, int((labels != -100).sum())


def answer_loss(model, row):
    """Return the summed loss of an encoder-decoder model, which shifts its labels itself."""
    tokenizer = byte_tokenizer(closes=True)
    inputs = tokenizer(row["prompt"], text_target=row["completion"], return_tensors="pt")
    logits = model(**inputs, use_cache=False).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, inputs["labels"][0], reduction="sum")
    return loss, len(logits)


def _with_usual_tokens(config):
    sub_configs = [vars(config).get(name) for name in config.sub_configs]
    for part in config, *sub_configs:
        if part is not None:
            part.pad_token_id = 0
            part.bos_token_id = 1
            part.eos_token_id = 2
    config.decoder_start_token_id = None if config.model_type in ("mbart", "plbart") else 1


def task_in(folder, reads="tokens"):
    """Write the rows of a task to the folder, and return the `Task`."""
    rows_file = folder / "rows.jsonl"
    held_out_file = folder / "held_out.jsonl"
    if reads == "images":  # in each batch of five, one of two ranks gets no image
        rows = seeing.write_chats(rows_file, [2, 0, 1, 0, 1, 0, 0, 2, 0, 0])
        held_out = seeing.write_chats(held_out_file, [1, 2, 0], first=10)
        return Task(rows, held_out, seeing.summed_loss)
    if reads == "prompts":
        task = Task(PROMPTS[:10], PROMPTS[10:], answer_loss)
    else:
        task = Task(ROWS, HELD_OUT, summed_loss)
    write_rows(rows_file, task.rows)
    write_rows(held_out_file, task.held_out)
    return task


def held_out_loss(model):
    return plain.mean_loss(model, HELD_OUT, summed_loss)


def write_job(folder, **sections):
    """Write the recipe of two steps on the model and the task in this folder."""
    sections.setdefault("train", {"steps": 2, "micro_batch": "auto"})
    sections.setdefault("memory", {"preflight": True})
    sections["data"] = {"eval": str(folder / "held_out.jsonl")} | sections.get("data", {})
    rows = folder / "rows.jsonl"
    return jobs.write_recipe(folder / "run.yaml", folder / "base", rows, **sections)


def train_and_evaluate(recipe):
    """In a rank: return the evaluation or the refusal, with the start-up proof's notes."""
    output = io.StringIO()
    with contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
        result = jobs.train(recipe)
        jobs.ranks_here().gather(None)
        if not isinstance(result, dict):
            result = jobs.evaluate(result)
    lines = dict.fromkeys(output.getvalue().splitlines())
    notes = [line for line in lines if line.startswith(("This model", "No thin"))]
    return result | {"notes": notes}


def judge(folder, ran, excuse_unstable=False, reads="tokens"):
    """Return a status and a remark on `ran`, the result of `train_and_evaluate`."""
    folder = Path(folder)
    if "error" in ran:
        was_refused = ran["code"] == 2 and not (folder / "run/metrics.jsonl").exists()
        status = "refused" if was_refused else "crashes"
        return [status, ran["error"].replace(str(folder / "base"), "It")]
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
    """Train plain PEFT as the run was trained, on weights moved by a relative `nudge`."""
    config = peft.PeftConfig.from_pretrained(folder / "run/adapter")
    config.inference_mode = False
    base = load(folder / "base")
    generator = torch.Generator().manual_seed(0)
    for parameter in base.parameters():
        parameter.data *= 1 + nudge * torch.randn(parameter.shape, generator=generator)
    model = plain.adapted(base, config)
    return model, plain.train(model, plain.in_batches(task.rows, 5, 2), loss=task.loss)


def _second_norm_is_unstable(folder, task, found, expected):
    _, steps = _reference(folder, task, NUDGE)
    _, nudged = steps[1]
    return abs(nudged - expected) > abs(found - expected)


def compare(folder, task, evaluated, excuse_unstable):
    """Assert that the run, its evaluation, its adapter and its merge equal plain PEFT's.

    Returns remarks on what could not be compared. Only the benchmark excuses anything.
    """
    lines = jobs.metrics(folder / "run")
    remarks = []
    model, steps = _reference(folder, task)
    last_loss, _ = steps[-1]
    if excuse_unstable and abs(lines[-1]["loss"] / last_loss - 1) >= 1e-4:
        model, steps = _reference(folder, task, NUDGE)  # rounding can decide a router's choice
        remarks.append(NUDGED)
    for line, (loss, norm) in zip(lines, steps, strict=True):
        _close("a loss", line["loss"], loss, 1e-4)
        try:
            _close("a gradient's norm", line["grad_norm"], norm, 2e-3)
        except AssertionError:
            may_be_excused = excuse_unstable and line["step"] == 2
            if not (
                may_be_excused and _second_norm_is_unstable(folder, task, line["grad_norm"], norm)
            ):
                raise
            remarks.append(UNSTABLE)

    held_out_loss = partial(plain.mean_loss, rows=task.held_out, loss=task.loss)
    expected = lines[-1]["eval_loss"]
    _close("plain PEFT's own result", held_out_loss(model), expected, 1e-3)
    _close("eval's loss", evaluated, expected, 1e-5)
    with_adapter = peft.PeftModel.from_pretrained(load(folder / "base"), folder / "run/adapter")
    _close("the adapter's loss", held_out_loss(with_adapter), expected, 1e-5)
    with contextlib.redirect_stdout(io.StringIO()):
        safetune.merge(folder / "run", folder / "merged")
    _close("the merged loss", held_out_loss(load(folder / "merged")), expected, 2e-5)
    _assert_same_files(folder / "base", folder / "merged")
    return remarks


def _assert_same_files(base, merged):
    base_shapes = _shapes_in(base)
    merged_shapes = _shapes_in(merged)
    if _has_tied_blocks(load(base)):  # each has an adapter of its own, so merging must part them
        assert base_shapes.items() <= merged_shapes.items(), "the merged model lacks tensors"
        return
    differing = sorted(base_shapes.items() ^ merged_shapes.items())
    assert not differing, f"the merged tensors differ in {differing[:3]}"

    base_config = json.loads((base / "config.json").read_text())
    merged_config = json.loads((merged / "config.json").read_text())
    differing = [key for key, value in merged_config.items() if base_config.get(key) != value]
    assert base_config == merged_config, f"the merged config differs in {differing}"


def _shapes_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor.shape for name, tensor in tensors.items()}


def _has_tied_blocks(model):
    named = model.named_parameters(remove_duplicate=False)
    in_blocks = [parameter for name, parameter in named if "layers" in name]
    return len(set(in_blocks)) < len(in_blocks)
