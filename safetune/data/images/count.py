"""How many images a job's rows have, which decides its template, its plan and its processor."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetune.data.images.columns import IMAGE_ROLES
from safetune.data.images.rows import take_images
from safetune.data.rows import BadRow, plain_name
from safetune.data.schemas.layouts import with_messages_decoded
from safetune.data.schemas.schema import Schema
from safetune.data.sources import Table, find_tables
from safetune.data.store import data_cache
from safetune.disk import read_json, write_json
from safetune.errors import SafetuneError, UserError
from safetune.recipe.data import as_sources
from safetune.recipe.schema import Recipe

ANY_NUMBER = 64  # the images that a plan gives a row, where nothing says how many it has


def most_images(tables: Sequence[Table], ignore: Sequence[str]) -> int:
    """Returns the most images that one row of these tables has. No image is opened."""
    ignored_names = sorted(plain_name(name) for name in ignore)
    return max(_cached_count(table, ignored_names) for table in tables)


def refuse_to_stream_media(kinds: set[str], most_media: int) -> None:
    """Raises `UserError` if the first rows of a stream, of these layout `kinds`, have images."""
    if most_media or "image" in kinds:
        raise UserError(
            "data.streaming: rows with images cannot be streamed, since each image is sized before "
            "the run is planned. Set it to false."
        )


def images_to_plan_for(recipe: Recipe) -> int:
    """Returns how many images a plan gives a row.

    `data.max_images` decides. Without it the data's files do, if all are on this machine. Else it
    is `ANY_NUMBER` if the recipe has a key or a role for images, and 0 if it has none.
    """
    data = recipe.data
    if data.streaming:
        return 0
    if data.max_images is not None:
        return data.max_images
    sources = []
    for named in (data.train, data.eval, data.test):
        if not isinstance(named, float | None):
            sources += as_sources(named)

    if all("*" in source.path or Path(source.path).expanduser().exists() for source in sources):
        schema = Schema(recipe.objective.kind, sees_media=True)
        with suppress(UserError):  # a plan needs no data, and training will name the fault
            tables = []
            for source in sources:
                tables += find_tables(source, "data.train", data, schema)
            return most_images(tables, data.ignore)

    roles = set(data.columns)
    for source in sources:
        roles.update(source.columns)
    if recipe.keys_for_images() or roles.intersection(IMAGE_ROLES):
        return ANY_NUMBER
    return 0


def _cached_count(table: Table, ignore: list[str]) -> int:
    key = json.dumps([table.version, table.encoding, table.layout, ignore], default=str)
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    path = data_cache() / f"{digest}.json"
    with suppress(UserError, KeyError):
        return read_json(path)["images"]
    count = _count(table, ignore)
    with suppress(SafetuneError, OSError):  # if the cache is full, tokenizing will say so
        write_json(path, {"images": count})
    return count


def _count(table: Table, ignore: list[str]) -> int:
    """Returns the most images that one row of the table has."""
    if table.layout.kind not in ("chat", "prompted"):
        return 0
    most = 0
    for row in table.read():
        try:
            values = with_messages_decoded(row.values, table.layout)
            _, images = take_images(values, table.layout, ignore)
        except BadRow:  # tokenizing will name the row
            continue
        if not images.is_empty:
            # A place that has no image counts too, so that the row is refused for that.
            most = max(most, len(images.sources), 1)
    return most
