"""A file that is being converted. Each of its keys is carried over, found needless, or refused."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from safetune.errors import UserError
from safetune.recipe.schema import Json

AS_THE_TOOLS_READ = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass
class SourceFile:
    path: Path
    tool: str
    given: Json  # the keys that have not been taken yet
    num_gpus: int | None
    overrides: Json  # of the recipe's keys
    recipe: Json = field(default_factory=dict)  # by dotted key
    remarks: list[str] = field(default_factory=list)
    needless: dict[str, list[str]] = field(
        default_factory=lambda: defaultdict(list)
    )  # the keys, by the reason
    faults: list[str] = field(default_factory=list)

    def checked(self, key: str, value: object, kind: Any) -> Any:
        """`value` as a `kind`. The tools take "false" and "3e-5" in quotes too."""
        try:
            return TypeAdapter(kind, config=AS_THE_TOOLS_READ).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise UserError(
                f"{self.path}: {key} has a value that {self.tool} would not take ({cause})."
            ) from None

    def take(self, keys: str, kind: Any, default: Any = None) -> Any:
        """The value of the first of these keys that is not null, or else the tool's default."""
        values = {key: self.given.pop(key, None) for key in keys.split()}
        for key, value in values.items():
            if value is not None:
                return self.checked(key, value, kind)
        return default

    def is_null(self, key: str) -> bool:
        """For the keys whose null turns something off, where leaving the key out does not."""
        return key in self.given and self.given[key] is None

    def carry(self, ours: str, theirs: str, kind: Any, default: Any = None) -> None:
        value = self.take(theirs, kind, default)
        if value is not None:
            self.recipe[ours] = value

    def pass_over(self, pattern: str, why: str) -> None:
        """Takes the keys that match, which cannot change what is learnt."""
        for key in list(self.given):
            if re.fullmatch(pattern, key) and self.given.pop(key) is not None:
                self.needless[why].append(key)

    def refuse(self, what: str, why: str, settled_by: str | None = None) -> None:
        """`settled_by` is a key of the recipe, with which the user can say what to do instead."""
        if settled_by is None:
            self.faults.append(f"{what}: {why}.")
        elif settled_by in self.overrides:
            self.remarks.append(f"{what} is replaced by your {settled_by}.")
        else:
            self.faults.append(f"{what}: {why}. Say what to do instead with {settled_by}=VALUE.")


def is_off(value: object) -> bool:
    """0 is not off by itself, since a weight of 0 can mean something."""
    return value is None or value is False or value in ("", "false", "False", [], {})


def listed(value: str | list[str]) -> list[str]:
    """A list, or names with commas between them."""
    if isinstance(value, list):
        return value
    return [name.strip() for name in value.split(",")]


def source(path: str, **options: object) -> str | Json:
    """One entry of `data.train`."""
    given = {key: value for key, value in options.items() if value}
    if given:
        return {"path": path, **given}
    return path
