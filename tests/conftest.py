"""Session fixtures, the order of the test files, and the settings that keep the suite fast.

Libraries are imported inside the functions, since pytest-xdist's controller reads this file too.
"""

import os
from functools import cache

import pytest
from support import quick

from safetune.cluster.environment import importing_libraries

# These files start first, so that no worker is left with one of them while the other idles.
SLOW_FILES = [
    "manual",
    "vision",
    "sizing",
    "failures",
    "launching",
    "parity",
    "preferences",
    "long_rows",
    "kinds_of_job",
    "memory",
    "families",
    "experts",
    "one_result",
    "resume",
    "gpu_jobs",
    "traffic",
    "verify",
    "long_plans",
    "results",
    "proof",
    "loading",
    "objectives",
    "judging",
]


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="Run only the tests that start no other process."
    )


def pytest_configure(config):
    # Ranks outnumber cores here. Under the usual policy, a thread that gloo wakes takes the core
    # from the thread that holds its lock, and then spins on that lock. Children inherit this one.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the million objects that imports make out of every later garbage collection."""
    with importing_libraries():
        return (yield)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        quick.deselect_launches(config, items)
    places = {f"test_{name}": place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(SLOW_FILES)))


def pytest_runtest_setup(item):
    from support import cards

    if item.get_closest_marker("real_gpu") and not cards.REAL:
        pytest.skip("needs a real card")
    falls_back_to_simulator = item.get_closest_marker("gpu") and not cards.REAL
    if not (item.get_closest_marker("simulated") or falls_back_to_simulator):
        return
    cause = cards.why_no_simulator()
    if cause is None:
        return
    if os.environ.get("CI") and not cards.REAL:
        pytest.fail(f"CI must run the GPU tests, but {cause}.")
    pytest.skip(cause)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["SAFETUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session", autouse=True)
def how_processes_start(own_cache, pytestconfig):
    from support import cards, forks

    if pytestconfig.getoption("--quick"):
        quick.skip_at_any_launch()
    elif not cards.REAL:
        forks.stand_in_for_processes()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function that returns the folder of a tiny model of the named family."""
    from models import write_model

    @cache
    def folder_of(family):
        return write_model(family, tmp_path_factory.mktemp(family))

    return folder_of


@pytest.fixture(scope="session")
def gpu_inputs(tmp_path_factory):
    from support.gpu_jobs import Inputs

    return Inputs(tmp_path_factory.mktemp("gpu inputs"))


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    """The path of a file that holds `token_rows()`."""
    from models import token_rows, write_rows

    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", token_rows())
