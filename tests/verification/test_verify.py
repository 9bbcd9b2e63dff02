"""`safetune verify` passes on a sound install, and names the check that a planted fault breaks."""

import json
import os

import pytest
from support import cards, jobs

from safetune.cluster.gpus import gpu_ranks
from safetune.verification.full_size import blocks_that_fit
from safetune.verification.results import CHECKS

# Laid into each rank by sitecustomize.
# The leak and the wrong gradient are in the product's own layers.
FAULTS = """
import os, shutil, sys

def plant(frame, event, argument):
    if frame.f_code.co_name != "join" or "safetune" not in frame.f_code.co_filename:
        return
    sys.setprofile(None)
    import torch
    from safetune.model.weights import linear
    from safetune.training.tuner import Tuner
    from safetune.verification import full_size, speed

    backward, step, plan, kept = linear._Project.backward, Tuner.step, full_size.plan_in_child, []

    def wrong(ctx, grad):
        # A fault in layers that are not sharded would have the start-up proof refuse every job.
        sharded = hasattr(ctx.skippable.weight, "ds_tensor")
        return backward(ctx, 1.02 * grad if sharded else grad)

    def leaky(self, *arguments, **options):
        kept.append(torch.ones(2**13 * self.ranks.rank))
        return step(self, *arguments, **options)

    def too_low(*arguments, **options):
        right = plan(*arguments, **options)
        return right | {"peak_mib": 0.8 * right["peak_mib"]}

    linear._Project.backward, Tuner.step, full_size.plan_in_child\
 = staticmethod(wrong), leaky, too_low
    speed.check_speed = lambda *_: 1 / 0 if shutil.copy("record.json", "so far.json") else None

if "safetune.jobs" in sys.orig_argv:
    class Later:  # tracing the imports would take long
        def find_spec(self, name, *_):
            if name == "safetune.verification.speed":
                sys.setprofile(plant)
    sys.meta_path.insert(0, Later())
"""


def verify(tmp_path, *flags, **options):
    done = jobs.safetune(
        "verify", "--output", tmp_path / "record.json", *flags, cwd=tmp_path, **options
    )
    return done.stdout + done.stderr, json.loads((tmp_path / "record.json").read_text())


def assert_every_check_holds(said, record, folder, skipped=()):
    if record["device"] == "cpu" or record["simulated"]:
        skipped += ("compiled", "experts compiled")
    expected = [(name, "skip" if name.startswith(skipped) else "ok") for name in CHECKS]
    assert [(check["name"], check["status"]) for check in record["checks"]] == expected
    assert record["passed"] and not record["pending"] and record["versions"]["torch"] in said
    for check in record["checks"][-2:]:
        assert check["figures"]["plain_peft"]["tokens_per_second"] > 0
    assert [path.name for path in folder.iterdir()] == ["record.json"]


@pytest.mark.long
def test_every_check_holds(tmp_path):
    said, record = verify(tmp_path, "--cpu", "--num_gpus=2")
    assert_every_check_holds(said, record, tmp_path)
    assert record["device"] == "cpu"


@pytest.mark.gpu
@pytest.mark.long
def test_every_check_holds_on_cards(tmp_path):
    said, record = verify(tmp_path, env=os.environ | cards.environment(count=2))
    assert_every_check_holds(
        said, record, tmp_path, skipped=("split rows",) if record["ranks"] == 1 else ()
    )
    assert record["simulated"] != cards.REAL and "race" not in said
    checks = {check["name"]: check for check in record["checks"]}
    assert checks["plan qlora"]["figures"]["reserved_mib"] >= int(
        checks["plan qlora"]["figures"]["tensors_mib"]
    )
    if not cards.REAL:
        assert record["device"].startswith("simulated") and "hardware.tflops" not in said
        for name in "rates", "speed", "speed qlora":
            assert (
                "simulated" in checks[name]["summary"]
                and checks[name]["figures"]["timed_on"] == "cpu"
            )


@pytest.mark.parametrize(
    ("card", "ranks", "quantize", "ours", "beside_plain_peft"),
    [
        ("h100", 1, "none", 32, 32),
        ("rtx4090", 1, "none", 32, 32),
        ("rtx3080", 1, "none", 12, 5),
        ("rtx3080", 8, "none", 32, 4),
        ("rtx3080", 1, "nf4", 32, 17),
    ],
)
def test_the_measured_job_has_the_blocks_that_fit(card, ranks, quantize, ours, beside_plain_peft):
    """Of a 3080's 9,060 MiB for tensors, blocks of 456 get 5,556, or 2,556 beside plain PEFT.

    On several ranks NCCL takes 476 of them.
    """
    target = gpu_ranks(card, ranks)
    assert [blocks_that_fit(target, quantize, plain) for plain in (False, True)] == [
        ours,
        beside_plain_peft,
    ]


def test_planted_faults_are_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    names = ["plan qlora", "lora fp32", "flat memory", "speed qlora"]
    flags = ["--cpu", "--num_gpus=2", *(f"--check={name}" for name in names), "--check=resume"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    said, record = verify(tmp_path, *flags, code=1, env=os.environ | {"PYTHONPATH": path})
    found = {check["name"]: check for check in record["checks"]}
    assert (
        f"Failed: {', '.join(names)}." in said
        and found["resume"]["status"] == "ok"
        and not record["passed"]
    )
    assert (
        "is OFF" in found["plan qlora"]["summary"] and "gradient" in found["lora fp32"]["summary"]
    )
    assert (
        "rank 1 grew" in found["flat memory"]["summary"]
        and "ZeroDivisionError" in found["speed qlora"]["summary"]
    )
    # What a run that was cut off in its last check would have left.
    so_far = json.loads((tmp_path / "so far.json").read_text())
    assert (
        so_far["checks"] == record["checks"][:-1]
        and so_far["pending"] == ["speed qlora"]
        and not so_far["passed"]
    )


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--check=qlroa", "No check is called qlroa"), ("--output=/dev/null/x", "cannot be written")],
)
def test_a_mistake_is_refused_before_any_check(tmp_path, flag, words):
    done = jobs.safetune("verify", flag, code=2, cwd=tmp_path)
    assert words in done.stderr and not done.stdout
