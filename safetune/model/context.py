"""The forward context: what the modules of one forward pass share, besides their arguments.

transformers' models call their blocks, experts and head with arguments that we cannot add to. So
`Policy` makes one immutable `ForwardContext` for each pass, and those modules read it with
`current_context()`.

Backward runs after the pass has ended, and on a GPU in another thread. Whatever will recompute a
module therefore stores `current_context().for_recompute()` in its forward, and activates that in
its backward. A recompute then sees its own pass, whichever passes have run since.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from safetune.model.attention.kept import KeptAttention
from safetune.model.attention.metadata import AttentionMetadata

# Runs in the head's place. It is given the head's own forward, and the hidden states.
HeadOverride = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


@dataclass
class Handoffs:
    """Values that one module leaves for a sibling, which takes them in the same call of a block."""

    router_logits: Tensor | None = None  # from a router, for the experts that follow it
    lora_products: dict[object, Any] = field(default_factory=dict)  # see `lora.SharedInput`


@dataclass(frozen=True, eq=False)
class ForwardContext:
    """One forward pass of one micro-batch. With the defaults, the model computes what it would."""

    # Where the rows begin. It stands in for the attention mask.
    attention: AttentionMetadata | None = None
    # Takes the loss where the model would compute its logits.
    head: HeadOverride | None = None
    # In a model with routed experts, [sequences, tokens] that is False at padding.
    real_tokens: Tensor | None = None
    # Whether the routes of this pass are added to the step's expert load.
    counts_routes: bool = False
    # What this pass's backward multiplies the gradient of the experts' balancing loss by.
    balancing_scale: float = 0.0
    # In a recompute, the layers whose output backward does not read. They skip their product.
    skipped: frozenset[object] = frozenset()
    # Inside a block that keeps its attention's results for its recompute, where they are.
    kept_attention: KeptAttention | None = None
    # Whether a block with no checkpoint is running, which saves no output that is cheap to make.
    in_plain_block: bool = False
    # A context that is derived from this one, for a tile or a recompute, starts with none.
    handoffs: Handoffs = field(default_factory=Handoffs, init=False)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the current context inside."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def for_recompute(self) -> "ForwardContext":
        """Return the context to keep for backward, in which no route is counted a second time.

        It leaves out `head`, which holds the loss: the loss's graph would then keep itself alive.
        """
        return replace(
            self, head=None, counts_routes=False, skipped=frozenset(), in_plain_block=False
        )


NO_PASS = ForwardContext()  # the current context when a program calls the model itself
_current = ContextVar("forward_context", default=NO_PASS)


def current_context() -> ForwardContext:
    """Return the context of the pass, tile or recompute that is running."""
    return _current.get()
