"""Starts the ranks and plans of tests by forking a process that has imported the libraries, which takes ten seconds.

Tests that go through the `safetune` command still start new processes, and so do ranks on cards.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver, reduction
from pathlib import Path
from types import SimpleNamespace

CONTEXT = multiprocessing.get_context("forkserver")


class Child:
    """As much of `Popen` as the launcher uses."""

    def __init__(self, command, env, stdout=None, **_):
        forkserver.ensure_running()
        *_, module, request = command
        arguments = (
            module,
            request,
            env,
            forkserver._forkserver._forkserver_address,
            *(Sent(stdout.fileno() if stdout else own) for own in (1, 2)),
        )
        self.process = CONTEXT.Process(target=_run, args=arguments)
        self.process.start()
        self.kill, self.wait = self.process.kill, self.process.join

    def poll(self):
        return self.process.exitcode

    def send_signal(self, number):
        os.kill(self.process.pid, number)


class Sent:
    """A file descriptor, on its way to a child."""

    def __init__(self, descriptor):
        self.descriptor = descriptor

    def __reduce__(self):
        return _received, (reduction.DupFd(self.descriptor),)


def _received(sent):
    return sent.detach()


def _run(module, request, env, server, stdout, stderr):
    from huggingface_hub import constants

    os.setsid()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.environ.clear()
    os.environ.update(env, SAFETUNE_LAUNCHER=str(os.getppid()))
    constants.HF_HUB_OFFLINE = env.get("HF_HUB_OFFLINE") == "1"
    # A rank plans in a child of its own, from the same server.
    forkserver._forkserver._forkserver_address = server
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    stand_in_for_processes()
    sys.argv = [module, request]
    runpy.run_module(module, run_name="__main__")


def _start(command, env, **options):
    """The server has imported torch with the cards hidden."""
    is_plan = "safetune.sizing" in command
    if "SIMULATED_GPU_COUNT" in env and not is_plan:
        return subprocess.Popen(command, env=env, **options)
    return Child(command, env, **options)


def stand_in_for_processes():
    from safetune.cluster import launch

    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
    )
    CONTEXT.set_forkserver_preload(["support.preloaded"])
    launch.subprocess = SimpleNamespace(Popen=_start, DEVNULL=subprocess.DEVNULL)


def call(function, *arguments):
    """In a process of its own, so that it leaves nothing behind."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()
