"""Every column of a row is used, left out on purpose, named in a note, or refused."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from safetune.data.images.pixels import MEDIA, unshown_media
from safetune.data.rows import BadRow, as_list, is_blank, on_purpose, plain_name
from safetune.data.schemas.layouts import BESIDE_A_PROMPT, BESIDE_IDS, Layout
from safetune.data.schemas.prompts import placeholders
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

VERDICTS = {"label", "kto tag"}
UNPAIRED = "objective.kind: kto learns from such rows."
PACKED = {"position ids", "seq lengths"}


@dataclass(frozen=True)
class _Roles:
    layout: Layout
    used: list[str]
    unused: list[str]
    meaningful: list[str]  # unused ones that may change what the row means


@dataclass
class ColumnTally:
    """What some rows of a table showed of the columns that are not used."""

    unused: dict[str, None] = field(default_factory=dict)
    verdicts: dict[str, set[str]] = field(
        default_factory=dict
    )  # a few of the values, of each that may be a verdict

    def add(self, other: "ColumnTally") -> None:
        self.unused |= other.unused
        for name, seen in other.verdicts.items():
            known = self.verdicts.setdefault(name, set())
            if len(known) < 3:
                known |= seen

    def doubtful(self) -> str | None:
        """A column of zeros and ones beside the answers, once all rows are read."""
        return next(
            (name for name, seen in self.verdicts.items() if "0" in seen and seen <= {"0", "1"}),
            None,
        )


class ColumnCheck:
    """Of one table."""

    def __init__(
        self, layout: Layout, names: list[str], data: DataSection, keys: Iterable[str], asking: bool
    ) -> None:
        """`keys` are the columns that group the rows."""
        self.layout = layout
        self.asking = asking
        self.ignored = set(map(plain_name, data.ignore))
        self.media = unshown_media(layout.kind, set(map(plain_name, names)))
        slots = (
            []
            if layout.is_document or "messages" in layout.columns
            else placeholders(data.prompt_template or "")
        )
        self.others = set(map(plain_name, [*keys, *slots]))
        self.roles_by_names: dict[tuple[str, ...], _Roles] = {}
        self.tally = ColumnTally()

    def read(self, values: Json) -> tuple[Layout, Json]:
        """The row's layout, and the values that it uses."""
        names = tuple(values)
        if names not in self.roles_by_names:
            self.roles_by_names[names] = self._roles(names)
        roles = self.roles_by_names[names]
        for name in roles.meaningful:
            if not is_blank(values[name]):
                self._check(name, values[name])
        for name in roles.unused:
            if name not in self.tally.unused and not is_blank(values[name]):
                self.tally.unused[name] = None
        return roles.layout, {name: values[name] for name in roles.used}

    def _roles(self, names: tuple[str, ...]) -> _Roles:
        columns = {}
        for role, name in self.layout.with_side_columns(names).columns.items():
            is_optional = role in BESIDE_A_PROMPT or role in BESIDE_IDS
            if role == "completion" and "messages" in self.layout.columns:
                is_optional = True
            if not (is_optional and plain_name(name) in self.ignored):
                columns[role] = name
        taken = self.others | set(map(plain_name, columns.values()))
        used = [name for name in names if plain_name(name) in taken]
        unused = [name for name in names if plain_name(name) not in taken | self.ignored]

        meaningful = set(self.media)
        if self.layout.kind == "tokens":
            meaningful |= PACKED
        # Beside a pair, a score says nothing of an answer to learn.
        if self.layout.kind in ("prompted", "chat") and "chosen" not in columns and not self.asking:
            meaningful |= VERDICTS
        if self.layout.rules < Rules.VERSION_1:
            meaningful = set()
        risky = [name for name in unused if plain_name(name) in meaningful]
        return _Roles(replace(self.layout, columns=columns), used, unused, risky)

    def _check(self, name: str, value: object) -> None:
        plain = plain_name(name)
        if plain in MEDIA:
            raise BadRow(
                f"field {name}: holds media, which this job would not show to the model. {on_purpose(name)}"
            )
        if plain in PACKED:
            items = as_list(value, name)
            if (
                len(items) > 1
                if plain == "seq lengths"
                else list(pairwise(items)).count((0, 1)) > 1
            ):
                raise BadRow(
                    f"field {name}: marks a pack, whose rows would mix. Unpack it and set data.packing"
                )
            return
        verdict = str(value).strip().lower()
        if verdict == "false":
            raise BadRow(
                f"field {name}: is false, so this is an answer not to learn. {UNPAIRED} {on_purpose(name)}"
            )
        seen = self.tally.verdicts.setdefault(name, set())
        if len(seen) < 3:
            seen.add(verdict.removesuffix(".0"))
