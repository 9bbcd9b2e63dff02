"""Gathers the blocks' weights, two units a block, within a window of fixed size.

DeepSpeed's own hooks take several times as long as a block's other Python, and its prefetch has no firm limit.
The shards, the gradients and the optimizer stay DeepSpeed's.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import nn

from safetune.compat.deepspeed import full_shape, is_resident
from safetune.compat.torch import pytree
from safetune.zero.units import Unit

MLP = re.compile("MLP|Mlp|Moe|MoE|FeedForward|FFN")


@dataclass
class Call:
    """A block's, in a pass that learns."""

    units: list[Unit]  # the rest of the block, then its largest child
    previous: "Call | None"
    mlp_calls: int = 0
    in_backward: bool = False

    def earlier_units(self) -> Iterator[Unit]:
        call = self.previous
        while call:
            yield from call.units
            call = call.previous


class BlockGathers:
    def __init__(self, first: Collection[nn.Module] = ()) -> None:
        """The `first` blocks run before the others, in the passes that run them at all."""
        self.first = first
        self.units: dict[nn.Module, list[Unit]] = {}
        self.window = 0.0  # bytes
        self.order: list[
            nn.Module
        ] = []  # as first called. Some blocks, such as a tower's, never are
        self.held: list[Unit] = []
        self.last: Call | None = None
        self.current: Call | None = None

    def take_over(
        self,
        blocks: Sequence[nn.Module],
        prefetch: float,
        row_tiles: bool,
        device: torch.device,
        stream: object,
    ) -> None:
        """With `row_tiles` an MLP's backward runs many times, so it stays until the whole block is done."""
        for block in blocks:
            largest = max(
                block.children(), key=lambda child: _size(_travelling(child)), default=block
            )
            late = _travelling(largest)
            early = [p for p in _travelling(block) if p not in set(late)]
            self.units[block] = [Unit(early, device, stream), Unit(late, device, stream)]
            # Only an MLP is sure to be called before its weights are read.
            is_mlp = largest is not block and bool(MLP.search(type(largest).__name__))
            # Row tiles hand trained weights to autograd, which notes their shapes, before the MLP is called.
            waits_later = is_mlp and not (row_tiles and any(p.requires_grad for p in late))
            block.register_forward_pre_hook(partial(self._enter, waits_later))
            block.register_forward_hook(self._leave, with_kwargs=True)
            if is_mlp:
                largest.register_forward_pre_hook(
                    partial(self._enter_mlp, self.units[block][1], not row_tiles)
                )
        early_bytes, late_bytes = (
            max(units[at].nbytes for units in self.units.values()) for at in (0, 1)
        )
        self.window = max(early.nbytes + late.nbytes for early, late in self.units.values())
        self.window += (
            (early_bytes or late_bytes) + (prefetch - 1) * late_bytes if prefetch >= 1 else 0
        )

    def release(self) -> None:
        self.last = self.current = None
        self._hold([], [])

    def _hold(self, needed: list[Unit], upcoming: Iterable[Unit]) -> None:
        """Have these gathered or on their way, and nothing else: all that is needed, and what else fits."""
        wanted, size = list(needed), sum(unit.nbytes for unit in needed)
        for unit in upcoming:
            if unit not in wanted:
                if (size := size + unit.nbytes) > self.window:
                    break
                wanted.append(unit)
        before, self.held = self.held, wanted
        for unit in before:
            if unit not in wanted:
                unit.release()
        for unit in wanted:
            if unit not in before:
                unit.start()

    def _after(self, block: nn.Module) -> Iterator[Unit]:
        return chain.from_iterable(
            map(self.units.__getitem__, self.order[self.order.index(block) + 1 :])
        )

    def _enter(self, mlp_waits_later: bool, block: nn.Module, args: tuple) -> None:
        if block not in self.order:
            self.order = sorted([*self.order, block], key=lambda each: each not in self.first)
        self._hold(units := self.units[block], self._after(block))
        for unit in units[:1] if mlp_waits_later else units:
            unit.wait()
        self.current = Call(units, self.last)
        if self.last is None and args and _has_a_backward(args[0]):
            args[0].register_hook(lambda grad: self.release())

    def _enter_mlp(self, unit: Unit, releases: bool, mlp: nn.Module, args: tuple) -> None:
        unit.wait()
        if releases and (call := self.current) and args and _has_a_backward(args[0]):
            call.mlp_calls += 1
            if call.mlp_calls == 1:  # whose backward comes last
                args[0].register_hook(lambda grad: self._hold(call.units[:1], call.earlier_units()))

    def _leave(self, block: nn.Module, args: tuple, kwargs: dict, output: object) -> None:
        call, self.current = self.current, None
        self._hold([], self._after(block))
        given = set(
            map(id, (*args, *kwargs.values()))
        )  # an input that is handed on has its gradient much later
        for leaf in [output] if isinstance(output, torch.Tensor) else pytree.tree_leaves(output):
            if call and _has_a_backward(leaf) and id(leaf) not in given:
                self.last = call
                leaf.register_hook(partial(self._enter_backward, call))

    def _enter_backward(self, call: Call, grad: torch.Tensor) -> None:
        if not call.in_backward:
            call.in_backward, self.last, self.current = True, None, call
            self._hold(call.units, call.earlier_units())
            for unit in call.units:
                unit.wait()


def _has_a_backward(value: object) -> bool:
    """A leaf has none: its hook may run before its neighbours' gradients are in."""
    return isinstance(value, torch.Tensor) and value.grad_fn is not None and torch.is_grad_enabled()


def _travelling(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if not is_resident(parameter)]


def _size(parameters: list[nn.Parameter]) -> int:
    return sum(full_shape(parameter).numel() * parameter.itemsize for parameter in parameters)
