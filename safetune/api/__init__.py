"""The verbs of the `safetune` package. docs/api.md is their reference.

A mistake in the input raises `UserError`, and any other failure `SafetuneError`. Nothing here
imports torch until it has to, since that takes seconds.
"""

from safetune.api.planning import baseline, convert, plan, preview, rehearse, show, verify
from safetune.api.results import evaluate, generate, gguf, merge, report
from safetune.api.sharing import combine, push
from safetune.api.talking import chat, serve
from safetune.api.training import prepare, sweep, train

__all__ = [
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
