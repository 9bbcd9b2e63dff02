"""`safetune doctor`: what is wrong with this machine or its libraries, and how to fix it."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement

from safetune.cluster.machine import nvidia_smi, probe_gpus, visible_gpus
from safetune.compat.versions import installed_version
from safetune.errors import counted
from safetune.verification.driver import run_checks
from safetune.verification.record import Record

MIN_SHARED_MEMORY = 2**30
MAX_NF4_ERROR = 0.15  # NF4 loses about 9% of a normally distributed weight


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's output, with what to do about it."""

    level: str  # ok, note or FAIL
    text: str
    advice: str = ""


def examine() -> bool:
    """Print the findings. Returns False if one of them stops training."""
    is_healthy = True
    for check in versions, gpus, four_bits, shared_memory, training_step:
        try:
            findings = list(check())
        except Exception as error:  # a broken library can fail in any way
            name = check.__name__.replace("_", " ")
            findings = [Finding("FAIL", f"{name}: {error}", "Install safetune again.")]
        for finding in findings:
            print(f"{finding.level:<5} {finding.text}", flush=True)
            if finding.advice:
                print(f"      {finding.advice}", flush=True)
            if finding.level == "FAIL":
                is_healthy = False
    return is_healthy


def versions() -> Iterator[Finding]:
    """Check that each library is installed in a version that was tested."""
    if installed_version("safetune") is None:
        yield Finding(
            "note", "safetune runs from a folder and is not installed, so no versions are checked."
        )
        return
    for wanted in map(Requirement, requires("safetune") or ()):
        if wanted.marker or not wanted.specifier:
            continue
        version = installed_version(wanted.name)
        if version and wanted.specifier.contains(version, prereleases=True):
            yield Finding("ok", f"{wanted.name} {version}")
        else:
            text = f"{wanted.name} {version or 'is missing'}; tested: {wanted.specifier}"
            yield Finding("FAIL", text, f"pip install '{wanted}'")


def gpus() -> Iterator[Finding]:
    """Check that torch can use the GPUs, and say how they are connected."""
    from safetune.cluster.device import cure_for_an_unusable_gpu

    devices, cause = probe_gpus()
    if cause:
        text = f"There is a GPU, but torch {installed_version('torch')} cannot use it: {cause}."
        yield Finding("FAIL", text, cure_for_an_unusable_gpu())
    elif not devices:
        yield Finding(
            "note",
            "No GPU: training runs on the CPU, in fp32.",
            "`plan` and `rehearse` size GPU jobs.",
        )
    for index, (name, mib, has_bf16) in enumerate(devices):
        text = f"GPU {index}: {name}, {mib:,.0f} MiB"
        if has_bf16:
            yield Finding("ok", f"{text}, bf16")
        else:
            advice = "Leave model.dtype on auto, which is fp16 here."
            yield Finding("note", f"{text}, no bf16", advice)
    if len(devices) > 1:
        yield _interconnect(len(devices))


def _interconnect(gpu_count: int) -> Finding:
    """Read nvidia-smi's matrix of links, in which X marks a GPU's link to itself."""
    links = set()
    for line in nvidia_smi("topo", "-m").splitlines():
        if line.startswith("GPU"):
            links.update(line.split()[1 : gpu_count + 1])
    links.discard("X")
    names = ", ".join(sorted(links)) or "links unknown"
    if links and all(link.startswith("NV") for link in links):
        return Finding("ok", f"The GPUs are joined by NVLink ({names}).")
    return Finding(
        "note",
        f"The GPUs talk over PCIe ({names}), so gathers are slow.",
        "memory.budget=auto finds the settings that send least.",
    )


def four_bits() -> Iterator[Finding]:
    """Check that bitsandbytes can quantize on this device."""
    import torch

    from safetune.cluster.device import current_device
    from safetune.model.weights.four_bit import round_trip

    weight = torch.randn(64, 64, device=current_device())
    error = float((round_trip(weight, "nf4", True) - weight).norm() / weight.norm())
    if error < MAX_NF4_ERROR:
        yield Finding("ok", f"bitsandbytes quantizes on {weight.device.type}.")
    else:
        yield Finding(
            "FAIL",
            f"bitsandbytes loses {error:.0%} of a weight.",
            "`python -m bitsandbytes` says why.",
        )


def shared_memory() -> Iterator[Finding]:
    """Check that NCCL will have enough shared memory."""
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    if free >= MIN_SHARED_MEMORY:
        yield Finding("ok", f"/dev/shm has {free / 2**30:.0f} GiB free.")
    else:
        text = f"/dev/shm has {free / 2**20:.0f} MiB free, and NCCL may need more."
        yield Finding("note", text, "In Docker, pass --shm-size=8g.")


def training_step() -> Iterator[Finding]:
    """Train one step on a tiny model, and compare it with plain PEFT."""
    gpu_count = len(visible_gpus())
    ranks = 1 if gpu_count == 1 else 2
    where = counted(ranks, "GPU rank" if gpu_count else "CPU rank")
    with tempfile.TemporaryDirectory() as folder:
        record = Record(Path(folder, "record.json"))
        record.begin(["start", "lora fp32"], {})
        results = run_checks(record, ranks, cpu=not gpu_count, show=False)
    failed = [result for result in results if result.status == "FAIL"]
    if failed:
        yield Finding(
            "FAIL",
            f"A training step on {where} failed: {failed[0].summary}\n{failed[0].log}".rstrip(),
        )
    else:
        yield Finding(
            "ok",
            f"A training step ran on {where}, as in plain PEFT.",
            "`safetune verify` checks the rest.",
        )
