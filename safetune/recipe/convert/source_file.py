"""A file that is being converted. Each of its keys is carried over, found needless, or refused."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from safetune.errors import UserError
from safetune.recipe.schema import Json

# The tools accept "false" and "3e-5" in quotes too, so values are not checked strictly.
LAX_TYPES = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
NOT_AN_OBJECTIVE = "it is not among safetune's objectives"
NOT_AN_ADAPTER = "it is not among safetune's adapters"


@dataclass
class SourceFile:
    """Another tool's file, and the recipe that is being made from it."""

    path: Path
    tool: str
    # The file's keys that have not been taken yet.
    given: Json
    # The number of GPUs that the file was run on, if it is known.
    num_gpus: int | None
    # The user's values for the recipe's dotted keys. They win over the converted ones.
    overrides: Json
    # The converted values, by dotted key.
    recipe: Json = field(default_factory=dict)
    # Sentences for the comment at the top of the recipe.
    remarks: list[str] = field(default_factory=list)
    # For each reason why a key is not needed here, the keys that it applies to.
    needless: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The reasons why the file cannot be converted.
    refusals: list[str] = field(default_factory=list)

    @property
    def is_sft(self) -> bool:
        """Whether the recipe takes the rows of SFT. Convert the objective first."""
        return self.recipe.get("objective.kind") in (None, "distill")

    @property
    def is_grpo(self) -> bool:
        """Whether the recipe is for GRPO. Convert the objective first."""
        return self.recipe.get("objective.kind") == "grpo"

    def checked(self, key: str, value: object, kind: Any) -> Any:
        """Return `value` converted to the type `kind`, or raise an error that names `key`."""
        try:
            return TypeAdapter(kind, config=LAX_TYPES).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise UserError(
                f"{self.path}: {key} has a value that {self.tool} would not take ({cause})."
            ) from None

    def take(self, keys: str, kind: Any, default: Any = None) -> Any:
        """Remove a key from the file, and return its value as the type `kind`.

        `keys` may be several names for one setting, separated by spaces. All are removed, and the
        first that is not null gives the value. If there is none, the tool's `default` is returned.
        """
        values = {key: self.given.pop(key, None) for key in keys.split()}
        for key, value in values.items():
            if value is not None:
                return self.checked(key, value, kind)
        return default

    def take_list(self, keys: str, default: str | None = None) -> list[str]:
        """Like `take`, for a list of names, which may be written as one text with commas."""
        value = self.take(keys, str | list[str], default)
        if value is None:
            return []
        if isinstance(value, list):
            return value
        return [name.strip() for name in value.split(",")]

    def carry(self, ours: str, theirs: str, kind: Any, default: Any = None) -> None:
        """Take their key, and set our dotted key to its value if it has one."""
        value = self.take(theirs, kind, default)
        if value is not None:
            self.recipe[ours] = value

    def is_null(self, key: str) -> bool:
        """Whether the file sets `key` to null. For some keys that differs from leaving it out."""
        return key in self.given and self.given[key] is None

    def pass_over(self, pattern: str, reason: str) -> None:
        """Take the keys that match a regular expression, and list them as not needed here."""
        for key in list(self.given):
            if not re.fullmatch(pattern, key):
                continue
            value = self.given.pop(key)
            if value is not None:
                self.needless[reason].append(key)

    def refuse(self, what: str, reason: str, settled_by: str | None = None) -> None:
        """Record that `what` cannot be converted.

        `settled_by` is a key of the recipe with which the user can say what to do instead. If they
        have overridden it, the file is not refused.
        """
        if settled_by is None:
            self.refusals.append(f"{what}: {reason}.")
        elif settled_by in self.overrides:
            self.remarks.append(f"{what} is replaced by your {settled_by}.")
        else:
            self.refusals.append(
                f"{what}: {reason}. Say what to do instead with {settled_by}=VALUE."
            )

    def remark_that_no_answer_is_cut(self) -> None:
        """Tell the user that long rows are handled differently here."""
        self.remarks.append(
            f"{self.tool} cuts a long row, whose answer then never ends. Here no answer is cut."
        )


def is_off(value: object) -> bool:
    """Whether a value turns its key off. 0 does not, since a weight of 0 can mean something."""
    return value is None or value is False or value in ("", "false", "False", [], {})


def data_source(path: str, **options: object) -> str | Json:
    """Return one entry of `data.train`. It is just the path if no option has a value."""
    set_options = {key: value for key, value in options.items() if value}
    if not set_options:
        return path
    return {"path": path, **set_options}
