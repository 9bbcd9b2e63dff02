"""The bindings that `torch.cuda` lacks in a CPU-only build. Most have a twin that works on any accelerator."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import library
from simulated_gpu.cards import card, uuid_of, visible_cards

CUDA_VERSION = "13.0"
_C, _own = torch._C, torch.ops.simulated_gpu


class _EveryEvent(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Event)


class Event(metaclass=_EveryEvent):
    """Makes a plain `torch.Event`, whose `elapsed_time` takes no subclass."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Any:
        return torch.Event("cuda", enable_timing=enable_timing, blocking=blocking)


class Stream(torch.Stream):
    def __new__(cls, device: torch.device | str | int | None = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, True)), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


def install() -> None:
    count, cuda = len(visible_cards()), torch.cuda
    bindings: dict[str, Callable] = {
        "init": lambda: None,
        "getDeviceCount": lambda: count if cuda.is_initialized() else min(count, len(visible_cards())),
        "getArchFlags": lambda: None,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _C._accelerator_setDeviceIndex,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(cuda.current_device()),
        "getCurrentStream": lambda index: _identity(_C._accelerator_getStream(index)),
        "getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, *_identity(_C._accelerator_getStream(index))[1:]),
        "setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        "memoryStats": _C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        "getAllocatorBackend": lambda: "native",
        "emptyCache": lambda: None,
        "setMemoryFraction": lambda fraction, index: library.native.set_memory_fraction(fraction),
        "isCurrentStreamCapturing": lambda: False,
    }
    for name, binding in bindings.items():
        setattr(_C, f"_cuda_{name}", binding)
    torch.version.cuda = CUDA_VERSION
    torch.backends.cuda.is_built = lambda: True
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    cuda.graphs._cuda_isCurrentStreamCapturing = bindings["isCurrentStreamCapturing"]
    cuda._cudart = SimpleNamespace(cudaMemGetInfo=_C._accelerator_getMemoryInfo)
    cuda._device_count_nvml = bindings["getDeviceCount"]
    cuda._get_device_properties = _properties
    cuda._exchange_device = cuda._maybe_exchange_device = _exchange_device
    cuda.default_generators = tuple(_own.default_generator(torch.device("cuda", index)) for index in range(count))
    cuda.nvtx._nvtx = SimpleNamespace(rangePushA=lambda text: 0, rangePop=lambda: 0, markA=lambda text: None)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
    for name in "numpy", "tolist":
        setattr(Tensor, name, _noting_the_read(name))


def _identity(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


def _properties(index: int) -> SimpleNamespace:
    own = card()
    return SimpleNamespace(
        name=own.name,
        major=own.capability[0],
        minor=own.capability[1],
        total_memory=own.mib * 2**20,
        multi_processor_count=own.multiprocessors,
        warp_size=32,
        uuid=uuid_of(visible_cards()[index]),
    )


def _new_storage(cls: type, *arguments: Any, **options: Any) -> torch.UntypedStorage:
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return _C.StorageBase.__new__(cls, *arguments, **options)
    return torch.empty(arguments or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()


def _resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    _own.resize_storage(storage, size)
    return storage


def _noting_the_read(name: str) -> Callable:
    """These methods read host memory without any operator."""
    original = getattr(Tensor, name)

    def method(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        if type(tensor) is Tensor and tensor.is_cpu and tensor.is_pinned():
            _own.note_work(name, [tensor], [])
        return original(tensor, *arguments, **options)

    return method
