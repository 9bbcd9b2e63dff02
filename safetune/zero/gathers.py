"""The gather engine, which makes sharded weights whole just while a pass needs them.

DeepSpeed keeps the shards, reduces the gradients and runs the optimizer. Its own hooks for
fetching weights are removed: they take several times as long as the rest of a block's Python, and
their prefetch has no firm limit.

    blocks.py       when a block's weights are gathered, with prefetch
    modules.py      when the other weights are gathered, on demand
    units.py        how a set of weights is gathered and released
    pieces.py       how a matrix that is too large to gather is read a few rows at a time
    sources.py      where a rank's shard of a weight comes from
    read_ahead.py   which shards on disk are needed next
    disk_reader.py  how those are read, through a fixed set of buffers
    streamed.py     how a stack of experts on disk reaches the device a few experts at a time
    collectives.py  how the shards are sent
    order.py        how ranks check that they have gathered alike
"""

from collections.abc import Collection, Iterator
from functools import partial

import torch
from deepspeed import DeepSpeedEngine
from torch import nn

from safetune.compat.deepspeed import is_resident, make_room_for_gradients
from safetune.execution.layout import ZeroLayout
from safetune.zero.blocks import BlockGathers
from safetune.zero.modules import ModuleGathers
from safetune.zero.order import GatherOrder
from safetune.zero.read_ahead import ReadAhead


class Gathers:
    """The gathers of one model. All ranks must call the same modules in the same order.

    Nothing is gathered inside a block's units or inside an indivisible module, so ranks may differ
    in their number of tiles or chunks there.
    """

    def __init__(
        self,
        layout: ZeroLayout,
        device: torch.device,
        stream: torch.Stream | None = None,
        tower_blocks: Collection[nn.Module] = (),
        read_ahead: ReadAhead | None = None,
    ) -> None:
        """Blocks are gathered on `stream`, if one is given, so that copies overlap compute."""
        self.order = GatherOrder()
        self.stream = stream
        self._block_gathers = BlockGathers(
            layout, device, stream, tower_blocks, self.order, read_ahead
        )
        self._module_gathers = ModuleGathers(
            device, self._block_gathers.stays_for_backward, self.order
        )
        self._blocks: set[nn.Module] = set()

    def attach_block(self, block: nn.Module, *, row_tiles: bool) -> None:
        """Gather a block's weights around each call of it, and around that call's backward pass.

        Call this once the weights have storage. It adds module hooks, which run outside whatever
        wraps `block.forward`, so a recompute gathers nothing. It does nothing to a block that has
        no sharded weights. `row_tiles` says that the block takes its rows or tokens in tiles.
        """
        self._blocks.add(block)
        self._block_gathers.attach(block, row_tiles)

    def attach_other_modules(
        self,
        root: nn.Module,
        indivisible: Collection[nn.Module] = (),
        skipped: Collection[nn.Parameter] = (),
    ) -> None:
        """Gather the sharded weights of `root` that lie outside the attached blocks.

        An `indivisible` module is gathered whole when it is called, with its children's weights.
        The `skipped` weights are left to modules that fetch them themselves.
        """
        modules = list(dict.fromkeys(self._outside_blocks(root)))
        weights: set[nn.Parameter] = set()
        for module in modules:
            own_weights = [
                parameter
                for parameter in module.parameters(recurse=False)
                if not is_resident(parameter) and parameter not in skipped
            ]
            if own_weights:
                self._module_gathers.gather_when_read(module, own_weights)
                weights.update(own_weights)

        inside_indivisible: set[nn.Module] = set()
        for module in modules:
            # The root lists no frozen parameters. Its call holds those that are read outside every
            # other module's call, as some families' `generate` does.
            has_weights = module is root or not weights.isdisjoint(module.parameters())
            if module in inside_indivisible or not has_weights:
                continue
            is_indivisible = module in indivisible
            if is_indivisible:
                inside_indivisible.update(module.modules())
            parameters = module.parameters(recurse=is_indivisible)
            self._module_gathers.attach(module, [p for p in parameters if p in weights])

    def prefetch_head(self, head: nn.Module, skipped: Collection[nn.Parameter] = ()) -> None:
        """Start to gather the head, but for the `skipped` weights, while the last block runs."""
        weights = [p for p in head.parameters() if not is_resident(p) and p not in skipped]
        if weights:
            self._block_gathers.attach_head(head, weights)

    def reduce_between_gathers(self, engine: DeepSpeedEngine) -> None:
        """Have the engine reduce gradients just before large gathers, and not behind them."""
        self._block_gathers.make_room_for_gradients = partial(make_room_for_gradients, engine)

    def release(self) -> None:
        """Release every gathered weight. Call this after each backward pass."""
        self._block_gathers.release()
        self._module_gathers.release()

    def _outside_blocks(self, module: nn.Module) -> Iterator[nn.Module]:
        """Yield the module and its descendants, parents first, without entering a block."""
        if module in self._blocks:
            return
        yield module
        for child in module.children():
            yield from self._outside_blocks(child)
