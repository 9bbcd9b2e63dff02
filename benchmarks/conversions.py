"""Converts other tools' published files, and judges each result.

The files are those of Axolotl, LLaMA-Factory, TRL and the alignment handbook.

    python benchmarks/conversions.py AXOLOTL LLAMA_FACTORY TRL HANDBOOK

The judge shares no code with the converter. It reads each tool's defaults from the source in its
checkout, works out what the file would train, and compares that with the recipe: the rate at every
step against transformers' own schedule. It has its own list of what safetune lacks. A file must be
refused if it asks for any of that, and only then.
"""

import ast
import json
import math
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import torch
import yaml
from transformers import get_scheduler

import safetune
from safetune.recipe.data import as_sources
from safetune.recipe.load import load_recipe
from safetune.training.schedule import learning_rates

STEPS = 1000
# transformers' TrainingArguments, on which all of them build.
TRAINER = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "learning_rate": 5e-5,
    "seed": 42,
}
TRAINER |= {
    "num_train_epochs": 3,
    "lr_scheduler_type": "linear",
    "weight_decay": 0,
    "max_grad_norm": 1,
}
TRAINER |= {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
# Keys for which safetune has nothing, when they are on.
LACKING = """qat relora lisa_n_layers peft fp8 use_eaft use_onebitllms process_reward_model
min_sample_len dataset_exact_deduplication lr_quadratic_warmup llama4_linearized_experts\
 nvfp4_merge_aware diffusion
llmcompressor use_galore use_apollo use_badam use_adam_mini use_muon use_llama_pro use_dft_loss\
 use_asft_loss
use_eaft_loss mixture_of_depths kt_weight_path reward_funcs export_dir\
 do_predict""".split()  # noqa: SIM905
MIXTURE = r"mixtral|moe|-a\d+(\.\d)?b|deepseek-v[23]|glm-4\.[57]|glm-5|trinity"
# PEFT takes no target name to mean the routed experts of these.
STACKED = r"qwen3\.5|kimi-linear"


@cache
def defaults_in(*files: Path) -> dict:
    """Return the defaults of their dataclasses and pydantic models that are literals but None."""
    found = {}
    for file in files:
        classes = [
            node for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)
        ]
        for field in (
            node for each in classes for node in each.body if isinstance(node, ast.AnnAssign)
        ):
            value = field.value
            if isinstance(value, ast.Call):
                value = next((word.value for word in value.keywords if word.arg == "default"), None)
            if isinstance(value, ast.Constant) and value.value is not None:
                found[field.target.id] = value.value
    return found


def rates(keys: dict, name: str, warmup: float, options: dict) -> list[float]:
    if warmup < 1:
        warmup = math.ceil(warmup * STEPS)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    factor = get_scheduler(
        name, optimizer, warmup, STEPS, scheduler_specific_kwargs=options
    ).lr_lambdas[0]
    return [float(keys["learning_rate"]) * factor(step) for step in range(STEPS)]


def trainers_meaning(keys: dict) -> dict:
    meaning = {"train.weight_decay": keys["weight_decay"], "train.clip": keys["max_grad_norm"]}
    meaning |= {
        "train.betas": [keys["adam_beta1"], keys["adam_beta2"]],
        "train.eps": float(keys["adam_epsilon"]),
    }
    meaning["train.seed"] = keys["seed"]
    if keys.get("max_steps", -1) > 0:
        meaning["train.steps"] = keys["max_steps"]
    else:
        meaning |= {
            "train.steps": None,
            "train.epochs": keys.get("num_epochs", keys["num_train_epochs"]),
        }
    return meaning


def lora_meaning(rank: int, alpha: float, dropout: float, targets: list | str | None) -> dict:
    meaning = {"adapter.r": rank, "adapter.alpha": alpha, "adapter.dropout": dropout}
    if isinstance(targets, str) and targets != "all-linear":
        meaning["adapter.target_pattern"] = targets
    elif targets:
        meaning["targets"] = targets
    return meaning


def axolotl_lacks(keys: dict) -> bool:
    types = {str(each.get("type")) for each in keys.get("datasets", [])}
    known = (
        r"None|alpaca(:\w+)?|completion|pretrain|"
        r"(bradley_terry\.)?chat_template(\.\w+)?|(chatml|llama3)\.ultra"
    )
    model = keys["base_model"].lower()
    names = keys.get("lora_target_modules") or []
    adapts_experts = keys.get("lora_target_parameters") or (
        re.search(MIXTURE, model)
        and not re.search(STACKED, model)
        and ({"w1", "down_proj"} & set(names))
    )
    adapts_experts = adapts_experts or (
        keys.get("lora_target_linear") and re.search("qwen1.5-moe|deepseek-v", model)
    )
    return any(
        [
            not all(re.fullmatch(known, kind) for kind in types),
            keys.get("rl") not in (None, "dpo", "ipo", "orpo", "simpo", "kto"),
            "adamw" not in keys["optimizer"],
            keys["lr_scheduler"] not in ("cosine", "linear", "constant", "constant_with_warmup"),
            any(
                each.get("data_files") or each.get("drop_system_message")
                for each in keys.get("datasets", [])
            ),
            adapts_experts and keys["lora_dropout"],
            keys.get("lora_target_linear") and {"embed_tokens", "lm_head"} & set(names),
            keys.get("tokenizer_config"),
            # Naming the language model and its head asks for what safetune does by default.
            "unfrozen_parameters" in keys
            and not re.search(r"language_model.*lm_head", str(keys["unfrozen_parameters"])),
            keys.get("model_config", {}).get(
                "output_router_logits"
            ),  # without its config.json, no weight is known
            keys.get("early_stopping_patience")
            and keys.get("val_set_size")
            and keys.get("evals_per_epoch", 1) > 1,
            "alpaca" in types
            and "<|e" in keys.get("special_tokens", {}).get("eos_token", "").replace("<|end", ""),
            isinstance(keys.get("tokens"), dict),
        ]
    )


def axolotl(given: dict, path: Path, checkout: Path) -> dict | None:
    """What the file would train, or None if safetune lacks some of that."""
    schemas = checkout / "src/axolotl/utils/schemas"
    given = {key: value for key, value in given.items() if value is not None}
    keys = (
        TRAINER
        | defaults_in(*(schemas / f"{name}.py" for name in ("config", "training", "peft")))
        | given
    )
    if axolotl_lacks(keys):
        return None
    entries = keys.get("datasets") or keys["pretraining_dataset"]
    kind = keys.get("rl", "sft")
    if keys.get("reward_model"):
        kind = "reward"
    meaning = trainers_meaning(keys) | {"model.path": keys["base_model"], "objective.kind": kind}
    meaning["data"] = [(each["path"], each.get("name"), each.get("split"), 1) for each in entries]
    meaning["data.max_length"] = keys["sequence_len"]
    meaning["data.packing"] = bool(keys.get("sample_packing")) and kind == "sft"
    meaning["data.shuffle"] = not keys.get("curriculum_sampling")
    if not keys.get("test_datasets"):
        meaning["data.eval"] = keys["val_set_size"] or None
    if any(each.get("type") not in (None, "completion", "pretrain") for each in entries):
        meaning["data.supervise"] = {True: "all", False: "answers"}[keys["train_on_inputs"]]
    rows = keys.get("batch_size") or keys["micro_batch_size"] * keys["gradient_accumulation_steps"]
    meaning["train.global_batch"] = (
        rows * keys.get("dp_shard_size", 1) * keys.get("dp_replicate_size", 1)
    )
    meaning["quantized"] = keys["load_in_4bit"] or keys.get("adapter") == "qlora"
    meaning["objective.beta"] = keys.get("rl_beta") or keys.get("orpo_alpha") or 0.1
    meaning["objective.desirable_weight"] = keys.get("kto_desirable_weight", 1)
    meaning["objective.center_rewards_coefficient"] = keys.get("center_rewards_coefficient")
    meaning["model.pretrained"] = not keys.get("reinit_weights")
    meaning["model.revision"] = keys.get("revision_of_model")
    meaning["adapter.method"] = "none"
    if keys.get("adapter"):
        targets = keys.get("lora_target_modules")
        if keys.get("lora_target_linear"):
            targets = "all-linear"
        meaning |= lora_meaning(keys["lora_r"], keys["lora_alpha"], keys["lora_dropout"], targets)
        meaning |= {"adapter.method": "lora", "adapter.rslora": keys.get("peft_use_rslora", False)}
        meaning["adapter.modules_to_save"] = keys.get("lora_modules_to_save", [])
        if keys.get("lora_target_parameters"):
            meaning["adapter.expert_r"] = keys["lora_r"]
    name = keys["lr_scheduler"]
    options = {}
    if keys.get("cosine_min_lr_ratio"):
        name = "cosine_with_min_lr"
        options = {"min_lr_rate": keys["cosine_min_lr_ratio"]}
    warmup = keys.get("warmup_steps", keys.get("warmup_ratio", 0.03))
    if "warmup_steps" not in keys and "warmup_ratio" not in keys and keys.get("max_steps", 0) > 0:
        warmup = min(int(0.03 * keys["max_steps"]), 100)
    return meaning | {"rates": rates(keys, name, warmup, options)}


def transformers_meaning(keys: dict) -> dict:
    meaning = trainers_meaning(keys) | {
        "model.path": keys["model_name_or_path"],
        "adapter.method": "none",
    }
    rows = keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"]
    meaning["train.global_batch"] = rows * keys.get("num_processes", keys.get("ray_num_workers", 1))
    warmup = keys.get("warmup_steps") or keys.get("warmup_ratio", 0)
    return meaning | {
        "rates": rates(keys, keys["lr_scheduler_type"], warmup, keys.get("lr_scheduler_kwargs", {}))
    }


def llama_factory(given: dict, path: Path, checkout: Path) -> dict | None:
    arguments = checkout / "src/llamafactory/hparams"
    keys = (
        TRAINER
        | defaults_in(*(arguments / f"{name}_args.py" for name in ("data", "finetuning", "model")))
        | given
    )
    if (
        not keys.get("do_train")
        or keys["finetuning_type"] not in ("lora", "full")
        or keys["dataset_dir"] != "data"
    ):
        return None
    info = json.loads((checkout / "data/dataset_info.json").read_text())
    entries = [info.get(name.strip(), {}) for name in keys["dataset"].split(",")]
    if any(not each or {"videos", "audios"} & each.get("columns", {}).keys() for each in entries):
        return None
    kinds = {
        "sft": "sft",
        "pt": "sft",
        "rm": "reward",
        "kto": "kto",
        "dpo": {"sigmoid": "dpo"}.get(keys["pref_loss"]),
    }
    meaning = transformers_meaning(keys) | {
        "objective.kind": kinds[keys["stage"]],
        "objective.beta": keys["pref_beta"],
    }
    paths = [
        each.get("hf_hub_url") or str(checkout / "data" / each["file_name"]) for each in entries
    ]
    meaning["data"] = [
        (name, each.get("subset"), each.get("split"), 1)
        for name, each in zip(paths, entries, strict=False)
    ]
    meaning |= {"data.max_length": keys["cutoff_len"], "data.max_rows": keys.get("max_samples")}
    meaning |= {
        "data.packing": keys.get("packing", keys["stage"] == "pt"),
        "data.supervise": "answers",
    }
    meaning["quantized"] = keys.get("quantization_bit") == 4
    meaning["adapter.train_tower"] = not keys["freeze_vision_tower"]
    if keys["finetuning_type"] == "lora":
        targets = keys["lora_target"].replace("all", "all-linear")
        rank = keys["lora_rank"]
        meaning |= lora_meaning(
            rank, keys.get("lora_alpha", 2 * rank), keys["lora_dropout"], targets
        )
        meaning |= {"adapter.method": "lora", "adapter.lr_ratio": keys.get("loraplus_lr_ratio", 1)}
        meaning["adapter.init"] = {True: "pissa", False: "default"}[keys["pissa_init"]]
    return meaning


def trl(given: dict, path: Path, checkout: Path) -> dict | None:
    """The trainer is the one that the file is published for."""
    kind = re.findall("sft|dpo|orpo|kto|reward|grpo|rloo", f"sft {path.parent.name} {path.name}")[
        -1
    ]
    entries = given.get("dataset_mixture", {}).get("datasets") or given.get("datasets") or []
    has_options = any("chat_template_kwargs" in each.get("columns", []) for each in entries)
    if kind == "rloo" or has_options or given.get("loss_type", "sigmoid") != "sigmoid":
        return None
    if given.get("lr_scheduler_type") == "inverse_sqrt" or "adamw" not in given.get(
        "optim", "adamw"
    ):
        return None
    [config] = checkout.glob(f"trl/**/{kind}_config.py")
    keys = TRAINER | defaults_in(checkout / "trl/trainer/model_config.py", config) | given
    meaning = transformers_meaning(keys) | {
        "objective.kind": kind,
        "objective.beta": keys.get("beta", 0.1),
    }
    meaning["data"] = [
        (
            each.get("id") or each["path"],
            each.get("config"),
            each.get("split"),
            each.get("weight", 1),
        )
        for each in entries
    ]
    if "dataset_mixer" in keys:
        meaning["data"] = [
            (name, None, keys["dataset_splits"][0], 1) for name in keys["dataset_mixer"]
        ]
    elif entries:
        meaning["data.eval"] = keys.get("dataset_mixture", {}).get("test_split_size")
    else:
        meaning["data"] = [
            (keys["dataset_name"], keys.get("dataset_config"), keys.get("dataset_train_split"), 1)
        ]
    if kind == "grpo":
        meaning["train.global_batch"] //= keys["num_generations"]
        meaning["objective.generations"] = keys["num_generations"]
        meaning["objective.max_new_tokens"] = keys["max_completion_length"]
        for name in ("loss_type", "temperature", "epsilon", "scale_rewards", "disable_dropout"):
            meaning[f"objective.{name}"] = keys[name]
    else:
        meaning["data.max_length"] = (
            given.get("max_length") or given.get("max_seq_length") or keys["max_length"]
        )
    meaning |= {"data.packing": keys.get("packing", False), "quantized": keys["load_in_4bit"]}
    meaning["data.shuffle"] = keys.get("train_sampling_strategy") != "sequential"
    meaning["data.template"] = keys.get("chat_template", "auto")
    if kind == "sft":
        meaning["data.supervise"] = {True: "answers", False: "chats"}[keys["assistant_only_loss"]]
    if keys["use_peft"]:
        meaning |= lora_meaning(
            keys["lora_r"], keys["lora_alpha"], keys["lora_dropout"], keys["lora_target_modules"]
        )
        meaning["adapter.method"] = "lora"
    return meaning


def differences(meaning: dict, text: str) -> list[str]:
    recipe = load_recipe(yaml.safe_load(text))
    found = {key: recipe.value(key) for key in meaning if "." in key}
    found["data"] = [
        (each.path, each.subset, each.split, each.weight) for each in as_sources(recipe.data.train)
    ]
    found["quantized"] = recipe.model.quantize != "none"
    found["targets"] = recipe.adapter.targets
    if recipe.adapter.expert_r and isinstance(
        meaning.get("targets"), list
    ):  # which stands for the experts' layers
        found["targets"] = [
            name for name in meaning["targets"] if name in found["targets"] or "_attn" not in name
        ]
    wrong = [
        f"{key} is {found[key]}, not {value}"
        for key, value in meaning.items()
        if found.get(key, value) != value
    ]
    rate = learning_rates(recipe, STEPS)
    # DeepSpeed's schedule with a floor is two steps behind transformers'.
    tolerance = 1e-9
    if recipe.zero.config:
        tolerance = 0.07
    if any(
        abs(rate(step) - wanted) > tolerance * recipe.train.lr
        for step, wanted in enumerate(meaning["rates"])
    ):
        wrong.append("the rates differ")
    if recipe.data.too_long == "truncate":
        wrong.append("answers are cut")
    return wrong


def verdict(path: Path, given: dict, meaning: dict | None) -> tuple[str, str]:
    lacks = meaning is None or any(given.get(key) for key in LACKING)
    try:
        text = safetune.convert(path)
    except safetune.UserError as error:
        causes = " ".join(
            line.strip().partition(": ")[0] for line in str(error).splitlines()[1:]
        ) or str(error)
        if lacks:
            return "refused", causes
        return "WRONGLY REFUSED", str(error)
    if lacks:
        return "WRONG", "it asks for something that safetune lacks"
    wrong = differences(meaning, text)
    if wrong:
        return "WRONG", "; ".join(wrong)
    return "converted", ""


def files_in_manual(checkout: Path, folder: Path) -> list[Path]:
    """TRL publishes its files in its manual, each under its name."""
    blocks = re.findall(
        r"(?s)```yaml\n# (\w+\.yaml)\n(.*?)```", (checkout / "docs/source/clis.md").read_text()
    )
    paths = [folder / f"{number}_{name}" for number, (name, _) in enumerate(blocks)]
    for path, (_, text) in zip(paths, blocks, strict=True):
        path.write_text(text)
    return paths


def main(axolotls: Path, factorys: Path, trls: Path, handbooks: Path, scratch: Path) -> None:
    tools = [
        ("Axolotl", axolotl, axolotls, axolotls.glob("examples/**/*.y*ml")),
        ("LLaMA-Factory", llama_factory, factorys, factorys.glob("examples/**/*.y*ml")),
        (
            "TRL",
            trl,
            trls,
            [*trls.glob("examples/cli_configs/*.yaml"), *files_in_manual(trls, scratch)],
        ),
        ("Handbook", trl, trls, handbooks.glob("recipes/**/*.yaml")),
    ]
    counts = {name: Counter() for name, *_ in tools}
    for name, meaning_of, checkout, paths in tools:
        for path in sorted(paths):
            given = yaml.safe_load(path.read_text())
            if not isinstance(given, dict) or not given.keys() & {
                "base_model",
                "model_name_or_path",
            }:
                continue
            outcome, cause = verdict(path, given, meaning_of(given, path, checkout))
            counts[name][outcome] += 1
            if cause:
                print(f"{outcome} {path.parent.name}/{path.name}: {cause}")
    for name, count in counts.items():
        print(name, dict(count))
    sys.exit(any(outcome.isupper() for count in counts.values() for outcome in count))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*(Path(each).absolute() for each in sys.argv[1:]), Path(scratch))
