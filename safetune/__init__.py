"""LoRA and QLoRA on DeepSpeed ZeRO-3, in memory that is known before launch and stays flat."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safetune.errors import SafetuneError, UserError

if TYPE_CHECKING:
    from safetune.api import *  # noqa: F403 (so that editors know the verbs)

__all__ = ["SafetuneError", "UserError"]
__all__ += ["baseline", "plan", "prepare", "rehearse", "train", "verify"]  # noqa: F405
__all__ += ["evaluate", "generate", "merge", "preview", "report", "show"]  # noqa: F405
__all__ += ["convert", "gguf", "sweep"]  # noqa: F405


def __getattr__(name: str) -> Any:
    """The verbs load when first used, so that `safetune --help` is quick. `eval` is `evaluate`."""
    if name not in (*__all__, "eval"):
        raise AttributeError(f"module 'safetune' has no attribute {name!r}")
    return getattr(import_module("safetune.api"), "evaluate" if name == "eval" else name)
