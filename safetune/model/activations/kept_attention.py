"""Selective recompute: a checkpointed block keeps its attention's output as well as its input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from safetune.model.activations.offload import InputOffload
from safetune.model.attention.kept import KeptAttention
from safetune.model.context import current_context


@dataclass
class AttentionKeepingForward:
    """Wraps a block's checkpoint or tiles. It takes and returns what the block does.

    Those store the context for their recompute, which so finds what this pass has kept.
    """

    forward: Callable
    offload: InputOffload

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = filter(torch.is_tensor, (*args, *kwargs.values()))
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return self.forward(*args, **kwargs)
        kept = KeptAttention()
        with replace(current_context(), kept_attention=kept).active():
            output = self.forward(*args, **kwargs)
        # The results exist only when a block is done, so they leave while the next one computes.
        if self.offload.previous_attention_slot is not None:
            self.offload.previous_attention_slot.finish_put()
        kept.complete(self.offload.attention_slot)
        return output
