"""Other versions of torch, devices that do not start, trackers that fail, and Slurm."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from threading import Event

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from packaging.version import Version
from support import jobs

from safetune import UserError
from safetune.cluster import machine, ranks
from safetune.cluster.environment import configure
from safetune.compat import versions
from safetune.recipe.load import load_recipe
from safetune.training import trackers

GROWS, EXACT = (
    "expandable_segments:True",
    "expandable_segments:True,pinned_max_round_threshold_mb:1",
)
NEW, OLD = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.9.1+cu128", {}, {OLD: GROWS}),
        ("2.9.1", {NEW: "mine"}, {NEW: "mine", OLD: "mine"}),
        ("2.11.0", {}, {NEW: GROWS}),
        ("2.13.0", {}, {NEW: GROWS}),
        ("2.14.0", {}, {NEW: GROWS}),
        ("2.14.1", {}, {NEW: EXACT}),
        ("2.14.1", {OLD: "mine"}, {OLD: "mine"}),
        ("2.14.1", {NEW: "mine"}, {NEW: "mine"}),
        (None, {}, {OLD: GROWS}),
    ],
)
def test_the_allocator_gets_only_settings_that_this_torch_has_right(
    monkeypatch, version, given, expected
):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(versions, "installed_version", lambda name: version)
    configure()
    assert {key: value for key, value in os.environ.items() if key in (NEW, OLD)} == expected


def test_a_version_that_is_unknown_is_no_error(monkeypatch):
    monkeypatch.setattr(versions, "LIBRARIES", ["torch", "a-library-that-is-absent"])
    found = versions.library_versions()
    assert found["a-library-that-is-absent"] == "unknown" and torch.__version__.startswith(
        found["torch"]
    )


def test_the_oldest_set_is_the_lower_end_of_each_range():
    declared = map(
        Requirement,
        tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["project"]["dependencies"],
    )
    lowest = {
        r.name: Version(s.version) for r in declared for s in r.specifier if s.operator == ">="
    }
    pins = re.findall(r"(?m)^([\w-]+)==([\d.]+\d)", (jobs.ROOT / "tests/oldest.txt").read_text())
    assert {name: Version(version) for name, version in pins} == lowest


@pytest.mark.parametrize(
    ("probe", "cause"),
    [
        ("raise RuntimeError('The driver is too old.')", "The driver is too old"),
        ("while True: pass", "start in 1 s"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_told_with_its_cause(monkeypatch, probe, cause):
    monkeypatch.setattr(machine, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(machine, "_LIST_GPUS", probe)
    monkeypatch.setattr(machine, "PROBE_SECONDS", 1 if "while" in probe else 60)
    with pytest.raises(UserError, match=cause):
        machine.choose_ranks(None, None, None, False)


def test_connecting_has_a_deadline(monkeypatch):
    told, failed = [], Event()
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": "cpu"})
    monkeypatch.setattr(ranks, "CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(ranks, "_connect", lambda *_: failed.wait(30))  # it hangs, as NCCL may
    ranks.join(1800, dist.HashStore(), lambda message, code: (told.append(message), failed.set()))
    assert "did not connect the ranks in 0.1 s" in told[0] and "GLOO_SOCKET_IFNAME" in told[0]


def test_a_rank_that_never_starts_is_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "3", "DS_ACCELERATOR": "cpu"})
    monkeypatch.setattr(ranks, "ARRIVAL_SECONDS", 0.1)
    with pytest.raises(ranks.SafetuneError, match=r"did not start within 0\.1 s: 1, 2"):
        ranks.join(1800, dist.HashStore())


@pytest.mark.parametrize(
    ("name", "cure"), [("wandb", "WANDB_API_KEY"), ("mlflow", "MLFLOW_TRACKING_URI")]
)
def test_a_tracker_that_cannot_be_used_is_refused_first(tmp_path, name, cure):
    pytest.importorskip(name)
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {key: value for key, value in os.environ.items() if not key.startswith("WANDB")} | {
            "HOME": str(tmp_path)
        }
        env |= {
            "WANDB_BASE_URL": address,
            "WANDB_ERROR_REPORTING": "false",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        env |= {"MLFLOW_TRACKING_URI": address, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        code = (
            "from safetune.recipe.load import load_recipe; "
            "from safetune.training.trackers import check_trackers;"
            f"check_trackers(load_recipe('quickstart', ['trackers=[{name}]']))"
        )
        done = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True, input=""
        )
    assert re.search(f"UserError: trackers: {name} cannot be used.*{cure}", done.stderr), (
        done.stderr
    )


@pytest.mark.parametrize(("moment", "sent"), [("open", []), (2, [1]), ("close", [1, 2, 3])])
def test_a_tracker_never_ends_a_run(monkeypatch, capsys, moment, sent):
    received = []

    def reach(now):
        if now == moment:
            raise ConnectionError("the server has gone")

    @contextmanager
    def tracker(*_):
        reach("open")
        yield lambda step, values: reach(step) or received.append(step)
        reach("close")

    monkeypatch.setattr(trackers, "_wandb", tracker)
    with trackers.open_tracker("wandb", load_recipe("quickstart"), 0) as track:
        for step in 1, 2, 3:
            track(step, {})
    assert (
        received == sent
        and capsys.readouterr().err.count("wandb failed (ConnectionError: the server has gone)")
        == 1
    )


@pytest.mark.parametrize(
    ("ending", "code", "requeued"), [("done", 0, False), ("error", 1, False), ("time", 138, True)]
)
def test_the_slurm_script_requeues_only_when_its_time_is_up(tmp_path, ending, code, requeued):
    """srun, scontrol and safetune are stand-ins."""
    programs = {
        "scontrol": 'echo "scontrol $*" >> calls; echo node-1; echo node-2',
        "srun": 'echo "srun $1" >> calls; shift 2; SLURM_PROCID=3 SLURM_LOCALID=1 exec "$@"',
        "safetune": (
            'trap "sleep 0.2; echo saved >> calls; exit 138" USR1; '
            'echo "$RANK $MASTER_ADDR $2|$3" >> calls\n'
        )
        + {
            "done": "exit 0",
            "error": "exit 1",
            "time": "touch started; while true; do sleep 0.05; done",
        }[ending],
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "JOB_NODELIST": "n",
        "JOB_ID": "77",
        "NTASKS": "4",
        "NTASKS_PER_NODE": "2",
        "CPUS_PER_TASK": "6",
    }
    env = {f"SLURM_{key}": value for key, value in (slurm | {"RESTART_COUNT": "1"}).items()}
    script = jobs.ROOT / "launch/slurm.sh"
    options = {"cwd": tmp_path, "env": env | {"PATH": f"{tmp_path}:/usr/bin:/bin"}}
    job = subprocess.Popen(["bash", script, "my recipe", "--fresh"], **options)
    if ending == "time":
        while not (tmp_path / "started").exists() and job.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == code and "#SBATCH --mem=" in script.read_text()
    expected = [
        "srun --cpus-per-task=6",
        "3 node-1 my recipe|",
        *(["saved", "scontrol requeue 77"] if requeued else []),
    ]
    assert (tmp_path / "calls").read_text().splitlines()[1:] == expected


def test_a_script_that_never_closes_its_jobs_ends_quietly(tmp_path, tiny, rows_file):
    script = """if True:
        import sys, safetune, torch
        first, second = safetune.prepare(sys.argv[1]), safetune.prepare(sys.argv[1])
        beside = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(beside.parameters())
        for batch in first.batches():
            assert first.step(batch).loss == second.step(batch).loss
            beside(torch.ones(4)).sum().backward()
            optimizer.step()
    """
    recipe = jobs.write_recipe(tmp_path / "r.yaml", tiny("llama"), rows_file)
    said = jobs.safetune("-c", script, recipe, program="python").stderr.splitlines()
    # torch 2.9 warns of the one name that it reads, and on some CPUs bitsandbytes of a kernel that
    # it lacks.
    assert [line for line in said if not re.search("ALLOC_CONF|gemm_4bit_forward", line)] == []
