"""The data sets of a TRL file, and the two ways in which the alignment handbook mixes them."""

from typing import get_args

from pydantic import NonNegativeFloat

from safetune.recipe.convert.source_file import SourceFile, data_source
from safetune.recipe.data import Role
from safetune.recipe.schema import Json


def convert_sources(file: SourceFile) -> None:
    """Set `data.train`, `data.eval` and `data.columns`."""
    strategy = file.given.get("eval_strategy") or file.given.get("evaluation_strategy") or "no"
    evaluates = strategy != "no"
    name = file.take("dataset_name", str)
    subset = file.take("dataset_config", str)
    train_split = file.take("dataset_train_split", str)
    test_split = file.take("dataset_test_split", str, "test")
    text_column = file.take("dataset_text_field text_column", str, "text")
    if text_column != "text":
        file.recipe["data.columns"] = {"text": text_column}

    mixture = file.take("dataset_mixture", dict, {})
    entries = file.checked("dataset_mixture", mixture.get("datasets", []), list[dict])
    entries += file.take("datasets", list[dict], [])
    test_size = file.take("test_split_size", NonNegativeFloat, mixture.get("test_split_size"))
    if entries:
        file.recipe["data.train"] = [_convert_entry(file, dict(entry)) for entry in entries]
        if test_size:  # these rows are held out whether or not they are evaluated
            file.recipe["data.eval"] = file.checked("test_split_size", test_size, float)
    elif file.given.get("dataset_mixer"):
        _convert_mixer(file, evaluates=evaluates or bool(file.take("do_eval", bool)))
    elif name:
        file.recipe["data.train"] = [data_source(name, subset=subset, split=train_split)]
        if evaluates:
            file.recipe["data.eval"] = [data_source(name, subset=subset, split=test_split)]


def _convert_entry(file: SourceFile, entry: Json) -> str | Json:
    """TRL's `path` and `name` are called `id` and `config` in the handbook."""
    path = file.checked("datasets.path", entry.pop("path", None) or entry.pop("id", None), str)
    subset = entry.pop("name", None) or entry.pop("config", None)
    split = entry.pop("split", None)
    weight = entry.pop("weight", None)
    if weight == 0:
        file.refuse("datasets.weight", f"{path} gives no rows. Remove it")
    if weight == 1:
        weight = None

    columns = {}
    for column in entry.pop("columns", None) or []:
        if column in get_args(Role):
            columns[column] = column
        elif column == "chat_template_kwargs":
            file.refuse(
                f"the column {column}",
                "a row cannot hand options to the chat template",
                settled_by="data.ignore",
            )
    for key, value in entry.items():
        if value is not None:
            file.refuse(
                f"datasets.{key}",
                f"it chooses the rows of {path} in a way that safetune lacks",
                settled_by="data.train",
            )
    return data_source(path, subset=subset, split=split, weight=weight, columns=columns)


def _convert_mixer(file: SourceFile, evaluates: bool) -> None:
    """Each data set gives the first part of its training splits, and all of its test splits."""
    fractions = file.take("dataset_mixer", dict[str, NonNegativeFloat])
    splits = file.take("dataset_splits", list[str], ["train", "test"])
    subsets = file.take("dataset_configs", list[str | None], [None] * len(fractions))
    train_sources = []
    eval_sources = []
    for (path, fraction), subset in zip(fractions.items(), subsets, strict=True):
        for split in splits:
            if "train" not in split:
                eval_sources.append(data_source(path, subset=subset, split=split))
            elif fraction > 0:
                train_sources.append(_fraction_of_split(path, subset, split, fraction))
    file.recipe["data.train"] = train_sources
    if eval_sources and evaluates:
        file.recipe["data.eval"] = eval_sources


def _fraction_of_split(path: str, subset: str | None, split: str, fraction: float) -> str | Json:
    if fraction == 1:
        return data_source(path, subset=subset, split=split)
    percent = round(100 * fraction, 6)
    if 0 < percent < 100 and percent.is_integer():  # a split can be sliced only by whole percents
        return data_source(path, subset=subset, split=f"{split}[:{percent:.0f}%]")
    return data_source(path, subset=subset, split=split, weight=fraction)
