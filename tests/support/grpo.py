"""GRPO by its formulas on plain PEFT, a completion at a time, and the jobs that are held to them.

This file is also the jobs' file of rewards.
"""

import json
import statistics
import time
from itertools import groupby
from pathlib import Path

import torch
from models import write_model, write_rows

END_TOKENS = list(range(2, 30))  # so that a random model ends about half of its completions
NEW_TOKENS = 6
GENERATIONS = 3
ROWS = [{"prompt": f"Count to {number}{'!' * number}", "number": number} for number in range(7)]


# Rewards


def varied(completion_ids, number, **columns):
    """Every third row has the same reward for all its completions, and so gives no signal."""
    return [
        0.1 if row % 3 == 0 else sum(ids) % 17 / 4
        for ids, row in zip(completion_ids, number, strict=True)
    ]


async def partly(prompts, completions, completion_ids, log_metric, log_extra):
    """It does not apply to a completion that begins with an odd token."""
    log_metric("characters", len(prompts[0]))
    log_extra("first", [ids[0] for ids in completion_ids])
    return [None if ids[0] % 2 else len(ids) for ids in completion_ids]


def constant(completions, **columns):
    return [1] * len(completions)


def fragile(completion_ids, number, trainer_state):
    """Is `varied`, but fails in the third step while a file in the working folder says how."""
    fault = Path("fault")
    if fault.exists() and trainer_state.global_step == 2 and number[0] == 1:
        if fault.read_text() == "hang":
            time.sleep(60)
        raise KeyError("unit tests")
    return varied(completion_ids, number)


def reward(name):
    return f"{__file__}:{name}"


# Jobs


def write_ending_model(family, folder):
    path = write_model(family, folder)
    Path(path, "generation_config.json").write_text(json.dumps({"eos_token_id": END_TOKENS}))
    return path


def write_job(path, model, /, objective=None, **sections):
    """Write a recipe of four steps, whose batches have 4, 3, 4 and 3 prompts."""
    from support import jobs

    rows = write_rows(Path(path).parent / "prompts.jsonl", ROWS)
    usual = {
        "kind": "grpo",
        "rewards": [reward("varied")],
        "generations": GENERATIONS,
        "max_new_tokens": NEW_TOKENS,
    }
    train = {"global_batch": 4, "lr": 3e-3} | sections.pop("train", {})
    data = {"max_length": 48} | sections.pop("data", {})
    objective = usual | (objective or {})
    return jobs.write_recipe(
        path, model, rows, objective=objective, train=train, data=data, **sections
    )


def rollouts(run):
    return [json.loads(line) for line in Path(run, "rollouts.jsonl").read_text().splitlines()]


def sets_of(lines):
    """Return the lines of rollouts.jsonl in a list for each step that drew some."""
    return [list(of_step) for _, of_step in groupby(lines, lambda line: line["step"])]


# The formulas


def _standardized(values, scale_by):
    """None stays None. `scale_by` are the values whose deviation divides, if any."""
    known = [value for value in values if value is not None]
    divisor = 1
    if scale_by is not None:
        among = [value for value in scale_by if value is not None]
        if len(among) < 2:
            return [None if value is None else 0 for value in values]
        divisor = statistics.stdev(among) + 1e-4
    return [
        None if value is None else (value - statistics.mean(known)) / divisor for value in values
    ]


def advantages(lines, settings):
    size = settings.get("generations", GENERATIONS)
    groups = [lines[start : start + size] for start in range(0, len(lines), size)]
    found = []
    if settings.get("multi_objective_aggregation") == "normalize_then_sum":
        names = list(lines[0]["rewards"])
        weights = settings.get("reward_weights") or [1] * len(names)
        for group in groups:
            columns = [[line["rewards"][name] for line in group] for name in names]
            columns = [_standardized(column, column) for column in columns]
            for values in zip(*columns, strict=True):
                found.append(
                    sum(w * (value or 0) for w, value in zip(weights, values, strict=True))
                )
        return _standardized(found, found)

    for group in groups:
        rewards = [line["reward"] for line in group]
        scale_by = {"group": rewards, "batch": [line["reward"] for line in lines], "none": None}
        found += _standardized(rewards, scale_by[settings.get("scale_rewards", "group")])
    return [value or 0 for value in found]


def log_probs_and_entropies(model, line, temperature):
    prompt = line["prompt_ids"]
    completion = line["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(completion)), distribution.entropy()


def _policy_terms(settings, log_probs, old, advantage):
    loss_type = settings.get("loss_type", "dapo")
    ratio = (log_probs - old).exp()
    if settings.get("importance_sampling_level") == "sequence":
        ratio = (log_probs - old).mean().exp().expand(len(old))
    if loss_type == "cispo":
        return -ratio.detach().clamp(max=settings.get("epsilon_high", 5)) * advantage * log_probs
    if loss_type == "sapo":
        temperature = 1.0 if advantage > 0 else 1.05
        return -torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature * advantage
    if loss_type == "vespo":
        power, decay = (2, 3) if advantage >= 0 else (3, 2)
        whole = ratio.detach().prod()
        return -(whole**power) * (decay * (1 - whole)).exp() * advantage * log_probs
    low = settings.get("epsilon", 0.2)
    if advantage > 0:
        highest = min(1 + settings.get("epsilon_high", low), settings.get("delta", 1e9))
        return -ratio.clamp(max=highest) * advantage
    return -ratio.clamp(min=1 - low, max=settings.get("delta")) * advantage


def _correction(settings, line):
    """Return the importance weights of a completion that a server drew."""
    mode = settings.get("sampler_correction", "sequence_mask")
    if "sampler_log_probs" not in line or mode == "none":
        return 1
    ratio = (line["old"] - torch.tensor(line["sampler_log_probs"])).exp()
    if mode.startswith("sequence"):
        ratio = ratio.prod()
    lowest = settings.get("sampler_ratio_min", 0)
    highest = settings.get("sampler_ratio_max", 3)
    if mode.endswith("truncate"):
        return ratio.clamp(lowest, highest)
    return ratio * (ratio >= lowest) * (ratio <= highest)


def step_loss(model, lines, settings):
    """Each line has its `advantage`, and its `old` and `reference` log-probabilities."""
    loss_type = settings.get("loss_type", "dapo")
    kept = [
        line for line in lines if line["ended"] or not settings.get("mask_truncated_completions")
    ]
    scored = [log_probs_and_entropies(model, line, settings.get("temperature", 1)) for line in kept]
    all_entropies = torch.cat([entropies for _, entropies in scored])
    threshold = all_entropies.detach().quantile(1 - settings.get("top_entropy_quantile", 1))

    total = 0
    for line, (log_probs, entropies) in zip(kept, scored, strict=True):
        terms = _policy_terms(settings, log_probs, line["old"], line["advantage"])
        terms = terms * (entropies >= threshold) * _correction(settings, line)
        drift = (line["old"] - log_probs).mean()
        if line["advantage"] < 0 and drift > settings.get("off_policy_mask_threshold", 1e9):
            terms = terms * 0
        difference = line["reference"] - log_probs
        kl = difference.exp() - difference - 1
        if settings.get("use_bias_correction_kl", True):
            kl = kl * (log_probs - line["old"]).exp()
        terms = terms + settings.get("beta", 0) * kl
        total = total + (terms.mean() if loss_type in ("grpo", "sapo") else terms.sum())

    divisors = {"dr_grpo": len(lines) * NEW_TOKENS} | dict.fromkeys(
        ["grpo", "sapo", "luspo"], len(lines)
    )
    bonus = all_entropies[all_entropies >= threshold].mean()
    return (
        total / divisors.get(loss_type, len(all_entropies))
        - settings.get("entropy_coef", 0) * bonus
    )


def replay(model, lines, settings, lr=3e-3):
    """Train `model` on a run's completions, and return each step's loss and gradient norm."""
    temperature = settings.get("temperature", 1)
    parameters = [parameter for parameter in model.eval().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr, weight_decay=0, eps=1e-6)

    @torch.no_grad()
    def scored(lines, name):
        return [
            line | {name: log_probs_and_entropies(model, line, temperature)[0]} for line in lines
        ]

    steps = []
    for of_step in sets_of(scored(lines, "reference")):
        of_step = scored(of_step, "old")
        for line, advantage in zip(of_step, advantages(of_step, settings), strict=True):
            line["advantage"] = advantage
        for _ in range(settings.get("num_iterations", 1)):
            loss = step_loss(model, of_step, settings)
            loss.backward()
            steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()))
            optimizer.step()
            optimizer.zero_grad()
    return steps


TWO_REWARDS = {"rewards": [reward("varied"), reward("partly")], "reward_weights": [1.0, -0.5]}
TWICE = {"num_iterations": 2}
# Each of the loss's options is in one of these, at a value that matters.
OPTIONS = {
    "defaults": {},
    "clipped": TWICE
    | TWO_REWARDS
    | {"epsilon": 0.05, "epsilon_high": 0.1, "beta": 0.3, "temperature": 0.7},
    "grpo": TWICE | {"loss_type": "grpo", "mask_truncated_completions": True, "delta": 1.02},
    "dr_grpo": {
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "beta": 0.5,
        "use_bias_correction_kl": False,
    },
    "luspo": TWICE
    | {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.03},
    "cispo": TWICE | {"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch"},
    "sapo": TWICE
    | TWO_REWARDS
    | {"loss_type": "sapo", "multi_objective_aggregation": "normalize_then_sum"},
    "vespo": TWICE | {"loss_type": "vespo", "off_policy_mask_threshold": 0.2},
    "entropy": {
        "loss_type": "grpo",
        "entropy_coef": 0.5,
        "top_entropy_quantile": 0.47,
        "temperature": 1.3,
    },
}
# A server that draws ahead is one update behind, so its ratios are far from 1.
AHEAD = {"sampler_ahead": True}
BOUNDS = {"sampler_ratio_min": 0.8, "sampler_ratio_max": 1.2}
SERVER_OPTIONS = {
    "sequence_mask": AHEAD | {"sampler_ratio_max": 1.5},
    "token_truncate": AHEAD | BOUNDS | {"sampler_correction": "token_truncate"},
}
