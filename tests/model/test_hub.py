"""Downloads and what the user is told about the hub, with a server of our own in its place."""

import hashlib
import os
import socket
import subprocess
import sys
from collections import Counter

import pytest
from support.hub import SHARDS, Hub, environment, serving

FIND = """
import sys, time
time.sleep = lambda seconds: None
from safetune import SafetuneError
from safetune.model.hub import bytes_to_download, model_folder
from safetune.recipe.schema import ModelSection
try:
    model = ModelSection(path=sys.argv[1])
    print(bytes_to_download(model, model_folder(model)), *sorted(p.name for p in\
 model_folder(model, True).iterdir()))
except SafetuneError as error:
    print(error)
"""
WAITS = """
import sys, time
waits = []
time.sleep = waits.append
from safetune.model.hub import model_folder
from safetune.recipe.schema import ModelSection
model_folder(ModelSection(path=sys.argv[1], revision="refs/pr/1"))
print(*waits)
"""
PUSH = """
import sys, pathlib
from safetune import UserError
from safetune.recipe.load import load_recipe
from safetune.results.publish import check_can_publish, publish
path, *settings = sys.argv[1].split("|")
recipe, folder = load_recipe("quickstart", settings), pathlib.Path(path)
for step in lambda: check_can_publish(recipe), lambda: publish(recipe, folder, [folder /\
 "weights.txt"]):
    try:
        step()
    except UserError as error:
        print(error)
"""
COMPARE = """
import sys
from safetune.model.fingerprint import digests_of
from safetune.recipe.schema import ModelSection
print(*digests_of(ModelSection(path=sys.argv[1])).values())
"""
DOWNLOADED = " ".join(
    sorted(
        [
            "all_results.json",
            "config.json",
            "model.safetensors.index.json",
            "tokenizer.json",
            *SHARDS,
        ]
    )
)


@pytest.fixture
def port():
    with serving() as port:
        yield port


def run(code, argument, port, home):
    env = os.environ | environment(port) | {"HF_HOME": str(home)}
    done = subprocess.run(
        [sys.executable, "-c", code, argument], env=env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a/gated", "Accept its terms"),
        ("a/mispelt", "Check the spelling"),
        ("a/b c", "Check the spelling"),
        ("./a/b", "no folder"),
    ],
)
def test_a_model_that_cannot_be_had(port, tmp_path, name, words):
    assert words in run(FIND, name, port, tmp_path)


@pytest.mark.parametrize(("status", "word"), [(429, ""), (503, "/api/"), (503, "HEAD")])
def test_the_index_names_the_weights_and_a_busy_hub_is_asked_again(port, tmp_path, status, word):
    Hub.trouble = status, 2, word
    assert run(FIND, "a/model", port, tmp_path) == f"10 {DOWNLOADED}"
    Hub.seen, Hub.trouble = Counter(), (status, 99, "")  # the cache serves while the hub is down
    assert run(FIND, "a/model", port, tmp_path) == f"0 {DOWNLOADED}"


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(port, tmp_path):
    Hub.trouble = 429, 2, ""
    waits = [float(seconds) for seconds in run(WAITS, "a/model", port, tmp_path).split()]
    assert waits and all(55 <= seconds <= 60 for seconds in waits)
    assert Hub.seen["GET", "/api/models/a/model/revision/refs%2Fpr%2F1?blobs=true"] == 3


@pytest.mark.parametrize(
    ("status", "word", "cause"), [(429, "-of-", "limiting requests"), (503, "", "is failing")]
)
def test_a_hub_that_stays_busy_is_the_cause(port, tmp_path, status, word, cause):
    Hub.trouble = status, 99, word
    said = run(FIND, "a/model", port, tmp_path)
    assert f"HTTP {status}" in said and cause in said and "spelling" not in said


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_lack_a_file_that_no_model_reads(port, tmp_path, status):
    Hub.trouble = status, 99, "all_results"
    assert run(FIND, "a/model", port, tmp_path) == "10 " + DOWNLOADED.removeprefix(
        "all_results.json "
    )


@pytest.mark.parametrize("name", ["tokenizer.json", SHARDS[1]])
def test_a_file_of_the_model_that_is_listed_and_not_served_is_named(port, tmp_path, name):
    Hub.trouble = 404, 99, name
    assert f"lists {name}, and does not serve it (HTTP 404)" in run(FIND, "a/model", port, tmp_path)


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        assert "the hub cannot be reached" in run(
            FIND, "a/model", closed.getsockname()[1], tmp_path
        )


def test_a_hub_models_weights_are_known_without_downloading_them(port, tmp_path):
    assert (
        run(COMPARE, "a/model", port, tmp_path).split()
        == [hashlib.sha256(b"12345").hexdigest()] * 2
    )
    assert not [path for _, path in Hub.seen if "-of-" in path]


def push(port, tmp_path, *settings):
    (tmp_path / "adapter").mkdir()
    for name in "weights.txt", "notes.txt":
        (tmp_path / "adapter" / name).write_text("1 2 3")
    return run(PUSH, "|".join([str(tmp_path / "adapter"), *settings]), port, tmp_path / "home")


def test_pushing_makes_a_private_repository_and_commits_the_results_files(port, tmp_path):
    assert "Pushed to" in push(port, tmp_path, "push_to_hub=me/tuned")
    commit = Hub.posted["/api/models/me/tuned/commit/main"]
    assert "private" in Hub.posted["/api/repos/create"] and "weights.txt" in commit
    assert "notes.txt" not in str(Hub.posted)


def test_a_public_repository_is_refused_before_training_and_before_the_upload(port, tmp_path):
    Hub.private = False
    assert push(port, tmp_path, "push_to_hub=tuned").count("me/tuned is public") == 2
    assert list(Hub.posted) == ["/api/repos/create"]


def test_the_recipe_may_say_that_the_repository_is_public(port, tmp_path):
    Hub.private = False
    assert push(port, tmp_path, "push_to_hub=me/tuned", "push_to_hub_public=true").startswith(
        "Pushed to"
    )
