"""Arithmetic on a low-rank product `left @ right`, which is never formed.

`left` is [outputs, stacked rank] and `right` is [stacked rank, inputs].
"""

import torch
import torch.nn.functional as F


def best_of_rank(
    left: torch.Tensor, right: torch.Tensor, rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return B [outputs, rank] and A [rank, inputs], whose product is closest to this one."""
    q_left, r_left = torch.linalg.qr(left)
    q_right, r_right = torch.linalg.qr(right.T)
    u, singular_values, vh = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)

    # A's rows keep about the length that they had, so that the next round learns at the same pace.
    row_length = right.norm(dim=1).mean().clamp_min(1e-12)
    b = q_left @ (u[:, :rank] * singular_values[:rank]) / row_length
    a = vh[:rank] @ q_right.T * row_length

    missing = rank - len(a)  # where the layer is narrower than the rank
    return F.pad(b, (0, missing)), F.pad(a, (0, 0, 0, missing))


def squared_distance(
    left: torch.Tensor, right: torch.Tensor, b: torch.Tensor, a: torch.Tensor
) -> float:
    """Return the squared Frobenius norm of `left @ right - b @ a`, from two small Gram matrices."""
    left = torch.cat([left, -b], dim=1).double()
    right = torch.cat([right, a]).double()
    squared = ((left.T @ left) * (right @ right.T)).sum()
    return max(float(squared), 0.0)  # rounding may make it negative
