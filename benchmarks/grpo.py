"""GRPO beside TRL's trainer.

    python benchmarks/grpo.py losses FOLDER
        each option of the loss on a tiny Llama. TRL is given the completions of our run
    python benchmarks/grpo.py learn FOLDER safetune|trl [KEY=VALUE ...]
        the recipe smollm2_grpo: its held-out reward, and the time of its steps

Each side is one process in fp32, with the threads that OMP_NUM_THREADS gives it. Both take the same
prompts in the same order, from the same adapter.
"""

import os
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import datasets
import torch
import transformers as hf
import trl

import safetune
from safetune.cluster.gpus import cpu_ranks
from safetune.data.batches import rows_of_step
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Recipe
from safetune.resolve.inputs import read_data
from safetune.resolve.job import resolve

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import grpo, jobs, plain
from support.vllm_server import serving

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
# TRL's names for our keys, where they differ. None is for a key that it lacks.
THEIR_NAMES = {
    "rewards": None,
    "sampler_ahead": None,
    "sampler_correction": "vllm_importance_sampling_mode",
    "sampler_ratio_min": "vllm_importance_sampling_clip_min",
    "sampler_ratio_max": "vllm_importance_sampling_clip_max",
}
SERVER_OPTIONS = grpo.SERVER_OPTIONS | {
    "token_mask": grpo.AHEAD | grpo.BOUNDS | {"sampler_correction": "token_mask"},
    "sequence_truncate": grpo.AHEAD | grpo.BOUNDS | {"sampler_correction": "sequence_truncate"},
    "vespo, corrected": grpo.AHEAD | {"loss_type": "vespo", "sampler_correction": "token_mask"},
    "off-policy mask": grpo.AHEAD | {"off_policy_mask_threshold": 0.05},
}


def their_config(recipe: Recipe, folder: Path, **options: object) -> trl.GRPOConfig:
    return trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        max_steps=recipe.train.steps,
        per_device_train_batch_size=recipe.samples_per_step,
        num_generations=recipe.objective.generations,
        max_completion_length=recipe.objective.max_new_tokens,
        learning_rate=recipe.train.lr,
        lr_scheduler_type=recipe.train.schedule,
        adam_epsilon=recipe.train.eps,
        seed=recipe.train.seed,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )


def steps_of(trainer: trl.GRPOTrainer) -> list[dict]:
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return [line for line in trainer.state.log_history if "grad_norm" in line]


# The losses


async def partly(prompts, completions, completion_ids, log_metric, log_extra, **columns):
    """TRL passes every column, which our reward of this name does not take."""
    return await grpo.partly(prompts, completions, completion_ids, log_metric, log_extra)


def replayed_by_trl(run: Path, options: dict) -> list[dict]:
    recipe = load_recipe(run / "recipe.yaml")
    sets = iter(grpo.sets_of(grpo.rollouts(run)))

    def rollout_func(prompts: list, trainer: trl.GRPOTrainer) -> dict:
        lines = next(sets)
        log_probs = None
        if recipe.objective.has_server:
            log_probs = [line["sampler_log_probs"] for line in lines]
        ids = {key: [line[key] for line in lines] for key in ("prompt_ids", "completion_ids")}
        return ids | {"logprobs": log_probs}

    renamed = {THEIR_NAMES.get(key, key): value for key, value in options.items()}
    renamed.pop(None, None)
    trainer = trl.GRPOTrainer(
        plain.adapted(plain.base_model(recipe.model.path)),
        [grpo.varied, partly][: len(recipe.objective.rewards)],
        their_config(recipe, run, **renamed),
        datasets.Dataset.from_list(grpo.ROWS),
        rollout_func=rollout_func,
    )
    trainer.eos_token_ids = grpo.END_TOKENS
    if recipe.objective.has_server:  # it corrects only what it takes for vLLM's completions
        trainer.use_vllm = True
        trainer.vllm_generation = SimpleNamespace(sync_weights=lambda: None)
        trainer._last_loaded_step = -1
    return steps_of(trainer)


def losses(folder: Path) -> None:
    model = grpo.write_ending_model("llama", folder / "llama")
    all_options = grpo.OPTIONS | SERVER_OPTIONS
    calls = {}
    with serving(model) as server:
        for name, options in all_options.items():
            if name in SERVER_OPTIONS:
                options = options | {"sampler": server.url}
            train = {"global_batch": len(grpo.ROWS)}
            recipe = grpo.write_job(folder / f"{name}.yaml", model, options, train=train)
            calls[name] = (jobs.train, recipe)
        jobs.on_ranks(1, folder, calls)

    for name, options in all_options.items():
        pairs = list(
            zip(jobs.metrics(folder / name), replayed_by_trl(folder / name, options), strict=True)
        )
        loss_error = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)
        norm_error = max(abs(ours["grad_norm"] / theirs["grad_norm"] - 1) for ours, theirs in pairs)
        print(f"RESULT {name}: loss {loss_error:.1e}, gradient norm {norm_error:.1e}", flush=True)


# Learning


def learnt_by_safetune(recipe: Recipe, overrides: list[str]) -> tuple[float, float, list[float]]:
    lines = jobs.metrics(safetune.train("smollm2_grpo", overrides, num_gpus=1, fresh=True))
    print("Rewards:", *(f"{line['reward']:.2f}" for line in lines))
    seconds = [line["seconds"] for line in lines]
    return lines[0]["base_eval_reward"], lines[-1]["eval_reward"], seconds


class StepTimes(hf.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.monotonic()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.monotonic() - self.began)


def learnt_by_trl(recipe: Recipe, overrides: list[str]) -> tuple[float, float, list[float]]:
    data = read_data(resolve(recipe, cpu_ranks(1)), progress=False)
    prompts = []
    for step in range(1, recipe.train.steps + 1):
        prompts += rows_of_step(recipe, data, step)

    def as_dataset(examples: list) -> datasets.Dataset:
        rows = []
        for row in (example.prompt_row for example in examples):
            system = {"role": "system", "content": row.columns["system"]}
            chat = [system, {"role": "user", "content": row.prompt}]
            rows.append({"prompt": chat, "answer": row.columns["answer"]})
        return datasets.Dataset.from_list(rows)

    def exact_match(completions: list, answer: list[str], **columns: object) -> list[float]:
        texts = [completion[0]["content"].strip() for completion in completions]
        return [float(text == right) for text, right in zip(texts, answer, strict=True)]

    model = hf.AutoModelForCausalLM.from_pretrained(recipe.model.path, dtype=torch.float32)
    adapter = recipe.adapter
    model = plain.adapted(model, seed=recipe.train.seed, r=adapter.r, lora_alpha=adapter.alpha)
    config = their_config(
        recipe,
        Path(recipe.output).parent,
        gradient_checkpointing=recipe.memory.checkpointing,
        num_generations_eval=recipe.objective.eval_generations,
        per_device_eval_batch_size=recipe.samples_per_step,
    )
    times = StepTimes()
    held_out = as_dataset(list(data.eval))
    trainer = trl.GRPOTrainer(
        model, exact_match, config, as_dataset(prompts), held_out, callbacks=[times]
    )

    def held_out_reward() -> float:
        trainer.evaluate()
        return trainer.state.log_history[-1]["eval_reward"]

    before = held_out_reward()
    print("Rewards:", *(f"{line['reward']:.2f}" for line in steps_of(trainer)))
    return before, held_out_reward(), times.seconds


def learn(folder: Path, side: str, *overrides: str) -> None:
    all_overrides = [f"output={folder / 'run'}", *overrides]
    recipe = load_recipe("smollm2_grpo", all_overrides)
    learnt_by = {"safetune": learnt_by_safetune, "trl": learnt_by_trl}[side]
    began = time.monotonic()
    before, after, seconds = learnt_by(recipe, all_overrides)
    print("Seconds:", *(f"{each:.1f}" for each in seconds))
    print(
        f"RESULT {side}: held-out reward {before:.3f} to {after:.3f}. A step takes "
        f"{statistics.mean(seconds):.1f} s on average and {max(seconds):.1f} s at most, and the "
        f"whole job {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    job, path, *arguments = sys.argv[1:]
    Path(path).mkdir(parents=True, exist_ok=True)
    {"losses": losses, "learn": learn}[job](Path(path).absolute(), *arguments)
