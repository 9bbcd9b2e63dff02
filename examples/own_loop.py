"""A loop and a loss of your own on safetune's sharded model.

torchrun --standalone --nproc_per_node 2 examples/own_loop.py quickstart
"""

import sys

import torch
import torch.nn.functional as F

import safetune


def focal_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return [tokens] losses, from [tokens, vocabulary] logits and [tokens] targets.

    It is called on one chunk of the supervised tokens at a time.
    """
    losses = F.cross_entropy(logits, targets, reduction="none")
    return (1 - torch.exp(-losses)) ** 2 * losses


tuner = safetune.prepare(sys.argv[1], sys.argv[2:])
for number, batch in enumerate(tuner.batches(), 1):
    result = tuner.step(batch, token_loss=focal_loss)
    if tuner.ranks.first:
        print(f"step {number}: loss {result.loss:.6f}")
tuner.save(f"{tuner.recipe.output}/adapter")
tuner.close()
