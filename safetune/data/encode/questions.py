"""Rows that `generate` and `eval` are to answer or score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from safetune.data.images.pixels import StoredImage, read_image
from safetune.data.images.rows import RowImages
from safetune.data.rows import BadRow, as_list, refuse_surrogates
from safetune.data.schemas.columns import ColumnCheck
from safetune.data.schemas.messages import Chat, Message, read_messages
from safetune.data.schemas.prompts import fill_first_slot
from safetune.data.schemas.reader import RecordReader, ignored_keys
from safetune.data.schemas.record import RowRecord, text_message
from safetune.data.sources import Table
from safetune.errors import UserError
from safetune.recipe.data import DataSection
from safetune.recipe.files import map_text
from safetune.recipe.schema import Json, Recipe, SampleChat


@dataclass(frozen=True)
class Question:
    """A conversation up to its last answer, that answer if the row has one, and their images."""

    record: RowRecord
    images: Sequence[StoredImage] = ()  # in the order of their places
    values: Json = field(default_factory=dict)  # the row as its file has it
    origin: str = ""
    # For a head, which scores the answers too: the images of the prompt with each answer.
    media_by_side: Sequence[Sequence[StoredImage]] = ()

    @property
    def messages(self) -> list[Message]:
        return self.record.prompt

    @property
    def tools(self) -> list | None:
        return self.record.tools

    @property
    def reply(self) -> Message | None:
        """The row's own answer, or a pair's chosen one, with any reasoning and tool calls."""
        if not self.record.answers:
            return None
        return self.record.answers[0][-1]

    def with_system(self, system: str | None) -> "Question":
        """Returns the question with this system prompt, unless it has one of its own."""
        has_its_own = bool(self.messages) and self.messages[0]["role"] == "system"
        if not system or has_its_own:
            return self
        prompt = [text_message("system", system), *self.messages]
        return replace(self, record=replace(self.record, prompt=prompt))

    def sides(self) -> list["Question"]:
        """Returns a question for each of a pair's answers, or else only this one."""
        if len(self.record.answers) < 2:
            return [self]
        sides = []
        for index, answer in enumerate(self.record.answers):
            side = replace(self, record=replace(self.record, answers=[answer]))
            if self.media_by_side:
                side = replace(side, images=self.media_by_side[index])
            sides.append(side)
        return sides


def typed_question(
    given: SampleChat, prompt_template: str | None, completion: str | None = None
) -> Question:
    """Returns the question for one of `samples`, or for `--prompt` and `--completion`."""
    answers = []
    if completion:
        answers.append([text_message("assistant", completion)])
    if isinstance(given, str):
        prompt = text_message("user", fill_first_slot(prompt_template, given))
        return Question(RowRecord([prompt], answers))

    row = given if isinstance(given, dict) else {"messages": given}
    unknown_keys = row.keys() - {"messages", "tools"}
    if unknown_keys:
        raise BadRow(
            f"has the key {min(unknown_keys)}. "
            "Write a text, a list of messages, or messages and tools"
        )
    messages = read_messages(row.get("messages"), "messages", ())
    tools = None
    if row.get("tools"):
        tools = as_list(row["tools"], "tools")
    return Question(RowRecord(messages, answers, tools, from_messages=True))


def open_image_files(
    paths: str | Path | Sequence[str] | None, max_pixels: int | None
) -> list[StoredImage]:
    """Returns the images that `generate --image` names."""
    names = [paths] if isinstance(paths, str | Path | None) else paths
    opened = []
    for name in names:
        if not name:
            continue
        try:
            reference = read_image(str(name), column="", table="").reference
        except BadRow:
            raise UserError(
                f"--image: {name} cannot be read. Check that it exists, and is an image."
            ) from None
        opened.append(StoredImage(reference, max_pixels, "--image"))
    return opened


def read_questions(
    table: Table, recipe: Recipe, sees_media: bool, wanted: set[int] | None = None
) -> Iterator[Question]:
    """Yields a question for each row of a table, or for those whose numbers are `wanted`."""
    data = recipe.data
    ignore = ignored_keys(data, table.layout.rules, default_template=False)
    reader = RecordReader(data, recipe.objective.kind, ignore, sees_media, for_inference=True)
    columns = ColumnCheck(table.layout, table.names, data, (), for_inference=True)
    for row in table.read():
        if wanted is not None and row.number not in wanted:
            continue
        origin = f"{Path(table.path).name} {table.unit} {row.number}"
        try:
            if row.problem:
                raise BadRow(row.problem)
            layout, _ = columns.read(row.values)
            record = reader.read(row.values, layout, table.path)
            # Every column is written out again beside the answer, so all must be valid text.
            map_text([list(row.values), row.values], _checked_text)
            if recipe.objective.has_head:
                question = _question_to_score(record, data, origin)
            else:
                question = _question_to_answer(record, data, origin)
        except BadRow as problem:
            raise UserError(f"{table.path} {table.unit} {row.number}: {problem}.") from None
        yield replace(question, values=row.values, origin=origin)


def _checked_text(text: str) -> str:
    refuse_surrogates(text, "the row")
    return text


def _question_to_answer(record: RowRecord, data: DataSection, origin: str) -> Question:
    """The model is asked for the last message of the row's first answer."""
    prompt = record.conversations[0]
    answers = []
    if record.answers and prompt[-1]["role"] == "assistant":
        answers = [prompt[-1:]]
        prompt = prompt[:-1]
    if not prompt or prompt[-1]["role"] == "assistant":
        raise BadRow("has no prompt before its answer. Add one")
    stored: list[StoredImage] = []
    if record.media:
        prompt, stored = _place_media(record.media, prompt, data, origin)
    return Question(replace(record, prompt=prompt, answers=answers), stored)


def _question_to_score(record: RowRecord, data: DataSection, origin: str) -> Question:
    """The model reads each whole conversation, so an image may also stand after the prompt."""
    if not record.media:
        return Question(record)
    conversations = []
    stored_by_side = []
    for messages in record.conversations:
        placed, stored = _place_media(record.media, messages, data, origin)
        conversations.append(placed)
        stored_by_side.append(stored)
    size = len(record.prompt)
    answers = [messages[size:] for messages in conversations if messages[size:]]
    record = replace(record, prompt=conversations[0][:size], answers=answers)
    return Question(record, stored_by_side[0], media_by_side=stored_by_side)


def _place_media(
    media: RowImages, messages: list[Message], data: DataSection, origin: str
) -> tuple[list[Message], list[StoredImage]]:
    """Returns the messages with a place for each image, and those images in order."""
    chat, numbers = media.placed(Chat(messages, None, []))
    references = [media.read(number, data.fetch_urls).reference for number in numbers]
    stored = [StoredImage(reference, data.max_pixels, origin) for reference in references]
    return chat.messages, stored
