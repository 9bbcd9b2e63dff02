"""Accounts for every column of a row: it is used, ignored on purpose, noted, or refused."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from safetune.data.images.media_names import MEDIA, unshown_media
from safetune.data.rows import BadRow, as_list, how_to_ignore, is_blank, plain_name
from safetune.data.schemas.known_layouts import BESIDE_A_PROMPT, BESIDE_IDS
from safetune.data.schemas.layouts import Layout
from safetune.data.schemas.prompts import placeholders
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

# The columns that may say that an answer is a bad one, and those that may mark a pack.
VERDICT_COLUMNS = {"label", "kto tag"}
PACK_COLUMNS = {"position ids", "seq lengths"}
USE_KTO = "objective.kind: kto learns from such rows."
# A column with so many different values is no verdict, so no more of them are kept.
ENOUGH_VALUES = 3


@dataclass
class ColumnTally:
    """What some rows of a table showed of the columns that are not used."""

    # Those that were not blank, as an ordered set.
    unused: dict[str, None] = field(default_factory=dict)
    # A few of the values of each column that may be a verdict.
    verdicts: dict[str, set[str]] = field(default_factory=dict)

    def add(self, other: "ColumnTally") -> None:
        """Add the tally of more rows."""
        self.unused |= other.unused
        for name, values in other.verdicts.items():
            self.add_verdicts(name, values)

    def add_verdicts(self, name: str, values: set[str]) -> None:
        """Record values of the column `name`."""
        known = self.verdicts.setdefault(name, set())
        if len(known) < ENOUGH_VALUES:
            known |= values

    def verdict_column(self) -> str | None:
        """Once all rows are read, return a column of zeros and ones that may mark bad answers."""
        for name, values in self.verdicts.items():
            if "0" in values and values <= {"0", "1"}:
                return name
        return None


@dataclass(frozen=True)
class _ColumnUse:
    """What becomes of each column, for the rows that have one set of columns."""

    layout: Layout
    used: list[str]
    unused: list[str]
    to_check: list[str]  # the unused ones that may change what the row means


class ColumnCheck:
    """Checks the unused columns of one table's rows, and counts them in `tally`."""

    def __init__(
        self,
        layout: Layout,
        names: list[str],
        data: DataSection,
        keys: Iterable[str],
        for_inference: bool,
    ) -> None:
        """`names` are the table's columns, and `keys` the columns that group its rows.

        With `for_inference`, no answer is learnt, so a verdict on one does not matter.
        """
        self.tally = ColumnTally()
        self._layout = layout
        self._for_inference = for_inference
        self._ignored = {plain_name(name) for name in data.ignore}
        self._unshown_media = unshown_media(layout.kind, {plain_name(name) for name in names})
        used_without_a_role = list(keys)
        if not layout.is_document and not layout.chat_role:
            used_without_a_role += placeholders(data.prompt_template or "")
        self._used_without_a_role = {plain_name(name) for name in used_without_a_role}
        self._uses: dict[tuple[str, ...], _ColumnUse] = {}

    def read(self, values: Json) -> tuple[Layout, Json]:
        """Return the row's own layout and the values that are used, or raise BadRow."""
        names = tuple(values)
        if names not in self._uses:
            self._uses[names] = self._use_of(names)
        use = self._uses[names]
        for name in use.to_check:
            if not is_blank(values[name]):
                self._check(name, values[name])
        for name in use.unused:
            if name not in self.tally.unused and not is_blank(values[name]):
                self.tally.unused[name] = None
        return use.layout, {name: values[name] for name in use.used}

    def _use_of(self, names: tuple[str, ...]) -> _ColumnUse:
        """Sort a row's columns into used and unused. An optional role yields to `data.ignore`."""
        columns = {}
        for role, name in self._layout.with_side_columns(names).columns.items():
            if not (self._is_optional(role) and plain_name(name) in self._ignored):
                columns[role] = name
        used = self._used_without_a_role | {plain_name(name) for name in columns.values()}
        unused = [name for name in names if plain_name(name) not in used | self._ignored]
        meaningful = self._meaningful_columns(is_a_pair="chosen" in columns)
        return _ColumnUse(
            layout=replace(self._layout, columns=columns),
            used=[name for name in names if plain_name(name) in used],
            unused=unused,
            to_check=[name for name in unused if plain_name(name) in meaningful],
        )

    def _is_optional(self, role: str) -> bool:
        if role == "completion":
            return self._layout.chat_role is not None
        return role in BESIDE_A_PROMPT or role in BESIDE_IDS

    def _meaningful_columns(self, is_a_pair: bool) -> set[str]:
        if self._layout.rules < Rules.VERSION_1:
            return set()
        meaningful = set(self._unshown_media)
        if self._layout.kind == "tokens":
            meaningful |= PACK_COLUMNS
        # Beside a pair, a score says nothing of an answer to learn.
        if self._layout.kind in ("prompted", "chat") and not is_a_pair and not self._for_inference:
            meaningful |= VERDICT_COLUMNS
        return meaningful

    def _check(self, name: str, value: object) -> None:
        """Refuse an unused value that holds media, marks a pack, or says that the answer is bad."""
        if plain_name(name) in MEDIA:
            raise BadRow(
                f"field {name}: holds media, which this job would not show to the model. "
                f"{how_to_ignore(name)}"
            )
        if plain_name(name) in PACK_COLUMNS:
            if _rows_in_pack(name, as_list(value, name)) > 1:
                raise BadRow(
                    f"field {name}: marks a pack, whose rows would mix. "
                    "Unpack it and set data.packing"
                )
            return
        verdict = str(value).strip().lower()
        if verdict == "false":
            raise BadRow(
                f"field {name}: is false, so this is an answer not to learn. {USE_KTO} "
                f"{how_to_ignore(name)}"
            )
        self.tally.add_verdicts(name, {verdict.removesuffix(".0")})


def _rows_in_pack(name: str, items: list) -> int:
    if plain_name(name) == "seq lengths":
        return len(items)
    return list(pairwise(items)).count((0, 1))  # Positions restart with each row.
