"""The leak guard: after warm-up, resting memory is flat and no sharded weight is whole."""

import gc
from collections import Counter
from functools import partial

import psutil
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from safetune.compat.deepspeed import is_resident, is_sharded, shard_of
from safetune.memory.meter import Meter, mib

WARM_UP_STEPS = 2
RISES = 3  # one-off growth, such as a kernel's workspace at the first evaluation, is no leak
LEAST_GROWTH = 2**20
AUDIT_EVERY = 100


class LeakGuard:
    """Most steps cost one comparison. Only an audit watches each gathered weight, for one step."""

    def __init__(self, model: nn.Module, meter: Meter, rank: int) -> None:
        self.model, self.meter, self.rank = model, meter, rank
        self.checks = self.rises = self.highest = 0
        self.start = (0, 0)
        self.auditing = False
        self.hooks: list = []
        self.gathered: list[tuple[str, StorageWeakRef]] = []
        self.census: Counter[str] | None = None
        self.alarm: str | None = None

    def check(self, step: int) -> str | None:
        """Call at rest after each step. Returns a message the first time that it finds a leak."""
        self.checks += 1
        live = self.meter.live
        if self.checks <= WARM_UP_STEPS:
            self.start, self.highest = (step, live), live
        elif live > self.highest:
            self.rises, self.highest = self.rises + 1, live
        if self.alarm or not self.meter.on:
            return None
        if self.auditing:
            self.alarm = self._end_audit(step)
        elif self._growing() or self.checks % AUDIT_EVERY == WARM_UP_STEPS:
            self._begin_audit()
        return self.alarm

    def _growing(self) -> bool:
        return self.rises >= RISES and self.meter.live - self.start[1] >= LEAST_GROWTH

    def _begin_audit(self) -> None:
        def watch(name: str, weights: list[nn.Parameter], module: nn.Module, args: tuple) -> None:
            for storage in (weight.untyped_storage() for weight in weights):
                # On one rank, the gathered weight is the shard itself.
                if storage.nbytes() and not any(
                    storage is shard_of(w).untyped_storage() for w in weights
                ):
                    self.gathered.append((name, StorageWeakRef(storage)))

        for name, module in self.model.named_modules():
            if weights := [
                p for p in module.parameters(recurse=False) if is_sharded(p) and not is_resident(p)
            ]:
                self.hooks.append(
                    module.register_forward_pre_hook(partial(watch, _short(name), weights))
                )
        self.auditing = True
        self.census = self._tensors_by_holder() if self._growing() else None

    def _end_audit(self, step: int) -> str | None:
        self.auditing = False
        while self.hooks:
            self.hooks.pop().remove()
        whole = list(
            dict.fromkeys(name for name, storage in self.gathered if not storage.expired())
        )
        self.gathered.clear()
        if whole:
            more = f" and {len(whole) - 3} more layers" if len(whole) > 3 else ""
            cause = f"The gathered weight of {', '.join(whole[:3])}{more} is still alive after the step."
        elif self.census is not None and self._growing():
            grown = (self._tensors_by_holder() - self.census).most_common(3)
            named = ", ".join(f"{holder} (+{mib(size)} MiB)" for holder, size in grown)
            cause = (
                f"In the last step these grew: {named}."
                if grown
                else "No Python object holds what grew."
            )
        else:
            return None
        rate = (self.meter.live - self.start[1]) / (step - self.start[0])
        if rate <= 0:
            return f"Rank {self.rank} holds more than its shard. {cause}"
        full = f"so it is full in about {int(self._room() / rate):,} steps"
        return f"Memory leaks on rank {self.rank}: {mib(rate)} MiB a step, {full}. {cause}"

    def _room(self) -> int:
        if self.meter.device.type == "cuda":
            free = torch.cuda.mem_get_info(self.meter.device)[0] + torch.cuda.memory_reserved(
                self.meter.device
            )
            return max(free - self.meter.step_peak, 0)
        return psutil.virtual_memory().available

    def _tensors_by_holder(self) -> Counter[str]:
        """Bytes of live tensors, by the module attribute that holds them, or else by shape."""
        holders = {}
        for name, module in self.model.named_modules():
            for attribute, value in vars(module).items():
                items = (
                    value.values()
                    if isinstance(value, dict)
                    else value
                    if isinstance(value, list)
                    else [value]
                )
                holders.update(
                    {
                        id(item): f"{_short(name)}.{attribute}"
                        for item in items
                        if torch.is_tensor(item)
                    }
                )
        storages = {}
        for item in gc.get_objects():
            if issubclass(type(item), torch.Tensor) and item.layout == torch.strided:
                holder = holders.get(id(item), f"{item.dtype} tensors of shape {list(item.shape)}")
                storages[item.untyped_storage().data_ptr()] = (
                    holder,
                    item.untyped_storage().nbytes(),
                )
        sizes: Counter[str] = Counter()
        for holder, size in storages.values():
            sizes[holder] += size
        return sizes


def _short(name: str) -> str:
    return name.removeprefix("base_model.model.").removesuffix(".base_layer")
