"""Commands, flags, keys, functions and records of commit 411d449 stay as they were.

More may follow them.
"""

import inspect
import json
import re

import pytest
from support import jobs, surface

import safetune

API_PAGE = (jobs.ROOT / "docs/api.md").read_text()
RELEASED = json.loads((jobs.ROOT / "tests/released.json").read_text())
# The first changes no result. CHANGELOG.md has the step that keeps the second's.
NEW_DEFAULTS = {"train.micro_batch": "'auto'", "data.special_tokens": "'auto'"}
# CHANGELOG.md says why these parameters now have no fixed default.
OPEN_DEFAULTS = {"generate": "max_new_tokens", "merge": "dequantized"}


@pytest.fixture(scope="module")
def now(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("released")
    call = surface.of_a_job, jobs.write_recipe(folder / "job.yaml", tiny("llama"), rows_file)
    return surface.of_the_package() | jobs.on_ranks(1, folder, {"job": call})["job"][0]


@pytest.mark.parametrize("part", RELEASED)
def test_it_is_all_still_there(now, part):
    def begins_as(then, found):
        return found[: len(then)] if isinstance(then, list) and found is not None else found

    released = {name: NEW_DEFAULTS.get(name, then) for name, then in RELEASED[part].items()}
    for verb, parameter in OPEN_DEFAULTS.items() if part == "functions" else ():
        released[verb] = [each[:1] if each[0] == parameter else each for each in released[verb]]
    assert {
        name: begins_as(then, now[part].get(name)) for name, then in released.items()
    } == released


def test_every_released_name_is_on_the_api_page():
    names = [*RELEASED["__all__"], *RELEASED["attributes"], *RELEASED["plan"]]
    for fields in RELEASED["records"].values():
        names += fields
    for function, parameters in (RELEASED["functions"] | RELEASED["members"]).items():
        names += [function, *(parameter[0] for parameter in parameters)]
    code = " ".join(re.findall(r"`([^`\n]+)`", API_PAGE))
    assert [name for name in names if not re.search(rf"\b{re.escape(name)}\b", code)] == []


@pytest.mark.parametrize("verb", [name for name in safetune.__all__ if name.islower()])
def test_the_api_page_has_each_verbs_parameters(verb):
    parameters = ", ".join(inspect.signature(getattr(safetune, verb)).parameters)
    assert f"| `{verb}({parameters})` |" in API_PAGE


def test_the_api_pages_imports_work():
    lines = re.findall(r"(?m)^from safetune\S* import .*", API_PAGE)
    imported = {}
    exec("\n".join(lines), imported)
    promised = {"IGNORE", "Example", "Sample", "Objective", "RowObjective", "Policy"}
    assert imported.keys() >= promised | {"parse_answer", "train_from_launcher"}
