"""A vLLM server as the sampler. It holds the base, and is sent only the adapter.

The first rank talks to it, on a thread. The other ranks join in gathering the adapter and in
checking the answers, and get the answers from the first.
"""

import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from math import ceil
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safetune.cluster.device import DTYPES
from safetune.disk import contents, explaining_a_failed_write, read_tensors, write_tensors
from safetune.errors import UserError
from safetune.export.result import ResultWriter
from safetune.export.vllm_command import how_to_start_sampler
from safetune.generation.requests import Completion, Request, RolloutPrompt
from safetune.generation.rollouts import HELD_OUT, rollout_requests
from safetune.generation.vllm import NoServer, VllmClient
from safetune.recipe.schema import Json, Recipe
from safetune.training.server_checks import Answer, as_answers, check_answers, prove_server
from safetune.training.tuner import Tuner

T = TypeVar("T")

POLL_SECONDS = 1
FOLDER = "sampler"  # in the run's, for the adapters that the server reads
# The short answers that are drawn only to check the server.
TRIAL_ANSWERS = 16
TRIAL_TOKENS = 32


class ServerFailed(UserError):
    """Every rank raises this together, between two steps, so the run can still be saved."""


def check_server(recipe: Recipe, longest: int = 0) -> None:
    """Raise `UserError` if the recipe names a server that is down, or takes fewer tokens."""
    if not recipe.objective.has_server:
        return
    url = recipe.objective.sampler
    try:
        served = VllmClient(url, recipe.train.timeout).base_model()
    except NoServer as error:
        raise UserError(f"{error} {how_to_start_sampler(recipe)}") from None
    if served.max_length and served.max_length < longest:
        raise UserError(
            f"The server at {url} takes {served.max_length:,} tokens, and a prompt with its "
            f"answer may have {longest:,}. {how_to_start_sampler(recipe)}"
        )


@dataclass
class _Ahead:
    """The answers that the server draws for the next step, while this one trains."""

    rows: list[int]
    result: AsyncResult | None  # on the first rank


class ServerSampler:
    """A `RolloutSampler`. It proves the server before its first answers, and after a restart."""

    is_exact = False

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._recipe = tuner.recipe
        self._ranks = tuner.ranks
        self._writer = ResultWriter(tuner.job, tuner.sharded, tuner.ranks, tuner.inference)
        self._client = VllmClient(tuner.recipe.objective.sampler, tuner.recipe.train.timeout)
        self._end_tokens = tuner.sampler.end_tokens
        self._thread = ThreadPool(1)  # so requests go in order

        # Runs may share a server and a folder. What a killed run left there is known by its prefix.
        output = Path(tuner.recipe.output).resolve()
        self._folder = Path(tuner.recipe.objective.sampler_folder or output / FOLDER).resolve()
        self._prefix = f"safetune-{zlib.crc32(bytes(output)):08x}-"
        self._name: str | None = None  # of the adapter on the server. Only the first rank knows it

        self._updates_sent: int | None = None  # that the adapter on the server has had
        self._restarts_proven: int | None = None
        self._ahead: _Ahead | None = None
        self._metrics: dict[str, float] = {}
        self._on_first_rank(self._remove_leftovers)

    def sample(
        self,
        prompts: Sequence[RolloutPrompt],
        step: int,
        following: Sequence[RolloutPrompt] = (),
        *,
        held_out: bool = False,
        generations: int | None = None,
    ) -> list[list[Completion]]:
        if not prompts:
            return []
        recipe = self._recipe
        count = generations or recipe.objective.generations
        requests = rollout_requests(recipe, prompts, HELD_OUT if held_out else step)
        try:
            drawn_ahead = None if held_out else self._take_ahead(prompts)
            groups = self._checked_answers(requests, count, drawn_ahead)
        except UserError as error:
            raise ServerFailed(str(error)) from None

        if following and recipe.objective.sampler_ahead and not held_out:
            ahead = rollout_requests(recipe, following, f"after {step}")
            rows = [prompt.row for prompt in following]
            self._ahead = _Ahead(rows, self._start(lambda: self._ask(ahead, count)))
        return groups

    def metrics(self) -> dict[str, float]:
        return dict(self._metrics)

    def close(self) -> None:
        """It makes no collective and waits for no restart, since the job may be failing."""
        self._thread.terminate()
        if self._name is None:
            return
        with suppress(UserError):
            VllmClient(self._client.url, patience=POLL_SECONDS).unload_adapter(self._name)
        shutil.rmtree(self._folder / self._name, ignore_errors=True)
        self._name = None
        if not self._recipe.objective.sampler_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _checked_answers(
        self, requests: Sequence[Request], count: int, drawn_ahead: list[list[Completion]] | None
    ) -> list[list[Completion]]:
        """Bring the server's adapter up to date, check the server, and return its answers."""
        self._prove_if_new(requests)
        if self._updates_sent != self._tuner.updates:
            self._send_adapter()
        if drawn_ahead:  # by an earlier adapter, so they say little about the server
            groups = drawn_ahead
            to_check = self._draw_for_trial(requests)
        else:
            groups = self._draw(requests, count)
            to_check = as_answers(requests, groups)
        self._prove_if_new(requests)
        self._metrics["sampler_check_kl"] = check_answers(self._tuner, to_check)
        return groups

    def _prove_if_new(self, requests: Sequence[Request]) -> None:
        """A server that has restarted may have done so with other options."""

        def draw_with_this_adapter() -> list[Answer]:
            self._send_adapter()
            return self._draw_for_trial(requests)

        restarts = self._ranks.from_first(self._client.restarts)
        if restarts != self._restarts_proven:
            prove_server(self._tuner, draw_with_this_adapter)
            self._restarts_proven = restarts
            self._send_adapter()  # in place of the proof's

    def _send_adapter(self) -> None:
        """Load the adapter as it is now under a new name, and unload the last."""
        name = self._prefix + secrets.token_hex(8)
        folder = self._folder / name
        with self._tuner.meter.during("save"):
            self._write_adapter(folder)

        def swap() -> int:
            last = self._name
            self._name = name
            if last:
                self._remove(last)
            self._client.load_adapter(name, folder, bool(self._recipe.adapter.expert_r))
            return sum(file.stat().st_size for file in contents(folder))

        self._metrics["sampler_sent_mib"] = self._on_first_rank(swap) / 2**20
        self._updates_sent = self._tuner.updates

    def _write_adapter(self, folder: Path) -> None:
        """Write its tensors as the policy computes with them, which in 16 bits halves them."""

        def make_folder() -> None:
            with explaining_a_failed_write(folder):
                folder.mkdir(parents=True)

        self._ranks.first_only(make_folder)
        config, files = self._writer.adapter()
        if not self._ranks.first:
            read_tensors(files)
            return
        dtype = DTYPES[self._recipe.model.dtype]
        for tensors in files.values():
            for name, tensor in tensors.items():
                tensors[name] = tensor._replace(dtype=dtype)
        with explaining_a_failed_write(folder):
            write_tensors(folder, files)
            config.save_pretrained(str(folder))

    def _remove(self, name: str) -> None:
        self._client.unload_adapter(name)
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def _remove_leftovers(self) -> None:
        check_server(self._recipe)
        for name in self._client.adapter_names():
            if name.startswith(self._prefix):
                self._client.unload_adapter(name)
        for folder in self._folder.glob(f"{self._prefix}*"):
            shutil.rmtree(folder)

    def _take_ahead(self, prompts: Sequence[RolloutPrompt]) -> list[list[Completion]] | None:
        """Return the answers that were drawn during the last step, if they are to these prompts."""
        ahead = self._ahead
        self._ahead = None
        if ahead is None or ahead.rows != [prompt.row for prompt in prompts]:
            return None
        return _from_json(self._wait_for(ahead.result))

    def _draw(self, requests: Sequence[Request], count: int) -> list[list[Completion]]:
        return _from_json(self._on_first_rank(lambda: self._ask(requests, count)))

    def _draw_for_trial(self, requests: Sequence[Request]) -> list[Answer]:
        short_requests = []
        for request in requests[:TRIAL_ANSWERS]:
            tokens = min(request.decoding.max_new_tokens, TRIAL_TOKENS)
            seed = f"trial {request.decoding.seed}"
            decoding = replace(request.decoding, max_new_tokens=tokens, seed=seed)
            short_requests.append(Request(request.prompt, decoding))
        groups = self._draw(short_requests, ceil(TRIAL_ANSWERS / len(short_requests)))
        return as_answers(short_requests, groups)

    def _ask(self, requests: Sequence[Request], count: int) -> list[list[Json]]:
        """Return the server's answers in the form that ranks exchange. It runs on the thread."""
        assert self._name
        prompts = []
        for request in requests:
            limit = self._tuner.sampler.limit(request)
            decoding = replace(request.decoding, max_new_tokens=limit)
            prompts.append((request.prompt.input_ids.tolist(), decoding))
        groups = self._client.complete(self._name, prompts, count, self._end_tokens)
        return [list(map(asdict, group)) for group in groups]

    def _on_first_rank(self, work: Callable[[], T]) -> T:
        return self._wait_for(self._start(work))

    def _start(self, work: Callable[[], object]) -> AsyncResult | None:
        if not self._ranks.first:
            return None
        return self._thread.apply_async(work)

    def _wait_for(self, result: AsyncResult | None) -> Any:
        """Return the thread's result on every rank, or raise its error there."""
        began = time.monotonic()

        def is_ready() -> bool:
            assert result
            result.wait(POLL_SECONDS)
            silent_seconds = time.monotonic() - max(self._client.answered_at or 0, began)
            if not result.ready() and silent_seconds > self._client.patience:
                raise UserError(
                    f"The server at {self._client.url} has not answered for "
                    f"{self._client.patience:g} s (train.timeout). When it does again, the same "
                    "command resumes the run."
                )
            return result.ready()

        while not self._ranks.first_only(is_ready):
            # The watchdog takes collectives as a sign of progress.
            dist.all_reduce(torch.zeros(1, device=self._ranks.device))
        return self._ranks.first_only(lambda: result and result.get())


def _from_json(groups: list[list[Json]]) -> list[list[Completion]]:
    return [[Completion(**values) for values in group] for group in groups]
