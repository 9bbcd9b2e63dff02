"""Draws rows at random from every layout, objective, optional piece and file format.

Each piece of a row is a word that stands nowhere else, so a test can tell where it ended up.
"""

import csv
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
from models import write_rows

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
LAYOUTS_OF_ONE_ANSWER = LAYOUTS[:6]
PIECES = "system", "history", "context", "tools", "typed"
QUESTION_COLUMNS = {"prompt": "prompt", "Alpaca": "instruction", "mapped": "ask"}
CONTEXT_COLUMNS = {"prompt": "input", "Alpaca": "input", "mapped": "the context"}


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
    """Return two rows of one kind, which the `random.Random` called `draw` chooses."""
    objective = draw.choice(objectives)
    layout = draw.choice(LAYOUTS if objective in PAIRED else LAYOUTS_OF_ONE_ANSWER)
    pieces = {piece for piece in PIECES if draw.random() < 0.4}
    numbers = itertools.count()
    first = _RowWriter(objective, layout, pieces, numbers)
    second = _RowWriter(objective, layout, pieces, numbers)
    rows = [first.write(image, label=True), second.write(image, label=False)]
    columns = {}
    if layout == "mapped":
        columns["prompt"] = "ask"
        for role in "system", "context":
            if role in pieces:
                columns[role] = f"the {role}"
    return Drawn(objective, rows, columns, pieces, first.asked, first.answers)


class _RowWriter:
    """Writes one row, and keeps the words of its prompt and of its answers."""

    def __init__(self, objective, layout, pieces, numbers):
        self.objective = objective
        self.layout = layout
        self.pieces = pieces
        self.numbers = numbers
        self.asked = []
        self.answers = []
        self.row = {}
        self.chat = []
        self.tools = None

    def write(self, image, label):
        self._add_optional_pieces()
        if image:
            self.row["images"] = [image]
        question = self._word(self.asked)
        self.chat.append(said("user", question))
        roles = ["chosen", "rejected"] if self.objective in PAIRED else ["completion"]
        answers = {role: self._word(self.answers) for role in roles}
        self.row |= self._question_and_answers(question, answers)
        if self.objective in ("kto", "classify"):
            self.row["label"] = label
        return self.row

    def _word(self, kept_in):
        word = f"w{next(self.numbers)}x"
        if "typed" in self.pieces:  # special tokens, typed as text
            word += " <s>9</s>."
        kept_in.append(word)
        return word

    def _add_optional_pieces(self):
        if "system" in self.pieces:
            system = self._word(self.asked)
            if self.layout in ("messages", "whole chats", "OpenAI"):
                self.chat.append(said("system", system))
            else:
                self.row["the system" if self.layout == "mapped" else "system"] = system
        if "history" in self.pieces:
            question = self._word(self.asked)
            answer = self._word(self.asked)
            if self.layout in ("prompt", "Alpaca", "mapped", "ms-swift"):
                self.row["history"] = [[question, answer]]
            else:
                self.chat += [said("user", question), said("assistant", answer)]
        if "context" in self.pieces:
            self.row[CONTEXT_COLUMNS.get(self.layout, "context")] = self._word(self.asked)
        if "tools" in self.pieces:
            function = {"name": "look", "description": self._word(self.asked)}
            self.tools = [{"type": "function", "function": function}]
            if self.layout != "OpenAI":
                self.row["tools"] = self.tools

    def _question_and_answers(self, question, answers):
        """Return the columns that hold them in this layout."""
        chat = self.chat
        replies = {role: [said("assistant", text)] for role, text in answers.items()}
        if self.layout in QUESTION_COLUMNS:
            return {QUESTION_COLUMNS[self.layout]: question} | answers
        if self.layout == "lists":
            return {"prompt": chat} | replies
        if self.layout == "whole chats":
            return {role: chat + reply for role, reply in replies.items()}
        if self.layout == "ms-swift":
            return {"messages": chat + replies["chosen"], "rejected_response": answers["rejected"]}
        if self.layout == "OpenAI":
            request = {"messages": chat}
            if self.tools:
                request["tools"] = self.tools
            return {
                "input": request,
                "preferred_output": replies["chosen"],
                "non_preferred_output": replies["rejected"],
            }
        chat = chat + replies.pop("completion", [])
        if self.layout == "messages":
            return {"messages": chat} | replies
        speakers = {"user": "human", "assistant": "gpt"}  # of ShareGPT
        turns = [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in chat]
        return {"conversations": turns} | replies


def save_rows(rows, path):
    """Write the rows in the format that the path's ending names, and return the path."""
    path = Path(path)
    if path.suffix == ".jsonl":
        write_rows(path, rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(_as_table(rows))
    else:
        book = openpyxl.Workbook()
        for line in _as_table(rows):
            book.active.append(line)
        book.save(path)
    return str(path)


def _as_table(rows):
    """Return the header and each row's cells. A cell holds a list or a mapping as JSON."""
    table = [list(rows[0])]
    for row in rows:
        table.append([_as_cell(value) for value in row.values()])
    return table


def _as_cell(value):
    if isinstance(value, list | dict):
        return json.dumps(value)
    return value
