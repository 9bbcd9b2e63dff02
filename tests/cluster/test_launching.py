"""Every way to start a job reaches the one loop."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from models import token_rows
from support import jobs, plain

import safetune
from safetune.cluster.environment import configure


def assert_plain_losses(run, tiny, steps=4):
    expected = plain.train(
        plain.adapted(plain.base_model(tiny("llama"))), plain.in_batches(token_rows(), 5, steps)
    )
    assert [line["loss"] for line in jobs.metrics(run)] == pytest.approx(
        [loss for loss, _ in expected], rel=1e-3
    )


@pytest.mark.long
def test_two_deepspeed_launches_share_a_machine_and_need_no_compiler(tmp_path, tiny, rows_file):
    (tmp_path / "bin").mkdir()
    for compiler in "gcc", "g++", "c++", "cc", "ninja":
        (tmp_path / "bin" / compiler).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / "bin" / compiler).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    recipes = {
        name: jobs.write_recipe(tmp_path / f"{name}.yaml", tiny("llama"), rows_file)
        for name in "ab"
    }
    script = jobs.ROOT / "launch/train.py"
    for job in [
        jobs.Background(tmp_path / n, "deepspeed", "--num_gpus", 2, script, r, env=env)
        for n, r in recipes.items()
    ]:
        assert job.process.wait(300) == 0, job.log.read_text()
        assert_plain_losses(job.run, tiny)


@pytest.mark.parametrize(("given", "threads"), [({}, "3"), ({"OMP_NUM_THREADS": "5"}, "5")])
def test_ranks_under_deepspeeds_launcher_share_the_cores(monkeypatch, given, threads):
    monkeypatch.setattr(os, "environ", {"LOCAL_SIZE": "4"} | given)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12))
    configure()
    assert os.environ["OMP_NUM_THREADS"] == threads


def test_two_nodes_with_separate_disks_train_and_resume(tmp_path, tiny, rows_file):
    recipe = jobs.write_recipe(tmp_path / "r.yaml", tiny("llama"), rows_file, output="run")
    for steps in 2, 4:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        nodes = []
        for node in "01":
            (disk := tmp_path / node).mkdir(exist_ok=True)
            launcher = (
                f"torchrun --nnodes 2 --node_rank {node} --master_addr 127.0.0.1 "
                f"--master_port {port}"
            ).split()
            options = {"cwd": disk, "env": os.environ | {"SAFETUNE_CACHE": str(disk / "cache")}}
            nodes.append(
                jobs.Background(
                    disk / "run",
                    *launcher,
                    jobs.ROOT / "launch/train.py",
                    recipe,
                    f"train.steps={steps}",
                    **options,
                )
            )
        assert [node.process.wait(300) for node in nodes] == [0, 0], (
            nodes[0].log.read_text() + nodes[1].log.read_text()
        )
    assert "Resuming from" in nodes[0].log.read_text() and not (tmp_path / "1/run").exists()
    assert_plain_losses(tmp_path / "0/run", tiny)


@pytest.mark.long
def test_a_hostfile_starts_each_node_with_the_overrides_as_typed(tmp_path, tiny, rows_file):
    """ssh and pdsh are stand-ins that run each node's command on this machine."""
    (tmp_path / "hosts").write_text("one slots=1\ntwo slots=1\n")
    (tmp_path / "ssh").write_text("#!/bin/sh\necho 127.0.0.1\n")
    pdsh = (
        'while [ "$1" != -w ]; do shift; done; shift 2; c="$*"; '
        'bash -c "${c//%n/1}" & bash -c "${c//%n/0}" && wait $!'
    )
    (tmp_path / "pdsh").write_text(f"#!/bin/bash\n{pdsh}\n")
    for name in "ssh", "pdsh":
        (tmp_path / name).chmod(0o755)
    recipe, env = (
        jobs.write_recipe(tmp_path / "r.yaml", tiny("llama"), rows_file),
        os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    done = jobs.safetune(
        "train", recipe, "output=my run ${train.lr}", "--hostfile", "hosts", cwd=tmp_path, env=env
    )
    assert "on 2 CPU ranks" in done.stderr
    assert_plain_losses(tmp_path / "my run 0.01", tiny)


def test_the_python_verb_with_each_tracker_in_its_offline_mode(
    tmp_path, tiny, rows_file, monkeypatch
):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    recipe = jobs.write_recipe(tmp_path / "r.yaml", tiny("llama"), rows_file)
    (tmp_path / "r").mkdir()
    (tmp_path / "r/recipe.yaml").write_text("# mine")
    run = safetune.train(recipe, ["trackers=[tensorboard, wandb, mlflow]"], num_gpus=1, cpu=True)
    assert_plain_losses(run, tiny)
    assert (run / "recipe.original.yaml").read_text() == "# mine"
    losses = pytest.approx([line["loss"] for line in jobs.metrics(run)])
    assert [
        event.value for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    ] == losses
    client = mlflow.MlflowClient(f"sqlite:///{run / 'mlflow.db'}")
    assert [
        point.value
        for point in client.get_metric_history(client.search_runs(["0"])[0].info.run_id, "loss")
    ] == losses
    logged = next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(repr(line["loss"]).encode() in logged for line in jobs.metrics(run))


def test_a_loop_and_a_loss_of_ones_own(tmp_path, tiny, rows_file):
    def focal(model, row):
        labels = torch.tensor(row["labels"][1:])
        chances = (
            model(input_ids=torch.tensor([row["input_ids"]]))
            .logits[0, :-1]
            .softmax(-1)[labels != -100]
        )
        right = chances[range(len(chances)), labels[labels != -100]]
        return -((1 - right) ** 2 * right.log()).sum(), len(right)

    recipe = jobs.write_recipe(tmp_path / "own.yaml", tiny("llama"), rows_file)
    done = jobs.safetune(
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
        jobs.ROOT / "examples/own_loop.py",
        recipe,
        program="torchrun",
    )
    model = plain.adapted(plain.base_model(tiny("llama")))
    expected = plain.train(model, plain.in_batches(token_rows(), 5, 4), loss=focal)
    assert [float(x) for x in re.findall(r"loss (\S+)", done.stdout)] == pytest.approx(
        [loss for loss, _ in expected], rel=1e-4
    )
    assert (
        plain.distance(plain.adapter_in(tmp_path / "own/adapter"), plain.adapter_of(model)) < 1e-3
    )


def test_without_a_recipe_the_launcher_script_says_what_it_runs(tmp_path):
    done = subprocess.run(
        [sys.executable, jobs.ROOT / "launch/train.py", "--local_rank=0", "train.lr=x"],
        capture_output=True,
        text=True,
    )
    assert (
        done.returncode == 2
        and "runs llama7b_lora_zero3" in done.stderr
        and "train.lr should be" in done.stderr
    )


def test_doctor_trains_on_two_ranks():
    said = jobs.safetune("doctor").stdout
    assert re.search(r"ok +torch 2\..*bitsandbytes quantizes.*ok +A training step ran", said, re.S)
    assert "Load it" not in said  # its model is gone
