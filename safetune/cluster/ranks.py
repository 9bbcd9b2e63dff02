"""Joins the other ranks, and exchanges small messages with them."""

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

from safetune.cluster.device import (
    CPU,
    current_device,
    device_name,
    has_grouped_kernel,
    is_ampere_or_later,
    is_gpu,
    set_up,
    synchronize,
)
from safetune.cluster.gpus import CONTEXT_MIB, PROCESS_MIB, Target, free_host_mib
from safetune.cluster.launch import STORE
from safetune.cluster.topology import Topology, topology
from safetune.compat.torch import set_nccl_timeout
from safetune.errors import SafetuneError

T = TypeVar("T")
ARRIVAL_SECONDS = 900  # for all ranks to start
# The time for the ranks to connect is `train.timeout`, kept between these two.
MIN_CONNECT_SECONDS = 10
CONNECT_SECONDS = 300
# NCCL's limit is this much past the watchdog's. When it runs out, NCCL aborts and names nobody.
COLLECTIVE_GRACE_SECONDS = 60
# Downloads and tokenizing happen between two messages, and may take hours.
CONTROL_TIMEOUT = timedelta(days=1)
ADVICE = (
    "NCCL_DEBUG=INFO shows where it stops. Try NCCL_P2P_DISABLE=1 within a node, "
    "and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME between nodes."
)


@dataclass(frozen=True)
class Ranks:
    """This process's place among a job's ranks. All ranks must call each method together."""

    rank: int
    size: int
    device: torch.device
    # A gloo group for small messages, so that they never wait for a GPU. None for a lone rank.
    control: dist.ProcessGroup | None = None

    @property
    def first(self) -> bool:
        """Whether this is rank 0, which prints and writes files."""
        return self.rank == 0

    @property
    def on_node(self) -> int:
        """The number of ranks on this machine."""
        return topology().local_size or self.size

    def gather(self, value: T) -> list[T]:
        """Return all ranks' values in the order of their ranks. Each must be JSON."""
        if self.control is None:
            return [value]
        text = json.dumps(value).encode()
        longest = torch.tensor(len(text))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.control)
        padded = bytearray(text.ljust(int(longest)))
        message = torch.frombuffer(padded, dtype=torch.uint8)
        messages = [torch.empty_like(message) for _ in range(self.size)]
        dist.all_gather(messages, message, group=self.control)
        return [json.loads(received.numpy().tobytes()) for received in messages]

    def from_first(self, value: T | None) -> T:
        """Return the first rank's JSON value. The other ranks' values are not sent."""
        sent = value if self.first else None
        return cast(T, self.gather(sent)[0])

    def first_only(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank. Every rank returns its JSON result, or raises its error."""
        outcome: dict = {}
        if self.first:
            try:
                outcome = {"result": work()}
            except SafetuneError as error:
                outcome = {"message": str(error), "exit_code": error.exit_code}
        outcome = self.from_first(outcome)
        if "message" in outcome:
            raise SafetuneError.of(outcome["message"], outcome["exit_code"])
        return outcome["result"]


ALONE = Ranks(rank=0, size=1, device=CPU)


def target_of(ranks: Ranks) -> Target:
    """Describe the ranks' hardware as it is now, by the rank that has the least free memory.

    The memory that a rank's process holds already counts as its own.
    """
    device = ranks.device
    host_mib = min(ranks.gather(free_host_mib() / ranks.on_node))
    if not is_gpu(device):
        return Target(
            gpu=None,
            ranks=ranks.size,
            capacity_mib=host_mib + PROCESS_MIB["cpu"] / 2,
            host_mib=host_mib,
            per_node=ranks.on_node,
        )
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return Target(
        gpu=device_name(device),
        ranks=ranks.size,
        capacity_mib=min(ranks.gather(free_bytes / 2**20 + CONTEXT_MIB)),
        ampere=is_ampere_or_later(device),
        grouped_kernel=has_grouped_kernel(device),
        host_mib=host_mib,
        per_node=ranks.on_node,
    )


def open_store(timeout: float) -> dist.Store:
    """Return the key-value store in which the ranks meet. `timeout` is in seconds."""
    if topology().size == 1:
        return dist.HashStore()
    wait = timedelta(seconds=timeout)
    path = _store_file()
    if path is not None:
        store = dist.FileStore(str(path), -1)
        store.set_timeout(wait)
        return store
    store, *_ = next(dist.rendezvous("env://", timeout=wait))
    return dist.PrefixStore(f"safetune/{topology().restarts}", store)


def _store_file() -> Path | None:
    """Ranks on one machine meet in a file. It needs no port, which two jobs could fight over."""
    if STORE in os.environ:
        return Path(os.environ[STORE])
    if not topology().siblings:  # several nodes, or torchrun's own store
        return None
    launcher = psutil.Process().parent()
    name = f"safetune-{launcher.pid}-{launcher.create_time():.2f}.store"
    return Path(tempfile.gettempdir(), name)


def _exit_with(message: str, code: int) -> NoReturn:
    print(f"safetune: {message}", file=sys.stderr, flush=True)
    os._exit(code)  # the main thread is stuck inside NCCL, where no exception reaches it


def join(
    timeout: float,
    store: dist.Store | None = None,
    fail: Callable[[str, int], NoReturn] = _exit_with,
) -> Ranks:
    """Join the process group, or use the one that the calling program has joined already.

    `timeout` is `train.timeout`, in seconds. NCCL has no time limit of its own while it connects,
    so if it hangs, another thread calls `fail(message, exit_code)`.
    """
    device = current_device()
    if not dist.is_initialized():
        store = store or open_store(max(timeout, ARRIVAL_SECONDS))
        _wait_for_every_rank(store)

    backend = "NCCL" if is_gpu(device) else "gloo"
    seconds = min(max(timeout, MIN_CONNECT_SECONDS), CONNECT_SECONDS)
    message = f"{backend} did not connect the ranks in {seconds:g} s. {ADVICE}"
    deadline = threading.Timer(seconds, fail, args=[message, 1])
    deadline.daemon = True
    deadline.start()
    try:
        set_up(device)
        return _connect(device, timeout, store)
    except RuntimeError as error:
        on_one_line = " ".join(str(error).split())
        raise SafetuneError(f"The ranks could not connect: {on_one_line}\n{ADVICE}") from None
    finally:
        deadline.cancel()


def _wait_for_every_rank(store: dist.Store) -> None:
    """Libraries may load slowly on one node. That is not NCCL's time, and has its own message."""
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
    """Join the other ranks, make the control group, and test the link with one collective."""
    collective_timeout = timedelta(seconds=timeout + COLLECTIVE_GRACE_SECONDS)
    if not dist.is_initialized():
        _start_process_group(device, collective_timeout, store)
    set_nccl_timeout(collective_timeout)
    rank = dist.get_rank()
    size = dist.get_world_size()
    os.environ.update(Topology(rank=rank, local_rank=topology().local_rank, size=size).variables())

    control = None
    if size > 1:
        control = dist.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)
    # A broken link between GPUs shows only when it is first used.
    dist.all_reduce(torch.ones(1, device=device))
    synchronize(device)
    return Ranks(rank, size, device, control)


def _start_process_group(
    device: torch.device, timeout: timedelta, store: dist.Store | None
) -> None:
    backend = "gloo"
    gpu = None
    if is_gpu(device):
        backend = "nccl"
        gpu = device
    dist.init_process_group(
        backend,
        timeout=timeout,
        world_size=topology().size,
        rank=topology().rank,
        store=store,
        device_id=gpu,
    )
    atexit.register(_leave_process_group)


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
