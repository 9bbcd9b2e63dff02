"""Keeps the `datasets` library from decoding media, so that a row gives a path or bytes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset


def with_images_undecoded(dataset: "Dataset") -> "Dataset":
    """Returns the data set with decoding turned off in all its media features, at any depth."""
    for column, feature in dataset.features.items():
        undecoded = _undecoded_feature(feature)
        if undecoded != feature:
            dataset = dataset.cast_column(column, undecoded)
    return dataset


def _undecoded_feature(feature: Any) -> Any:
    import datasets

    if isinstance(feature, dict):
        return {name: _undecoded_feature(inner) for name, inner in feature.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return replace(feature, feature=_undecoded_feature(feature.feature))
    if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
        return replace(feature, decode=False)
    return feature
