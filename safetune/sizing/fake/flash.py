"""What FlashAttention 2 would allocate and compute, since a CPU has no such kernel.

Tensors are [tokens, heads, head_dim], with a micro-batch's rows laid end to end.
"""

import math
from dataclasses import dataclass

import torch

FLASH_FORWARD = "_flash_attention_forward"
FLASH_BACKWARD = "_flash_attention_backward"
PRODUCTS_IN_FORWARD = 2  # of attention, by any kernel
PRODUCTS_IN_BACKWARD = 5
PADDING_TOKENS = 128  # that the backward kernel's scratch adds for each row


@dataclass(frozen=True)
class FlashCall:
    """The arguments of a call of either of torch's two flash operators."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_lengths: list[int]  # of each row
    key_lengths: list[int]
    causal: bool
    window: int | None

    @classmethod
    def of_forward(cls, args: tuple, kwargs: dict) -> "FlashCall":
        """Read the arguments of `aten._flash_attention_forward`."""
        query, key, value, cu_seqlens_q, cu_seqlens_k, _max_q, _max_k, _dropout, causal = args[:9]
        window = None
        if kwargs.get("window_size_left") is not None:
            window = kwargs["window_size_left"] + 1
        query_lengths = cu_seqlens_q.diff().tolist()
        key_lengths = cu_seqlens_k.diff().tolist()
        return cls(query, key, value, query_lengths, key_lengths, causal, window)

    @classmethod
    def of_backward(cls, args: tuple, kwargs: dict) -> "FlashCall":
        """Read the arguments of `aten._flash_attention_backward`."""
        _grad, query, key, value, _output, _lse, *rows = args
        return cls.of_forward((query, key, value, *rows), kwargs)

    def flops(self, products: int) -> int:
        """Return the flops of so many products over all the queries and the keys that they see."""
        pairs = 0.0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            mean_keys_seen = keys - queries / 2 if self.causal else keys
            pairs += queries * min(mean_keys_seen, self.window or keys)
        _, heads, head_dim = self.query.shape
        return round(2 * products * pairs * heads * head_dim)

    def backward_scratch_bytes(self) -> int:
        """Return what `mha_varlen_bwd` allocates besides the three gradients."""
        tokens, heads, head_dim = self.query.shape
        key_tokens, key_heads, _ = self.key.shape
        padded_tokens = tokens + PADDING_TOKENS * len(self.query_lengths)
        multiple = 32 if head_dim <= 128 else 64
        padded_dim = math.ceil(head_dim / multiple) * multiple
        size = 4 * padded_tokens * heads * (padded_dim + 1)  # `dq_accum` and `softmax_d`, in fp32
        if key_heads < heads:  # the gradients of the keys and values, for each query head
            size += 2 * key_tokens * heads * head_dim * self.query.itemsize
        return size
