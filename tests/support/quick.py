"""`pytest --quick` runs the tests that launch no ranks, no plan and no `safetune` command.

No test is marked by hand. One that names a launch in its own code or in a fixture's is
deselected, and one that reaches a launch in any other way is skipped at that moment.
"""

import inspect
import re
import sys
from functools import cache
from pathlib import Path

import pytest

LAUNCH = re.compile(r"\b(on_ranks|Background|jobs\.safetune|jobs\.forked_safetune)\(")
BIN = Path(sys.executable).parent


def deselect_launches(config, items):
    """Remove from `items` the tests that are sure to launch, before their fixtures do any work."""
    launching = {item for item in items if _names_a_launch(item)}
    config.hook.pytest_deselected(items=list(launching))
    items[:] = [item for item in items if item not in launching]


def _names_a_launch(item):
    if item.get_closest_marker("gpu"):
        return True
    functions = [item.function]
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        functions.append(definitions[-1].func)
    return any(map(_calls_a_launcher, functions))


@cache
def _calls_a_launcher(function):
    return bool(LAUNCH.search(inspect.getsource(function)))


def skip_at_any_launch():
    """From now on, skip the test that starts a shell or a program of this environment."""

    def audit(event, arguments):
        if event != "subprocess.Popen":
            return
        program = Path(arguments[0])
        if program.parent == BIN or program.name == "bash":
            pytest.skip("starts another process, so `make test` runs it")

    sys.addaudithook(audit)
