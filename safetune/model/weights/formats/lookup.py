"""Dequantizes small floats by looking them up in a table, which needs no arithmetic in their type.

bitsandbytes has a kernel that looks a byte up and scales it, so each dense value is written once.
In torch's own operators it would be written, read again and written again.
"""

import math
from functools import cache

import torch

# The kernel takes runs of values that share a scale. Their length must be a power of two.
SHORTEST_RUN = 8
LONGEST_RUN = 4096
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NIBBLE_VALUES = 16


def look_up(
    codes: torch.Tensor, table: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return each code's entry in `table` times its block's scale, rounded once to `dtype`.

    `codes` is [..., values] in uint8. `table` is [256] and `scales` [..., blocks], both in fp32.
    """
    import bitsandbytes.functional as bnb  # slow to import, and only quantized models need it

    block_length = codes.shape[-1] // scales.shape[-1]
    run_length = math.gcd(block_length, LONGEST_RUN)
    if run_length < SHORTEST_RUN:
        blocks = table[codes.int()].unflatten(-1, (-1, block_length))
        return blocks.mul_(scales[..., None]).flatten(-2).to(dtype)

    run_scales = scales[..., None].expand(*scales.shape, block_length // run_length).contiguous()
    state = bnb.QuantState(run_scales, code=table, blocksize=run_length, dtype=dtype)
    return bnb.dequantize_blockwise(codes.contiguous(), state)


def look_up_e4m3(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantize FP8's bytes, [..., values], with their fp32 `scales`, [..., blocks]."""
    return look_up(codes, _e4m3_table(codes.device), scales, dtype)


def look_up_e2m1(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantize 4-bit floats, [..., values / 2], with their fp32 `scales`, [..., blocks].

    Of a byte's two values, the one in its low four bits comes first.
    """
    # In 16 bits, a shift by four leaves the low nibble in the first byte and the high one in the
    # second. So one operation gives each value a byte, whose other nibble is zero.
    codes = torch.mul(packed, _sixteen(packed.device)).view(torch.uint8)
    return look_up(codes, _e2m1_table(packed.device), scales, dtype)


@cache
def _sixteen(device: torch.device) -> torch.Tensor:
    """Return [1] in int16. A product with a Python number would stay in 8 bits."""
    return torch.full((1,), NIBBLE_VALUES, dtype=torch.int16, device=device)


@cache
def _e4m3_table(device: torch.device) -> torch.Tensor:
    every_byte = torch.arange(256, dtype=torch.uint8)
    return every_byte.view(torch.float8_e4m3fn).float().to(device)


@cache
def _e2m1_table(device: torch.device) -> torch.Tensor:
    """Return [256]: the value of a byte that holds one E2M1 code, in either nibble."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])
    table = torch.zeros(256)
    table[:NIBBLE_VALUES] = values
    table[::NIBBLE_VALUES] = values
    return table.to(device)
