"""An objective of your own: DPO, on JSON lines with `prompt`, `chosen` and `rejected`.

torchrun --standalone --nproc_per_node 2 examples/preference.py quickstart pairs.jsonl
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import safetune
from safetune.data.sample import IGNORE, Example, Sample
from safetune.objectives.policy import Policy


@dataclass(frozen=True)
class Dpo:
    beta: float = 0.1

    def weight(self, sample: Sample) -> float:
        return 1  # so a step's loss is the mean over its pairs

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        sequences = [sequence for pair in samples for sequence in pair.sequences]
        log_probs = policy.log_probs(sequences)  # [2 × pairs, tokens]
        chosen, rejected = log_probs.sum(1).view(-1, 2).unbind(1)
        reference = log_probs.new_tensor([pair.targets["reference"] for pair in samples])
        margins = self.beta * (chosen - rejected - reference)
        return {"loss": -F.logsigmoid(margins).sum(), "margin": margins.sum()}

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest, longest], {"reference": 0.0})


def encode(prompt: str, answer: str) -> Example:
    """Return a sequence in which only the answer and its end token are supervised."""
    prompt_ids = tuner.tokenizer.encode(prompt)
    answer_ids = tuner.tokenizer.encode(answer, add_special_tokens=False)
    answer_ids.append(tuner.tokenizer.eos_token_id)
    labels = [IGNORE] * len(prompt_ids) + answer_ids
    return Example(np.array(prompt_ids + answer_ids), np.array(labels))


tuner = safetune.prepare(sys.argv[1], sys.argv[3:])
pairs = []
for line in Path(sys.argv[2]).read_text().splitlines():
    row = json.loads(line)
    chosen = encode(row["prompt"], row["chosen"])
    rejected = encode(row["prompt"], row["rejected"])
    pairs.append(Sample([chosen, rejected]))

# The reference policy is the model as it starts. It is scored once, so no copy of it is kept.
margins = [chosen - rejected for chosen, rejected in tuner.score(pairs)]
pairs = [
    Sample(pair.sequences, {"reference": margin})
    for pair, margin in zip(pairs, margins, strict=True)
]

size = tuner.recipe.train.global_batch
for start in range(0, len(pairs), size):
    result = tuner.step(pairs[start : start + size], lr=tuner.recipe.train.lr, objective=Dpo())
    if tuner.ranks.first:
        print(f"loss {result.loss:.6f} margin {result.metrics['margin']:.6f}")
tuner.save(f"{tuner.recipe.output}/adapter")
tuner.close()
