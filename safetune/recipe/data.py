"""The `data` section of a recipe."""

from typing import Annotated, Literal

from pydantic import Field

from safetune.recipe.section import Section

Role = Literal["text", "prompt", "completion", "messages", "image", "input_ids", "labels"]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class Source(Section):
    path: str
    """A file, folder, glob or hub id."""
    subset: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set."""
    weight: float = Field(1.0, gt=0)
    """How often an epoch sees this source: 2 repeats it, 0.5 takes a seeded half."""
    columns: dict[Role, str] = {}
    """Replaces `data.columns` for this source."""


Sources = str | Source | list[str | Source]


class DataSection(Section):
    train: Sources
    """A file, folder, glob or hub id; a source with `path` and options; or a list of them."""
    eval: Sources | Fraction | None = None
    """The same, or a fraction held out of `train`."""
    test: Sources | Fraction | None = None
    """Like `eval`, but measured once, when training ends."""
    group_by: str | None = None
    """Rows that share this column's value are held out together."""
    columns: dict[Role, str] = {}
    """Role to column, such as `{prompt: mr, completion: ref}`. Columns named as roles need no entry."""
    template: str = "auto"
    """`auto` (the tokenizer's chat template, if it has one), `none`, `chat` or a Jinja file."""
    max_length: int = Field(1024, ge=2)
    """The most tokens in a sequence."""
    too_long: Literal["auto", "truncate", "drop"] = "auto"
    """What to do with longer rows. `auto` truncates, but refuses to lose over 5% of supervised tokens."""
    bad_rows: Literal["refuse", "skip"] = "refuse"
    """`skip` leaves out unreadable rows and counts them."""
    packing: bool = False
    """Fill each sequence with several rows, which never attend to each other."""
    shuffle: bool = True
    """Draw a new seeded order for each epoch."""
