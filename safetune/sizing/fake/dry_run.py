"""Runs torch programs with their allocations and without their arithmetic."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from safetune.cluster.gpus import Rates, Target
from safetune.cluster.rehearsal import Rehearsal
from safetune.compat.torch import DispatchMode, Operator
from safetune.sizing.fake import flash, shapes
from safetune.sizing.fake.memory import StorageGauge, Use, mapped_zeros, untouched_zeros
from safetune.sizing.fake.network import ALL_GATHER, FakeNetwork, group_size_of
from safetune.sizing.fake.timeline import Timeline

OPERATIONS_PER_FLASH_CALL = 2
# These fill a new tensor and then copy into it, which takes two launches.
FILL_AND_COPY = frozenset({"constant_pad_nd", "select_backward", "slice_backward"})
# These move no values.
ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "set_", "resize_"})
# These do not read their first argument.
OVERWRITES = frozenset({"copy_", "fill_", "zero_", "new_zeros", "zeros_like", "ones_like"})
# These read only as much of their first argument as they return.
LOOKUPS = frozenset({"embedding", "gather", "index", "index_select"})


class DryRun(DispatchMode):
    """Catches every operator and collective, as a device would, and counts them.

    Matrix products, attention, quantization and whatever else is large return zeros of the right
    shape. Small operators run for real.

    With a `gauge` the run is for a plan: the gauge is shown every tensor, large tensors take only
    address space, and loops are shortened. Without one, torch's own allocator is used and measured.
    The work is priced at `rates`, or else at those that the target has in 16 bits.
    """

    def __init__(
        self, target: Target, gauge: StorageGauge | None = None, rates: Rates | None = None
    ) -> None:
        super().__init__()
        self.gauge = gauge
        self.timeline = Timeline(rates or target.rates("bf16"))
        self.counts = self.timeline.work.counts
        self.rehearsal = Rehearsal(
            target,
            shortens_loops=gauge is not None,
            on_gather=self._expect_weights,
            on_overlap=self.timeline.overlapping,
            on_kernel=self._count_compiled,
            on_disk=self.timeline.use_disk,
        )
        self._network = FakeNetwork(target, self.timeline)
        self._zero_bytes = untouched_zeros if gauge is None else mapped_zeros
        self._meta_outputs: dict[Hashable, Any] = {}  # None for a call that runs for real
        self._made_from_indices = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._gather_buffers = weakref.WeakValueDictionary[int, torch.UntypedStorage]()

    def dispatch(self, op: Operator, args: tuple, kwargs: dict) -> object:
        """Run one operator, or skip it, and return its outputs."""
        if op.kind == "view":
            return op.call(*args, **kwargs)
        if op.kind == "collective":
            if op.name == ALL_GATHER:  # DeepSpeed's, which does not report its gathers
                self._count_gathered([args[0]], group_size_of(args))
            return self._network.run(op, args, kwargs)
        if op.name == "copy_" and id(args[0].untyped_storage()) in self._gather_buffers:
            return args[0]  # a rank's own shard is a part of the gather, which is counted already
        if op.name == flash.FLASH_FORWARD:
            return self._flash_forward(flash.FlashCall.of_forward(args, kwargs))
        if op.name == flash.FLASH_BACKWARD:
            return self._flash_backward(flash.FlashCall.of_backward(args, kwargs))

        if op.kind == "write":
            result = _write_if_small(op, args, kwargs)
        else:
            result = self._compute(op, args, kwargs)
        self._count(op, args, result)
        self._show_gauge(result)
        if op.name == "convolution" and args[0].dim() > 3:
            # Its kernels first copy their input, weight and output into another layout.
            copied = shapes.tensors_in((args[:2], result))
            self._show_gauge(self._zero_bytes(sum(tensor.nbytes for tensor in copied)))
        return result

    def _count(self, op: Operator, args: tuple, result: object) -> None:
        """Count an operator's launch, and the kernel or the copy that it starts."""
        repeats = self.rehearsal.repeats
        self.timeline.launch(repeats)
        if op.name in FILL_AND_COPY:
            self.timeline.launch(repeats)
        if op.name in ALLOCATIONS:
            return
        if op.name == "copy_" and self.timeline.is_overlapping:
            self.timeline.copy_with_host(repeats * args[0].nbytes)
            return
        bytes_moved = _bytes_in(_moved_by(op.name, args, result))
        is_attention = op.name in (shapes.CPU_ATTENTION, shapes.CPU_ATTENTION_BACKWARD)
        self.timeline.run_kernel(_flops(op.name, args), bytes_moved, is_attention, repeats)

    def _count_flash(self, flops: int, moved: tuple) -> None:
        repeats = self.rehearsal.repeats
        self.timeline.launch(repeats * OPERATIONS_PER_FLASH_CALL)
        self.timeline.run_kernel(flops, _bytes_in(moved), is_attention=True, repeats=repeats)

    def _count_compiled(self, moved: tuple) -> None:
        repeats = self.rehearsal.repeats
        self.timeline.launch(repeats)
        self.timeline.run_kernel(0, _bytes_in(moved), is_attention=False, repeats=repeats)

    def _show_gauge(self, result: object) -> None:
        if self.gauge is None:
            return
        outputs = result if isinstance(result, tuple | list) else (result,)
        for output in outputs:
            if isinstance(output, torch.Tensor) and not output.is_meta:
                self.gauge.add(output)

    def _expect_weights(self, buffers: Sequence[torch.Tensor], group_size: int) -> None:
        self._count_gathered(buffers, group_size)
        for buffer in buffers:
            storage = buffer.untyped_storage()
            self._gather_buffers[id(storage)] = storage

    def _count_gathered(self, buffers: Sequence[torch.Tensor], group_size: int) -> None:
        for buffer in buffers:
            if self.timeline.shards_on_host:
                self.timeline.copy_with_host(self.rehearsal.repeats * buffer.nbytes // group_size)
            # Nothing will arrive, and a small buffer is uninitialised. A large one is zeros.
            if buffer.numel() <= shapes.MOST_REAL_VALUES:
                buffer.detach().zero_()
            if self.gauge is not None:
                self.gauge.add(buffer, Use.GATHERED_WEIGHTS)

    def _compute(self, op: Operator, args: tuple, kwargs: dict) -> object:
        """Return the outputs of an operator that changes none of its inputs."""
        if self._works_on_indices(op, args):
            result = op.call(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                self._made_from_indices[id(result)] = result
            return result

        key = (op.call, shapes.signature(args), shapes.signature(tuple(kwargs.items())))
        try:
            meta = self._meta_outputs[key]
        except KeyError:
            meta = shapes.meta_outputs_if_skipped(op, args, kwargs)
            self._meta_outputs[key] = meta
        if meta is None:
            return op.call(*args, **kwargs)
        if isinstance(meta, torch.Tensor):
            return self._zeros_like(meta)
        return type(meta)(map(self._zeros_like, meta))

    def _works_on_indices(self, op: Operator, args: tuple) -> bool:
        """Gemma 4 finds the shapes of its image features by arithmetic on indices, as floats."""
        if op.name == "_to_copy":
            source = args[0]
            is_real = not source.is_meta and source.numel() <= shapes.MOST_REAL_IDS
            return source.dtype == torch.int64 and is_real
        if op.name in ("div", "eq"):
            return id(args[0]) in self._made_from_indices and not torch.is_tensor(args[1])
        return False

    def _zeros_like(self, meta: Any) -> Any:
        if not isinstance(meta, torch.Tensor):
            return meta
        storage = self._zero_bytes(meta.untyped_storage().nbytes()).untyped_storage()
        return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())

    def _new_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = self._zeros_like(torch.empty(shape, dtype=dtype, device="meta"))
        self._show_gauge(tensor)
        return tensor

    def _flash_forward(self, call: flash.FlashCall) -> tuple[torch.Tensor, ...]:
        """Return the output, its log-sum-exp, and three results that only dropout would fill."""
        tokens, heads, _ = call.query.shape
        output = self._new_zeros(call.query.shape, call.query.dtype)
        lse = self._new_zeros((heads, tokens), torch.float32)
        moved = (call.query, call.key, call.value, output, lse)
        self._count_flash(call.flops(flash.PRODUCTS_IN_FORWARD), moved)
        return output, lse, torch.empty(0), torch.empty(0), torch.empty(0)

    def _flash_backward(self, call: flash.FlashCall) -> tuple[torch.Tensor, ...]:
        """Return the gradients of the query, key and value, made while the scratch is held."""
        scratch = self._new_zeros((call.backward_scratch_bytes(),), torch.uint8)
        inputs = (call.query, call.key, call.value)
        gradients = tuple(self._new_zeros(tensor.shape, tensor.dtype) for tensor in inputs)
        # It also reads the output and its gradient, which are as large as the query.
        moved = (inputs, call.query, call.query, gradients)
        self._count_flash(call.flops(flash.PRODUCTS_IN_BACKWARD), moved)
        del scratch
        return gradients


def _flops(name: str, args: tuple) -> int:
    """Return the flops of a matrix product or of attention. Other operators count for none."""
    if name in shapes.MATRIX_PRODUCTS:
        left, right = args[:2]
        return 2 * left.numel() * right.shape[-1]
    if name in shapes.PRODUCTS_WITH_BIAS:
        left, right = args[1:3]
        return 2 * left.numel() * right.shape[-1]
    # Attention is causal, which halves the 2 flops that a product takes for each pair of values.
    if name == shapes.CPU_ATTENTION:
        query, key = args[:2]
        return flash.PRODUCTS_IN_FORWARD * query.numel() * key.shape[-2]
    if name == shapes.CPU_ATTENTION_BACKWARD:
        query, key = args[1:3]
        return flash.PRODUCTS_IN_BACKWARD * query.numel() * key.shape[-2]
    return 0


def _moved_by(name: str, args: tuple, result: object) -> tuple:
    """Return what an operator reads and writes. A tensor that it does both to is there twice."""
    if name in OVERWRITES:
        return args[1:], result
    if name in LOOKUPS:
        return args[1:], result, result
    return args, result


def _bytes_in(value: object) -> int:
    """Return the bytes of the tensors in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return sum(map(_bytes_in, value))
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return 0
    return min(value.nbytes, value.untyped_storage().nbytes())  # it may be expanded


def _write_if_small(op: Operator, args: tuple, kwargs: dict) -> object:
    """Run an in-place operator, but leave a large tensor as it is, and so its pages untouched."""
    if op.name in shapes.ALWAYS_SKIPPED and "out" not in kwargs:
        return args[0]  # a product's factors can be large where its result is not
    if op.name.startswith("optimizer_update"):  # bitsandbytes', which return nothing
        return None
    target = kwargs.get("out")
    if target is None and args:
        target = args[0]
    first = target
    if isinstance(target, list) and target:
        first = target[0]
    if isinstance(first, torch.Tensor) and first.numel():
        elements = first.untyped_storage().nbytes() // first.itemsize
        if elements and shapes.is_large(first, elements):
            return target if op.returns else None
    return op.call(*args, **kwargs)
