"""Drawing answers to many prompts, which the ranks share out. The draws do not depend on who takes which."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import LogitsProcessorList

from safetune.errors import UserError
from safetune.modalities.text import padded
from safetune.model.attention.interface import own_attention

if TYPE_CHECKING:
    from safetune.training.tuner import Tuner

# A model's generation config may reshape its distribution, and a policy gradient needs the model's own.
PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "use_cache": True}


def sample(tuner: "Tuner", prompts: Sequence[Sequence[int]], most: int, temperature: float) -> list[list[int]]:
    job, ranks, lengths = tuner.job, tuner.ranks, [len(prompt) + most for prompt in prompts]
    if not (job.modality.generates and job.modality.decoder_only):
        raise UserError("Only a language model that reads text can sample answers.")
    if temperature < 0 or not all(map(len, prompts)) or max(lengths, default=0) > job.positions:
        raise UserError("Sampling needs a temperature of 0 or more, and prompts that have tokens and leave room.")
    tuner.draws += 1
    found, ends = [], tuner.end_tokens
    with tuner.inference("generate"), own_attention(tuner.model):
        for step in tuner.batching.for_generation().split(lengths, ranks.size) if prompts else ():
            mine = step[ranks.rank]
            rows = [np.array(prompts[index], np.int64)[::-1] for index in mine] or [np.ones(1, np.int64)]
            ids, mask = (padded(each, 0).flip(1) for each in (rows, list(map(np.ones_like, rows))))  # on the left
            seeds = [zlib.crc32(f"{job.recipe.train.seed} {tuner.steps} {tuner.draws} {at}".encode()) for at in mine]
            generators = [torch.Generator(ranks.device).manual_seed(seed) for seed in seeds]
            noise = LogitsProcessorList([partial(_with_noise, generators, temperature)] if mine and temperature else [])
            inputs = {"input_ids": tuner.policy.on_device(ids), "attention_mask": tuner.policy.on_device(mask)}
            options = {"max_new_tokens": most, "eos_token_id": ends, "pad_token_id": ends[0], "logits_processor": noise}
            call = partial(tuner.model.generate, **inputs, **options, **PLAIN, synced_gpus=ranks.size > 1)
            for index, new in zip(mine, tuner.engine(call)[:, ids.shape[1] :].tolist(), strict=False):
                found.append((index, new[: next((at + 1 for at, token in enumerate(new) if token in ends), None)]))
    return [answer for _, answer in sorted(pair for of_rank in ranks.gather(found) for pair in of_rank)]


def _with_noise(
    generators: list[torch.Generator], temperature: float, input_ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    """The largest of the logits plus Gumbel noise is a draw from their softmax. Each row has a stream of its own."""
    noise = torch.empty_like(scores)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return scores / temperature - noise.log_()
