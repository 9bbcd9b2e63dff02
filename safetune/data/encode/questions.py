"""Rows to be answered: the conversation up to its last answer, and that answer, if the row has one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import form_of, render
from safetune.data.images.pixels import StoredImage, read_image
from safetune.data.images.rows import take_any_images
from safetune.data.rows import BadRow, as_list, as_text, filled_text, parse_json, plain_name
from safetune.data.rows import field as field_of
from safetune.data.schemas.columns import ColumnCheck, is_blank
from safetune.data.schemas.layouts import Layout, fill_first_slot, placeholders, read_prompt
from safetune.data.schemas.messages import Message, read_context, read_history, read_messages
from safetune.data.schemas.preference_layouts import holds_messages
from safetune.data.sources import Table
from safetune.data.tokenizer import plain_ids, start_ids, with_start
from safetune.errors import UserError
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json, SampleChat


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list | None = None
    images: Sequence[StoredImage] = ()
    reference: str | None = None
    values: Json = field(default_factory=dict)  # the row as its file has it
    origin: str = ""
    reply: Message | None = None  # the `reference` as a whole message, with any reasoning and tool calls

    def with_system(self, system: str | None) -> "Question":
        """A row's own system prompt stays."""
        has_one = not system or self.messages[0]["role"] == "system"
        return self if has_one else replace(self, messages=[{"role": "system", "content": system}, *self.messages])

    @property
    def text(self) -> str:
        """For a model with no chat template, as training joins it."""
        if self.tools or [message["role"] for message in self.messages] not in (["user"], ["system", "user"]):
            raise BadRow(
                "has several turns or tools, and this model was trained with no chat template. Give one prompt"
            )
        return "\n\n".join(message["content"] for message in self.messages)

    def rendered(self, tokenizer: PreTrainedTokenizerBase, template: str) -> str:
        form = form_of(template)
        messages = form.shaped([form.with_reasoning_moved(message) for message in self.messages])
        return render(template, messages, tools=self.tools, add_generation_prompt=True, **tokenizer.special_tokens_map)[
            0
        ]

    def ids(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """Those that a training row with this prompt began with."""
        if tokenizer.chat_template:
            return plain_ids(tokenizer, [self.rendered(tokenizer, tokenizer.get_chat_template())])[0]
        return with_start(plain_ids(tokenizer, [self.text])[0], start_ids(tokenizer))


def typed_question(given: SampleChat, prompt_template: str | None) -> Question:
    """One of `samples`, or the text of `--prompt`."""
    if isinstance(given, str):
        return Question([{"role": "user", "content": fill_first_slot(prompt_template, given)}])
    row = given if isinstance(given, dict) else {"messages": given}
    if unknown := row.keys() - {"messages", "tools"}:
        raise BadRow(f"has the key {min(unknown)}. Write a text, a list of messages, or messages and tools")
    return Question(read_messages(row.get("messages"), "messages", ()), row.get("tools") or None)


def read_questions(
    table: Table, data: DataSection, sees_images: bool, wanted: set[int] | None = None
) -> Iterator[Question]:
    """`table` was found for the objective `ANSWERS`. `wanted` are the numbers of its rows to read."""
    columns = ColumnCheck(table.layout, table.names, data, (), {}, lenient=False, for_training=False)
    for row in table.read():
        origin = f"{Path(table.path).name} {table.unit} {row.number}"
        try:
            if wanted is not None and row.number not in wanted:
                continue
            if row.problem:
                raise BadRow(row.problem)
            question = _question(row.values, columns.read(row.values)[0], table.path, data, sees_images, origin)
        except BadRow as problem:
            raise UserError(f"{table.path} {table.unit} {row.number}: {problem}.") from None
        yield replace(question, values=row.values, origin=origin)


def _question(values: Json, layout: Layout, path: str, data: DataSection, sees_images: bool, origin: str) -> Question:
    ignore, slots = set(map(plain_name, data.ignore)), placeholders(data.prompt_template or "")
    values, found = take_any_images(values, layout, ignore, slots, sees_images)
    messages, reference = _messages(values, layout, data.prompt_template, ignore), None
    reply = None
    messages = messages or [{"role": "user", "content": ""}] * bool(found)
    answer = field_of(values, layout.columns.get("completion", ""))
    if holds_messages(answer):  # it may repeat the prompt
        answer = parse_json(answer) if isinstance(answer, str) else answer
        listed = read_messages([answer] if isinstance(answer, dict) else answer, layout.columns["completion"], ignore)
        messages = listed if listed[0]["role"] != "assistant" else messages + listed
    elif not is_blank(answer):
        reference = as_text(answer, layout.columns["completion"])
        reply = {"role": "assistant", "content": reference}
    if messages[1:] and messages[-1]["role"] == "assistant":
        reply = messages.pop()
        reference = reply["content"]
    if not messages or messages[-1]["role"] == "assistant":
        raise BadRow("has no prompt before its answer. Add one")
    chat, numbers = read_context(values, layout, messages, 0), list[int]()
    if found:
        chat, numbers = found.placed(chat)
    sources = [(found.sources[number], found.column) for number in numbers] if found else []
    stored = [StoredImage(read_image(*each, path, data.fetch_urls)[0], data.max_pixels, origin) for each in sources]
    return Question(chat.messages, chat.tools, stored, reference, reply=reply)


def _messages(values: Json, layout: Layout, prompt_template: str | None, ignore: set[str]) -> list[Message]:
    column = layout.columns.get("messages") or layout.columns.get("prompt", "")
    if "messages" in layout.columns or holds_messages(field_of(values, column)):
        return read_messages(as_list(field_of(values, column), column), column, ignore)
    others = [slot for slot in placeholders(prompt_template or "") if slot != "prompt"]
    if column and others and all(field_of(values, slot) is None for slot in others):  # as `--prompt` fills it
        text = fill_first_slot(prompt_template, filled_text(field_of(values, column), column))
    elif column or prompt_template:
        text = read_prompt(values, layout, prompt_template)
    else:
        return []
    return [*read_history(values, layout.columns.get("history")), {"role": "user", "content": text}]
