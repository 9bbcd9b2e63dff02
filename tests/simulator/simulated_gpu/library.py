"""Compiles native/ once for each torch, and loads it."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
FLAGS = (
    "-std=c++20",
    "-O1",
    "-DNDEBUG",
    "-shared",
    "-fPIC",
)  # without NDEBUG, torch's classes have another layout
native: ctypes.CDLL


def load(torch_folder: str) -> ctypes.CDLL:
    global native
    torch = Path(torch_folder)
    if (torch / "lib/libtorch_cuda.so").exists():
        raise ImportError(
            "The simulated GPU needs a CPU-only torch, and this one is built for CUDA."
        )
    # These two by their paths, so that one compiled library serves all installs of a version.
    ctypes.CDLL(str(torch / "lib/libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(torch / "lib/libtorch_cpu.so"))
    native = ctypes.CDLL(str(_compiled(torch)))
    native.start.argtypes = ctypes.c_int, ctypes.c_int64
    native.set_pinned_limit.argtypes = (ctypes.c_size_t,)
    native.operations.restype = native.peak_bytes.restype = ctypes.c_int64
    return native


def _compiled(torch: Path) -> Path:
    files = [torch / "version.py", *sorted(SOURCES.iterdir())]
    key = hashlib.sha256(
        b"\0".join([" ".join(FLAGS).encode(), *map(Path.read_bytes, files)])
    ).hexdigest()[:16]
    target = Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simulated_gpu", f"{key}.so"
    )
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():  # else another rank has just made it
                _compile(torch, target)
    return target


def _compile(torch: Path, target: Path) -> None:
    print("Compiling the simulated GPU, once.", file=sys.stderr, flush=True)
    unfinished = target.with_suffix(f".{os.getpid()}.part")
    command = [
        os.environ.get("CXX", "g++"),
        *FLAGS,
        "-isystem",
        str(torch / "include"),
        str(SOURCES / "library.cpp"),
    ]
    command += ["-o", str(unfinished), f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ImportError(f"The simulated GPU does not compile:\n{done.stderr[-4000:]}")
    unfinished.replace(target)
