"""A run whose planned layout runs out of memory goes on with `min`, on two GPUs."""

import json
import os
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from models import LLAMA, byte_tokenizer, token_rows
from support import cards, jobs, plain
from support.watched import all_free_memory
from torch.utils._python_dispatch import TorchDispatchMode

from safetune.recipe.load import load_recipe

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(cards.REAL and cards.ranks(2) < 2, reason="1 GPU"),
]
FALLS_BACK = "so the run falls back to memory.budget=min"
BOTH = [0, 1]


@contextmanager
def watched():
    """Yield a record of what is said, and of the bytes that are left of an attempt given up.

    The tensors in its `taken` are released when an attempt is given up.
    """
    from safetune.cluster.device import release_cache
    from safetune.jobs.attempt import Attempt

    free = Attempt.free
    record = {"left": [], "taken": []}
    release_cache(jobs.ranks_here().device)

    def free_and_measure(attempt):
        record["taken"].clear()
        free(attempt)
        record["left"].append(torch.cuda.memory_allocated() - before)

    before = torch.cuda.memory_allocated()
    with patch.object(Attempt, "free", free_and_measure), redirect_stderr(StringIO()) as said:
        yield record
    record["taken"].clear()
    record["said"] = said.getvalue()


def own_loop(recipe):
    import safetune

    tuner = safetune.prepare(recipe)
    losses = [tuner.step(batch).loss for batch in tuner.batches()]
    result = {"losses": losses, "execution": tuner.execution.to_json()}
    tuner.close()
    return result


def afresh(*arguments):
    return jobs.train(*arguments, fresh=True)


def full_in(phase, ranks, attempts, verb, *arguments):
    """Call `verb`, and use up the memory of these ranks in this phase of so many attempts."""
    from safetune.memory.meter import Meter

    enter = Meter.enter
    verbs = {"train": jobs.train, "afresh": afresh, "prepare": own_loop}

    def enter_and_fill(meter, name):
        enter(meter, name)
        is_due = name == phase and len(record["left"]) < attempts
        if is_due and jobs.ranks_here().rank in ranks and not record["taken"]:
            record["taken"] += all_free_memory()

    with watched() as record, patch.object(Meter, "enter", enter_and_fill):
        record["result"] = verbs[verb](*arguments)
    return record


def with_less_than_reported(ranks, lean_run, *arguments):
    """Train while these ranks have only a little more memory than `lean_run` took."""
    reported = torch.cuda.mem_get_info()
    hidden = None
    if jobs.ranks_here().rank in ranks:
        room = 1.1 * 2**20 * json.loads(Path(lean_run, "memory.json").read_text())["peak_mib"]
        hidden = torch.empty(reported[0] - int(room), dtype=torch.uint8, device="cuda")
    with watched() as record, patch.object(torch.cuda, "mem_get_info", lambda _: reported):
        record["result"] = jobs.train(*arguments)
    del hidden
    return record


def with_a_crashing_planner(*arguments):
    from safetune.errors import SafetuneError
    from safetune.sizing import preflight

    crash = SafetuneError("The plan failed.\nTraceback (most recent call last):\nKeyError: 'x'")
    with watched() as record, patch.object(preflight, "plan_for_free_memory", side_effect=crash):
        record["result"] = jobs.train(*arguments)
    return record


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose weights take more than all else, so that `min` needs clearly less."""
    folder = tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 3}
    config = hf.LlamaConfig(**LLAMA | sizes | {"initializer_range": 0.02})
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def write_default_recipe(path, model, rows_file):
    return jobs.write_recipe(
        path,
        model,
        rows_file,
        data={"eval": rows_file, "max_length": 33, "max_rows": 10},
        train={"micro_batch": "auto", "steps": 2, "lr": 1e-3},
        memory={"budget": None},
    )


@pytest.fixture(scope="module")
def ran(tmp_path_factory, model, rows_file):
    folder = tmp_path_factory.mktemp("fall back")
    recipe = write_default_recipe(folder / "job.yaml", model, rows_file)
    lean = str(folder / "min")

    def job(name):
        return recipe, f"output={folder / name}"

    calls = {
        "min": (jobs.train, *job("min"), "memory.budget=min", "memory.preflight=true"),
        "too small": (with_less_than_reported, BOTH, lean, *job("too small")),
        "one too small": (with_less_than_reported, [1], lean, *job("one too small")),
        "begun": (jobs.train, *job("resumed"), "memory.budget=min", "train.steps=1"),
        "resumed": (full_in, "backward", [0], 1, "train", *job("resumed")),
        "afresh": (full_in, "eval", [1], 1, "afresh", *job("afresh")),
        "auto": (full_in, "forward", [1], 1, "train", *job("auto"), "memory.budget=auto"),
        "unplanned": (with_a_crashing_planner, *job("unplanned"), "memory.preflight=false"),
        "checked": (with_a_crashing_planner, *job("checked"), "memory.preflight=true"),
        "limited": (with_a_crashing_planner, *job("limited"), "memory.budget=2GiB"),
        "roomy": (jobs.train, *job("roomy")),
        "prepare": (full_in, "backward", [1], 1, "prepare", recipe),
        "both attempts": (full_in, "forward", BOTH, 2, "train", *job("both attempts")),
    }
    with patch.dict(os.environ, SIMULATED_GPU_MIB="2048"):
        return folder, jobs.on_ranks(2, folder, calls, gpu=True)


@pytest.fixture(scope="module")
def plain_losses(model):
    batches = plain.in_batches(token_rows()[:10], 5, 2)
    steps = plain.train(plain.adapted(plain.base_model(model)), batches, lr=1e-3)
    return pytest.approx([loss for loss, _ in steps], rel=1e-4)


def read(run, name):
    return json.loads((run / name).read_text())


def assert_fell_back_cleanly(records, rank):
    [line] = [line for line in records[0]["said"].splitlines() if FALLS_BACK in line]
    assert line.startswith(f"Rank {rank} ran out of memory in phase ")
    assert [record["left"] for record in records] == [[0], [0]]


@pytest.mark.parametrize(
    ("name", "rank"),
    [("too small", 0), ("one too small", 1), ("resumed", 0), ("afresh", 1), ("auto", 1)],
)
def test_a_run_falls_back_in_one_line_and_is_that_of_min(ran, plain_losses, name, rank):
    folder, results = ran
    run = folder / name
    lean = folder / "min"
    assert_fell_back_cleanly(results[name], rank)
    assert ", chose " in results[name][0]["said"]
    assert [line["loss"] for line in jobs.metrics(run)] == plain_losses
    assert jobs.metrics(run)[-1]["loss"] == jobs.metrics(lean)[-1]["loss"]
    assert read(run, "execution.json") == read(lean, "execution.json")
    for key in ("peak_mib", "chosen", "execution"):
        assert read(run, "memory.json")["plan"][key] == read(lean, "memory.json")["plan"][key]


def test_an_unset_budget_stores_its_choices_in_the_execution_plan_and_not_the_recipe(ran):
    folder, _ = ran
    assert read(folder / "roomy", "execution.json")["activations"]["plain_blocks"] > 0
    expected = load_recipe(folder / "job.yaml")
    for name in "roomy", "too small":
        stored = load_recipe(folder / name / "recipe.yaml")
        stored = stored.changed({"memory.host_budget": expected.memory.host_budget})  # by the RAM
        for section in "zero", "memory", "train":
            assert stored.model_dump()[section] == expected.model_dump()[section]


def test_a_crash_of_the_planner_stops_only_a_run_that_asked_for_a_check_or_a_limit(ran):
    folder, results = ran
    assert "Planning failed (KeyError: 'x'), so the run goes on" in results["unplanned"][0]["said"]
    assert read(folder / "unplanned", "execution.json") == read(folder / "min", "execution.json")
    assert (
        jobs.metrics(folder / "unplanned")[-1]["loss"] == jobs.metrics(folder / "min")[-1]["loss"]
    )
    for name in "checked", "limited":
        assert results[name][0]["result"]["error"].startswith("The plan failed.")


def test_a_fresh_run_does_not_take_its_first_attempt_for_an_old_run(ran):
    assert not list(ran[0].glob("afresh.old*"))


def test_prepare_falls_back_before_it_returns(ran, plain_losses):
    folder, results = ran
    assert_fell_back_cleanly(results["prepare"], rank=1)
    assert results["prepare"][0]["result"]["losses"] == plain_losses
    assert results["prepare"][0]["result"]["execution"] == read(folder / "min", "execution.json")


def test_if_min_runs_out_too_that_is_explained(ran):
    record = ran[1]["both attempts"][0]
    assert FALLS_BACK in record["said"]
    assert record["result"]["error"].startswith("Rank 0 ran out of memory in phase forward.")


class RunsOutAt(TorchDispatchMode):
    """Counts operators, and runs out of memory in place of the one with this number."""

    def __init__(self, number):
        super().__init__()
        self.number = number
        self.count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_new = not (op.is_view or op._schema.is_mutable)
        if is_new and torch.is_tensor(result) and result.is_cuda:
            self.count += 1
            if self.count == self.number:
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


def run_out_all_along(recipe, overrides, chosen, points):
    """Stop rank 1 at so many points of a start. Returns what each left, and two losses."""
    from safetune.jobs.attempt import Attempt, StoppedInStep
    from safetune.resolve.inputs import read_data
    from safetune.resolve.job import resolve
    from safetune.sizing.preflight import steady_target_of

    ranks = jobs.ranks_here()
    job = resolve(load_recipe(recipe, overrides), steady_target_of(ranks))
    data = read_data(job, progress=False)
    job = job.with_data(data).proven(ranks)

    def start(mode):
        def work(attempt):
            with mode if ranks.rank == 1 else nullcontext():
                tuner = attempt.load(data)
                mode.loading = mode.count
                tuner.evaluate(next(tuner.batches()))
                return tuner.step(next(tuner.batches())).loss

        attempt = Attempt(job, {"chosen": chosen, "peak_mib": 1}, ranks)
        try:
            loss = attempt.run(work)
        except StoppedInStep:
            loss = None
        attempt.free()
        return loss

    start(RunsOutAt(0))  # a process makes some tables only once, so its first start is longer
    whole = RunsOutAt(0)
    losses = [start(whole)]
    loading, total = ranks.gather([whole.loading, whole.count])[1]
    numbers = [1 + (loading - 1) * index // points for index in range(points + 1)]
    numbers += [loading + (total - loading) * index // points for index in range(1, points + 1)]
    with watched() as record:
        stopped = [start(RunsOutAt(number)) is None for number in numbers]
    losses.append(start(RunsOutAt(0)))
    return {"left": record["left"], "stopped": stopped, "losses": losses}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "overrides", "chosen"),
    [
        ("llama", [], {"zero.stage": 2, "memory.plain_blocks": 1}),
        ("llama", ["model.quantize=nf4"], {"memory.offload_activations": True}),
        ("qwen3_moe", ["adapter.expert_r=2", "zero.sequence_parallel=2"], {"zero.prefetch": 2}),
    ],
)
def test_one_rank_may_run_out_at_any_point(tmp_path, tiny, rows_file, family, overrides, chosen):
    recipe = write_default_recipe(tmp_path / "job.yaml", tiny(family), rows_file)
    calls = {"sweep": (run_out_all_along, recipe, overrides, chosen, 8)}
    for result in jobs.on_ranks(2, tmp_path, calls, gpu=True)["sweep"]:
        assert all(result["stopped"])
        assert result["left"] == [0] * len(result["stopped"])
        assert result["losses"][0] == result["losses"][1]
