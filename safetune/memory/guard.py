"""The leak guard: after warm-up, resting memory is flat and no sharded weight is whole."""

import gc
from collections import Counter
from collections.abc import Iterable
from functools import partial

import psutil
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from safetune.cluster.device import is_gpu
from safetune.compat.deepspeed import is_resident, shard_of
from safetune.memory.meter import Meter, mib

WARM_UP_STEPS = 2
MIN_RISES = 3  # one-off growth, such as a kernel's workspace at the first evaluation, is no leak
MIN_GROWTH_BYTES = 2**20
AUDIT_EVERY = 100  # steps
MAX_NAMED = 3  # layers or holders in a message


class LeakGuard:
    """Finds memory that grows from step to step, and gathered weights that outlive their step.

    Most steps cost one comparison. Only an audit watches each gathered weight, for one step.
    """

    def __init__(self, model: nn.Module, meter: Meter, rank: int) -> None:
        self.alarm: str | None = None  # the message, once a leak is found
        self._model = model
        self._meter = meter
        self._rank = rank
        self._checks = 0
        self._warm_step = 0  # the last step of the warm-up
        self._warm_bytes = 0  # at rest after that step
        self._highest_bytes = 0
        self._rises = 0
        self._audit: Audit | None = None

    def check(self, step: int) -> str | None:
        """Call this at rest after each step. Returns a message when it first finds a leak."""
        self._note_resting_memory(step)
        if self.alarm or not self._meter.on:
            return None
        if self._audit is not None:
            cause = self._audit.finish(still_growing=self._is_growing())
            self._audit = None
            if cause:
                self.alarm = self._message(step, cause)
        elif self._is_growing() or self._checks % AUDIT_EVERY == WARM_UP_STEPS:
            self._audit = Audit(self._model, count_tensors=self._is_growing())
        return self.alarm

    def _note_resting_memory(self, step: int) -> None:
        self._checks += 1
        live = self._meter.live
        if self._checks <= WARM_UP_STEPS:
            self._warm_step = step
            self._warm_bytes = live
            self._highest_bytes = live
        elif live > self._highest_bytes:
            self._rises += 1
            self._highest_bytes = live

    def _is_growing(self) -> bool:
        growth = self._meter.live - self._warm_bytes
        return self._rises >= MIN_RISES and growth >= MIN_GROWTH_BYTES

    def _message(self, step: int, cause: str) -> str:
        bytes_per_step = (self._meter.live - self._warm_bytes) / (step - self._warm_step)
        if bytes_per_step <= 0:
            return f"Rank {self._rank} holds more than its shard. {cause}"
        steps_left = int(self._spare_bytes() / bytes_per_step)
        return (
            f"Memory leaks on rank {self._rank}: {mib(bytes_per_step)} MiB a step, "
            f"so it is full in about {steps_left:,} steps. {cause}"
        )

    def _spare_bytes(self) -> int:
        device = self._meter.device
        if not is_gpu(device):
            return psutil.virtual_memory().available
        free, _ = torch.cuda.mem_get_info(device)
        usable = free + torch.cuda.memory_reserved(device)
        return max(usable - self._meter.step_peak, 0)


class Audit:
    """Watches one step: which gathered weights survive it, and if asked, which tensors grow."""

    def __init__(self, model: nn.Module, *, count_tensors: bool) -> None:
        self._model = model
        self._gathered: list[tuple[str, StorageWeakRef]] = []  # with their layers' names
        self._hooks = []
        for name, module in model.named_modules():
            # LoRA computes with its base layer's weight, and does not call that layer.
            owner = module.base_layer if isinstance(module, BaseTunerLayer) else module
            weights = [p for p in owner.parameters(recurse=False) if not is_resident(p)]
            if weights:
                note = partial(self._note_gathered, _short_name(name), weights)
                self._hooks.append(module.register_forward_pre_hook(note))
        self._bytes_before: Counter[str] | None = None
        if count_tensors:
            self._bytes_before = _tensor_bytes_by_holder(model)

    def finish(self, *, still_growing: bool) -> str | None:
        """Stop watching. Returns a sentence on what leaks, or None if nothing does."""
        for hook in self._hooks:
            hook.remove()
        survivors = [name for name, storage in self._gathered if not storage.expired()]
        if survivors:
            return _describe_survivors(list(dict.fromkeys(survivors)))
        if self._bytes_before is None or not still_growing:
            return None
        growth = _tensor_bytes_by_holder(self._model) - self._bytes_before
        if not growth:
            return "No Python object holds what grew."
        largest = growth.most_common(MAX_NAMED)
        holders = ", ".join(f"{holder} (+{mib(size)} MiB)" for holder, size in largest)
        return f"In the last step these grew: {holders}."

    def _note_gathered(
        self, name: str, weights: list[nn.Parameter], module: nn.Module, args: tuple
    ) -> None:
        for weight in weights:
            storage = weight.untyped_storage()
            # On one rank, the gathered weight can be the shard itself.
            is_shard = storage is shard_of(weight).untyped_storage()
            if storage.nbytes() and not is_shard:
                self._gathered.append((name, StorageWeakRef(storage)))


def _describe_survivors(layers: list[str]) -> str:
    named = ", ".join(layers[:MAX_NAMED])
    if len(layers) > MAX_NAMED:
        named += f" and {len(layers) - MAX_NAMED} more layers"
    return f"The gathered weight of {named} is still alive after the step."


def _tensor_bytes_by_holder(model: nn.Module) -> Counter[str]:
    """Count the bytes of all live tensors, by the module attribute that holds them or by shape."""
    holder_by_id = {}
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            for item in _items_of(value):
                if torch.is_tensor(item):
                    holder_by_id[id(item)] = f"{_short_name(name)}.{attribute}"

    # Views share a storage, which counts once.
    tensor_by_storage = {}
    for item in gc.get_objects():
        # `isinstance` would wake lazy modules and proxies.
        if issubclass(type(item), torch.Tensor) and item.layout == torch.strided:
            tensor_by_storage[item.untyped_storage().data_ptr()] = item

    sizes: Counter[str] = Counter()
    for tensor in tensor_by_storage.values():
        by_shape = f"{tensor.dtype} tensors of shape {list(tensor.shape)}"
        sizes[holder_by_id.get(id(tensor), by_shape)] += tensor.untyped_storage().nbytes()
    return sizes


def _items_of(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return [value]


def _short_name(name: str) -> str:
    """Return a layer's name without what PEFT adds to it."""
    return name.removeprefix("base_model.model.").removesuffix(".base_layer")
