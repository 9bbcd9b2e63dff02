"""Downloads and what the user is told about the hub, with a server of our own in its place."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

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
COMMIT = "a" * 40
RATE_LIMIT = {"RateLimit": '"api";r=0;t=55'}  # no requests are left for 55 seconds
SHARDS = [f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)]
FILES = {
    **dict.fromkeys(["config.json", "tokenizer.json", "all_results.json"], b"{}"),
    "model.safetensors.index.json": json.dumps(
        {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    ).encode(),
    **dict.fromkeys(
        [*SHARDS, "consolidated.safetensors", "model-unlisted.safetensors", "pytorch_model.bin"],
        b"12345",
    ),
}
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


class Hub(BaseHTTPRequestHandler):
    """`trouble` is a status, how often each request gets it, and a word of the requests that do."""

    posted, seen, trouble = {}, Counter(), (200, 0, "")
    private = None  # of the repository that is pushed to. None while it does not exist

    def do_GET(self):
        status, times, word = self.trouble
        self.seen[self.command, self.path] += 1
        if word in f"{self.command} {self.path}" and self.seen[self.command, self.path] <= times:
            self.answer(status, {}, RATE_LIMIT if status == 429 else {})
        elif self.path.startswith("/api/whoami"):
            self.answer(200, {"name": "me"})
        elif self.path.startswith("/api/models/me/tuned") and self.private is not None:
            self.answer(200, {"id": "me/tuned", "private": self.private})
        elif "/a/model" not in self.path:
            self.answer(
                401, {}, {"X-Error-Code": "GatedRepo" if "gated" in self.path else "RepoNotFound"}
            )
        elif self.path.startswith("/api/"):
            files = [{"rfilename": name, "size": len(content)} for name, content in FILES.items()]
            for file in [file for file in files if file["rfilename"] in SHARDS]:
                file["lfs"] = {
                    "size": 5,
                    "sha256": hashlib.sha256(b"12345").hexdigest(),
                    "pointerSize": 1,
                }
            self.answer(200, {"id": "a/model", "sha": COMMIT, "siblings": files})
        else:
            name = self.path.rpartition("/")[2]
            self.answer(
                200,
                FILES[name],
                {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(name.encode()).hexdigest()},
            )

    do_HEAD = do_GET

    def do_POST(self):
        self.posted[self.path] = self.rfile.read(int(self.headers["Content-Length"])).decode()
        home = f"http://{self.headers['Host']}/me/tuned"
        files = [{"path": "weights.txt", "uploadMode": "regular", "shouldIgnore": False}]
        self.answer(
            200,
            {
                "url": home,
                "files": files,
                "commitUrl": f"{home}/commit/{COMMIT}",
                "commitOid": COMMIT,
            },
        )

    def answer(self, status, body, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def port():
    Hub.posted, Hub.private = {}, None
    Hub.seen, Hub.trouble = Counter(), (200, 0, "")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_port
        server.shutdown()


def run(code, argument, port, home):
    env = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(home),
        "HF_TOKEN": "none",
        "HF_HUB_DISABLE_XET": "1",
    }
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
