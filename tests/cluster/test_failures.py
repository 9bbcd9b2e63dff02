"""Signals and failures, with real processes."""

import os
import resource
import signal
import time

import pytest
from support import jobs

from safetune import SafetuneError
from safetune.checkpoint.files import read_state
from safetune.cluster.launch import run_children
from safetune.recipe.load import load_recipe
from safetune.run import Run

OURS = "safetune", "train", "--num_gpus", 2
DEEPSPEED = "deepspeed", "--num_gpus", 2, jobs.ROOT / "launch/train.py"


@pytest.fixture(scope="module")
def endless(tmp_path_factory, tiny, rows_file):
    """One run, which each test resumes and disturbs."""
    run = tmp_path_factory.mktemp("failures") / "run"
    recipe = jobs.write_recipe(
        f"{run}.yaml", tiny("llama"), rows_file, train={"steps": 10**6, "lr": 1e-4}
    )
    return run, lambda *command, overrides=(): jobs.Background(run, *command, recipe, *overrides)


def assert_saved_to_the_last_step(run):
    steps = [line["step"] for line in jobs.metrics(run)]
    assert steps == list(range(1, len(steps) + 1))
    assert read_state(Run(run).checkpoints()[0])["position"]["step"] == steps[-1]


@pytest.mark.parametrize(
    ("number", "ranks"),
    [
        (signal.SIGTERM, 2),
        pytest.param(signal.SIGUSR1, 1, marks=pytest.mark.long),
        (signal.SIGINT, 1),
    ],
)
def test_a_signal_saves_and_exits(endless, number, ranks):
    job = endless[1](*OURS[:3], ranks)
    job.after_step()
    os.killpg(job.process.pid, number)
    code, output = job.ended()
    assert code == 128 + number and output.count(f"Stopped by {number.name}. Saved step-") == 1, (
        output
    )
    assert_saved_to_the_last_step(endless[0])


@pytest.mark.long
def test_a_signal_saves_through_deepspeeds_launcher(endless):
    job = endless[1](*DEEPSPEED)
    job.after_step()
    job.process.terminate()
    assert "Saved step-" in job.ended()[1]
    assert_saved_to_the_last_step(endless[0])


def test_a_second_job_is_refused_and_a_second_ctrl_c_exits_at_once(endless):
    job = endless[1](*OURS[:3], 1)
    (rank,) = job.after_step()
    rank.suspend()  # so that it cannot save after the first
    assert "Another job is using" in jobs.safetune("train", f"{endless[0]}.yaml", code=2).stderr
    for _ in range(2):
        job.process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    assert job.ended(5)[0] == 130


@pytest.mark.parametrize(
    ("launcher", "cause"),
    [
        (OURS, "Rank 1 was killed by SIGKILL"),
        pytest.param(DEEPSPEED, "Rank 1 died", marks=pytest.mark.long),
    ],
)
def test_a_dead_rank_ends_the_job_within_30_s(endless, launcher, cause):
    job = endless[1](*launcher)
    job.before = len(jobs.metrics(endless[0]))
    job.after_step()[1].kill()
    code, output = job.ended(30)
    assert code != 0 and output.count(cause) == 1 and "Traceback" not in output, output


def test_a_full_disk_keeps_the_last_checkpoint(endless):
    job = endless[1](*OURS[:3], 1, overrides=["train.save_every=1"])
    (rank,) = job.after_step()
    size = (Run(endless[0]).checkpoints()[0] / "weights.safetensors").stat().st_size
    assert (endless[0] / "metrics.jsonl").stat().st_size < size - 2000
    rank.rlimit(resource.RLIMIT_FSIZE, (size - 1, size - 1))
    code, output = job.ended()
    assert code == 1 and "The disk is full" in output and "Traceback" not in output, output
    assert [read_state(folder)["format"] for folder in Run(endless[0]).checkpoints()] == [1, 1]
    assert not list(endless[0].glob("checkpoints/.*"))


def failure(tmp_path, tiny, rows_file, fault, phase, **train):
    recipe = load_recipe(
        jobs.write_recipe(
            tmp_path / "run.yaml", tiny("llama"), rows_file, train={"steps": 1} | train
        )
    )
    request = {
        "verb": "train",
        "recipe": recipe.model_dump(),
        "cpu": True,
        "options": {"fresh": False},
    }
    with pytest.raises(SafetuneError) as caught:
        run_children(
            "support.faulty",
            request | {"fault": fault, "phase": phase},
            2,
            {"PYTHONPATH": str(jobs.ROOT / "tests")},
        )
    return str(caught.value)


@pytest.mark.parametrize("phase", ["load", "forward", "backward", "save"])
def test_running_out_on_one_rank_ends_all_with_one_message(tmp_path, tiny, rows_file, capfd, phase):
    message = failure(tmp_path, tiny, rows_file, "memory", phase)
    assert message.startswith(f"Rank 1 ran out of memory in phase {phase}.") and "Try: " in message
    assert "Traceback" not in message + capfd.readouterr().err


def test_a_hung_rank_is_named(tmp_path, tiny, rows_file):
    message = failure(tmp_path, tiny, rows_file, "hang", "backward", timeout=10)
    assert message == "Rank 1 hung in phase backward: no progress for 10 s (train.timeout)."


def test_a_crash_shows_its_own_traceback_and_not_the_others(tmp_path, tiny, rows_file, capfd):
    message = failure(tmp_path, tiny, rows_file, "bug", "forward")
    assert message.startswith("Rank 1 failed.") and message.endswith("ZeroDivisionError: planted")
    assert "Traceback" not in capfd.readouterr().err
