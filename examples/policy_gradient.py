"""A loss of your own over whole answers.

It samples answers, scores them with a function, and takes a policy-gradient step. For the same with
metrics, checkpoints and a plan, set `objective.kind: grpo` and write only the reward.

torchrun --standalone --nproc_per_node 2 examples/policy_gradient.py quickstart train.lr=5e-4
"""

import sys
from collections.abc import Sequence

import numpy as np
import torch

import safetune
from safetune.data.sample import IGNORE, Example, Sample
from safetune.objectives.policy import Policy

PROMPTS = ["The answer is", "I counted them twice, and there were"]
ANSWERS_A_PROMPT = 8
ANSWER_TOKENS = 6


def reward(answer: str) -> float:
    """This one likes digits. Yours might run tests, or compare with a known result."""
    return sum(character.isdigit() for character in answer) / max(len(answer), 1)


class PolicyGradient:
    def weight(self, sample: Sample) -> float:
        return 1  # so a step's loss is the mean over its answers

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        log_probs = policy.log_probs([sample.sequences[0] for sample in samples]).sum(1)
        advantages = policy.values([sample.targets["advantage"] for sample in samples])
        return {"loss": -(advantages * log_probs).sum()}

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest], {"advantage": 0.0})


def as_sample(prompt: list[int], answer: list[int], advantage: float) -> Sample:
    """Return a sample in which only the answer's tokens are supervised."""
    input_ids = np.array(prompt + answer)
    labels = np.array([IGNORE] * len(prompt) + answer)
    return Sample([Example(input_ids, labels)], {"advantage": advantage})


tuner = safetune.prepare(sys.argv[1], sys.argv[2:])
prompts = [tuner.tokenizer.encode(prompt) for prompt in PROMPTS for _ in range(ANSWERS_A_PROMPT)]
for step in range(1, (tuner.recipe.train.steps or 30) + 1):
    # The ranks share this work, and each gets every answer.
    answers = tuner.sample(prompts, ANSWER_TOKENS)
    texts = [tuner.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
    rewards = np.array([reward(text) for text in texts])
    # An answer is compared with the others to the same prompt, so no model of values is needed.
    by_prompt = rewards.reshape(-1, ANSWERS_A_PROMPT)
    advantages = (by_prompt - by_prompt.mean(1, keepdims=True)).ravel()
    samples = [
        as_sample(prompt, answer, advantage)
        for prompt, answer, advantage in zip(prompts, answers, advantages, strict=True)
    ]
    result = tuner.step(samples, lr=tuner.recipe.train.lr, objective=PolicyGradient())
    if tuner.ranks.first:
        print(f"step {step}: reward {rewards.mean():.4f} loss {result.loss:.6f}")
tuner.save(f"{tuner.recipe.output}/adapter")
tuner.close()
