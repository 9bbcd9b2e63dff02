"""Rows to be answered: the conversation up to its last answer, and that answer, if the row has one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from safetune.data.images.pixels import StoredImage
from safetune.data.rows import BadRow, as_list, refuse_surrogates
from safetune.data.schemas.columns import ColumnCheck
from safetune.data.schemas.messages import Chat, Message, read_messages
from safetune.data.schemas.prompts import fill_first_slot
from safetune.data.schemas.reader import RecordReader, ignored_keys
from safetune.data.schemas.record import RowRecord, said
from safetune.data.sources import Table
from safetune.errors import UserError
from safetune.recipe.files import map_text
from safetune.recipe.schema import Json, Recipe, SampleChat


@dataclass(frozen=True)
class Question:
    """A record with its images at hand."""

    record: RowRecord
    images: Sequence[StoredImage] = ()
    values: Json = field(default_factory=dict)  # the row as its file has it
    origin: str = ""

    @property
    def messages(self) -> list[Message]:
        return self.record.prompt

    @property
    def tools(self) -> list | None:
        return self.record.tools

    @property
    def reply(self) -> Message | None:
        """The row's own answer, or a pair's chosen one, with any reasoning and tool calls."""
        return self.record.answers[0][-1] if self.record.answers else None

    def with_system(self, system: str | None) -> "Question":
        """A row's own system prompt stays."""
        if not system or (self.messages and self.messages[0]["role"] == "system"):
            return self
        return replace(
            self, record=replace(self.record, prompt=[said("system", system), *self.messages])
        )

    def sides(self) -> list["Question"]:
        """One for each of a pair's answers."""
        return [
            replace(self, record=replace(self.record, answers=[answer]))
            for answer in self.record.answers
        ] or [self]


def typed_question(
    given: SampleChat, prompt_template: str | None, completion: str | None = None
) -> Question:
    """One of `samples`, or the text of `--prompt` and `--completion`."""
    answers = [[said("assistant", completion)]] if completion else []
    if isinstance(given, str):
        return Question(RowRecord([said("user", fill_first_slot(prompt_template, given))], answers))
    row = given if isinstance(given, dict) else {"messages": given}
    if unknown := row.keys() - {"messages", "tools"}:
        raise BadRow(
            f"has the key {min(unknown)}. Write a text, a list of messages, or messages and tools"
        )
    messages = read_messages(row.get("messages"), "messages", ())
    tools = as_list(row["tools"], "tools") if row.get("tools") else None
    return Question(RowRecord(messages, answers, tools, from_messages=True))


def read_questions(
    table: Table, recipe: Recipe, sees_media: bool, wanted: set[int] | None = None
) -> Iterator[Question]:
    """`wanted` are the numbers of the table's rows to read."""
    data, scores = recipe.data, recipe.objective.has_head
    ignore = ignored_keys(data, table.layout.rules, default_template=False)
    reader = RecordReader(data, recipe.objective.kind, ignore, sees_media, asking=True)
    columns = ColumnCheck(table.layout, table.names, data, (), asking=True)
    for row in table.read():
        if wanted is not None and row.number not in wanted:
            continue
        origin = f"{Path(table.path).name} {table.unit} {row.number}"
        try:
            if row.problem:
                raise BadRow(row.problem)
            record = reader.read(row.values, columns.read(row.values)[0], table.path)
            map_text(
                [list(row.values), row.values], _whole_text
            )  # every column is written out again
            question = _with_stored_media(
                record if scores else _with_one_answer(record), recipe, origin
            )
        except BadRow as problem:
            raise UserError(f"{table.path} {table.unit} {row.number}: {problem}.") from None
        yield replace(question, values=row.values)


def _whole_text(text: str) -> str:
    refuse_surrogates(text, "the row")
    return text


def _with_one_answer(record: RowRecord) -> RowRecord:
    """The model is asked for the last message of the first answer."""
    messages = record.conversations[0]
    answers = []
    if record.answers and messages[-1]["role"] == "assistant":
        answers = [messages[-1:]]
        messages = messages[:-1]
    if not messages or messages[-1]["role"] == "assistant":
        raise BadRow("has no prompt before its answer. Add one")
    return replace(record, prompt=messages, answers=answers)


def _with_stored_media(record: RowRecord, recipe: Recipe, origin: str) -> Question:
    shown = record.media
    if shown is None:
        return Question(record, origin=origin)
    chat, numbers = shown.placed(Chat(record.prompt, record.tools, []))
    references = [shown.read(number, recipe.data.fetch_urls)[0] for number in numbers]
    stored = [StoredImage(reference, recipe.data.max_pixels, origin) for reference in references]
    return Question(replace(record, prompt=chat.messages), stored, origin=origin)
