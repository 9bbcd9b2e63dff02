"""Gathers the weights of the transformer blocks ahead of need, within a window of fixed size.

A block is gathered in two units: its largest child, usually the MLP, and the rest. The forward
pass prefetches the blocks that follow, and the backward pass the blocks that came before.

A gather starts as soon as the window has room, and compute waits for it as late as it can. With
`zero.prefetch: 1`, the gathers of checkpointed blocks run under this compute:

    forward    compute │ attention 1 │ MLP 1       │ attention 2 │ MLP 2       │
               gather  │ MLP 1       │ attention 2 │ MLP 2       │ attention 3 │

    backward   compute │ attention 2 again │ MLP 2 again, and back │ attention 2 back │
               gather  │ … MLP 2           │ attention 1           │ MLP 1 …          │

From `zero.prefetch: 2` on, a whole block is gathered while its neighbour computes.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from safetune.compat.deepspeed import full_nbytes, is_resident
from safetune.compat.torch import pytree
from safetune.execution.layout import ZeroLayout
from safetune.zero.order import GatherOrder
from safetune.zero.read_ahead import ReadAhead
from safetune.zero.units import Unit, has_backward, trained_numel

MLP_CLASS_NAME = re.compile("MLP|Mlp|Moe|MoE|FeedForward|FFN")


@dataclass(frozen=True)
class BlockUnits:
    """The sharded weights of a block. `mlp` is its largest child, whatever that is."""

    attention: Unit
    mlp: Unit

    def __iter__(self) -> Iterator[Unit]:
        return iter((self.attention, self.mlp))

    @property
    def numel(self) -> int:
        return self.attention.numel + self.mlp.numel


@dataclass
class GatheredCall:
    """One forward call of a block, remembered for its backward pass."""

    block: nn.Module
    units: BlockUnits
    previous: "GatheredCall | None"
    defers_mlp_wait: bool  # whether the MLP's weights are waited for only when it is called
    recomputes_mlp: bool = False  # whether the backward pass calls the MLP again
    mlp_was_called: bool = False
    backward_has_begun: bool = False

    def earlier_units(self) -> Iterator[Unit]:
        """Yield the units that the backward pass needs after this call's, in that order."""
        call = self.previous
        while call is not None:
            yield from call.units
            call = call.previous


class BlockGathers:
    """Keeps the current block's weights gathered, and the next ones on their way."""

    def __init__(
        self,
        layout: ZeroLayout,
        device: torch.device,
        stream: torch.Stream | None,
        tower_blocks: Collection[nn.Module],
        order: GatherOrder,
        read_ahead: ReadAhead | None,
    ) -> None:
        """`tower_blocks` run before the other blocks, in the passes that run them at all."""
        self._layout = layout
        self._device = device
        self._stream = stream
        self._tower_blocks = tower_blocks
        self._order = order
        self._read_ahead = read_ahead
        self._units: dict[nn.Module, BlockUnits] = {}
        self._window_bytes = 0.0
        # In the order of their first calls. Some blocks, such as a tower's, are never called.
        self._called_blocks: list[nn.Module] = []
        self._held: list[Unit] = []  # gathered, or on their way
        self._kept_for_backward: list[Unit] = []
        self._last_call: GatheredCall | None = None  # the latest that has a backward pass
        self._current_call: GatheredCall | None = None
        self._head: Unit | None = None
        # For each MLP's unit, how many values of gradients arrive while it is on its way.
        self._gradients_during: dict[Unit, int] = {}
        # Is given that number before such a gather starts. A reduction uses the same link, so one
        # that began later would make compute wait for the gather too.
        self.make_room_for_gradients: Callable[[int], None] | None = None

    def attach(self, block: nn.Module, row_tiles: bool) -> None:
        """Register the hooks that gather and release this block's sharded weights."""
        weights = _sharded_weights(block)
        if not weights:
            return
        largest_child = max(block.children(), key=_sharded_bytes, default=block)
        mlp_weights = _sharded_weights(largest_child)
        in_mlp = set(mlp_weights)
        other_weights = [weight for weight in weights if weight not in in_mlp]
        units = BlockUnits(
            attention=Unit(other_weights, self._device, self._stream, self._order),
            mlp=Unit(mlp_weights, self._device, self._stream, self._order),
        )
        self._units[block] = units
        self._window_bytes = _window_bytes(self._units.values(), self._layout.prefetch)
        self._gradients_during[units.mlp] = trained_numel(block)
        if not self._layout.holds_two_blocks:  # it then overlaps only attention's backward
            self._gradients_during[units.mlp] -= trained_numel(largest_child)

        # Only an MLP is sure to be called before its weights are read.
        class_name = type(largest_child).__name__
        is_mlp = largest_child is not block and MLP_CLASS_NAME.search(class_name) is not None
        # Row tiles hand trained weights to autograd, which notes their shapes, before the MLP is
        # called.
        read_early = row_tiles and any(weight.requires_grad for weight in mlp_weights)
        defer_mlp_wait = is_mlp and not read_early
        block.register_forward_pre_hook(partial(self._before_block, defer_mlp_wait))
        block.register_forward_hook(self._after_block, with_kwargs=True)
        if is_mlp:
            largest_child.register_forward_pre_hook(partial(self._before_mlp, units, row_tiles))

    def attach_head(self, head: nn.Module, weights: list[nn.Parameter]) -> None:
        """Prefetch these weights during the last block, if they fit. The head gathers them too."""
        self._head = Unit(weights, self._device, self._stream, self._order)
        head.register_forward_hook(lambda *_: self._hold(needed=[], upcoming=[]))

    def release(self) -> None:
        """Release all weights of the blocks, and forget the current pass."""
        self._last_call = None
        self._current_call = None
        self._kept_for_backward = []
        self._hold(needed=[], upcoming=[])

    def stays_for_backward(self, numel: int) -> bool:
        """Whether `numel` elements that the forward pass has just used should stay for backward."""
        if not self._layout.reuse_distance and not self._layout.holds_two_blocks:
            return False
        blocks = self._towers_first(self._units)
        if self._last_call is not None:
            blocks = blocks[blocks.index(self._last_call.block) + 1 :]
        if not blocks and self._layout.holds_two_blocks:
            return True  # backward begins with them, so no compute would hide their gather
        # Until then, each block that has not run yet is used twice: in forward and in backward.
        distance = numel + 2 * sum(self._units[block].numel for block in blocks)
        return distance <= self._layout.reuse_distance

    def _before_block(self, defer_mlp_wait: bool, block: nn.Module, args: tuple) -> None:
        """Gather a block's weights before its forward, and prefetch those that follow.

        With `defer_mlp_wait`, only the attention's weights are waited for here.
        """
        if block not in self._called_blocks:
            self._called_blocks = self._towers_first([*self._called_blocks, block])
        units = self._units[block]
        self._hold(needed=units, upcoming=self._units_ahead_of(block))
        if self._read_ahead:
            self._read_ahead.in_forward([*units, *self._units_after(block)], self._called_units())
        units.attention.wait()
        if not defer_mlp_wait:
            units.mlp.wait()
        self._current_call = GatheredCall(block, units, self._last_call, defer_mlp_wait)

        is_last_in_backward = self._last_call is None
        if is_last_in_backward and args and has_backward(args[0]):
            args[0].register_hook(lambda grad: self.release())

    def _before_mlp(self, units: BlockUnits, row_tiles: bool, mlp: nn.Module, args: tuple) -> None:
        call = self._current_call
        if call is not None and call.units is not units:
            return  # blocks share this MLP, and another of them is calling it
        units.mlp.wait()
        if call is not None and not torch.is_grad_enabled():
            call.recomputes_mlp = True  # if the block has a backward pass at all
        if row_tiles:
            return  # the MLP's backward runs many times, so it stays until the block is done
        if call is None or call.mlp_was_called or not args or not has_backward(args[0]):
            return
        # The backward pass of the first call comes last. The MLP's weights can go after it.
        call.mlp_was_called = True
        args[0].register_hook(partial(self._after_mlp_backward, call))

    def _after_block(self, block: nn.Module, args: tuple, kwargs: dict, output: object) -> None:
        call = self._current_call
        self._current_call = None
        outputs = _outputs_with_backward(output, inputs=[*args, *kwargs.values()])
        if call is not None and outputs:
            self._last_call = call
            for tensor in outputs:
                tensor.register_hook(partial(self._before_block_backward, call))
            if self.stays_for_backward(call.units.numel):
                self._kept_for_backward.extend(call.units)
        self._hold(needed=[], upcoming=self._units_ahead_of(block))

    def _before_block_backward(self, call: GatheredCall, grad: torch.Tensor) -> None:
        if call.backward_has_begun:
            return
        call.backward_has_begun = True
        self._last_call = None
        self._current_call = call
        for unit in call.units:
            if unit in self._kept_for_backward:
                self._kept_for_backward.remove(unit)
        self._hold(needed=call.units, upcoming=call.earlier_units())
        if self._read_ahead:
            self._read_ahead.in_backward([*call.units, *call.earlier_units()], self._called_units())
        call.units.attention.wait()
        if not (call.recomputes_mlp and call.defers_mlp_wait):
            call.units.mlp.wait()

    def _after_mlp_backward(self, call: GatheredCall, grad: torch.Tensor) -> None:
        self._hold(needed=[call.units.attention], upcoming=call.earlier_units())

    def _hold(self, needed: Iterable[Unit], upcoming: Iterable[Unit]) -> None:
        """Hold the `needed` units and as many `upcoming` ones as fit, and release all others."""
        previous = self._held
        self._held = self._units_to_hold(list(needed), upcoming)
        for unit in previous:
            if unit not in self._held:
                unit.release()
        new_units = [unit for unit in self._held if unit not in previous]
        gradients = max((self._gradients_during.get(unit, 0) for unit in new_units), default=0)
        if gradients and self.make_room_for_gradients:
            self.make_room_for_gradients(gradients)
        for unit in self._held:
            unit.start()

    def _units_to_hold(self, needed: list[Unit], upcoming: Iterable[Unit]) -> list[Unit]:
        """Return the needed units, those kept for backward, and the upcoming ones that fit."""
        max_live_numel = self._layout.max_live_parameters
        bucket_numel = self._layout.prefetch_bucket_size
        units = list(dict.fromkeys([*needed, *self._kept_for_backward]))
        bytes_in_window = sum(unit.nbytes for unit in needed)
        live_numel = sum(unit.numel for unit in units)
        started_numel = 0
        for unit in upcoming:
            if unit in units:
                continue
            bytes_in_window += unit.nbytes
            live_numel += unit.numel
            if max_live_numel is None:
                fits = bytes_in_window <= self._window_bytes
            else:
                fits = live_numel <= max_live_numel
            if not fits:
                break
            if unit not in self._held:
                if bucket_numel is not None and started_numel >= bucket_numel:
                    break
                started_numel += unit.numel
            units.append(unit)
        return units

    def _units_ahead_of(self, block: nn.Module) -> Iterator[Unit]:
        """Yield the units that the forward pass needs after this block's, in that order."""
        yield from self._units_after(block)
        # In the first pass, more blocks follow than have been called so far.
        last_block = self._towers_first(self._units)[-1]
        if self._head is not None and self._called_blocks[-1] is last_block:
            yield self._head

    def _units_after(self, block: nn.Module) -> Iterator[Unit]:
        position = self._called_blocks.index(block)
        for later_block in self._called_blocks[position + 1 :]:
            yield from self._units[later_block]

    def _called_units(self) -> list[BlockUnits]:
        return [self._units[block] for block in self._called_blocks]

    def _towers_first(self, blocks: Iterable[nn.Module]) -> list[nn.Module]:
        return sorted(blocks, key=lambda block: block not in self._tower_blocks)


def _window_bytes(blocks: Collection[BlockUnits], prefetch: float) -> float:
    """Return room for the largest block, and for what `zero.prefetch` gathers beside it."""
    block_bytes = max(units.attention.nbytes + units.mlp.nbytes for units in blocks)
    if prefetch < 1:
        return block_bytes
    attention_bytes = max(units.attention.nbytes for units in blocks)
    mlp_bytes = max(units.mlp.nbytes for units in blocks)
    first_unit_bytes = attention_bytes or mlp_bytes
    return block_bytes + first_unit_bytes + (prefetch - 1) * mlp_bytes


def _outputs_with_backward(output: object, inputs: list[object]) -> list[torch.Tensor]:
    """An input that the block hands on does not count, since its gradient comes much later."""
    leaves = [output] if isinstance(output, torch.Tensor) else pytree.tree_leaves(output)
    input_ids = {id(value) for value in inputs}
    return [leaf for leaf in leaves if has_backward(leaf) and id(leaf) not in input_ids]


def _sharded_weights(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if not is_resident(parameter)]


def _sharded_bytes(module: nn.Module) -> int:
    return sum(full_nbytes(weight) for weight in _sharded_weights(module))
