"""Whether a job has images at all, which decides its template, its plan and whether it needs a processor."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetune.data.images.rows import take_images
from safetune.data.rows import BadRow, plain_name
from safetune.data.schemas.layouts import with_messages_decoded
from safetune.data.schemas.schema import Schema
from safetune.data.sources import Table, as_sources, find_tables
from safetune.data.store import data_cache
from safetune.disk import read_json, write_json
from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Recipe

ANY_NUMBER = 64  # what a plan takes for a row, where nothing says how many it has


def most_images(tables: Sequence[Table], ignore: Sequence[str]) -> int:
    """In one row. No image is opened."""
    return max(_most_in(table, sorted(map(plain_name, ignore))) for table in tables)


def _most_in(table: Table, ignore: list[str]) -> int:
    key = json.dumps([table.version, table.encoding, table.layout, ignore], default=str)
    path = data_cache() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    most = 0
    with suppress(UserError, KeyError):
        return read_json(path)["images"]
    for row in table.read() if table.layout.kind in ("chat", "prompted") else ():
        with suppress(BadRow):  # which tokenizing will tell
            found = take_images(
                with_messages_decoded(row.values, table.layout), table.layout, ignore
            )[1]
            most = max(most, len(found.sources), found.places and 1)
    with suppress(SafetuneError, OSError):  # so will that, if the cache is full
        write_json(path, {"images": most})
    return most


def images_to_plan_for(recipe: Recipe) -> int:
    """By `data.max_images`, else by the data's files, else by whether the recipe speaks of images."""
    data = recipe.data
    if data.max_images is not None:
        return data.max_images
    sources = [
        each
        for named in (data.train, data.eval, data.test)
        if not isinstance(named, float | None)
        for each in as_sources(named)
    ]
    here = [each for each in sources if "*" in each.path or Path(each.path).expanduser().exists()]
    if here == sources:
        with suppress(UserError):
            schema = Schema(recipe.objective.kind, sees_media=True)
            found = (find_tables(each, "data.train", data, schema) for each in here)
            return most_images([table for tables in found for table in tables], data.ignore)
    roles = {
        role for mapped in (data.columns, *(each.columns for each in sources)) for role in mapped
    }
    return ANY_NUMBER if recipe.keys_for_images() or roles & {"image", "images"} else 0
