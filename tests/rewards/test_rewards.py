"""Rewards, their failures, and the recipes that GRPO refuses. Nothing here starts a rank."""

import asyncio
import math
import re
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch

from safetune.data.sample import Example, PromptRow
from safetune.errors import UserError
from safetune.generation.requests import Completion
from safetune.recipe.load import load_recipe
from safetune.recipe.user_code import load_user_object, name_objects
from safetune.rewards.advantages import advantages_of
from safetune.rewards.built_in import built_in_reward
from safetune.rewards.functions import FunctionReward
from safetune.rewards.math_answers import MathChecker
from safetune.training.rollouts import Group

CHAT = [{"role": "user", "content": "Why?"}]


def recipe_with(*overrides):
    objective = {"kind": "grpo", "rewards": ["json"]}
    values = {"model": {"path": "a"}, "data": {"train": "b"}, "objective": objective}
    return load_recipe(values, overrides)


def group_of(texts, prompt="Why?", **columns):
    ids = np.array([5])
    example = Example(ids, ids, origin="rows.csv line 9", prompt_row=PromptRow(7, prompt, columns))
    return Group(example, [Completion([3], [-1.0], True) for _ in texts], texts)


def values_of(function, group, seconds=30):
    [scored] = FunctionReward("mine", function).score([group], None, seconds)
    return [None if math.isnan(value) else value for value in scored["values"]]


def test_a_reward_is_called_as_trl_calls_it():
    given = {}

    def score(prompts, completions, **columns):
        given.update(columns, prompts=prompts, completions=completions)
        columns["tests"][0].append("changed")
        return [np.float32(0.5), None]

    group = group_of(["So", "No"], CHAT, tests=["a"])
    assert values_of(score, group) == [0.5, None]
    assert given["prompts"] == [CHAT, CHAT] and given["completion_ids"] == [[3], [3]]
    assert given["completions"][1] == [{"role": "assistant", "content": "No"}]
    assert given["tests"][1] == group.row.columns["tests"] == ["a"]
    assert values_of(lambda completions: map(len, completions), group_of(["So", "?"])) == [2, 1]
    assert values_of(lambda **_: torch.tensor([True, False]), group) == [1, 0]


def test_async_rewards_wait_together():
    started = []

    async def score(completions):
        started.append(completions)
        while len(started) < 3:
            await asyncio.sleep(0.001)
        return [1]

    assert len(FunctionReward("mine", score).score([group_of(["a"])] * 3, None, 30)) == 3


def swallowing(**columns):
    try:
        time.sleep(30)
    except BaseException:
        return [0, 0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda **_: [1], "returned 1 values for 2 completions"),
        (lambda **_: 1.0, "returned 1.0, and no list"),
        (lambda **_: None, "returned None, and no list"),
        (lambda **_: "10", "returned '10', and no list"),
        (lambda **_: [1, "2"], "returned '2'"),
        (lambda **_: [1, math.nan], "returned nan"),
        (lambda **_: [1, -math.inf], "returned -inf"),
        (lambda **_: [[1], [2]], r"returned \[1\]"),
        (lambda **_: 1 / 0, r"raised ZeroDivisionError.*test_rewards.py line \d+"),
        (lambda **_: sys.exit(0), "raised SystemExit"),
        (lambda **_: time.sleep(30), "gave no result"),
        (lambda **_: asyncio.sleep(30), "gave no result"),
        (lambda **_: re.match("(a+)+$", "a" * 50 + "b"), "gave no result"),
        (swallowing, "gave no result"),
    ],
)
def test_a_failure_names_the_reward_and_the_row(function, cause):
    seconds = 0.05 if cause == "gave no result" else 30
    with pytest.raises(UserError, match=rf"mine failed on row 7 \(rows.csv line 9\): it {cause}"):
        values_of(function, group_of(["a", "b"]), seconds)


def test_a_missing_column_is_found_before_any_step():
    prompt = group_of([], level=1).prompt
    FunctionReward("mine", lambda completions, level, other=None: []).check_columns(prompt)
    with pytest.raises(UserError, match=r"mine needs answer.*columns are: level"):
        FunctionReward("mine", lambda completions, answer: []).check_columns(prompt)
    with pytest.raises(UserError, match=r"data\.columns\.completion"):
        FunctionReward("exact_match", built_in_reward("exact_match")).check_columns(prompt)


@pytest.mark.parametrize(
    ("entry", "right", "texts", "expected"),
    [
        ("exact_match", 42, [" 42\n", "<think>41?</think>42", "42."], [1, 1, 0]),
        ("exact_match", ["a", "b"], ["b", "ab"], [1, 0]),
        ("exact_match", None, ["", "None"], [None, None]),
        ("json", None, ['{"a": 1}', "<think>{</think>[]", "{'a': 1}", "NaN"], [1, 1, 0, 0]),
        (r"pattern:^<a>\d+:", None, ["<a>12:", " <a>12:"], [1, 0]),
    ],
)
@pytest.mark.parametrize("prompt", ["Why?", CHAT])
def test_the_built_in_rewards(entry, right, texts, expected, prompt):
    assert values_of(built_in_reward(entry), group_of(texts, prompt, completion=right)) == expected


def test_mathematical_answers_are_compared_by_value_and_never_run(tmp_path):
    checker = MathChecker()
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    cases = [
        (r"So it is $\boxed{0.5}$, and not 3.", r"\frac{1}{2}", True),
        ("We get 1,200 eggs.", "She has 3 hens.\n#### 1200", True),
        (r"\boxed{2\sqrt{2}}", r"Thus $\boxed{\sqrt{8}}$.", True),
        ("3 - 10 is -7", "-7", True),
        ("12 or 13", "12", False),
        ("No idea.", "12", False),
        ("12", "It cannot be known.", None),
        (rf"\boxed{{{code}}} The answer is {code}", "123456", False),
    ]
    assert [checker.is_right(answer, [right]) for answer, right, _ in cases] == [
        verdict for *_, verdict in cases
    ]
    checker.close()
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_an_answer_that_sympy_cannot_finish_is_wrong_and_the_next_is_checked():
    checker = MathChecker(seconds=3)
    assert checker.is_right(r"\boxed{9^{9^{9^{9^9}}}}", ["1"]) is False
    assert checker.is_right(r"\boxed{1}", ["1"]) is True
    checker.close()


def test_equal_rewards_and_unscored_completions_have_no_advantage():
    rewards = np.array([[0.1, 0.1, 0.1], [1, np.nan, 3], [np.nan, 5, np.nan]])[..., None]
    advantages = advantages_of(rewards, recipe_with().objective)
    one_deviation = 1 / (2**0.5 + 1e-4)
    assert advantages.tolist() == [[0, 0, 0], [-one_deviation, 0, one_deviation], [0, 0, 0]]


def test_a_file_is_found_beside_its_recipe_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_rewards.py").write_text("POINTS = 3")
    (tmp_path / "json.py").write_text("from neighbour_of_rewards import POINTS\nscore = POINTS")
    (tmp_path / "bad.py").write_text("\nimport missing_library")
    text = "{model: {path: a}, data: {train: b}, objective: {kind: grpo, rewards: [json.py:score]}}"
    (tmp_path / "recipe.yaml").write_text(text)
    [reference] = load_recipe(tmp_path / "recipe.yaml").objective.rewards
    assert load_user_object(reference, "key") == 3 and hasattr(sys.modules["json"], "loads")
    for name, cause in {
        "json.py:scor": "Did you mean score",
        "absent.py:score": "there is no file",
        "bad.py:score": r"missing_library.*bad\.py line 2",
    }.items():
        with pytest.raises(UserError, match=cause):
            load_user_object(f"{tmp_path}/{name}", "key")


def test_functions_from_python_get_names_of_their_own():
    functions = [lambda: 1, "json", lambda: 2, partial(max, 3, 4)]
    names = name_objects(functions)
    assert names == ["python:lambda", "json", "python:lambda_3", "python:max"]
    assert [load_user_object(name, "key")() for name in names if name != "json"] == [1, 2, 4]


def test_the_defaults_are_trls():
    recipe = recipe_with("objective.max_new_tokens=2048")
    assert (recipe.objective.beta, recipe.objective.loss_type) == (0, "dapo")
    assert recipe.data.max_length == 2048 + 512


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.rewards=[]", "grpo needs rewards"),
        ("objective.rewards=[exactmatch]", "Did you mean exact_match"),
        ("objective.rewards=['pattern:(']", "no regular expression"),
        ("objective.rewards=[model:a,model:b]", "only one of them"),
        ("objective.reward_weights=[1,2]", "one number for each"),
        ("objective.generations=1", "2 or more"),
        ("objective.temperature=0", "greater than 0"),
        ("objective.loss_type=robust", "is one of dapo"),
        ("objective.loss_type=sapo objective.epsilon=0.1", "epsilon has no meaning"),
        ("objective.sampler_ratio_max=2", "no meaning with sampler: local"),
        ("objective.sampler=vllm", "server's URL"),
        ("objective.num_iterations=2 train.steps=3", "a multiple of"),
        ("objective.beta=0.1 adapter.method=none", "second copy"),
        ("data.max_length=512", "must hold a prompt"),
        ("data.too_long=truncate", "end of a question"),
        ("data.packing=true", "takes no packs"),
        ("federated.clients=2", "federated"),
        ("objective.kind=dpo", "rewards has no meaning"),
        ("objective.kind=dpo objective.rewards=[] objective.beta=0", "greater than 0"),
        ("objective.kind=dpo objective.rewards=[] objective.loss_type=dapo", "sigmoid, robust"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        recipe_with(*overrides.split())
