"""The `data` section of a recipe."""

import codecs
import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from safetune.recipe.section import Section

Role = Literal[
    "text",
    "prompt",
    "completion",
    "messages",
    "image",
    "images",
    "input_ids",
    "labels",
    "chosen",
    "rejected",
    "label",
    "system",
    "tools",
    "history",
    "input",
    "context",
]
Columns = dict[Role, str]
Fraction = Annotated[float, Field(gt=0, lt=1)]
RowCount = Annotated[float, Field(ge=2, multiple_of=1)]
# `{column}`, or a doubled brace, which stands for a single one.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[\w -]*)\}")


def is_jinja(template: str) -> bool:
    """Whether `data.template` is the template itself. Any chat template has a statement, and no file's name does."""
    return "{%" in template


class Source(Section):
    path: str
    """A file, folder, glob or hub id."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set."""
    weight: float = Field(1.0, gt=0)
    """How often an epoch sees this source: 2 repeats it, 0.5 takes a seeded half."""
    columns: Columns = Field(default={})
    """Replaces `data.columns` for this source."""
    encoding: str | None = None
    """Such as `cp1252` or `shift_jis`, for a file that is not in UTF-8, -16 or -32."""
    sheet: str | int | None = None
    """A workbook's sheet, by name or by its place from 1. By default the only one that has the columns."""
    quotes: bool | None = None
    """Whether cells of a CSV or TSV file are quoted. With `false`, a quote is an ordinary character."""

    @field_validator("encoding")
    @classmethod
    def is_known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(encoding or "utf-8").name)
        except LookupError:
            raise ValueError(
                f"{encoding} is not an encoding. Write one such as utf-8 or cp1251"
            ) from None
        return encoding


Sources = str | Source | list[str | Source]


class DataSection(Section):
    train: Sources
    """A file, folder, glob or hub id; a source with `path` and options; or a list of them."""
    eval: Sources | Fraction | RowCount | None = None
    """The same, or a fraction or a number of rows held out of `train`."""
    test: Sources | Fraction | RowCount | None = None
    """Like `eval`, but measured once, when training ends."""
    group_by: str | None = None
    """Rows that share this column's value are held out together."""
    split_seed: int | None = Field(None, ge=0, lt=2**32)
    """Seeds which rows a fraction holds out. By default 0, whatever `train.seed` is."""
    columns: Columns = Field(default={})
    """Role to column, such as `{prompt: mr, completion: ref}`. Columns named as roles need no entry."""
    template: str = "auto"
    """`auto` (the tokenizer's template, if it has one), `none`, `chat`, `default`, or Jinja as a file or as text."""
    prompt_template: str | None = None
    """Text around each prompt, such as `"Q: {prompt}\\nA:"`. Any column can be named in braces."""
    supervise: Literal["answers", "chats", "all"] = "answers"
    """What `sft` learns. `chats` adds every turn of rows of messages, as TRL does, and `all` every prompt too."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What one row of a plain text file is."""
    max_length: int = Field(1024, ge=2)
    """The most tokens in a sequence."""
    max_rows: int | None = Field(None, ge=1)
    """Only the first so many rows of each file or hub split in `train`."""
    too_long: Literal["auto", "truncate", "drop"] = "auto"
    """What to do with longer rows. `auto` leaves them out whole, and refuses if they are over 5% of the rows."""
    bad_rows: Literal["refuse", "skip"] = "refuse"
    """`skip` leaves out unreadable rows and counts them."""
    ignore: list[str] = []
    """Columns and keys of messages to leave out on purpose, such as `[images, label, reasoning]`."""
    special_tokens: Literal["auto", "parse", "text"] = "auto"
    """Whether a typed `</s>` stays `text` or becomes that token. `auto` parses only rows that are templated already."""
    lossy_answers: Literal["refuse", "allow"] = "refuse"
    """What to do with an answer that the tokenizer cannot write, as T5's cannot write `{` or a line break."""
    image_folder: str | None = None
    """Where the paths of images start. By default the data file's folder, or else the one above it."""
    max_pixels: int | None = Field(None, ge=1024)
    """A larger image is scaled down to this many pixels before a vision-language model's processor takes it."""
    max_images: int | None = Field(None, ge=0)
    """The most images in a row, for a plan. A row with more is refused. By default the data's."""
    fetch_urls: bool = False
    """Download the images that rows give by URL, once, into the cache. Without it such a row is refused."""
    packing: bool = False
    """Fill each sequence with several rows, which never attend to each other."""
    shuffle: bool = True
    """Draw a new seeded order for each epoch."""

    @field_validator("prompt_template")
    @classmethod
    def has_a_placeholder(cls, template: str | None) -> str | None:
        if template is not None and not any(PLACEHOLDER.findall(template)):
            raise ValueError(
                "it would give every row the same prompt. Put {prompt} or a {column} in it"
            )
        return template
