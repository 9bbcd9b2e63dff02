"""LoRA and QLoRA on DeepSpeed ZeRO-3, in memory that is known before launch and stays flat."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safetune.errors import SafetuneError, UserError

if TYPE_CHECKING:  # so that editors know the verbs
    from safetune.api import (
        baseline,
        chat,
        combine,
        convert,
        evaluate,
        generate,
        gguf,
        merge,
        plan,
        prepare,
        preview,
        push,
        rehearse,
        report,
        serve,
        show,
        sweep,
        train,
        verify,
    )

__all__ = [
    "SafetuneError",
    "UserError",
    "baseline",
    "chat",
    "combine",
    "convert",
    "evaluate",
    "generate",
    "gguf",
    "merge",
    "plan",
    "prepare",
    "preview",
    "push",
    "rehearse",
    "report",
    "serve",
    "show",
    "sweep",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import the verbs when one is first used, so that `safetune --help` is quick."""
    if name == "eval":  # as the command is called
        name = "evaluate"
    if name not in __all__:
        raise AttributeError(f"module 'safetune' has no attribute {name!r}")
    return getattr(import_module("safetune.api"), name)
