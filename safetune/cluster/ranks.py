"""Joining the other ranks, and talking to them."""

import atexit
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn, TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from safetune.cluster.cards import CONTEXT_MIB, PROCESS_MIB, Target, free_host_mib
from safetune.cluster.device import (
    CPU,
    current_device,
    device_name,
    is_ampere_or_later,
    is_gpu,
    set_up,
    synchronize,
)
from safetune.cluster.launch import STORE
from safetune.cluster.topology import Topology, tell, topology
from safetune.compat.torch import set_nccl_timeout
from safetune.errors import SafetuneError

T = TypeVar("T")
ARRIVAL_SECONDS = 900
CONNECT_SECONDS = 300
ADVICE = (
    "NCCL_DEBUG=INFO shows where it stops. Try NCCL_P2P_DISABLE=1 within a node, "
    "and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME between nodes."
)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    control: dist.ProcessGroup | None = (
        None  # a gloo group for small messages, so that they never wait for a GPU
    )

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def on_node(self) -> int:
        return topology().local_size or self.size

    def say(self, message: str) -> None:
        tell(message)

    def gather(self, value: T) -> list[T]:
        """Every rank's JSON value, on every rank."""
        if self.control is None:
            return [value]
        text = json.dumps(value).encode()
        length = torch.tensor(len(text))
        dist.all_reduce(length, dist.ReduceOp.MAX, group=self.control)
        mine = torch.frombuffer(bytearray(text.ljust(int(length))), dtype=torch.uint8)
        texts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(texts, mine, group=self.control)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def from_first(self, value: T | None) -> T:
        return cast(T, self.gather(value if self.first else None)[0])

    def first_only(self, work: Callable[[], T]) -> T:
        """The first rank works, and every rank returns its JSON result or raises its error."""
        outcome: dict = {}
        try:
            outcome["result"] = work() if self.first else None
        except SafetuneError as error:
            outcome = {"message": str(error), "exit_code": error.exit_code}
        if "message" in (outcome := self.from_first(outcome)):
            raise SafetuneError.of(**outcome)
        return outcome["result"]


ALONE = Ranks(0, 1, CPU)


def target_of(ranks: Ranks) -> Target:
    """The hardware as it is now, by the rank that has the least. What the ranks hold already is theirs."""
    device, host = ranks.device, min(ranks.gather(free_host_mib() / ranks.on_node))
    if not is_gpu(device):
        return Target(
            None, ranks.size, host + PROCESS_MIB["cpu"] / 2, host_mib=host, per_node=ranks.on_node
        )
    room = min(ranks.gather(torch.cuda.mem_get_info(device)[0] / 2**20 + CONTEXT_MIB))
    return Target(
        device_name(device), ranks.size, room, is_ampere_or_later(device), host, ranks.on_node
    )


def store_file() -> Path | None:
    """Where ranks on one machine meet. A file needs no port, so two jobs have none to fight over."""
    if STORE in os.environ:
        return Path(os.environ[STORE])
    if not topology().siblings:  # several nodes, or torchrun's own store
        return None
    launcher = psutil.Process().parent()
    return Path(
        tempfile.gettempdir(), f"safetune-{launcher.pid}-{launcher.create_time():.2f}.store"
    )


def open_store(timeout: float) -> dist.Store:
    if topology().size == 1:
        return dist.HashStore()
    wait = timedelta(seconds=timeout)
    if path := store_file():
        store = dist.FileStore(str(path), -1)
        store.set_timeout(wait)
        return store
    store = next(dist.rendezvous("env://", timeout=wait))[0]
    return dist.PrefixStore(f"safetune/{topology().restarts}", store)


def _exit_with(message: str, code: int) -> NoReturn:
    print(f"safetune: {message}", file=sys.stderr, flush=True)
    os._exit(code)  # the main thread is stuck inside NCCL, where no exception reaches it


def join(
    timeout: float,
    store: dist.Store | None = None,
    fail: Callable[[str, int], NoReturn] = _exit_with,
) -> Ranks:
    """Join the process group, or the one that the calling program has joined already.

    NCCL has no time limit of its own while it connects, so `fail` is called from another thread if it hangs.
    """
    device = current_device()
    if not dist.is_initialized():
        store = store or open_store(max(timeout, ARRIVAL_SECONDS))
        _wait_for_every_rank(store)
    backend, seconds = (
        "NCCL" if device.type == "cuda" else "gloo",
        min(max(timeout, 10), CONNECT_SECONDS),
    )
    deadline = threading.Timer(
        seconds, fail, [f"{backend} did not connect the ranks in {seconds:g} s. {ADVICE}", 1]
    )
    deadline.daemon = True
    deadline.start()
    try:
        set_up(device)
        return _connect(device, timeout, store)
    except RuntimeError as error:
        raise SafetuneError(
            f"The ranks could not connect: {' '.join(str(error).split())}\n{ADVICE}"
        ) from None
    finally:
        deadline.cancel()


def _wait_for_every_rank(store: dist.Store) -> None:
    """Libraries may load slowly on one node. That is not NCCL's time, and has a cause of its own to name."""
    keys = [f"arrived/{rank}" for rank in range(topology().size)]
    store.set(keys[topology().rank], "")
    try:
        store.wait(keys, timedelta(seconds=ARRIVAL_SECONDS))
    except RuntimeError:
        absent = ", ".join(str(rank) for rank, key in enumerate(keys) if not store.check([key]))
        raise SafetuneError(
            f"These ranks did not start within {ARRIVAL_SECONDS} s: {absent}."
        ) from None


def _connect(device: torch.device, timeout: float, store: dist.Store | None) -> Ranks:
    # Longer than the watchdog's limit: when NCCL's runs out, it aborts the process and names nobody.
    wait = timedelta(seconds=timeout + 60)
    if not dist.is_initialized():
        backend, gpu = ("nccl", device) if is_gpu(device) else ("gloo", None)
        dist.init_process_group(
            backend, None, wait, topology().size, topology().rank, store, device_id=gpu
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    set_nccl_timeout(wait)
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(Topology(rank, topology().local_rank, size).variables())
    # Downloads and tokenizing happen between two messages, and may take hours.
    control = dist.new_group(backend="gloo", timeout=timedelta(days=1)) if size > 1 else None
    dist.all_reduce(
        torch.ones(1, device=device)
    )  # a broken link between GPUs shows only when it is first used
    synchronize(device)
    return Ranks(rank, size, device, control)
