"""Prepares chats under a template, and finds what is wrong with the result by its words alone.

Each word of a row begins with its owner's letter: System, User, Tool, or the assistant's Answer, Call and Reasoning.
"""

import itertools
import json
import re

from safetune.data.chat.stops import stop_tokens
from safetune.data.load import DataRequest, load_data
from safetune.recipe.schema import Recipe
from support.models import byte_tokenizer, write_rows

WORD = r"(?<![A-Z])[SUTACR](?:one|two|\d+x)"


def tokenizer_for(template, stops=()):
    """A token for each byte, and for each of the template's special tokens."""
    tokenizer = byte_tokenizer()
    special = re.findall(r"<[|｜][\w▁|｜]+>|<\w+\|>|<(?:start|end)_of_\w+>", template or "")
    tokenizer.add_tokens(sorted({*special, *stops}), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def prepared(rows, tokenizer, stops=("</s>",), **options):
    """In the working folder."""
    rules = {"rules": options.pop("rules")} if "rules" in options else {}
    data = {"train": write_rows("rows.jsonl", rows), "max_length": 10**5} | options
    recipe = Recipe.model_validate({"model": {"path": "unused"}, "data": data})
    stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
    return load_data(DataRequest(recipe, tokenizer, len(tokenizer), stops=stop_ids, **rules))


def supervised_runs(example, tokenizer):
    runs = itertools.groupby(example.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for supervised, run in runs if supervised]


def faults_in(data, tokenizer, row, stops):
    runs = [run for example in data.train for run in supervised_runs(example, tokenizer)]
    learnt = re.findall(WORD, " ".join(runs))
    shown = re.findall(
        WORD, " ".join(tokenizer.decode(example.input_ids) for example in data.train)
    )
    notes, faults = " ".join(data.notes), []
    # Where a row is cut into turns, what follows the last supervised one can teach nothing.
    last = max(
        at
        for at, m in enumerate(row["messages"])
        if m["role"] == "assistant" and m.get("weight", 1)
    )
    for message in row["messages"][: last + 1 if "a sample for each turn" in notes else None]:
        for word in re.findall(WORD, json.dumps(message)):
            wanted = int(word[0] in "ACR" and message.get("weight", 1) != 0)
            if learnt.count(word) != wanted:
                faults.append(f"{word} is supervised {learnt.count(word)} times")
            if word not in shown and (wanted or word[0] not in "AR"):
                faults.append(f"{word} is not shown")
    faults += [
        f"{word} is not shown"
        for word in re.findall(WORD, json.dumps(row.get("tools")))
        if word not in shown
    ]
    ends = tokenizer.convert_ids_to_tokens(
        stop_tokens(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)))
    )
    for run in runs:
        if not run.endswith(tuple(ends)):
            faults.append(f"{run!r} has no stop")
        elif any(
            re.sub(WORD, "", part).strip() and not re.search(WORD, part)
            for end in ends
            for part in run.split(end)[1:-1]
        ):
            faults.append(f"{run!r} goes on after a stop")
    return faults
