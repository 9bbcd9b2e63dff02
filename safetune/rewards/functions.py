"""Calls a reward that has TRL's signature, and turns any failure of it into one clear error.

A call has the completions of one prompt. So its results do not depend on the number of ranks, and
a failure can name its row.
"""

import asyncio
import copy
import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypedDict

from transformers import TrainerState

from safetune.data.in_memory import as_json
from safetune.data.sample import Example
from safetune.errors import UserError
from safetune.recipe.schema import Json
from safetune.recipe.user_code import describe_failure
from safetune.training.rollouts import GradingFailed, Group

# What a reward is given beside the row's columns.
GIVEN_BY_US = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
RETRY_SECONDS = 1  # a reward that swallows the interruption gets another
SHOWN_CHARACTERS = 60


class Scored(TypedDict):
    """One reward's results for one group. They travel between the ranks as JSON."""

    values: list[float]  # for each completion. NaN where the reward gave None
    extras: dict[str, list]  # from `log_extra`: more values for each completion, by name
    metrics: list[tuple[str, float]]  # from `log_metric`


class _OutOfTime(BaseException):
    """It is no `Exception`, since rewards often catch all of those."""


class _Nonsense(Exception):
    """A reward's result is not one number or None for each completion."""


@dataclass
class _Call:
    """One call of a reward, and what it has logged and returned."""

    group: Group
    scored: Scored = field(default_factory=lambda: Scored(values=[], extras={}, metrics=[]))
    result: Any = None

    def log_extra(self, column: str, values: list) -> None:
        if len(values) != len(self.group.completions):
            raise ValueError(f"log_extra needs a value of {column} for each completion")
        self.scored["extras"][str(column)] = as_json(list(values))

    def log_metric(self, name: str, value: float) -> None:
        self.scored["metrics"].append((str(name), float(value)))


class FunctionReward:
    """A function, an async function or any other callable, under its `name` in the metrics."""

    def __init__(self, name: str, function: Callable) -> None:
        if not callable(function):
            raise UserError(f"objective.rewards: {name} is no function.")
        self.name = name
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [
            each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ]
        self.accepted = {each.name for each in named}
        self.required = [each.name for each in named if each.default is each.empty]

    def check_columns(self, prompt: Example) -> None:
        """Refuse rows like this one if they lack a column that the function needs."""
        assert prompt.prompt_row
        columns = prompt.prompt_row.columns
        missing = [name for name in self.required if name not in (*GIVEN_BY_US, *columns)]
        if not missing:
            return
        advice = "A reward is called as score(prompts, completions, **columns)."
        if missing[0] == "completion":
            advice = "Name the column of right answers in data.columns.completion."
        raise UserError(
            f"The reward {self.name} needs {missing[0]}, which {prompt.origin} does not have. "
            f"Its other columns are: {', '.join(columns) or 'none'}. {advice}"
        )

    def score(self, groups: list[Group], state: TrainerState, seconds: float) -> list[Scored]:
        """Return each group's results within so many `seconds` in all, or raise `GradingFailed`."""
        deadline = time.monotonic() + seconds
        calls = [_Call(group) for group in groups]
        # Async calls all start before any is waited for.
        for work in (partial(self._start, state), self._finish):
            for call in calls:
                with self._explaining_failure(call.group, seconds), _interrupted_at(deadline):
                    work(call)
        return [call.scored for call in calls]

    def _start(self, state: TrainerState, call: _Call) -> None:
        arguments = self._arguments(call, state)
        call.result = self.function(**arguments)
        if inspect.isawaitable(call.result):
            call.result = asyncio.run_coroutine_threadsafe(_awaited(call.result), _event_loop())

    def _finish(self, call: _Call) -> None:
        if isinstance(call.result, Future):
            call.result = call.result.result()
        call.scored["values"] = _checked(call.result, len(call.group.completions))

    def _arguments(self, call: _Call, state: TrainerState) -> Json:
        """Each value is a copy, so that a reward may change it."""
        group = call.group
        row = group.row
        completions: list = list(group.texts)
        if not isinstance(row.prompt, str):
            completions = [[{"role": "assistant", "content": text}] for text in group.texts]

        def for_each_completion(value: object) -> list:
            return [copy.deepcopy(value) for _ in completions]

        columns = dict.fromkeys(self.required) | row.columns  # a later row may lack one
        arguments: Json = {name: for_each_completion(value) for name, value in columns.items()}
        arguments |= {
            "prompts": for_each_completion(row.prompt),
            "completions": completions,
            "completion_ids": [list(completion.ids) for completion in group.completions],
            "trainer_state": state,
            "log_extra": call.log_extra,
            "log_metric": call.log_metric,
        }
        if self.takes_any:
            return arguments
        return {name: value for name, value in arguments.items() if name in self.accepted}

    @contextmanager
    def _explaining_failure(self, group: Group, seconds: float) -> Iterator[None]:
        try:
            yield
        except _OutOfTime:
            cause = f"it gave no result in {seconds:g} s, which is half of train.timeout"
        except _Nonsense as nonsense:
            cause = f"it returned {nonsense}. Return a finite number or None for each completion"
        except (Exception, SystemExit) as error:
            cause = f"it raised {describe_failure(error)}"
        else:
            return
        raise failure_on(group, self.name, cause)


def failure_on(group: Group, name: str, cause: str) -> GradingFailed:
    """Return the error that names a reward, and the row on which it failed."""
    row = f"row {group.row.place} ({group.prompt.origin})"
    return GradingFailed(f"The reward {name} failed on {row}: {cause}.")


def _checked(result: Any, count: int) -> list[float]:
    """Return a reward's result as floats, with NaN for None, or raise `_Nonsense`."""
    if hasattr(result, "tolist"):  # NumPy's or torch's
        result = result.tolist()
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise _Nonsense(f"{result!r:.{SHOWN_CHARACTERS}}, and no list")
    values = list(result)
    if len(values) != count:
        raise _Nonsense(f"{len(values)} values for {count} completions")
    numbers = []
    for value in values:
        if value is None:
            numbers.append(math.nan)
        elif hasattr(value, "__float__") and not isinstance(value, str) and math.isfinite(value):
            numbers.append(float(value))
        else:
            raise _Nonsense(f"{value!r:.{SHOWN_CHARACTERS}}")
    return numbers


@contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Raise `_OutOfTime` in the block once `time.monotonic()` passes the deadline.

    A signal does it, since that also ends a sleep, a read or a regular expression's search. What
    even a signal cannot reach is left to the watchdog.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    seconds_left = deadline - time.monotonic()
    if seconds_left <= 0:
        raise _OutOfTime
    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds_left, RETRY_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    if time.monotonic() > deadline:  # it caught the interruption, so its result is not its own
        raise _OutOfTime


async def _awaited(result: Awaitable) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return one loop for the whole run, since a reward's clients stay bound to theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
