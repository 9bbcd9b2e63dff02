"""Fused kernels for norms, gated MLPs, rotary embeddings and the loss.

A module gets one only if it is seen to compute the kernel's formula, and a kernel of Liger's is
used only once it has matched plain torch on this device. `model/forwards.py` puts them on a model.
"""

from importlib.util import find_spec

import torch

from safetune.cluster.device import is_gpu
from safetune.errors import UserError


def liger_is_installed() -> bool:
    """Return whether Liger and Triton are there, without importing them."""
    return all(find_spec(name) for name in ("liger_kernel", "triton"))


def check_kernels(choice: str, device: torch.device) -> None:
    """Refuse `model.kernels: liger` where it cannot run.

    Call it only before training. Such a run can be planned, evaluated and merged anywhere.
    """
    if choice != "liger":
        return
    if not is_gpu(device):
        raise UserError("model.kernels: liger needs a GPU. Set it to auto.")
    if not liger_is_installed():
        raise UserError(
            "model.kernels: liger needs Liger. Install safetune with its extra, [kernels]."
        )
