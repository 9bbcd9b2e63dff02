"""Rows drawn from every layout, objective, piece and file format. Each piece is a word that stands nowhere else."""

import csv
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet

from support.models import write_rows

OBJECTIVES = "sft", "dpo", "kto", "reward", "classify"
LAYOUTS = (
    "prompt",
    "Alpaca",
    "mapped",
    "lists",
    "messages",
    "ShareGPT",
    "whole chats",
    "ms-swift",
    "OpenAI",
)
FORMATS = "jsonl", "csv", "parquet", "xlsx"
PAIRED = "dpo", "orpo", "reward"


@dataclass
class Drawn:
    objective: str
    rows: list[dict]
    columns: dict[str, str]
    pieces: set[str]
    asked: list[str]  # the first row's words that its prompt must have
    answers: list[str]  # and those of its answer, or of its two


def said(role, content):
    return {"role": role, "content": content}


def draw_rows(draw, objectives=OBJECTIVES, image=None):
    objective = draw.choice(objectives)
    is_pair = objective in PAIRED
    layout = draw.choice(LAYOUTS if is_pair else LAYOUTS[:6])
    pieces = {
        piece for piece in ("system", "history", "context", "tools", "typed") if draw.random() < 0.4
    }
    numbers = itertools.count()
    rows = [_row(objective, layout, pieces, image, label, numbers) for label in (True, False)]
    columns = {}
    if layout == "mapped":
        columns = {"prompt": "ask"} | {
            role: f"the {role}" for role in ("system", "context") if role in pieces
        }
    return Drawn(objective, [row for row, _, _ in rows], columns, pieces, *rows[0][1:])


def _row(objective, layout, pieces, image, label, numbers):
    asked = []

    def word(into=asked):
        into.append(f"w{next(numbers)}x" + (" <s>9</s>." if "typed" in pieces else ""))
        return into[-1]

    row, earlier, answers = {}, [], []
    if "system" in pieces and layout in ("messages", "whole chats", "OpenAI"):
        earlier.append(said("system", word()))
    elif "system" in pieces:
        row["the system" if layout == "mapped" else "system"] = word()
    if "history" in pieces and layout in ("prompt", "Alpaca", "mapped", "ms-swift"):
        row["history"] = [[word(), word()]]
    elif "history" in pieces:
        earlier += [said("user", word()), said("assistant", word())]
    if "context" in pieces:
        row[
            {"mapped": "the context", "Alpaca": "input", "prompt": "input"}.get(layout, "context")
        ] = word()
    tools = (
        [{"type": "function", "function": {"name": "look", "description": word()}}]
        if "tools" in pieces
        else None
    )
    if tools and layout != "OpenAI":
        row["tools"] = tools
    if image:
        row["images"] = [image]
    question = word()
    chat = [*earlier, said("user", question)]

    roles = ["chosen", "rejected"] if objective in PAIRED else ["completion"]
    texts = {role: word(answers) for role in roles}
    lists = {role: [said("assistant", text)] for role, text in texts.items()}
    if layout in ("prompt", "Alpaca", "mapped"):
        row |= {
            {"prompt": "prompt", "Alpaca": "instruction", "mapped": "ask"}[layout]: question
        } | texts
    elif layout == "lists":
        row |= {"prompt": chat} | lists
    elif layout == "whole chats":
        row |= {role: chat + answer for role, answer in lists.items()}
    elif layout == "ms-swift":
        row |= {"messages": chat + lists["chosen"], "rejected_response": texts["rejected"]}
    elif layout == "OpenAI":
        row["input"] = {"messages": chat} | ({"tools": tools} if tools else {})
        row |= {"preferred_output": lists["chosen"], "non_preferred_output": lists["rejected"]}
    else:
        chat += lists.pop("completion", [])
        if layout == "ShareGPT":
            speakers = {"user": "human", "assistant": "gpt"}
            row["conversations"] = [
                {"from": speakers[each["role"]], "value": each["content"]} for each in chat
            ]
        else:
            row["messages"] = chat
        row |= lists
    if objective in ("kto", "classify"):
        row["label"] = label
    return row, asked, answers


def save_rows(rows, path):
    """In the format that the path's ending names. A cell holds a list as JSON."""
    path = Path(path)
    cells = [
        [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()]
        for row in rows
    ]
    if path.suffix == ".jsonl":
        write_rows(path, rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        book = openpyxl.Workbook()
        for line in list(rows[0]), *cells:
            book.active.append(line)
        book.save(path)
    return str(path)
