"""Runs safetune for the tests: through its command, or many jobs in one launch of real ranks."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import psutil
import yaml

from safetune import SafetuneError
from safetune.recipe.load import load_recipe
from support import forks

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
COMMAND_SECONDS = 600
SMALL_JOB = {
    "model": {"dtype": "fp32"},
    "adapter": {"r": 4},
    "data": {"shuffle": False},
    "train": {
        "steps": 4,
        "global_batch": 5,
        "micro_batch": 2,
        "lr": 1e-2,
        "schedule": "constant",
        # Adam divides by the gradient's size. With its usual epsilon, the rounding noise in a
        # gradient of zero would move the weights.
        "eps": 1e-6,
    },
    "memory": {"budget": "min", "preflight": False},
}


def write_recipe(path, model, data, /, **sections):
    """Write the recipe of a small job, with `sections` laid over it, and return its path.

    The job's output is that path without its suffix.
    """
    values = {name: dict(section) for name, section in SMALL_JOB.items()}
    values["model"]["path"] = str(model)
    values["data"]["train"] = str(data)
    values["output"] = str(Path(path).with_suffix(""))
    method = sections.get("adapter", {}).get("method", "lora")
    if method not in ("lora", "dora"):
        values["adapter"] = {}
    for name, section in sections.items():
        if isinstance(section, dict):
            values[name] = values.get(name, {}) | section
        else:
            values[name] = section
    Path(path).write_text(yaml.safe_dump(values))
    return str(path)


def metrics(run):
    """Return the lines of a run's metrics.jsonl, without one that is still being written."""
    path = Path(run, "metrics.jsonl")
    if not path.exists():
        return []
    whole_lines = path.read_text().split("\n")[:-1]
    return [json.loads(line) for line in whole_lines]


# Commands


def safetune(*arguments, code=0, program="safetune", timeout=COMMAND_SECONDS, **options):
    """Run a command in a new process, check its exit code, and return the `CompletedProcess`."""
    command = [BIN / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def forked_safetune(*arguments, code=0, cwd=None):
    """Do as `safetune` does, but fork the command, its ranks and its plans, which is quicker.

    Use it where the test is about what a command says or writes, and not about how it starts.
    """
    if not forks.is_standing_in():
        return safetune(*arguments, code=code, cwd=cwd)
    words = [str(argument) for argument in arguments]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = forks.ForkedProcess("safetune", words, dict(os.environ), stdout, stderr, cwd)
        exit_code = process.wait(COMMAND_SECONDS)
        process.kill()
        stdout.seek(0)
        stderr.seek(0)
        done = subprocess.CompletedProcess(words, exit_code, stdout.read(), stderr.read())
    assert done.returncode == code, done.stdout + done.stderr
    return done


class Background:
    """A command that writes to the folder `run`, while a test watches and disturbs it."""

    def __init__(self, run, program, *arguments, **options):
        self.run = Path(run)
        self.log = Path(f"{run}.log")
        self.before = len(metrics(run))  # the steps that the run had already
        self.descendants = []
        command = [BIN / program, *map(str, arguments)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, **options
            )

    def after_step(self, step=None, seconds=300):
        """Wait for a step, by default the second new one, and return the ranks' processes."""
        deadline = time.monotonic() + seconds
        while len(metrics(self.run)) < (step or self.before + 2):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)
        self.descendants = psutil.Process(self.process.pid).children(recursive=True)
        ranks = [process for process in self.descendants if "LOCAL_RANK" in process.environ()]
        return sorted(ranks, key=lambda process: process.environ()["RANK"])

    def ended(self, seconds=30):
        """Wait until no process of the job is left, and return its exit code and its output."""
        deadline = time.monotonic() + seconds
        try:
            code = self.process.wait(seconds)
            while any(map(_is_alive, self.descendants)):
                assert time.monotonic() < deadline, "a process outlived its launcher"
                time.sleep(0.05)
        finally:
            for process in filter(_is_alive, self.descendants):
                process.kill()
        return code, self.log.read_text()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


# Many calls in one launch


class Crash(dict):
    """The result of a call that ended its launch. Reading any other key fails with the cause."""

    def __missing__(self, key):
        raise AssertionError(self["error"])


def on_ranks(count, folder, calls, gpu=False):
    """Make the calls `{name: (function, *arguments)}` one after another on `count` real ranks.

    Returns `{name: [the result of each rank]}`. Arguments and results travel as JSON. A call that
    raises, kills a rank or has a race gives a `Crash`, and the rest run in another launch.
    `gpu` is True for ranks on GPUs, or the name of the simulated GPU to use.
    """
    from safetune.cluster.launch import run_children

    named_calls = []
    test_folders = set()
    for function, *arguments in calls.values():
        named_calls.append([f"{function.__module__}:{function.__name__}", *arguments])
        if "." not in function.__module__:  # a test module, which pytest imports by its bare name
            test_folders.add(str(Path(inspect.getfile(function)).parent))

    env = _environment_of_ranks(count, gpu)
    files = [results_file(folder, rank) for rank in range(count)]
    results = []
    while len(results) < len(calls):
        for file in files:
            file.write_text("")
        request = {
            "calls": named_calls[len(results) :],
            "folder": str(folder),
            "path": sorted(test_folders),
        }
        crash = None
        try:
            run_children("support.rank", request, count, env)
        except SafetuneError as error:
            crash = Crash(error=str(error), code=None)
        results += _results_of_finished_calls(files)
        if crash is not None:
            results.append([crash] * count)
    return dict(zip(calls, results, strict=True))


def results_file(folder, rank):
    return Path(folder, f"rank{rank}.results")


def _environment_of_ranks(count, gpu):
    from support import cards

    if gpu:
        env = cards.environment(cards.USUAL if gpu is True else gpu, count)
    else:
        env = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    python_path = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return env | {"PYTHONPATH": forks.with_tests_on_path(python_path)}


def _results_of_finished_calls(files):
    """Return each rank's result, for each call that all ranks have finished."""
    lines_by_rank = [file.read_text().splitlines() for file in files]
    return [list(map(json.loads, lines)) for lines in zip(*lines_by_rank, strict=False)]


# Functions for `on_ranks` to call. They import torch only once they are inside a rank.


@cache
def ranks_here():
    """Join the other ranks of this launch, once, and return the `Ranks`."""
    from safetune.cluster.ranks import join

    return join(60)


def run_here(verb, recipe, overrides=(), **options):
    """Run a job's function in this rank. A refusal is its result, so that the launch goes on."""
    try:
        if isinstance(recipe, str):
            recipe = load_recipe(recipe, overrides)
        watchdog = SimpleNamespace(signal=None, note_progress=lambda: None)
        return verb(recipe, ranks_here(), watchdog, **options)
    except SafetuneError as error:
        return {"error": str(error), "code": error.exit_code}


def train(recipe, *overrides, fresh=False):
    """Do what `safetune train` does, and return the run's folder."""
    from safetune.jobs.train import train

    return run_here(train, recipe, overrides, fresh=fresh)


def evaluate(run, *overrides):
    """Do what `safetune eval` does, and return its figures."""
    return judge(run, overrides)


def judge(run, overrides=(), options=None):
    """Do as `evaluate` does, with options such as the metrics to score."""
    from safetune.api.saved_weights import recipe_for_inference
    from safetune.jobs.judge import evaluate

    recipe, checkpoint = recipe_for_inference(run, overrides, False)
    return run_here(evaluate, recipe, checkpoint=checkpoint, **(options or {}))


def generate(run, prompt, image=None, completion=None, options=None):
    """Do what `safetune generate` does, by default for 8 tokens, and return its answer."""
    from safetune.api.saved_weights import recipe_for_inference
    from safetune.jobs.infer import generate

    recipe, checkpoint = recipe_for_inference(run, (), False)
    options = {"max_new_tokens": 8} | (options or {})
    return run_here(
        generate,
        recipe,
        checkpoint=checkpoint,
        prompt=prompt,
        image=image,
        completion=completion,
        **options,
    )
