"""Gathers the weights outside the blocks: embeddings, the head, projectors and the like.

Each is gathered when its module is called, and again for that call's backward pass. Nothing is
prefetched here, because an embedding or a head can be larger than the blocks' whole window.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from safetune.compat.deepspeed import is_gathered
from safetune.compat.torch import pytree, view_base, watch_parameter_reads
from safetune.zero.order import GatherOrder
from safetune.zero.units import Unit, has_backward


@dataclass(eq=False)
class ModuleCall:
    """One forward call of a module, with the weights that it and its backward pass need."""

    units: list[Unit] = field(default_factory=list)
    backward_has_begun: bool = False


class ModuleGathers:
    """Holds a module's weights for as long as its forward or its backward pass runs."""

    def __init__(
        self, device: torch.device, keep_for_backward: Callable[[int], bool], order: GatherOrder
    ) -> None:
        """`keep_for_backward` says whether this many elements stay gathered after forward."""
        self._device = device
        self._keep_for_backward = keep_for_backward
        self._order = order
        self._weights: set[nn.Parameter] = set()
        self._running: list[ModuleCall] = []  # the innermost call is the last
        self._holding: list[ModuleCall] = []

    def attach(self, module: nn.Module, weights: Sequence[nn.Parameter]) -> None:
        """Gather `weights` around each call of `module`, with any that its code asks for."""
        module.register_forward_pre_hook(partial(self._before_forward, weights), with_kwargs=True)
        module.register_forward_hook(self._after_forward)

    def gather_when_read(self, module: nn.Module, weights: Collection[nn.Parameter]) -> None:
        """Gather these weights of `module` also when a pass reads them without calling it.

        Some families do, as in `self.position_embedding.weight[:length]`. The weight then belongs
        to the innermost running call.
        """
        self._weights.update(weights)
        watch_parameter_reads(module, self._on_read)

    def release(self) -> None:
        """Release all weights, and forget the current pass.

        A module whose inputs have no gradient, such as an embedding, is released only here.
        """
        self._running.clear()
        for call in list(self._holding):
            self._release(call)

    def _before_forward(
        self, weights: Sequence[nn.Parameter], module: nn.Module, args: tuple, kwargs: dict
    ) -> None:
        """Gather the weights for one call of a module, to be released after its backward pass."""
        call = ModuleCall()
        self._running.append(call)
        if weights:
            self._add_weights(call, weights)
        # Autograd runs later operations first, so the call's backward pass is over by the time
        # that any one of its inputs has its gradient.
        for value in (*args, *kwargs.values()):
            if has_backward(value):
                value.register_hook(lambda grad: self._release(call))
                break

    def _on_read(self, parameter: nn.Parameter) -> None:
        if self._running and parameter in self._weights and not is_gathered(parameter):
            self._add_weights(self._running[-1], [parameter])

    def _after_forward(self, module: nn.Module, args: tuple, output: object) -> None:
        """Release a call's weights unless they are kept. Its backward will gather them again."""
        call = self._running.pop()
        if not call.units:
            return
        outputs = [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]

        # A weight that the module returns as it is must stay for the caller.
        returned_weights = [tensor for tensor in outputs if tensor in self._weights]
        if returned_weights and self._running:
            self._add_weights(self._running[-1], returned_weights)

        # Changing a view in place takes its node out of the graph, but not its base's node.
        candidates = {*outputs, *(view_base(tensor) for tensor in outputs)}
        nodes = [tensor.grad_fn for tensor in candidates if has_backward(tensor)]
        for node in nodes:
            # A node's hook runs after its tensor's hooks, which release the module that read it.
            node.register_prehook(partial(self._before_backward, call))

        numel = sum(unit.numel for unit in call.units)
        if not nodes or not self._keep_for_backward(numel):
            self._release(call)

    def _before_backward(self, call: ModuleCall, grads: tuple) -> None:
        if not call.backward_has_begun:
            call.backward_has_begun = True
            self._gather(call)

    def _add_weights(self, call: ModuleCall, weights: Sequence[nn.Parameter]) -> None:
        call.units.append(Unit(weights, self._device, stream=None, order=self._order))
        self._gather(call)

    def _gather(self, call: ModuleCall) -> None:
        if call not in self._holding:
            self._holding.append(call)
        for unit in call.units:
            unit.start()
            unit.wait()

    def _release(self, call: ModuleCall) -> None:
        if call in self._holding:
            self._holding.remove(call)
            for unit in call.units:
                unit.release()
