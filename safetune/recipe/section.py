"""What every section of a recipe has in common."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, ConfigDict

# An object whose keys we do not fix, such as a library's settings or a line of metrics.
Json = dict[str, Any]


class Section(BaseModel):
    """A strictly typed, immutable group of keys.

    The docstring under a field is its description in docs/keys.md and in the JSON Schema.
    """

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,  # so that a default of 32 is 32.0 in a checksum, as a given one is
        use_attribute_docstrings=True,
    )

    def refuse_keys_other_than(self, allowed: Collection[str], selector: str) -> None:
        """Raise if a key outside `allowed` differs from its default.

        `selector` is the key whose value decides which others apply, such as `method`.
        """
        for key, field in type(self).model_fields.items():
            if key == selector or key in allowed:
                continue
            if getattr(self, key) != field.default:
                raise ValueError(f"{key} has no meaning with {selector}: {getattr(self, selector)}")
