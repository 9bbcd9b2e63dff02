"""A run's rollouts are draws from the policy of their step, by either sampler."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import peft
import pytest
import torch
from models import write_rows
from safetensors.torch import load_file
from support import cards, jobs, plain, watched
from support.gpu_jobs import LLAMA
from support.statistics import LEAST_P_VALUE, p_value
from support.vllm_server import serving

TEMPERATURE = 0.7
STEPS = 3
PROMPTS = [{"prompt": f"Count {'on ' * (n % 3)}from {n}:"} for n in range(7)]
REWARD = (
    "def digits(completions, **_):\n    return [sum(map(str.isdigit, c)) for c in completions]\n"
)
OBJECTIVE = {"kind": "grpo", "generations": 8, "max_new_tokens": 24, "temperature": TEMPERATURE}
# Each step changes the policy so much that draws from the last one can be told apart.
TRAIN = {"steps": STEPS, "global_batch": 5, "micro_batch": 16, "lr": 0.02, "save_every": 1}
# A proof loads two adapters, and each step one.
SERVERS = {
    "healthy": {"faults_by_load": {4: "restarts"}},
    "ahead": {},
    "another base": {},
    "ignores the adapter": {"fault": "ignores the adapter"},
    "ignores down_proj": {"fault": "ignores down_proj"},
    "raw logprobs": {"fault": "raw logprobs"},
    "begins to ignore it": {"faults_by_load": {4: "ignores the adapter"}},
}


def write_job(folder, name, model, **objective):
    (folder / "reward.py").write_text(REWARD)
    return jobs.write_recipe(
        folder / f"{name}.yaml",
        model,
        write_rows(folder / "prompts.jsonl", PROMPTS),
        objective=OBJECTIVE | {"rewards": [f"{folder}/reward.py:digits"]} | objective,
        train=TRAIN | {"keep_checkpoints": STEPS, "timeout": 120},
    )


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("samplers")
    with ExitStack() as stack:
        servers = {}
        calls = {}
        for name, options in SERVERS.items():
            model = tiny("granite" if name == "another base" else "llama")
            servers[name] = stack.enter_context(serving(model, **options))
            keys = {"sampler": servers[name].url, "sampler_ahead": name == "ahead"}
            calls[name] = (jobs.train, write_job(folder, name, tiny("llama"), **keys))
        calls["begins to ignore it"] += ("train.save_every=null",)  # the refusal saves it
        calls["alone"] = (jobs.train, write_job(folder, "alone", tiny("llama"), sampler_rows=7))
        sharded = {
            "local": (jobs.train, write_job(folder, "local", tiny("llama"))),
            "healthy": calls.pop("healthy"),
        }
        results = jobs.on_ranks(3, folder, sharded) | jobs.on_ranks(1, folder, calls)
    return SimpleNamespace(folder=folder, results=results, servers=servers, model=tiny("llama"))


def rollouts(ran, name, step=None):
    assert isinstance(ran.results[name][0], str), ran.results[name][0]
    lines = map(json.loads, (ran.folder / name / "rollouts.jsonl").read_text().splitlines())
    return [line for line in lines if step in (None, line["step"])]


def policy_after(ran, name, step):
    base = plain.base_model(ran.model)
    if step == 0:
        return base
    checkpoint = sorted((ran.folder / name).glob("checkpoints/step-*"))[step - 1]
    config = peft.PeftConfig.from_pretrained(ran.folder / name / "adapter")
    model = peft.get_peft_model(base, config)
    loaded = peft.set_peft_model_state_dict(model, load_file(checkpoint / "weights.safetensors"))
    assert not loaded.unexpected_keys
    return model


@torch.no_grad()
def distributions(model, lines):
    """Return what each drawn token should have been drawn from, and the tokens."""
    probabilities, tokens = [], []
    for line in lines:
        logits = model(torch.tensor([line["prompt_ids"] + line["completion_ids"]])).logits[0]
        probabilities.append((logits[len(line["prompt_ids"]) - 1 : -1] / TEMPERATURE).softmax(1))
        tokens += line["completion_ids"]
    return torch.cat(probabilities), torch.tensor(tokens)


@pytest.mark.parametrize(("name", "age"), [("local", 0), ("healthy", 0), ("ahead", 1)])
def test_rollouts_are_draws_from_the_policy_of_their_step(ran, name, age):
    lines = rollouts(ran, name, STEPS)
    drawn_by = STEPS - 1 - age
    probabilities, tokens = distributions(policy_after(ran, name, drawn_by), lines)
    assert len(tokens) > 500 and p_value(probabilities, tokens) > LEAST_P_VALUE

    # The test fails for a greedy sampler, and for one that is a step behind the policy.
    assert p_value(probabilities, probabilities.argmax(1)) < LEAST_P_VALUE
    assert p_value(*distributions(policy_after(ran, name, drawn_by + 1), lines)) < LEAST_P_VALUE


def test_local_draws_depend_on_neither_ranks_nor_batches(ran):
    lines = rollouts(ran, "local")
    assert lines == rollouts(ran, "alone")
    assert len({tuple(line["completion_ids"]) for line in lines}) > 0.9 * len(lines)


def test_each_step_sends_only_the_adapter_under_a_new_name(ran):
    server = ran.servers["ahead"]
    names = [
        request["lora_name"] for path, request in server.log if path.endswith("/load_lora_adapter")
    ]
    unloaded = [request["lora_name"] for path, request in server.log if "unload" in path]
    assert len(set(names)) == len(names) == 2 + STEPS and unloaded == names
    assert not (ran.folder / "ahead/sampler").exists()

    saved = ran.folder / "ahead/adapter"
    adapter_bytes = sum(file.stat().st_size for file in saved.glob("adapter_[cm]*"))
    assert server.loaded_bytes == [adapter_bytes] * len(names)
    for line in jobs.metrics(ran.folder / "ahead"):
        assert line["sampler_sent_mib"] == pytest.approx(adapter_bytes / 2**20, abs=1e-3)
    prompts = [request["prompt"] for path, request in server.log if path == "/v1/completions"]
    assert all(type(token) is int for prompt in prompts for token in prompt)


def test_a_run_outlasts_a_restart_and_proves_the_server_again(ran):
    lines = jobs.metrics(ran.folder / "healthy")
    assert len(lines) == STEPS
    assert all(line["sampler_kl"] < 1e-6 and line["sampler_check_kl"] < 1e-6 for line in lines)
    # After the restart: the lost adapter, the two of a proof, and the step's own again.
    assert len(ran.servers["healthy"].loaded_bytes) == 2 + STEPS + 4


@pytest.mark.parametrize(
    ("name", "error", "steps"),
    [
        ("another base", "does not draw from this policy", 0),
        ("raw logprobs", "--logprobs-mode processed_logprobs", 0),
        ("ignores the adapter", "ignores the adapter, or some of its layers", 0),
        ("ignores down_proj", "ignores the adapter, or some of its layers", 0),
        ("begins to ignore it", "does not draw from this policy", 1),
    ],
)
def test_a_server_that_is_not_our_policy_is_refused(ran, name, error, steps):
    (result,) = ran.results[name]
    assert error in result["error"] and result["code"] == 2
    assert len(jobs.metrics(ran.folder / name)) == steps
    assert len(list((ran.folder / name).glob("checkpoints/step-*"))) == steps
    assert not ran.servers[name].adapters


def waits_while_sampling(recipe):
    """Return the host waits of a batch of 200 tokens, by source line, and its answers' lengths."""
    import safetune
    from safetune.execution.batching import Batching
    from safetune.generation.requests import Decoding, Request, as_prompt

    tuner = safetune.prepare(recipe)
    requests = [
        Request(as_prompt([5] * (3 + n // 2)), Decoding(200 - 30 * n, 1.0, 0.9, seed=n))
        for n in range(6)
    ]
    tuner.sampler.end_tokens = [0]
    tuner.sampler.complete(requests[-3:], Batching(rows=3))
    before = watched.host_waits()
    completions = tuner.sampler.complete(requests, Batching(rows=3))
    waits = watched.host_waits() - before
    tuner.close()
    return waits, [len(completion.ids) for completion in completions]


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.simulated
def test_the_host_waits_for_few_of_the_tokens(tmp_path, tiny):
    calls = {"waits": (waits_while_sampling, write_job(tmp_path, "job", tiny("llama")))}
    for waits, lengths in jobs.on_ranks(2, tmp_path, calls, gpu=True)["waits"]:
        assert max(lengths) > 100
        assert 0 < sum(waits.values()) < 0.4 * max(lengths), waits


@pytest.mark.long
@pytest.mark.gpu
def test_memory_is_flat_and_sampling_peaks_as_planned(tmp_path, tiny, gpu_inputs, record_property):
    long_run = write_job(tmp_path, "long", tiny("llama"), generations=4, max_new_tokens=6)
    many_steps = "train.steps=200", "train.global_batch=2", "train.save_every=null", "train.lr=1e-3"
    wide_run = write_job(tmp_path, "wide", gpu_inputs.model(LLAMA), max_new_tokens=96)
    planned = "memory.preflight=true", "model.dtype=bf16", "train.global_batch=7", "train.steps=1"
    calls = {
        "long": (watched.train, long_run, *many_steps),
        "wide": (watched.train, wide_run, *planned, "train.micro_batch=2"),
    }
    results = jobs.on_ranks(cards.ranks(2), tmp_path, calls, gpu=True)
    assert all("error" not in by_rank[0] for by_rank in results.values()), results

    lines = jobs.metrics(tmp_path / "long")
    assert len(lines) == 200 and len({line["resting_mib"] for line in lines[2:]}) == 1
    peaks = [line["peak_mib"] for line in lines]
    assert max(peaks[100:]) <= max(peaks[:100])

    memory = json.loads((tmp_path / "wide/memory.json").read_text())
    plan = memory["plan"]
    record_property("phases", [memory["phases"], plan["phases"]])
    assert memory["phases"]["generate"] == pytest.approx(plan["phases"]["generate"], rel=0.05)
    assert memory["peak_mib"] == pytest.approx(plan["peak_mib"], rel=0.05)
