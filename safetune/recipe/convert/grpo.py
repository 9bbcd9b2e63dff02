"""The keys of TRL's GRPO trainer. Axolotl has the same ones in its section `trl`.

In each function, `prefix` is what stands before their names: "" or "trl.".
"""

import re
from typing import Any

from pydantic import PositiveInt

from safetune.recipe.convert.source_file import SourceFile, is_off
from safetune.recipe.objective import GRPO_LOSS_KEYS, KEYS_BY_GRPO_LOSS

DEFAULT_GENERATIONS = 8
DEFAULT_NEW_TOKENS = 512
# These have the same names and defaults here.
SAME_KEYS = {
    "temperature": float,
    "top_p": float,
    "reward_weights": list[float],
    "multi_objective_aggregation": str,
    "num_iterations": int,
    "use_bias_correction_kl": bool,
    "mask_truncated_completions": bool,
    "off_policy_mask_threshold": float,
    "entropy_coef": float,
    "top_entropy_quantile": float,
}
# Settings that safetune lacks, each with the value at which it does nothing.
LACKING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "generation_kwargs": None}
NEEDLESS = {
    "sampling is planned, and a server is started by the command that the run prints": (
        "vllm_.*|ds3_gather_for_generation|cache_implementation|use_transformers_.*"
        "|transformers_continuous_batching_config|use_liger_loss|use_data_producer"
        "|reward_num_workers|skip_zero_advantage_batches"
    ),
    "rollouts.jsonl has every completion": "log_.*|num_completions_to_print",
}
# TRL's own rewards, as built-in ones.
TRL_REWARDS = {
    "accuracy_reward": "math",
    "think_format_reward": r"pattern:(?s)\A<think>(?!.*<think>).*</think>",
}


def convert_grpo(file: SourceFile, prefix: str = "") -> None:
    """Set the recipe's `objective` keys."""
    file.recipe["objective.kind"] = "grpo"
    _convert_rewards(file, prefix)
    file.carry("objective.generations", f"{prefix}num_generations", int, DEFAULT_GENERATIONS)
    file.carry("objective.eval_generations", f"{prefix}num_generations_eval", int)
    file.carry(
        "objective.max_new_tokens", f"{prefix}max_completion_length", int, DEFAULT_NEW_TOKENS
    )
    file.carry("objective.beta", f"{prefix}beta rl_beta", float)
    file.carry("objective.disable_dropout", f"{prefix}disable_dropout", bool, default=False)
    for name, kind in SAME_KEYS.items():
        file.carry(f"objective.{name}", prefix + name, kind)
    _convert_loss(file, prefix)
    convert_sampler(file, prefix)
    if not file.take(f"{prefix}shuffle_dataset", bool, default=True):
        file.recipe["data.shuffle"] = False

    for name, without_effect in LACKING.items():
        value = file.take(prefix + name, Any)
        if not (is_off(value) or value == without_effect):
            file.refuse(
                prefix + name,
                "completions are drawn from the policy itself, at a temperature. To go without, "
                "remove it from the file",
            )
    for reason, pattern in NEEDLESS.items():
        file.pass_over(f"{re.escape(prefix)}({pattern})", reason)
    file.remarks.append(
        "TRL puts a prompt of plain text through no chat template, as data.template=none does."
    )


def convert_grpo_batch(file: SourceFile, prefix: str = "") -> None:
    """Have `train.global_batch`, which counts completions so far, count prompts."""
    completions = file.recipe["train.global_batch"]
    generations = max(file.recipe["objective.generations"], 1)
    micro_batches = completions // (file.recipe["train.micro_batch"] * (file.num_gpus or 1))
    at_once = {"generation_batch_size": completions, "steps_per_generation": micro_batches}
    for name, for_one_step in at_once.items():
        if file.take(prefix + name, PositiveInt, for_one_step) != for_one_step:
            file.refuse(
                prefix + name,
                "a step here learns from all the completions that were drawn together",
                settled_by="train.global_batch",
            )
    if completions % generations:
        file.refuse(
            f"a batch of {completions} completions",
            f"it holds no whole number of groups of {generations}. Check --num_gpus",
            settled_by="train.global_batch",
        )
    file.recipe["train.global_batch"] = max(completions // generations, 1)
    file.remarks.append(f"It counts prompts here, each with {generations} completions.")


def leave_room_for_completions(file: SourceFile, prompt_tokens: int) -> None:
    """Set `data.max_length`, which here counts a prompt and its completion."""
    key = "objective.max_new_tokens"
    new_tokens = (file.recipe | file.overrides)[key]
    file.recipe["data.max_length"] = prompt_tokens + new_tokens
    file.recipe["data.too_long"] = "drop"
    file.remarks.append(f"Prompts of over {prompt_tokens} tokens are left out, and never cut.")


def _convert_rewards(file: SourceFile, prefix: str) -> None:
    if file.take("reward_model_name_or_path", str):
        file.refuse(
            "reward_model_name_or_path",
            "a reward model is one that safetune trained, given as model:RUN",
            settled_by="objective.rewards",
        )
    rewards = []
    for name in file.take_list(f"{prefix}reward_funcs"):
        module, _, function = name.rpartition(".")
        is_trls_own = module in ("", "trl.rewards")
        if is_trls_own and function in TRL_REWARDS:
            rewards.append(TRL_REWARDS[function])
        elif not is_trls_own and all(map(str.isidentifier, name.split("."))):
            rewards.append(f"{module.replace('.', '/')}.py:{function}")
        else:
            file.refuse(
                f"the reward {name}",
                "it is no function in a file of yours, and is not built in",
                settled_by="objective.rewards",
            )
    file.recipe["objective.rewards"] = rewards
    if "math" in rewards:
        file.recipe["data.columns"] = {"completion": "solution"}
        file.remarks.append("Unlike accuracy_reward, math also takes an answer that is not boxed.")


def _convert_loss(file: SourceFile, prefix: str) -> None:
    loss_type = file.take(f"{prefix}loss_type", str, "dapo")
    if loss_type == "bnpo":
        loss_type = "dapo"
        file.remarks.append("bnpo divides by a micro-batch's tokens, and dapo by the whole step's.")
    file.recipe["objective.loss_type"] = loss_type
    for name in GRPO_LOSS_KEYS:
        if name in KEYS_BY_GRPO_LOSS.get(loss_type, ()):
            kind = str if name == "importance_sampling_level" else float
            file.carry(f"objective.{name}", prefix + name, kind)
        else:
            file.pass_over(re.escape(prefix + name), f"the loss {loss_type} does not read it")

    scale = str(file.take(f"{prefix}scale_rewards", bool | str, default=True)).lower()
    if file.recipe.get("objective.multi_objective_aggregation") != "normalize_then_sum":
        names = {"true": "group", "false": "none"}
        file.recipe["objective.scale_rewards"] = names.get(scale, scale)


def convert_sampler(file: SourceFile, prefix: str) -> None:
    """Set the keys for a vLLM server that draws the completions, if the file has one."""
    if not file.take(f"{prefix}use_vllm", bool):
        return
    if file.take(f"{prefix}vllm_structured_outputs_regex {prefix}vllm_guided_decoding_regex", str):
        file.refuse("vLLM's structured outputs", "completions are drawn from the policy itself")
    default_mode = "server" if prefix else "colocate"
    if file.take(f"{prefix}vllm_mode", str, default_mode) == "colocate":
        file.remarks.append("The ranks draw the completions themselves, with no vLLM beside them.")
        return

    host = file.take(f"{prefix}vllm_server_host", str, "0.0.0.0")
    if host == "0.0.0.0":  # where a server listens, and no address to reach it at
        host = "localhost"
    port = file.take(f"{prefix}vllm_server_port", int, 8000)
    file.carry("objective.sampler", f"{prefix}vllm_server_base_url", str, f"http://{host}:{port}")
    if file.take(f"{prefix}async_prefetch", bool):
        file.recipe["objective.sampler_ahead"] = True

    ratio = f"{prefix}vllm_importance_sampling"
    if not file.take(f"{ratio}_correction", bool, default=True):
        file.recipe["objective.sampler_correction"] = "none"
        return
    if file.is_null(f"{ratio}_clip_max"):
        file.refuse(
            f"{ratio}_clip_max: null",
            "the ratio has a bound",
            settled_by="objective.sampler_ratio_max",
        )
    file.carry("objective.sampler_correction", f"{ratio}_mode", str)
    file.carry("objective.sampler_ratio_max", f"{ratio}_clip_max {ratio}_cap", float)
    file.carry("objective.sampler_ratio_min", f"{ratio}_clip_min", float)
