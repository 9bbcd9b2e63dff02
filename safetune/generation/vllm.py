"""A client of vLLM's server. Token ids travel in both directions, and never text.

It needs no torch and no ranks. A job calls it on its first rank, and shares what it returns.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import urllib3
from urllib3.exceptions import HTTPError

from safetune.cluster.topology import tell
from safetune.errors import UserError, first_line
from safetune.generation.draws import seed_number
from safetune.generation.requests import Completion, Decoding
from safetune.recipe.schema import Json

T = TypeVar("T")
R = TypeVar("R")

API_KEY = "VLLM_API_KEY"  # the variable that the server reads, too
CONNECT_SECONDS = 10
PATIENCE_SECONDS = 1800
LONGEST_PAUSE_SECONDS = 5  # between two tries
REQUESTS_AT_ONCE = 64  # the server batches whichever are waiting
# What a proxy answers while the server behind it is down.
UNAVAILABLE = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
# The server would otherwise take these from the model's generation config.
UNSHAPED = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class NoServer(UserError):
    """Nothing answers at the server's address."""


class _NotFound(UserError):
    """The server does not know the path, or the model that a request names."""


@dataclass(frozen=True)
class ServedModel:
    """The base model of a server."""

    name: str  # by which requests name it
    root: str  # its folder, or its name on the hub
    max_length: int | None  # of a prompt with its answer


class VllmClient:
    """Talks to one server. Its methods may be called from several threads, and raise `UserError`.

    Once the server has answered, the client outlasts its restart: it tries again for `patience`
    seconds, and loads the adapters that the server has lost.
    """

    def __init__(self, url: str, patience: float = PATIENCE_SECONDS) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.patience = patience
        self.restarts = 0  # how often the server was found to have lost an adapter
        self.answered_at: float | None = None  # by `time.monotonic`
        self._adapters: dict[str, Json] = {}  # the requests that loaded them, by name
        self._is_waiting = False
        self._reloading = threading.Lock()
        headers = {}
        if os.environ.get(API_KEY):
            headers["Authorization"] = f"Bearer {os.environ[API_KEY]}"
        self._http = urllib3.PoolManager(
            headers=headers,
            maxsize=REQUESTS_AT_ONCE,
            timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=patience),
        )

    def base_model(self) -> ServedModel:
        """Return the model that the server was started with."""
        with self._understanding("/v1/models"):
            card = next(card for card in self._models() if not card.get("parent"))
            return ServedModel(card["id"], card.get("root") or "", card.get("max_model_len"))

    def adapter_names(self) -> list[str]:
        """Return the names of the adapters that the server has, whoever loaded them."""
        with self._understanding("/v1/models"):
            return [card["id"] for card in self._models() if card.get("parent")]

    def load_adapter(self, name: str, folder: Path, has_stacked_experts: bool = False) -> None:
        """Have the server read an adapter from a folder that it can see.

        Other weights need another name and folder, since the server caches prompts by them.
        """
        # With `load_inplace`, a request may be sent again if its answer was lost.
        request: Json = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        if has_stacked_experts:
            request["is_3d_lora_weight"] = True
        try:
            self._send("/v1/load_lora_adapter", request)
        except _NotFound as error:
            raise UserError(
                f"{error} It loads adapters only with --enable-lora and "
                f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and must be able to read {folder}. For a "
                "server on another machine, set objective.sampler_folder to a folder that both see."
            ) from None
        self._adapters[name] = request

    def unload_adapter(self, name: str) -> None:
        """Have the server forget an adapter, unless it has already."""
        self._adapters.pop(name, None)
        try:
            self._send("/v1/unload_lora_adapter", {"lora_name": name})
        except _NotFound:
            self.restarts += 1

    def complete(
        self,
        model: str,
        prompts: Sequence[tuple[list[int], Decoding]],
        count: int,
        end_tokens: list[int],
    ) -> list[list[Completion]]:
        """Return `count` answers to each prompt, from the base or the adapter named `model`."""

        def answer(prompt: tuple[list[int], Decoding]) -> list[Completion]:
            ids, decoding = prompt
            request = UNSHAPED | {
                "prompt": ids,
                "n": count,
                "max_tokens": decoding.max_new_tokens,
                "temperature": decoding.temperature,
                "top_p": decoding.top_p,
                "seed": seed_number(decoding.seed) // 2,  # the server adds each answer's number
                "stop_token_ids": end_tokens,
                "logprobs": 0,  # those of the drawn tokens, and of no others
                "return_token_ids": True,
            }
            with self._understanding("/v1/completions"):
                choices = self._choices(model, request)
                return [_completion(choices[number], end_tokens) for number in range(count)]

        return _all_at_once(answer, prompts)

    def token_log_probs(self, model: str, sequences: Sequence[list[int]]) -> list[list[float]]:
        """Return the log-probability of each token but a sequence's first, at temperature 1.

        The server draws one more token, so a sequence must be shorter than its `max_length`.
        """

        def score(ids: list[int]) -> list[float]:
            request = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
            with self._understanding("/v1/completions"):
                by_place = self._choices(model, request)[0]["prompt_logprobs"]
                pairs = zip(by_place[1:], ids[1:], strict=True)
                return [by_token[str(token)]["logprob"] for by_token, token in pairs]

        return _all_at_once(score, sequences)

    def tokenize(self, model: str, text: str) -> list[int]:
        """Return the ids that the server's tokenizer gives a text, with no tokens added."""
        request = {"model": model, "prompt": text, "add_special_tokens": False}
        with self._understanding("/tokenize"):
            return self._send("/tokenize", request).json()["tokens"]

    def _models(self) -> list[Json]:
        return self._send("/v1/models").json()["data"]

    def _choices(self, model: str, request: Json) -> dict[int, Json]:
        """Return the answers to a request for completions, by their numbers."""
        request = request | {"model": model}
        # A server whose engine has died says so for a moment, and then ends.
        statuses = (*UNAVAILABLE, HTTPStatus.INTERNAL_SERVER_ERROR)
        try:
            response = self._send("/v1/completions", request, statuses)
        except _NotFound:
            if model not in self._adapters:
                raise
            self._load_again(model)
            response = self._send("/v1/completions", request, statuses)
        return {choice["index"]: choice for choice in response.json()["choices"]}

    def _load_again(self, name: str) -> None:
        with self._reloading:
            if name not in self.adapter_names():  # else another thread has done it
                self.restarts += 1
                self._send("/v1/load_lora_adapter", self._adapters[name])

    def _send(
        self, path: str, request: Json | None = None, passing: Sequence[int] = UNAVAILABLE
    ) -> urllib3.BaseHTTPResponse:
        """Get a path, or post a request to it. The `passing` statuses are worth another try."""
        try:
            response = self._try(path, request, passing, tries=2)
        except NoServer:
            if self.answered_at is None or not self.patience:
                raise
            if not self._is_waiting:
                tell(f"The server at {self.url} has stopped answering. Waiting for its restart.")
            self._is_waiting = True
            tries = math.ceil(self.patience / LONGEST_PAUSE_SECONDS) + 2
            response = self._try(path, request, passing, tries)
        self._is_waiting = False
        self.answered_at = time.monotonic()
        if response.status == HTTPStatus.OK:
            return response

        message = f"The server at {self.url} answers {path} with {_error_in(response)}."
        if response.status == HTTPStatus.NOT_FOUND:
            raise _NotFound(message)
        if response.status == HTTPStatus.UNAUTHORIZED:
            message += f" Set {API_KEY} to its key."
        raise UserError(message)

    def _try(
        self, path: str, request: Json | None, passing: Sequence[int], tries: int
    ) -> urllib3.BaseHTTPResponse:
        retries = urllib3.Retry(
            total=tries - 1,
            allowed_methods=None,  # each of our requests may be repeated
            status_forcelist=passing,
            backoff_factor=0.25,
            backoff_max=LONGEST_PAUSE_SECONDS,
        )
        method = "GET" if request is None else "POST"
        try:
            return self._http.request(
                method, self.url + path, json=request, retries=retries, redirect=False
            )
        except HTTPError as error:
            cause = error.__cause__ or error  # the last try's
            raise NoServer(f"No server answers at {self.url} ({first_line(cause)}).") from None

    @contextmanager
    def _understanding(self, path: str) -> Iterator[None]:
        """Inside, a reply that lacks what vLLM's would have is the server's fault."""
        try:
            yield
        except UserError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
            raise UserError(
                f"The server at {self.url} does not answer {path} as vLLM does ({error!r})."
            ) from None


def _completion(choice: Json, end_tokens: list[int]) -> Completion:
    ids = list(map(int, choice["token_ids"]))
    log_probs = list(map(float, choice["logprobs"]["token_logprobs"]))
    if len(log_probs) != len(ids) or not all(map(math.isfinite, log_probs)):
        raise ValueError("a token has no log-probability")
    return Completion(ids, log_probs, ended=ids[-1] in end_tokens)


def _error_in(response: urllib3.BaseHTTPResponse) -> str:
    """Return a response's status, with the server's own words if it has any."""
    try:
        body: Any = response.json()
        return f"status {response.status}: {body['error']['message'].rstrip('.')}"
    except (LookupError, TypeError, ValueError):
        return f"status {response.status}"


def _all_at_once(ask: Callable[[T], R], questions: Sequence[T]) -> list[R]:
    if not questions:
        return []
    # An executor's threads would keep a failed job from ending until the server had answered.
    with ThreadPool(min(len(questions), REQUESTS_AT_ONCE)) as pool:
        return list(pool.imap(ask, questions))
