"""The `data` section of a recipe."""

import codecs
import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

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
SHARES_TOLERANCE = 0.011  # in their sum, so that thirds can be written as 0.33
# `{column}`, or a doubled brace, which stands for a single one.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[\w -]*)\}")


def is_jinja(template: str) -> bool:
    """Whether a `data.template` value is Jinja text, and not the name of a file."""
    # Every chat template has a statement, and no file's name does.
    return "{%" in template


class Source(Section):
    """One data set, with the options for reading it."""

    path: str
    """A file, a folder, a glob pattern, or the id of a data set on the Hugging Face Hub."""
    subset: str | None = None
    """The name of a Hub data set's configuration. If unset, its default one is used."""
    split: str | None = None
    """The split of a Hub data set to read, such as `train` or `train[:5%]`."""
    weight: float = Field(1.0, gt=0)
    """How many times an epoch sees this source. 2 repeats every row, and 0.5 takes a seeded random
    half."""
    share: float | None = Field(None, gt=0)
    """The fraction of the rows that this source gives, in every stretch of the run. Give one for
    each source of `data.train`, so that they add up to 1."""
    columns: Columns = Field(default={})
    """The mapping from roles to columns for this source, used instead of `data.columns`."""
    encoding: str | None = None
    """The file's text encoding, such as `cp1252` or `shift_jis`. It is needed only for a file that
    is not in UTF-8, UTF-16 or UTF-32."""
    sheet: str | int | None = None
    """The sheet of a workbook to read, by name or by position counted from 1. If unset, it is the
    only sheet that has the needed columns."""
    quotes: bool | None = None
    """Whether the cells of a CSV or TSV file may be quoted. With `false`, a quotation mark is an
    ordinary character."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            # Encoding something also rejects the codecs that are not for text, such as `base64`.
            "".encode(codecs.lookup(encoding or "utf-8").name)
        except LookupError:
            raise ValueError(
                f"{encoding} is not an encoding. Write one such as utf-8 or cp1251"
            ) from None
        return encoding


Sources = str | Source | list[str | Source]


def as_sources(named: Sources) -> list[Source]:
    """Return the value of a key such as `data.train` as a list of sources."""
    items = named if isinstance(named, list) else [named]
    sources = []
    for item in items:
        if isinstance(item, str):
            item = Source(path=item, weight=1.0)
        sources.append(item)
    return sources


class DataSection(Section):
    """Where the rows come from, and how they become tokens."""

    train: Sources
    """The training data: a file, a folder, a glob pattern or a Hub data set's id. Give a mapping
    with `path` to set options for a source, or a list to mix several sources."""
    eval: Sources | Fraction | RowCount | None = None
    """The validation data, given like `train`. A fraction such as `0.05`, or a number of rows such
    as `500`, holds those rows out of `train` instead. If unset, the run does not evaluate."""
    test: Sources | Fraction | RowCount | None = None
    """The test data, given like `eval`. It is measured only once, when training ends."""
    group_by: str | None = None
    """The name of a column. Rows that have the same value in it are held out together, so that no
    group is in both the training and the held-out data."""
    split_seed: int | None = Field(None, ge=0, lt=2**32)
    """The random seed that chooses which rows are held out. If unset it is 0, whatever
    `train.seed` is."""
    columns: Columns = Field(default={})
    """A mapping from each role to the column that holds it, such as
    `{prompt: question, completion: answer}`. A column that is named after its role needs no
    entry."""
    template: str = "auto"
    """The chat template. `auto` uses the tokenizer's if it has one. `chat` does too, and falls
    back to a plain built-in template, which `default` always uses. `none` uses no template. Any
    other value is a Jinja file, or Jinja text."""
    prompt_template: str | None = None
    """Text to wrap around each prompt, such as `"Q: {prompt}\\nA:"`. Any column can be named in
    braces. If unset, prompts are used as they are."""
    supervise: Literal["answers", "chats", "all"] = "answers"
    """The tokens that are supervised. `answers` covers completions and assistant turns.
    `chats` also covers every other turn in rows of messages, as TRL does. `all` also covers the
    prompts of other rows."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """The part of a plain text file that makes one row."""
    max_length: int = Field(1024, ge=2)
    """The maximum length of a sequence in tokens. `too_long` says what happens to longer rows."""
    max_rows: int | None = Field(None, ge=1)
    """Only this many rows are read from the start of each file or Hub split in `train`. If unset,
    all rows are read."""
    too_long: Literal["auto", "truncate", "drop"] = "auto"
    """What happens to rows longer than `max_length`. `truncate` cuts them, and `drop` leaves them
    out. `auto` leaves them out too, but refuses the job if they are over 5% of the rows."""
    bad_rows: Literal["refuse", "skip"] = "refuse"
    """What happens when a row cannot be read. `refuse` stops the job and names the row. `skip`
    leaves such rows out and reports how many there were."""
    ignore: list[str] = []
    """Columns, and keys of messages, that are left out on purpose, such as
    `[images, label, reasoning]`."""
    special_tokens: Literal["auto", "parse", "text"] = "auto"
    """How a special token that is typed in a row, such as `</s>`, is tokenized. `parse` makes it
    that token, and `text` keeps it as ordinary text. `auto` parses it only in rows that are
    already formatted with a chat template."""
    lossy_answers: Literal["refuse", "allow"] = "refuse"
    """What happens when the tokenizer cannot represent an answer, as T5's cannot represent `{` or
    a line break. `allow` trains on what is left of the answer."""
    image_folder: str | None = None
    """The folder that relative image paths start from. If unset, it is the data file's folder, or
    else the folder above that."""
    max_pixels: int | None = Field(None, ge=1024)
    """An image with more pixels than this is scaled down before a vision-language model's
    processor gets it. If unset, only the processor resizes images."""
    max_images: int | None = Field(None, ge=0)
    """The most images that one row may have. Memory is planned for this many, and a row with more
    is refused. If unset, it is the largest number in the data."""
    fetch_urls: bool = False
    """Whether images that rows give by URL are downloaded, once, into the cache. With `false`,
    such a row is refused."""
    packing: bool = False
    """Whether several rows are packed into each sequence of `max_length` tokens. Packed rows never
    attend to each other."""
    shuffle: bool = True
    """Whether each epoch takes the rows in a new seeded random order."""
    streaming: bool = False
    """Whether `train` is [read and tokenized as the run goes](data.md#streaming), with no cache. It
    needs `train.steps`."""
    shuffle_buffer: int = Field(10_000, ge=1)
    """The number of rows of a streamed source that are held in memory and shuffled together."""

    @property
    def shares(self) -> list[float]:
        """The share of each training source, scaled to add up to 1. It is empty if none is set."""
        shares = [source.share for source in as_sources(self.train) if source.share]
        return [share / sum(shares) for share in shares]

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        sources = as_sources(self.train)
        if not self.shares:
            return self
        for source in sources:
            if source.share is None:
                raise ValueError(f"{source.path} has no share. Give one to each source, or to none")
            if source.weight != 1:
                raise ValueError(f"{source.path} has a share and a weight. Remove the weight")
        total = sum(source.share or 0 for source in sources)
        if abs(total - 1) > SHARES_TOLERANCE:
            scaled = ", ".join(f"{share:.3g}" for share in self.shares)
            raise ValueError(f"the shares add up to {total:g}, and not to 1. Write {scaled}")
        return self

    @model_validator(mode="after")
    def _check_streaming(self) -> Self:
        has_own_buffer = self.shuffle_buffer != DataSection.model_fields["shuffle_buffer"].default
        if has_own_buffer and not (self.streaming and self.shuffle):
            raise ValueError("shuffle_buffer needs streaming: true and shuffle: true")
        if not self.streaming:
            return self
        if any(source.weight != 1 for source in as_sources(self.train)):
            raise ValueError("a stream has no epochs for a weight to count in. Give shares instead")
        if self.max_rows:
            raise ValueError("a stream is read only as far as train.steps need. Remove max_rows")
        return self

    @field_validator("prompt_template")
    @classmethod
    def _check_prompt_template(cls, template: str | None) -> str | None:
        if template is not None and not any(PLACEHOLDER.findall(template)):
            raise ValueError(
                "it would give every row the same prompt. Put {prompt} or a {column} in it"
            )
        return template
