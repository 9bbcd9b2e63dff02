"""Every column of a row is used, left out on purpose, named in a note, or refused."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from safetune.data.images.pixels import MEDIA, unshown_media
from safetune.data.rows import BadRow, as_list, is_null, plain_name
from safetune.data.schemas.layouts import KINDS, Layout, placeholders
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json

VERDICTS = {"label", "kto tag"}
UNPAIRED = "objective.kind: kto learns from such rows."
PACKED = {"position ids", "seq lengths"}


def on_purpose(name: str) -> str:
    return f"To train without it, add {name} to data.ignore"


def is_blank(value: object) -> bool:
    return is_null(value) or (value.strip() in ("", "[]") if isinstance(value, str) else value in ([], {}))


@dataclass(frozen=True)
class _Roles:
    layout: Layout
    used: list[str]
    unused: list[str]
    meaningful: list[str]  # unused ones that may change what the row means


class ColumnCheck:
    """Of one table. `unused` gathers the names for a note."""

    def __init__(
        self,
        layout: Layout,
        names: list[str],
        data: DataSection,
        keys: Iterable[str],
        unused: dict,
        lenient: bool,
        for_training: bool = True,
    ) -> None:
        """`keys` are the columns that group the rows."""
        self.ignored = set(map(plain_name, data.ignore))
        self.layout, self.unused, self.lenient, self.for_training = layout, unused, lenient, for_training
        self.media = unshown_media(layout.kind, set(map(plain_name, names)))
        slots = (
            placeholders(data.prompt_template or "") if layout.kind == "prompted" or "chosen" in layout.columns else []
        )
        self.others = set(map(plain_name, [*keys, *slots]))
        self.roles_by_names: dict[tuple[str, ...], _Roles] = {}
        self.verdicts: dict[str, set[str]] = {}

    def read(self, values: Json) -> tuple[Layout, list]:
        """The row's layout, and the values that it uses."""
        names = tuple(values)
        if (roles := self.roles_by_names.get(names)) is None:
            roles = self.roles_by_names[names] = self._roles(names)
        for name in roles.meaningful:
            if not is_blank(values[name]):
                self._check(name, values[name])
        for name in roles.unused:
            if name not in self.unused and not is_blank(values[name]):
                self.unused[name] = None
        return roles.layout, [values[name] for name in roles.used]

    def _roles(self, names: tuple[str, ...]) -> _Roles:
        found = self.layout.with_side_columns(names).columns
        needed = KINDS[self.layout.kind]
        kept = {role: name for role, name in found.items() if role in needed or plain_name(name) not in self.ignored}
        layout = Layout(self.layout.kind, kept)
        taken = self.others | set(map(plain_name, layout.columns.values()))
        unused = [name for name in names if plain_name(name) not in taken | self.ignored]
        meaningful = self.media | {"tokens": PACKED, "prompted": VERDICTS, "chat": VERDICTS}.get(layout.kind, set())
        if "chosen" in layout.columns or not self.for_training:  # then a score says nothing of an answer to learn
            meaningful -= VERDICTS
        risky = [name for name in unused if plain_name(name) in meaningful and not self.lenient]
        return _Roles(layout, [name for name in names if plain_name(name) in taken], unused, risky)

    def _check(self, name: str, value: object) -> None:
        plain = plain_name(name)
        if plain in MEDIA:
            raise BadRow(f"field {name}: holds media, which this job would not show to the model. {on_purpose(name)}")
        if plain in PACKED:
            items = as_list(value, name)
            if len(items) > 1 if plain == "seq lengths" else list(pairwise(items)).count((0, 1)) > 1:
                raise BadRow(f"field {name}: marks a pack, whose rows would mix. Unpack it and set data.packing")
            return
        verdict = str(value).strip().lower()
        if verdict == "false":
            raise BadRow(f"field {name}: is false, so this is an answer not to learn. {UNPAIRED} {on_purpose(name)}")
        if len(seen := self.verdicts.setdefault(name, set())) < 3:
            seen.add(verdict.removesuffix(".0"))

    def doubtful(self) -> str | None:
        """A column of zeros and ones beside the answers, once all rows are read."""
        return next((name for name, seen in self.verdicts.items() if "0" in seen and seen <= {"0", "1"}), None)
