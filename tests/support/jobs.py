"""Runs safetune for the tests: through its command, or many jobs in one launch of real ranks."""

import importlib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Adam divides by the gradient's size, so with its usual epsilon rounding noise in a zero gradient would count.
SMALL = {
    "adapter": {"r": 4},
    "data": {"shuffle": False},
    "train": {
        "steps": 4,
        "global_batch": 5,
        "micro_batch": 2,
        "lr": 1e-2,
        "schedule": "constant",
        "eps": 1e-6,
    },
    "memory": {"preflight": False},
}


def write_recipe(path, model, data, /, **sections):
    """A small job whose output is the recipe's path without its suffix."""
    values = {name: dict(section) for name, section in SMALL.items()} | {
        "model": {"path": str(model), "dtype": "fp32"}
    }
    values["data"]["train"], values["output"] = str(data), str(Path(path).with_suffix(""))
    if sections.get("adapter", {}).get("method", "lora") not in ("lora", "dora"):
        values["adapter"] = {}
    for name, section in sections.items():
        values[name] = values.get(name, {}) | section if isinstance(section, dict) else section
    Path(path).write_text(yaml.safe_dump(values))
    return str(path)


def safetune(*arguments, code=0, program="safetune", timeout=600, **options):
    command = [BIN / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


class Background:
    """A command that a test watches and disturbs."""

    def __init__(self, run, *command, **options):
        self.run, self.log, self.before = Path(run), Path(f"{run}.log"), len(metrics(run))
        with self.log.open("w") as log:
            words = [BIN / command[0], *map(str, command[1:])]
            self.process = subprocess.Popen(
                words, stdout=log, stderr=log, start_new_session=True, **options
            )

    def after_step(self, step=None, seconds=300):
        """Wait for a step, by default for two more than the run had. Returns the ranks' processes."""
        deadline = time.monotonic() + seconds
        while len(metrics(self.run)) < (step or self.before + 2):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)
        self.family = psutil.Process(self.process.pid).children(recursive=True)
        ranks = [process for process in self.family if "LOCAL_RANK" in process.environ()]
        return sorted(ranks, key=lambda process: process.environ()["RANK"])

    def ended(self, seconds=30):
        """The exit code and the output, once no process of the job is left."""
        deadline = time.monotonic() + seconds
        try:
            code = self.process.wait(seconds)
            while any(map(_is_alive, self.family)):
                assert time.monotonic() < deadline, "a process outlived its launcher"
                time.sleep(0.05)
        finally:
            for process in filter(_is_alive, self.family):
                process.kill()
        return code, self.log.read_text()


def metrics(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Crash(dict):
    """The result of a call that ended its launch. A test that looks into it for more fails with the cause."""

    def __missing__(self, key):
        raise AssertionError(self["error"])


def on_ranks(count, folder, calls, gpu=False):
    """Run {name: (function, *arguments)} one after another on `count` ranks. Returns {name: each rank's result}.

    A call that raises, kills a rank or has a race fails alone: the rest run in another launch.
    `gpu` is true for ranks on cards, or names the kind of simulated card.
    """
    from safetune import SafetuneError
    from safetune.cluster.launch import run_children
    from support import cards

    listed = [
        [f"{function.__module__}:{function.__name__}", *arguments]
        for function, *arguments in calls.values()
    ]
    # A rank imports a test module by its bare name, as pytest does.
    path = [str(Path(inspect.getfile(function)).parent) for function, *_ in calls.values()]
    path = sorted(set(path) - {str(Path(__file__).parent)})
    if gpu:
        env = cards.environment(cards.USUAL if gpu is True else gpu, count)
    else:
        env = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    inherited = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [inherited, str(ROOT / "tests")]))
    files, results = [Path(folder, f"rank{rank}.results") for rank in range(count)], []
    while len(results) < len(listed):
        crashes = []
        for file in files:
            file.write_text("")
        try:
            run_children(
                "support.jobs",
                {"calls": listed[len(results) :], "folder": str(folder), "path": path},
                count,
                env,
            )
        except SafetuneError as error:
            crashes = [[Crash(error=str(error), code=None)] * count]
        lines = zip(*(file.read_text().splitlines() for file in files), strict=False)
        results += [list(map(json.loads, of_ranks)) for of_ranks in lines] + crashes
    return dict(zip(calls, results, strict=True))


def _here(verb, recipe, overrides, **options):
    """A verb in this rank, with a user's mistake as its result, so that the launch goes on."""
    from types import SimpleNamespace

    from safetune import SafetuneError
    from safetune.recipe.load import load_recipe

    try:
        loaded = load_recipe(recipe, overrides) if isinstance(recipe, str) else recipe
        return verb(loaded, ranks_here(), SimpleNamespace(signal=None), **options)
    except SafetuneError as error:
        return {"error": str(error), "code": error.exit_code}


def ranks_here(joined=[]):  # noqa: B006
    from safetune.cluster.ranks import join

    joined += [] if joined else [join(60)]
    return joined[0]


def train(recipe, *overrides, fresh=False):
    from safetune.jobs.train import train

    return _here(train, recipe, overrides, fresh=fresh)


def evaluate(run, *overrides):
    return judge(run, overrides)


def judge(run, overrides=(), options=None):
    from safetune.api import _trained
    from safetune.jobs.judge import evaluate

    recipe, checkpoint = _trained(run, overrides, False)
    return _here(evaluate, recipe, (), checkpoint=checkpoint, **options or {})


def generate(run, prompt, image=None, completion=None, options=None):
    from safetune.api import _trained
    from safetune.jobs.infer import generate

    recipe, checkpoint = _trained(run, (), False)
    return _here(
        generate,
        recipe,
        (),
        checkpoint=checkpoint,
        prompt=prompt,
        image=image,
        completion=completion,
        **{"max_new_tokens": 8} | (options or {}),
    )


def _proven_once(prove):
    """Most jobs of a launch are on one model."""
    from safetune.proof.prove import may_use_layer_major

    verdicts = {}

    def remembered(recipe, base, modality):
        adapter = recipe.adapter.model_dump(
            include={
                "method",
                "targets",
                "target_pattern",
                "exclude",
                "modules_to_save",
                "expert_r",
            }
        )
        key = str(
            [
                recipe.model.path,
                recipe.model.attn_implementation,
                recipe.memory.checkpointing,
                adapter,
            ]
        )
        key += str(
            [
                recipe.train.micro_batch == "auto",
                may_use_layer_major(recipe),
                recipe.adapter.positions_taken,
            ]
        )
        key += str([base.config.problem_type, modality.most_media, recipe.keys_for_images()])
        if key not in verdicts:
            verdicts[key] = prove(recipe, base, modality)
        return verdicts[key]

    return remembered


if __name__ == "__main__":
    from safetune.cluster.environment import configure, importing_libraries, quieten
    from safetune.cluster.launch import leave_outcome, start_as_child

    request = start_as_child()
    sys.path += request["path"]
    configure()
    quieten()
    with importing_libraries():
        # Charts take longer than these jobs. The tests of the command draw them.
        importlib.import_module("safetune.jobs.train").write_report = lambda runs, path: None
        setup = importlib.import_module("safetune.resolve.job")
        from support import cards, forks
    forks.stand_in_for_processes()  # for the plans of a rank that was not forked itself
    setup.prove = _proven_once(setup.prove)
    for function, *arguments in request["calls"]:
        try:
            result = json.dumps(pkgutil.resolve_name(function)(*arguments))
            cards.check_for_races()
        except BaseException:
            leave_outcome({"error": traceback.format_exc(), "code": 1})
            os._exit(1)
        with Path(request["folder"], f"rank{os.environ['RANK']}.results").open("a") as file:
            print(result, file=file)
        importlib.import_module("support.jobs").ranks_here().gather(None)
    sys.stdout.flush()
    os._exit(0)
