"""Where a row has its images, as OpenAI, TRL and LLaMA-Factory lay them out, and where in its chat they stand."""

import ast
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

from safetune.data import rows
from safetune.data.images.pixels import source_in
from safetune.data.rows import BadRow, plain_name
from safetune.data.schemas.columns import is_blank
from safetune.data.schemas.layouts import USUAL_NAMES, Layout
from safetune.data.schemas.messages import IMAGE_PLACE, Chat
from safetune.data.schemas.preference_layouts import holds_messages
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns
from safetune.recipe.schema import Json

ROLE, TYPED = "images", "<image>"
COLUMN_NAMES = "images", "image", "image paths", "image path", "image urls", "image url"
PART_TYPES = "image", "image_url", "input_image"
TEXT_ROLES = "system", "history", "messages", "prompt", "context", "completion", "chosen", "rejected"
_PLACE = re.compile(f"{IMAGE_PLACE}(\\d*){IMAGE_PLACE}")  # with the image's number, if the row gives one


def without_images(mapped: Columns) -> Columns:
    return {role: name for role, name in mapped.items() if role not in (ROLE, "image")}


def image_column(names: list[str], mapped: Columns) -> str | None:
    present = {plain_name(name): name for name in names}
    wanted = [name for role, name in mapped.items() if role in (ROLE, "image")]
    free = [name for name in COLUMN_NAMES if name not in map(plain_name, mapped.values())]
    return next((present[plain_name(name)] for name in wanted or free if plain_name(name) in present), None)


def has_image_column(names: list[str], mapped: Columns, sees_images: bool) -> bool:
    """Which shows a table's header."""
    return sees_images and image_column(names, mapped) is not None


def layout_with_images(
    path: str, names: list[str], mapped: Columns, sees_images: bool, find: Callable[[list[str], Columns], Layout]
) -> Layout:
    """`find` gives the layout of a table of text."""
    if not sees_images and ROLE in mapped:
        raise UserError(f"{path}: the role {ROLE} needs a vision-language model, and objective.kind with no head.")
    rest, column = without_images(mapped), image_column(names, mapped)
    if sees_images and column is None and rest != mapped:
        wanted = mapped.get("images") or mapped["image"]
        raise UserError(f"{path}: has no column {wanted} for data.columns.{ROLE}.{did_you_mean(wanted, names)}")
    if not sees_images or column is None:
        return find(names, mapped)
    others = [name for name in names if name != column]
    asked = {"prompt", "messages"} & set(rest) or {*USUAL_NAMES["prompt"], *USUAL_NAMES["messages"]} & set(
        map(plain_name, others)
    )
    answered = "completion" in rest or set(USUAL_NAMES["completion"]) & set(map(plain_name, others))
    if answered and not asked:
        with suppress(UserError):  # data.prompt_template may make a prompt of other columns
            return _with_column(path, find(others, rest), column)
        return _with_column(path, find(names, rest | {"prompt": column}), column)  # the images are the whole prompt
    return _with_column(path, find(others, rest), column)


def _with_column(path: str, layout: Layout, column: str) -> Layout:
    if layout.kind not in ("chat", "prompted"):
        cure = f"Name the roles in data.columns, such as {{{ROLE}: {column}, completion: text}}"
        raise UserError(
            f"{path}: rows with images need messages or a completion. {cure}, or add {column} to data.ignore."
        )
    return Layout(layout.kind, layout.columns | {ROLE: column})


@dataclass
class RowImages:
    """Those of the row's column come first, and then those that stand in its messages."""

    column: str
    sources: list[object]
    in_column: int
    ignore: Collection[str]
    places: int = 0
    names: dict[int, str] = field(default_factory=dict)

    def marked(self, value: object, name: str) -> object:
        """A field with a mark in place of each image, so that the rest is read as text."""
        if isinstance(value, str):
            return value.replace(TYPED, 2 * IMAGE_PLACE)
        if isinstance(value, list):
            return [self.marked(item, name) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("type") not in PART_TYPES or plain_name(value["type"]) in self.ignore:
            read = "content", "value", "text", "messages"
            return {
                key: self.marked(item, name) if key.strip().lower() in read else item for key, item in value.items()
            }
        number, self.places = value.get("index"), self.places + 1
        if (source := source_in(value)) is not None:
            self.sources += [] if source in self.sources[self.in_column :] else [source]
            self.names[number := self.sources.index(source, self.in_column)] = name
        elif number is not None and number not in range(self.in_column):
            raise BadRow(f"field {name}: has an image of index {number}, which the row lacks. Correct it")
        return {"type": "text", "text": f"{IMAGE_PLACE}{'' if number is None else int(number)}{IMAGE_PLACE}"}

    def placed(self, chat: Chat) -> tuple[Chat, list[int]]:
        """The chat with one character for each image, and the images' numbers in that order."""
        messages = [dict(message) for message in chat.messages]
        if not any(IMAGE_PLACE in message["content"] for message in messages):  # as TRL takes it
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] = 2 * IMAGE_PLACE * self.in_column + first["content"]
        given = [number for message in messages for number in _PLACE.findall(message["content"])]
        free = [number for number in range(self.in_column) if str(number) not in given]
        if given.count("") != len(free):
            counts = f"has {len(free)} image(s), and the text has {given.count('')} place(s) for them"
            raise BadRow(f"field {self.column}: {counts}. Give each image one {TYPED} or one part of type image")
        for at, message in enumerate(messages):
            if message["role"] == "assistant" and IMAGE_PLACE in message["content"]:
                raise BadRow(f"message {at + 1}: an assistant's message has an image, which it cannot learn. Move it")
            message["content"] = _PLACE.sub(IMAGE_PLACE, message["content"])
        return replace(chat, messages=messages), [int(number) if number else free.pop(0) for number in given]


def take_any_images(
    values: Json, layout: Layout, ignore: Collection[str], slots: Collection[str], sees_images: bool
) -> tuple[Json, RowImages | None]:
    """A row with no images stays as it is, and so does any row for a model that reads only text."""
    if not sees_images:
        return values, None
    marked, taken = take_images(values, layout, ignore, slots)
    return (marked, taken) if taken.sources or taken.places else (values, None)


def take_images(
    values: Json, layout: Layout, ignore: Collection[str], slots: Collection[str] = ()
) -> tuple[Json, RowImages]:
    """The row as text, and its images. `slots` are the columns that data.prompt_template reads."""
    column = layout.columns.get(ROLE, ROLE)
    listed = _listed(rows.field(values, column), column) if ROLE in layout.columns else []
    found = RowImages(column, listed, len(listed), ignore)
    read = {plain_name(name) for name in (*slots, *(layout.columns.get(role, "") for role in TEXT_ROLES))}
    marked = dict(values)
    for name, value in values.items():
        if plain_name(name) == plain_name(column):
            marked[name] = 2 * IMAGE_PLACE * len(listed)
        elif plain_name(name) in read:
            with suppress(ValueError):  # which reading the messages will tell
                value = rows.parse_json(value) if isinstance(value, str) and holds_messages(value) else value
            marked[name] = found.marked(value, name)
    return marked, found


def _listed(value: object, column: str) -> list[object]:
    if not isinstance(value, bytes) and is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:  # pandas writes a list into a cell as Python does
            value = json.loads(value) if '"' in value else ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise BadRow(f'field {column}: is not a JSON list. Write it as one, such as ["a.png", "b.png"]') from None
    return list(value) if isinstance(value, list) else [] if source_in(value) is None else [value]
