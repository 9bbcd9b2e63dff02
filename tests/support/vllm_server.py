"""A small server that answers as vLLM does, with plain PEFT, on a thread of this process.

A test gives it a fault, from the start or once it has loaded some adapters.
"""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers as hf

from support import plain

BASE = "base"
DOWN_SECONDS = 0.7  # in a restart


class Refusal(Exception):
    """Its arguments are a status and a message."""


class Server:
    """`fault` may be one of these.

    - "ignores the adapter", as vLLM does one whose tensors have other names than it expects
    - "ignores down_proj"
    - "raw logprobs", which are those before the temperature
    - "no token ids", as from a server that is only OpenAI-compatible
    - "restarts", once, at the next request for completions
    """

    def __init__(self, folder, max_length=512, key=None, fault=None, faults_by_load=None):
        self.folder = folder
        self.max_length = max_length
        self.key = key
        self.fault = fault
        self.faults_by_load = faults_by_load or {}  # by the adapter's number, from 1
        self.log = []  # of (path, request)
        self.loaded_bytes = []
        self.adapters = {}
        self.base = plain.base_model(folder).eval()
        self._lock = threading.Lock()
        self._listen(port=0)

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, request):
        routes = {
            "/v1/models": self._models,
            "/v1/load_lora_adapter": self._load,
            "/v1/unload_lora_adapter": self._unload,
            "/v1/completions": self._complete,
            "/tokenize": self._tokenize,
        }
        if path not in routes:
            raise Refusal(404, "Not Found")
        with self._lock, torch.no_grad():
            self.log.append((path, request))
            return routes[path](request)

    def _listen(self, port):
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def _restart(self):
        self.fault = None
        self.stop()
        self.adapters = {}
        time.sleep(DOWN_SECONDS)
        self._listen(self._http.server_port)

    def _models(self, request):
        base = {"id": BASE, "root": self.folder, "parent": None, "max_model_len": self.max_length}
        return {"data": [base, *({"id": name, "parent": BASE} for name in self.adapters)]}

    def _load(self, request):
        folder = Path(request["lora_path"])
        if not folder.is_dir():
            raise Refusal(404, f"No adapter found for {folder}")
        self.loaded_bytes.append(sum(file.stat().st_size for file in folder.iterdir()))
        self.fault = self.faults_by_load.get(len(self.loaded_bytes), self.fault)
        model = peft.PeftModel.from_pretrained(plain.base_model(self.folder), folder).eval()
        ignored = {"ignores the adapter": "lora_B", "ignores down_proj": "down_proj.lora_B"}
        for name, parameter in model.named_parameters():
            if self.fault in ignored and ignored[self.fault] in name:
                parameter.zero_()
        self.adapters[request["lora_name"]] = model

    def _unload(self, request):
        if self.adapters.pop(request["lora_name"], None) is None:
            raise Refusal(404, "The lora adapter cannot be found.")

    def _tokenize(self, request):
        tokenizer = hf.AutoTokenizer.from_pretrained(self.folder)
        special = request.get("add_special_tokens", True)
        return {"tokens": tokenizer(request["prompt"], add_special_tokens=special).input_ids}

    def _complete(self, request):
        if self.fault == "restarts":
            self._restart()
            raise ConnectionAbortedError
        model = ({BASE: self.base} | self.adapters).get(request["model"])
        if model is None:
            raise Refusal(404, f"The model `{request['model']}` does not exist.")
        prompt = request["prompt"]
        if len(prompt) + request["max_tokens"] > self.max_length:
            raise Refusal(400, f"This model's maximum context length is {self.max_length} tokens.")
        if "prompt_logprobs" not in request:
            return {"choices": self._draw(model, request)}
        log_probs = model(torch.tensor([prompt])).logits[0].log_softmax(1)
        by_place = [
            {token: {"logprob": float(log_probs[place, token])}}
            for place, token in enumerate(prompt[1:])
        ]
        return {"choices": [{"index": 0, "prompt_logprobs": [None, *by_place]}]}

    def _draw(self, model, request):
        generator = torch.Generator().manual_seed(request["seed"])
        new_ids = torch.tensor([request["prompt"]] * request["n"])
        cache = hf.DynamicCache(config=self.base.config)
        tokens, log_probs = [], []
        for _ in range(request["max_tokens"]):
            logits = model(new_ids, past_key_values=cache).logits[:, -1]
            scaled = logits / request["temperature"]
            new_ids = torch.multinomial(scaled.softmax(1), 1, generator=generator)
            reported = logits if self.fault == "raw logprobs" else scaled
            tokens.append(new_ids)
            log_probs.append(reported.log_softmax(1).gather(1, new_ids))

        choices = []
        rows = zip(torch.cat(tokens, 1).tolist(), torch.cat(log_probs, 1).tolist(), strict=True)
        for index, (ids, values) in enumerate(rows):
            ends = [n for n, token in enumerate(ids, 1) if token in request["stop_token_ids"]]
            length = min(ends, default=len(ids))
            choice = {"index": index, "logprobs": {"token_logprobs": values[:length]}}
            if self.fault != "no token ids":
                choice["token_ids"] = ids[:length]
            choices.append(choice)
        return choices


class _Http(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
                raise Refusal(401, "Unauthorized")
            status, reply = 200, server.answer(self.path, json.loads(body or "{}"))
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        except ConnectionAbortedError:
            return
        except Exception as error:  # a client would take silence for a restart, and wait
            status, reply = 400, {"error": {"message": repr(error)}}
        text = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, **options):
    """Serve the model in this folder on the loopback, and yield the `Server`."""
    server = Server(folder, **options)
    try:
        yield server
    finally:
        server.stop()
