"""Joining the other ranks, and talking to them."""

import atexit
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from safetune.cluster.device import current_device, set_up
from safetune.cluster.launch import STORE


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    control: Any = None
    """A gloo group for small messages, so that they never wait for a GPU."""

    @property
    def first(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.first:
            print(message, file=sys.stderr, flush=True)

    def gather(self, value: Any) -> list[Any]:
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

    def from_first(self, value: Any) -> Any:
        return self.gather(value if self.first else None)[0]


def store_file() -> Path | None:
    """Where ranks on one machine meet. A file needs no port, so two jobs have none to fight over."""
    if STORE in os.environ:
        return Path(os.environ[STORE])
    if os.environ.get("LOCAL_SIZE") != os.environ["WORLD_SIZE"]:  # several nodes, or torchrun's own store
        return None
    launcher = psutil.Process().parent()
    return Path(tempfile.gettempdir(), f"safetune-{launcher.pid}-{launcher.create_time():.2f}.store")


def open_store(timeout: float) -> dist.Store:
    if "WORLD_SIZE" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    if os.environ["WORLD_SIZE"] == "1":
        return dist.HashStore()
    wait = timedelta(seconds=timeout)
    if path := store_file():
        store = dist.FileStore(str(path), -1)
        store.set_timeout(wait)
        return store
    store = next(dist.rendezvous("env://", timeout=wait))[0]
    return dist.PrefixStore(f"safetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def join(timeout: float, store: dist.Store | None = None) -> Ranks:
    """Join the process group, or the one that the calling program has joined already."""
    device = current_device()
    set_up(device)
    # Longer than the watchdog's limit: when NCCL's runs out, it aborts the process and names nobody.
    wait = timedelta(seconds=timeout + 60)
    if not dist.is_initialized():
        store = store or open_store(timeout)
        cuda = device.type == "cuda"
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=store,
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            timeout=wait,
            device_id=device if cuda else None,
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    dist.distributed_c10d.default_pg_nccl_timeout = wait  # for the groups that DeepSpeed makes
    os.environ.setdefault("LOCAL_RANK", "0")
    size = dist.get_world_size()
    # Downloads and tokenizing happen between two messages, and may take hours.
    control = dist.new_group(backend="gloo", timeout=timedelta(days=1)) if size > 1 else None
    return Ranks(dist.get_rank(), size, device, control)
