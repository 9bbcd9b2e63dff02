"""Takes the images out of a row, as OpenAI, TRL, LLaMA-Factory and Qwen-VL lay them out.

It takes two steps, because a row is read as text in between:

1. `take_images` puts a mark into the row's text for each image: the image's number between two
   `IMAGE_PLACE` characters. A mark with no number stands for the next image of the row's column.
2. Once the row is a chat, `RowImages.placed` turns each mark into one `IMAGE_PLACE`, and lists
   the images in the order in which they stand.
"""

import ast
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from safetune.data import rows
from safetune.data.images.columns import IMAGES_ROLE
from safetune.data.images.pixels import CheckedImage, read_image
from safetune.data.images.places import has_media
from safetune.data.images.references import source_in
from safetune.data.rows import BadRow, how_to_ignore, is_blank, plain_name
from safetune.data.schemas.known_layouts import chat_roles
from safetune.data.schemas.layouts import Layout
from safetune.data.schemas.messages import IMAGE_PLACE, Chat, Message
from safetune.data.schemas.prompts import CONTEXT_ROLES, placeholders
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

IMAGE_TAG = "<image>"  # LLaMA-Factory's way to give an image its place in a text
IMAGE_PART_TYPES = ("image", "image_url", "input_image")
# The roles, besides those of chats, and the keys of a message in which an image may stand.
TEXT_ROLES = ("system", "history", "prompt", "completion", "chosen", "rejected")
TEXT_KEYS = ("content", "value", "text", "messages")

_QWEN_TAG = re.compile(r"<img>([^<>\n]+)</img>")
_MARK = re.compile(rf"{IMAGE_PLACE}(\d*){IMAGE_PLACE}")
_UNNUMBERED_MARK = IMAGE_PLACE + IMAGE_PLACE


@dataclass
class RowImages:
    """The images of one row, which are not read yet. An image's number is its index in `sources`.

    Those of the row's image column come first, and then those that its messages hold.
    """

    column: str
    sources: list[object]
    column_count: int  # how many of the sources are the column's
    ignore: Collection[str]
    folder: str  # where their paths start
    rules: Rules = Rules.CURRENT
    part_count: int = 0  # how many parts of the row's messages are images
    fields_by_number: dict[int, str] = field(default_factory=dict)  # of those in messages

    @property
    def is_empty(self) -> bool:
        return not (self.sources or self.part_count)

    def read(self, number: int, fetch: bool) -> CheckedImage:
        """Decodes one of the images. A URL is downloaded only with `fetch`."""
        name = self.fields_by_number.get(number, self.column)
        return read_image(self.sources[number], name, self.folder, fetch, self.rules)

    def marked(self, value: object, name: str) -> object:
        """Returns the value of the field `name` with a mark in place of each image."""
        if isinstance(value, str):
            return self._marked_text(value, name)
        if isinstance(value, list):
            return [self.marked(item, name) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("type") in IMAGE_PART_TYPES and plain_name(value["type"]) not in self.ignore:
            return {"type": "text", "text": self._mark_for_part(value, name)}
        marked = dict(value)
        for key, item in value.items():
            if key.strip().lower() in TEXT_KEYS:
                marked[key] = self.marked(item, name)
        return marked

    def placed(self, chat: Chat, max_images: int | None = None) -> tuple[Chat, list[int]]:
        """Returns the chat with one character for each mark, and the images' numbers in order."""
        messages = [dict(message) for message in chat.messages]
        if not any(map(has_media, messages)):
            # As in TRL, images that have no place stand before the first question.
            questions = [message for message in messages if message["role"] == "user"]
            first = (questions or messages)[0]
            first["content"] = _UNNUMBERED_MARK * self.column_count + first["content"]

        numbers = self._numbers_in(messages)
        if max_images is not None and len(numbers) > max_images:
            raise BadRow(
                f"has {len(numbers)} images, and data.max_images is {max_images}. Raise that"
            )
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and has_media(message):
                raise BadRow(
                    f"message {index + 1}: an assistant's message has an image, which it cannot "
                    "learn. Move it"
                )
            message["content"] = _MARK.sub(IMAGE_PLACE, message["content"])
        return replace(chat, messages=messages), numbers

    def _numbers_in(self, messages: list[Message]) -> list[int]:
        """A mark with no number takes the column's next image that no other mark names."""
        marks: list[str] = []
        for message in messages:
            marks += _MARK.findall(message["content"])
        unnamed = [number for number in range(self.column_count) if str(number) not in marks]
        if marks.count("") != len(unnamed):
            raise BadRow(
                f"field {self.column}: has {len(unnamed)} image(s), and the text has "
                f"{marks.count('')} place(s) for them. "
                f"Give each image one {IMAGE_TAG} or one part of type image"
            )
        numbers = []
        for mark in marks:
            if mark:
                numbers.append(int(mark))
            else:
                numbers.append(unnamed.pop(0))
        return numbers

    def _marked_text(self, text: str, name: str) -> str:
        def mark_for_tag(tag: re.Match[str]) -> str:
            return _numbered_mark(self._add_source(tag[1], name))

        if self.rules is Rules.CURRENT and "image" not in self.ignore:
            text = _QWEN_TAG.sub(mark_for_tag, text)
        return text.replace(IMAGE_TAG, _UNNUMBERED_MARK)

    def _mark_for_part(self, part: dict, name: str) -> str:
        """Returns the mark for a message's image part, and records the image if it holds one."""
        self.part_count += 1
        source = source_in(part)
        if source is not None:
            return _numbered_mark(self._add_source(source, name))
        index = part.get("index")
        if index is None:
            return _UNNUMBERED_MARK
        if index not in range(self.column_count):
            raise BadRow(
                f"field {name}: has an image of index {index}, which the row lacks. Correct it"
            )
        return _numbered_mark(int(index))

    def _add_source(self, source: object, name: str) -> int:
        """Adds an image that stands in the field `name`, if it is new. Returns its number."""
        if source not in self.sources[self.column_count :]:
            self.sources.append(source)
        number = self.sources.index(source, self.column_count)
        self.fields_by_number[number] = name
        return number


def _numbered_mark(number: int) -> str:
    return f"{IMAGE_PLACE}{number}{IMAGE_PLACE}"


def without_places(text: str) -> str:
    """Returns the text without the marks of its images."""
    return _MARK.sub("", text)


def take_the_image(values: Json, layout: Layout, data: DataSection, path: str) -> RowImages:
    """Returns the one image of a captioner's row. `path` is the row's table."""
    column = layout.columns["image"]
    return RowImages(
        column,
        sources=[rows.field(values, column)],
        column_count=1,
        ignore=(),
        folder=data.image_folder or path,
        rules=layout.rules,
    )


def take_any_images(
    values: Json,
    layout: Layout,
    ignore: Collection[str],
    data: DataSection,
    path: str,
    for_inference: bool,
) -> tuple[Json, RowImages | None]:
    """Like `take_images`, with the recipe's settings. `path` is the row's table.

    With `for_inference`, a row that has no image stays as it is, so its `<image>` is text.
    """
    slots = placeholders(data.prompt_template or "")
    marked, images = take_images(values, layout, ignore, slots, data.image_folder or path)
    if for_inference and images.is_empty:
        return values, None
    return marked, images


def take_images(
    values: Json,
    layout: Layout,
    ignore: Collection[str],
    slots: Collection[str] = (),
    folder: str = "",
) -> tuple[Json, RowImages]:
    """Returns the row with a mark in place of each image, and those images.

    `slots` are the columns that data.prompt_template reads, and `folder` is where paths start.
    """
    image_columns = [name for role, name in layout.columns.items() if role.startswith(IMAGES_ROLE)]
    column, sources = _filled_column(values, image_columns)
    images = RowImages(column, sources, len(sources), ignore, folder, layout.rules)

    text_columns = {plain_name(slot) for slot in slots}
    for role in (*TEXT_ROLES, *CONTEXT_ROLES, *chat_roles(layout.columns)):
        text_columns.add(plain_name(layout.columns.get(role, "")))
    text_columns -= {plain_name(name) for name in image_columns}

    marked = dict(values)
    for name, value in values.items():
        if plain_name(name) in text_columns:
            marked[name] = images.marked(value, name)
    for name in image_columns:  # one of them may be the whole prompt
        marked[name] = _UNNUMBERED_MARK * images.column_count
    return marked, images


def _filled_column(values: Json, columns: list[str]) -> tuple[str, list[object]]:
    """Returns the one image column in which this row has images, and those images."""
    sources = {name: _sources_in_cell(rows.field(values, name), name) for name in columns}
    filled = [name for name in columns if sources[name]]
    if len(filled) > 1:
        raise BadRow(
            f"field {filled[1]}: has images, and so has {filled[0]}. Keep one. "
            f"{how_to_ignore(filled[1])}"
        )
    if filled:
        return filled[0], sources[filled[0]]
    if columns:
        return columns[0], []
    return IMAGES_ROLE, []


def _sources_in_cell(value: object, column: str) -> list[object]:
    if not isinstance(value, bytes) and is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = _parse_list(value, column)
    if isinstance(value, list):
        return list(value)
    if source_in(value) is None:
        return []
    return [value]


def _parse_list(text: str, column: str) -> object:
    try:
        if '"' in text:
            return json.loads(text)
        return ast.literal_eval(text)  # pandas writes a list into a cell as Python does
    except (ValueError, SyntaxError):
        raise BadRow(
            f'field {column}: is not a JSON list. Write it as one, such as ["a.png", "b.png"]'
        ) from None
