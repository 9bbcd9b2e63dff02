"""Where a row has its images, as OpenAI, TRL and LLaMA-Factory lay them out, and where in its chat they stand."""

import ast
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

from PIL import Image

from safetune.data import rows
from safetune.data.images.pixels import read_image, source_in
from safetune.data.rows import BadRow, is_blank, on_purpose, plain_name
from safetune.data.schemas.known_layouts import USUAL_NAMES
from safetune.data.schemas.layouts import Layout
from safetune.data.schemas.messages import IMAGE_PLACE, Chat
from safetune.data.schemas.prompts import CONTEXT_ROLES, placeholders
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns, DataSection
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

ROLE, TYPED = "images", "<image>"
COLUMN_NAMES = "images", "image", "image paths", "image path", "image urls", "image url"
PART_TYPES = "image", "image_url", "input_image"
TEXT_ROLES = (
    "system",
    "history",
    "messages",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    *CONTEXT_ROLES,
)
# Qwen-VL's way to give an image within the text.
_IMG_TAG = re.compile(r"<img>([^<>\n]+)</img>")
_PLACE = re.compile(
    f"{IMAGE_PLACE}(\\d*){IMAGE_PLACE}"
)  # with the image's number, if the row gives one


def without_images(mapped: Columns) -> Columns:
    return {role: name for role, name in mapped.items() if role not in (ROLE, "image")}


def image_column(names: list[str], mapped: Columns) -> str | None:
    present = {plain_name(name): name for name in names}
    wanted = [name for role, name in mapped.items() if role in (ROLE, "image")]
    free = [name for name in COLUMN_NAMES if name not in map(plain_name, mapped.values())]
    return next(
        (present[plain_name(name)] for name in wanted or free if plain_name(name) in present), None
    )


def has_image_column(names: list[str], mapped: Columns, sees_images: bool) -> bool:
    """Which shows a table's header."""
    return sees_images and image_column(names, mapped) is not None


def layout_with_images(
    path: str,
    names: list[str],
    mapped: Columns,
    sees_images: bool,
    find: Callable[[list[str], Columns], Layout],
) -> Layout:
    """`find` gives the layout of a table of text."""
    if not sees_images and ROLE in mapped:
        raise UserError(
            f"{path}: the role {ROLE} needs a vision-language model, and objective.kind with no head."
        )
    rest, column = without_images(mapped), image_column(names, mapped)
    if sees_images and column is None and rest != mapped:
        wanted = mapped.get("images") or mapped["image"]
        raise UserError(
            f"{path}: has no column {wanted} for data.columns.{ROLE}.{did_you_mean(wanted, names)}"
        )
    if not sees_images or column is None:
        return find(names, mapped)
    # Rows with one image and rows with several may have them in different columns.
    columns = [
        name
        for name in names
        if name == column or (rest == mapped and image_column([name], mapped))
    ]
    columns.sort(key=lambda name: name != column)
    others = [name for name in names if name not in columns]
    asked = {"prompt", "messages"} & set(rest) or {
        *USUAL_NAMES["prompt"],
        *USUAL_NAMES["messages"],
    } & set(map(plain_name, others))
    answered = "completion" in rest or set(USUAL_NAMES["completion"]) & set(map(plain_name, others))
    if answered and not asked:
        with suppress(UserError):  # data.prompt_template may make a prompt of other columns
            return _with_column(path, find(others, rest), columns)
        return _with_column(
            path, find([*others, column], rest | {"prompt": column}), columns
        )  # the images are the whole prompt
    return _with_column(path, find(others, rest), columns)


def _with_column(path: str, layout: Layout, columns: list[str]) -> Layout:
    column, *more = columns
    if layout.kind not in ("chat", "prompted"):
        cure = f"Name the roles in data.columns, such as {{{ROLE}: {column}, completion: text}}"
        raise UserError(
            f"{path}: rows with images need messages or a completion. {cure}, or add {column} to data.ignore."
        )
    roles = {ROLE: column} | {f"{ROLE} {number}": name for number, name in enumerate(more, 2)}
    return replace(layout, columns=layout.columns | roles)


@dataclass
class RowImages:
    """Those of the row's column come first, and then those that stand in its messages."""

    column: str
    sources: list[object]
    in_column: int
    ignore: Collection[str]
    folder: str  # where their paths start
    rules: Rules = Rules.CURRENT
    places: int = 0
    names: dict[int, str] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.sources or self.places)

    def marked(self, value: object, name: str) -> object:
        """A field with a mark in place of each image, so that the rest is read as text."""
        if isinstance(value, str):
            if self.rules is Rules.CURRENT and "image" not in self.ignore:
                value = _IMG_TAG.sub(
                    lambda tag: f"{IMAGE_PLACE}{self._number_of(tag[1], name)}{IMAGE_PLACE}", value
                )
            return value.replace(TYPED, 2 * IMAGE_PLACE)
        if isinstance(value, list):
            return [self.marked(item, name) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("type") not in PART_TYPES or plain_name(value["type"]) in self.ignore:
            read = "content", "value", "text", "messages"
            return {
                key: self.marked(item, name) if key.strip().lower() in read else item
                for key, item in value.items()
            }
        number, self.places = value.get("index"), self.places + 1
        if (source := source_in(value)) is not None:
            number = self._number_of(source, name)
        elif number is not None and number not in range(self.in_column):
            raise BadRow(
                f"field {name}: has an image of index {number}, which the row lacks. Correct it"
            )
        return {
            "type": "text",
            "text": f"{IMAGE_PLACE}{'' if number is None else int(number)}{IMAGE_PLACE}",
        }

    def _number_of(self, source: object, name: str) -> int:
        """Of an image that stands in the field `name`."""
        if source not in self.sources[self.in_column :]:
            self.sources.append(source)
        number = self.sources.index(source, self.in_column)
        self.names[number] = name
        return number

    def read(self, number: int, fetch: bool) -> tuple[bytes, bytes, Image.Image]:
        """See `read_image`."""
        return read_image(
            self.sources[number],
            self.names.get(number, self.column),
            self.folder,
            fetch,
            self.rules,
        )

    def placed(self, chat: Chat, most: int | None = None) -> tuple[Chat, list[int]]:
        """The chat with one character for each image, and the images' numbers in that order."""
        messages = [dict(message) for message in chat.messages]
        if not any(IMAGE_PLACE in message["content"] for message in messages):  # as TRL takes it
            first = next(
                (message for message in messages if message["role"] == "user"), messages[0]
            )
            first["content"] = 2 * IMAGE_PLACE * self.in_column + first["content"]
        given = [number for message in messages for number in _PLACE.findall(message["content"])]
        free = [number for number in range(self.in_column) if str(number) not in given]
        if given.count("") != len(free):
            counts = (
                f"has {len(free)} image(s), and the text has {given.count('')} place(s) for them"
            )
            raise BadRow(
                f"field {self.column}: {counts}. Give each image one {TYPED} or one part of type image"
            )
        if most is not None and len(given) > most:
            raise BadRow(f"has {len(given)} images, and data.max_images is {most}. Raise that")
        for at, message in enumerate(messages):
            if message["role"] == "assistant" and IMAGE_PLACE in message["content"]:
                raise BadRow(
                    f"message {at + 1}: an assistant's message has an image, which it cannot learn. Move it"
                )
            message["content"] = _PLACE.sub(IMAGE_PLACE, message["content"])
        return replace(chat, messages=messages), [
            int(number) if number else free.pop(0) for number in given
        ]


def without_places(text: str) -> str:
    return _PLACE.sub("", text)


def take_the_image(values: Json, layout: Layout, data: DataSection, path: str) -> RowImages:
    """Of a captioner's row. `path` is its table."""
    column = layout.columns["image"]
    return RowImages(
        column, [rows.field(values, column)], 1, (), data.image_folder or path, layout.rules
    )


def take_any_images(
    values: Json,
    layout: Layout,
    ignore: Collection[str],
    data: DataSection,
    path: str,
    asking: bool,
) -> tuple[Json, RowImages | None]:
    """A prompt with no image stays as it is, so a typed <image> in it is text."""
    slots = placeholders(data.prompt_template or "")
    marked, taken = take_images(values, layout, ignore, slots, data.image_folder or path)
    if asking and taken.is_empty:
        return values, None
    return marked, taken


def take_images(
    values: Json,
    layout: Layout,
    ignore: Collection[str],
    slots: Collection[str] = (),
    folder: str = "",
) -> tuple[Json, RowImages]:
    """The row as text, and its images. `slots` are the columns that data.prompt_template reads."""
    columns = [name for role, name in layout.columns.items() if role.startswith(ROLE)]
    by_column = {name: _listed(rows.field(values, name), name) for name in columns}
    filled = [name for name in columns if by_column[name]]
    if len(filled) > 1:
        raise BadRow(
            f"field {filled[1]}: has images, and so has {filled[0]}. Keep one. {on_purpose(filled[1])}"
        )
    column = next(iter(filled or columns), ROLE)
    listed = by_column.get(column, [])
    found = RowImages(column, listed, len(listed), ignore, folder, layout.rules)
    read = {
        plain_name(name)
        for name in (*slots, *(layout.columns.get(role, "") for role in TEXT_ROLES))
    }
    marked = dict(values)
    for name, value in values.items():
        if plain_name(name) in read and plain_name(name) not in map(plain_name, columns):
            marked[name] = found.marked(value, name)
    for name in columns:  # one of them may be the whole prompt
        marked[name] = 2 * IMAGE_PLACE * found.in_column
    return marked, found


def _listed(value: object, column: str) -> list[object]:
    if not isinstance(value, bytes) and is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:  # pandas writes a list into a cell as Python does
            value = json.loads(value) if '"' in value else ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise BadRow(
                f'field {column}: is not a JSON list. Write it as one, such as ["a.png", "b.png"]'
            ) from None
    return list(value) if isinstance(value, list) else [] if source_in(value) is None else [value]
