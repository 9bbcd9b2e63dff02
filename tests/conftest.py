import os
from functools import cache

import pytest
import torch
from support import cards, forks
from support.gpu_jobs import Inputs
from support.models import token_rows, write_model, write_rows

# Started first, so that no worker is left with one of them while the other idles.
SLOW = [
    "verify",
    "failures",
    "launching",
    "manual",
    "vision",
    "gpu_jobs",
    "sizing",
    "parity",
    "preferences",
    "experts",
    "families",
    "proof",
]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOW)}
    items.sort(key=lambda item: places.get(item.path.stem, len(SLOW)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not cards.REAL:
        pytest.skip("needs a real card")
    needs_simulator = item.get_closest_marker("simulated") or (
        item.get_closest_marker("gpu") and not cards.REAL
    )
    if needs_simulator and (cause := cards.why_no_simulator()):
        if os.environ.get("CI") and not cards.REAL:
            pytest.fail(f"CI must run the GPU tests, but {cause}.")
        pytest.skip(cause)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["SAFETUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session", autouse=True)
def forked_ranks(own_cache):
    if not torch.cuda.is_available():
        forks.stand_in_for_processes()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of the named family."""
    return cache(lambda family: write_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def gpu_inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("gpu inputs"))


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", token_rows())
