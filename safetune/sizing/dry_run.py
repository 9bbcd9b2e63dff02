"""Runs torch programs with their allocations and without their arithmetic."""

import ctypes
import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from safetune.compat.torch import DispatchMode, Operator, pytree

MOST_REAL = (
    2**15
)  # elements. Smaller tensors hold real values, which the code around the model needs.
MOST_REAL_INDICES = 2**24  # more are a square mask, or the bytes of a packed weight
MOST_REAL_IDS = 2**26  # of int64, which is neither
PRODUCTS = "mm addmm bmm baddbmm convolution convolution_backward _linalg_svd linalg_qr _grouped_mm".split()  # noqa: SIM905
PRODUCTS += [f"_scaled_dot_product_flash_attention_for_cpu{part}" for part in ("", "_backward")]
_LIBC = ctypes.CDLL(None)


def untouched_zeros(size: int) -> torch.Tensor:
    """Bytes from torch's own allocator, so that any meter counts them, which take no RAM until written."""
    data = torch.empty(size, dtype=torch.uint8)
    head = min(-data.data_ptr() % mmap.PAGESIZE, size)
    pages = (size - head) // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(
        ctypes.c_void_p(data.data_ptr() + head), ctypes.c_size_t(pages), mmap.MADV_DONTNEED
    )
    ctypes.memset(data.data_ptr(), 0, head)
    ctypes.memset(data.data_ptr() + head + pages, 0, size - head - pages)
    return data


def mapped_zeros(size: int) -> torch.Tensor:
    """Address space only, for a plan, which may ask about a job far larger than this machine."""
    if size < 2**16:
        return torch.zeros(size, dtype=torch.uint8)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.frombuffer(
        mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve), dtype=torch.uint8
    )


class StorageGauge:
    """A gauge that counts each storage that an operator returns, and knows what each peak consists of."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forget all that is counted."""
        self.label = "other"
        self.entries: dict[int, list] = {}
        self.by_label: Counter[str] = Counter()
        self.live = self.peak = 0
        self.at_peak: dict[str, int] = {}
        self.peaks: dict[str, tuple[int, dict[str, int]]] = {}

    def add(self, tensor: torch.Tensor, label: str | None = None) -> None:
        storage = tensor.untyped_storage()
        if (entry := self.entries.get(id(storage))) is None:
            key, size = id(storage), storage.nbytes()
            entry = self.entries[key] = [
                self.label,
                size,
                weakref.ref(storage, lambda _: self._remove(key)),
            ]
            self.by_label[self.label] += size
            self.live += size
        if label:
            self.by_label.update({entry[0]: -entry[1]})
            self.by_label[label] += entry[1]
            entry[0] = label
        if self.live >= self.peak:
            self.peak, self.at_peak = self.live, dict(self.by_label)

    def _remove(self, key: int) -> None:
        label, size, _ = self.entries.pop(key)
        self.by_label[label] -= size
        self.live -= size

    def read(self, phase: str) -> tuple[int, int]:
        peak = self.peak
        if peak >= self.peaks.get(phase, (0, {}))[0]:
            self.peaks[phase] = peak, self.at_peak
        self.peak, self.at_peak = self.live, dict(self.by_label)
        return peak, self.live

    def close(self) -> None:
        pass


class DryRun(DispatchMode):
    """Matrix products, attention, quantization and whatever else is large return zeros of the right shape."""

    def __init__(
        self, zeros: Callable[[int], torch.Tensor], gauge: StorageGauge | None = None
    ) -> None:
        super().__init__()
        self.zeros, self.gauge = zeros, gauge
        self.of_indices = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.layouts: dict[Hashable, Any] = {}
        self.collective: Callable[[str, list[torch.Tensor]], None] = lambda name, tensors: None
        self.counts: Counter[str] = Counter()  # operations without views, and the flops of products
        self.rehearsal: Any = None

    def dispatch(self, op: Operator, args: tuple, kwargs: dict) -> object:
        if op.kind == "collective":
            self.collective(
                op.name, [leaf for leaf in pytree.tree_leaves(args) if torch.is_tensor(leaf)]
            )
        if op.kind in ("view", "collective"):
            return op.call(*args, **kwargs)
        result = _write(op, args, kwargs) if op.kind == "write" else self._compute(op, args, kwargs)
        self.counts["operations"] += self.rehearsal.repeats
        if op.name in PRODUCTS:
            self.counts["flops"] += self.rehearsal.repeats * _flops(op.name, args)
        if self.gauge:
            for output in result if isinstance(result, tuple | list) else (result,):
                if isinstance(output, torch.Tensor) and not output.is_meta:
                    self.gauge.add(output)
        if (
            op.name == "convolution" and args[0].dim() > 3
        ):  # its kernels first copy their tensors into another layout
            scratch = self.zeros(
                sum(each.nbytes for each in pytree.tree_leaves((args[:2], result)))
            )
            if self.gauge:
                self.gauge.add(scratch)
        return result

    def _compute(self, op: Operator, args: tuple, kwargs: dict) -> object:
        if self._is_of_indices(op, args):
            result = op.call(*args, **kwargs)
            self.of_indices.update({id(result): result} if torch.is_tensor(result) else {})
            return result
        key = op.call, _signature(args), _signature(tuple(kwargs.items())) if kwargs else None
        if (layout := self.layouts.get(key, self)) is self:
            layout = self.layouts[key] = _layout_if_skipped(op, args, kwargs)
        if layout is None:
            return op.call(*args, **kwargs)
        return (
            self._like(layout)
            if isinstance(layout, torch.Tensor)
            else type(layout)(map(self._like, layout))
        )

    def _is_of_indices(self, op: Operator, args: tuple) -> bool:
        """Gemma 4 finds the shapes of its image features by arithmetic on indices, as floats."""
        if op.name == "_to_copy":
            return (
                args[0].dtype == torch.int64
                and not args[0].is_meta
                and args[0].numel() <= MOST_REAL_IDS
            )
        return (
            op.name in ("div", "eq")
            and id(args[0]) in self.of_indices
            and not torch.is_tensor(args[1])
        )

    def _like(self, meta: object) -> object:
        if not isinstance(meta, torch.Tensor):
            return meta
        storage = self.zeros(meta.untyped_storage().nbytes()).untyped_storage()
        return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())


def _flops(name: str, args: tuple) -> int:
    if "mm" in name:
        left, right = args[1:3] if "add" in name else args[:2]
        return 2 * left.numel() * right.shape[-1]
    if "attention" in name:  # causal, so half of two products, and in backward of five
        backward = name.endswith("backward")
        query, key = args[backward : backward + 2]
        return (5 if backward else 2) * query.numel() * key.shape[-2]
    return 0


def _write(op: Operator, args: tuple, kwargs: dict) -> object:
    """Leave large tensors as they are, and so their pages untouched."""
    target = kwargs.get("out", args[0] if args else None)
    first: torch.Tensor = target[0] if isinstance(target, list) and target else target
    size = (
        first.untyped_storage().nbytes() // first.itemsize
        if torch.is_tensor(first) and first.numel()
        else 0
    )
    if size and _is_large(first, size):
        return target if op.returns else None
    return op.call(*args, **kwargs)


def _is_large(tensor: torch.Tensor, elements: int) -> bool:
    """The logits of a few tokens stay real, so that the loss finds out what the model does with them."""
    few_tokens = tensor.dim() > 1 and tensor.numel() <= 3 * tensor.shape[-1]
    most = (
        MOST_REAL
        if tensor.is_floating_point() or tensor.dtype == torch.uint8
        else MOST_REAL_INDICES
    )
    most = MOST_REAL_IDS if tensor.dtype == torch.int64 else most
    return elements > most and not few_tokens


def _signature(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (
        tuple(map(_signature, value)) if isinstance(value, (tuple, list)) else (type(value), value)
    )


def _layout_if_skipped(op: Operator, args: tuple, kwargs: dict) -> object:
    """The operator's outputs on the meta device, or None if it is to run for real."""
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    if any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
        return None

    def on_meta(value: torch.Tensor) -> object:
        if torch.is_tensor(value):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return torch.device("meta") if isinstance(value, torch.device) else value

    place = {"device": "meta"} if op.takes_device else {}
    try:
        layout = op.call(
            *pytree.tree_map(on_meta, args), **pytree.tree_map(on_meta, kwargs) | place
        )
    except (RuntimeError, NotImplementedError):  # its shape depends on values
        return None
    outputs = [leaf for leaf in pytree.tree_leaves(layout) if torch.is_tensor(leaf)]
    costly = op.name in PRODUCTS or op.call.namespace == "bitsandbytes"
    return (
        layout
        if outputs and (costly or any(_is_large(t, t.numel()) for t in inputs + outputs))
        else None
    )
