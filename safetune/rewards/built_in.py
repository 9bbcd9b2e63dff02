"""The built-in rewards. They have the same signature as a user's, and each gives 1 or 0.

A row's right answer is the column `completion`. It may be a list, of which any entry is right. A
row that has none gets None, and so is not scored.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

from safetune.errors import UserError
from safetune.recipe.rewards import PATTERN
from safetune.results.scores import is_exact, is_json
from safetune.rewards.math_answers import MathChecker

Written = str | list[dict]  # text, or a list with the assistant's message


def built_in_reward(entry: str) -> Callable:
    """Return the function for a built-in entry of `objective.rewards`."""
    if entry.startswith(PATTERN):
        return partial(has_pattern, re.compile(entry.removeprefix(PATTERN)))
    if entry == "math" and not find_spec("math_verify"):
        raise UserError("objective.rewards: math needs a library. Run: pip install math-verify")
    functions: dict[str, Callable] = {"exact_match": exact_match, "json": valid_json, "math": math}
    return functions[entry]


def exact_match(completions: list[Written], completion: list[object]) -> list[bool | None]:
    """Return whether each answer is the right one, apart from white space around it."""
    rewards: list[bool | None] = []
    for written, right in zip(completions, completion, strict=True):
        right_answers = _right_answers(right)
        if right_answers:
            rewards.append(is_exact(_final_answer(written), right_answers))
        else:
            rewards.append(None)
    return rewards


def math(completions: list[Written], completion: list[object]) -> list[bool | None]:
    """Return whether each answer has the right value, in whatever form it is written."""
    return [
        _math_checker().is_right(_final_answer(written), _right_answers(right))
        for written, right in zip(completions, completion, strict=True)
    ]


def valid_json(completions: list[Written]) -> list[bool]:
    """Return whether each answer is one JSON value and nothing else."""
    return [is_json(_final_answer(written)) for written in completions]


def has_pattern(pattern: re.Pattern[str], completions: list[Written]) -> list[bool]:
    """Return whether the pattern is found in each completion, its reasoning included."""
    return [pattern.search(_text_of(written)) is not None for written in completions]


@cache
def _math_checker() -> MathChecker:
    return MathChecker()


def _text_of(written: Written) -> str:
    if isinstance(written, str):
        return written
    return written[-1]["content"]


def _final_answer(written: Written) -> str:
    return _text_of(written).rpartition("</think>")[2]


def _right_answers(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    answers = []
    for item in items:
        if isinstance(item, dict) and "content" in item:  # a message
            item = item["content"]
        if item is not None and str(item).strip():
            answers.append(_final_answer(str(item)))
    return answers
