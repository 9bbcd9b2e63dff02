"""Prepares chats under a template, and finds what is wrong with the result by its words alone.

Each word of a row begins with the letter of its owner: System, User, Tool, or the assistant's
Answer, Call and Reasoning.
"""

import itertools
import json
import re

from models import byte_tokenizer, write_rows

from safetune.data.chat.stops import stop_tokens
from safetune.data.load import DataRequest, load_data
from safetune.recipe.schema import Recipe

WORD = r"(?<![A-Z])[SUTACR](?:one|two|\d+x)"


def tokenizer_for(template, stops=()):
    """Return a tokenizer with a token for each byte and each special token of the template."""
    tokenizer = byte_tokenizer()
    special = re.findall(r"<[|｜][\w▁|｜]+>|<\w+\|>|<(?:start|end)_of_\w+>", template or "")
    tokenizer.add_tokens(sorted({*special, *stops}), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def prepared(rows, tokenizer, stops=("</s>",), **options):
    """Write the rows to the working folder, and load them with these keys of the data section."""
    request_options = {"stops": tokenizer.convert_tokens_to_ids(list(stops))}
    if "rules" in options:
        request_options["rules"] = options.pop("rules")
    data = {"train": write_rows("rows.jsonl", rows), "max_length": 10**5} | options
    recipe = Recipe.model_validate({"model": {"path": "unused"}, "data": data})
    return load_data(DataRequest(recipe, tokenizer, len(tokenizer), **request_options))


def supervised_runs(example, tokenizer):
    """Return the text of each unbroken stretch of supervised tokens."""
    runs = itertools.groupby(example.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for supervised, run in runs if supervised]


def faults_in(data, tokenizer, row, stops):
    """Return a sentence for each way in which `data`, made of this one row, is wrong."""
    runs = []
    for example in data.train:
        runs += supervised_runs(example, tokenizer)
    whole_text = " ".join(tokenizer.decode(example.input_ids) for example in data.train)
    supervised_words = re.findall(WORD, " ".join(runs))
    shown_words = re.findall(WORD, whole_text)

    faults = []
    for message in _messages_that_count(row, data.notes):
        faults += _faults_of_message(message, supervised_words, shown_words)
    for word in re.findall(WORD, json.dumps(row.get("tools"))):
        if word not in shown_words:
            faults.append(f"{word} is not shown")

    stop_ids = stop_tokens(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)))
    stop_texts = tokenizer.convert_ids_to_tokens(stop_ids)
    for run in runs:
        if not run.endswith(tuple(stop_texts)):
            faults.append(f"{run!r} has no stop")
        elif _goes_on_after_a_stop(run, stop_texts):
            faults.append(f"{run!r} goes on after a stop")
    return faults


def _messages_that_count(row, notes):
    """Where a row is cut into turns, what follows the last supervised one can teach nothing."""
    messages = row["messages"]
    if "a sample for each turn" not in " ".join(notes):
        return messages
    last_supervised = max(
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight", 1)
    )
    return messages[: last_supervised + 1]


def _faults_of_message(message, supervised_words, shown_words):
    for word in re.findall(WORD, json.dumps(message)):
        owner = word[0]
        is_to_be_learnt = owner in "ACR" and message.get("weight", 1) != 0
        count = supervised_words.count(word)
        if count != (1 if is_to_be_learnt else 0):
            yield f"{word} is supervised {count} times"
        may_be_left_out = owner in "AR" and not is_to_be_learnt
        if word not in shown_words and not may_be_left_out:
            yield f"{word} is not shown"


def _goes_on_after_a_stop(run, stop_texts):
    """Whether there is text between two stops that holds none of the row's words."""
    for stop in stop_texts:
        for part in run.split(stop)[1:-1]:
            if part.strip() and not re.search(WORD, part):
                return True
    return False
