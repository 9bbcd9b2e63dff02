"""A stand-in for the Hugging Face Hub, on the loopback. It has a/model, and takes me/tuned."""

import base64
import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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


class Hub(BaseHTTPRequestHandler):
    """`trouble` is a status, how often each request gets it, and a word of the requests that do."""

    posted, seen, trouble = {}, Counter(), (200, 0, "")
    private = None  # of the repository that is pushed to. None while it does not exist
    pushed = {}  # its files' content, by their paths

    def do_GET(self):
        status, times, word = self.trouble
        self.seen[self.command, self.path] += 1
        if word in f"{self.command} {self.path}" and self.seen[self.command, self.path] <= times:
            self.answer(status, {}, RATE_LIMIT if status == 429 else {})
        elif self.path.startswith("/api/whoami"):
            self.answer(200, {"name": "me"})
        elif self.path.startswith("/api/models/me/tuned") and self.private is not None:
            files = [{"rfilename": name} for name in self.pushed]
            self.answer(200, {"id": "me/tuned", "private": self.private, "siblings": files})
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
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.posted[self.path] = body
        home = f"http://{self.headers['Host']}/me/tuned"
        answer = {"url": home, "commitUrl": f"{home}/commit/{COMMIT}", "commitOid": COMMIT}
        if self.path == "/api/repos/create" and self.private is None:
            request = json.loads(body)
            Hub.private = request.get("private") or request.get("visibility") == "private"
        elif "/preupload/" in self.path:
            as_text = {"uploadMode": "regular", "shouldIgnore": False}
            answer["files"] = [file | as_text for file in json.loads(body)["files"]]
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.pushed[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        self.answer(200, answer)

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


@contextmanager
def serving():
    """Start a hub to which nothing has been pushed, and yield its port."""
    Hub.posted, Hub.private, Hub.pushed = {}, None, {}
    Hub.seen, Hub.trouble = Counter(), (200, 0, "")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def environment(port):
    """Return the variables with which a new process talks to that hub."""
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_TOKEN": "none",
        "HF_HUB_DISABLE_XET": "1",
    }
