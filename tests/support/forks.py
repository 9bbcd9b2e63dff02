"""Starts the ranks and plans of tests by forking a server that has imported the libraries.

A new process spends many seconds on its imports, and a fork spends none. `jobs.safetune` and
`jobs.Background` still start new processes, as a user's command does, and so do ranks on GPUs.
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
TESTS = Path(__file__).parent.parent
STDOUT = 1
STDERR = 2


def stand_in_for_processes():
    """Make safetune's launcher fork its children from now on, in this process."""
    from safetune.cluster import launch

    os.environ["PYTHONPATH"] = with_tests_on_path(os.environ.get("PYTHONPATH"))
    CONTEXT.set_forkserver_preload(["support.preloaded"])
    launch.subprocess = SimpleNamespace(Popen=_start, DEVNULL=subprocess.DEVNULL)


def is_standing_in():
    from safetune.cluster import launch

    return launch.subprocess is not subprocess


def with_tests_on_path(python_path):
    """Return this value of PYTHONPATH, which may be None, with tests/ at its end."""
    if not python_path:
        return str(TESTS)
    if str(TESTS) in python_path.split(os.pathsep):
        return python_path
    return f"{python_path}{os.pathsep}{TESTS}"


def call(function, *arguments):
    """Return the result of a call in a process of its own, so that it leaves nothing behind."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


class ForkedProcess:
    """Runs `python -m module *arguments`, and has as much of `Popen` as the launcher uses."""

    def __init__(self, module, arguments, env, stdout=None, stderr=None, cwd=None):
        forkserver.ensure_running()
        options = {
            "env": env,
            "cwd": cwd or os.getcwd(),
            "stdout": _Descriptor(stdout.fileno() if stdout else STDOUT),
            "stderr": _Descriptor(stderr.fileno() if stderr else STDERR),
            "server_address": forkserver._forkserver._forkserver_address,
        }
        self.process = CONTEXT.Process(target=_run, args=(module, arguments), kwargs=options)
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=None):
        self.process.join(timeout)
        return self.process.exitcode

    def kill(self):
        self.process.kill()

    def send_signal(self, number):
        os.kill(self.process.pid, number)


def _start(command, env, **options):
    """Stand in for the launcher's `Popen` of `python -m module request`."""
    *_, module, request = command
    needs_simulated_gpu = "SIMULATED_GPU_COUNT" in env and not module.startswith("safetune.sizing")
    if needs_simulated_gpu:  # the server has imported torch with the GPUs hidden
        return subprocess.Popen(command, env=env, **options)
    return ForkedProcess(module, [request], env, options.get("stdout"), options.get("stderr"))


class _Descriptor:
    """A file descriptor on its way to a child, where it is unpickled as a number."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _receive, (reduction.DupFd(self.number),)


def _receive(duplicate):
    return duplicate.detach()


def _run(module, arguments, *, env, cwd, stdout, stderr, server_address):
    """In the child: take on the state that a new process would have, and run the module."""
    from huggingface_hub import constants

    os.setsid()
    os.chdir(cwd)
    os.dup2(stdout, STDOUT)
    os.dup2(stderr, STDERR)
    os.environ.clear()
    os.environ.update(env, SAFETUNE_LAUNCHER=str(os.getppid()))
    constants.HF_HUB_OFFLINE = env.get("HF_HUB_OFFLINE") == "1"  # it was read at import

    # A rank plans in a child of its own, which comes from the same server.
    forkserver._forkserver._forkserver_address = server_address
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    stand_in_for_processes()

    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
