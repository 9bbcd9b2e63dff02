"""What the user is told about the hub, with a server of our own in its place."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

FIND = """
import sys
from safetune import UserError
from safetune.model.hub import model_folder
from safetune.recipe.schema import ModelSection
try:
    model_folder(ModelSection(path=sys.argv[1]))
except UserError as error:
    print(error)
"""
PUSH = """
import sys, pathlib
from safetune.recipe.load import load_recipe
from safetune.results.publish import publish
publish(load_recipe("quickstart", ["push_to_hub=me/tuned"]), pathlib.Path(sys.argv[1]))
"""


class Hub(BaseHTTPRequestHandler):
    posted = {}

    def do_GET(self):
        self.answer(401, {}, {"X-Error-Code": "GatedRepo" if "gated" in self.path else "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        self.posted[self.path] = self.rfile.read(int(self.headers["Content-Length"])).decode()
        home = f"http://{self.headers['Host']}/me/tuned"
        files = [{"path": "weights.txt", "uploadMode": "regular", "shouldIgnore": False}]
        self.answer(200, {"url": home, "files": files, "commitUrl": f"{home}/commit/{'a' * 40}", "commitOid": "a" * 40})

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def port():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def run(code, argument, port, home):
    env = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(home),
        "HF_TOKEN": "none",
        "HF_HUB_DISABLE_XET": "1",
    }
    done = subprocess.run([sys.executable, "-c", code, argument], env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "words"), [("a/gated", "Accept its terms"), ("a/mispelt", "Check the spelling"), ("./a/b", "no folder")]
)
def test_a_model_that_cannot_be_had(port, tmp_path, name, words):
    assert words in run(FIND, name, port, tmp_path)


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        assert "the hub cannot be reached" in run(FIND, "a/model", closed.getsockname()[1], tmp_path)


def test_pushing_makes_a_private_repository_and_commits_the_folder(port, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/weights.txt").write_text("1 2 3")
    assert "Pushed to" in run(PUSH, str(tmp_path / "adapter"), port, tmp_path / "home")
    assert (
        "private" in Hub.posted["/api/repos/create"] and "weights.txt" in Hub.posted["/api/models/me/tuned/commit/main"]
    )
