"""How other tools mix and stream their data sets."""

from pydantic import NonNegativeFloat, PositiveInt

from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.schema import Json


def convert_interleaving(file: SourceFile) -> None:
    """Turn LLaMA-Factory's `interleave_probs` into shares. Convert `data.train` first."""
    strategy = file.take("mix_strategy", str, "concat")
    sources = file.recipe["data.train"]
    if strategy == "concat" or len(sources) < 2:
        file.pass_over("interleave_probs", "the data sets are joined, and not interleaved")
        return
    if strategy not in ("interleave_under", "interleave_over"):
        file.refuse(
            f"mix_strategy {strategy}",
            "a share holds to the end of the run. For that, add mix_strategy=interleave_over",
        )
        return

    given = file.take("interleave_probs", str | list[NonNegativeFloat])
    if isinstance(given, str):
        given = file.checked("interleave_probs", given.split(","), list[NonNegativeFloat])
    shares = given or [round(1 / len(sources), 6)] * len(sources)  # by default they take turns
    if len(shares) != len(sources):
        file.refuse("interleave_probs", f"it has {len(shares)} for {len(sources)} data sets")
        return
    file.recipe["data.train"] = [
        _as_mapping(source) | {"share": share}
        for source, share in zip(sources, shares, strict=True)
        if share
    ]
    if file.given.get("max_steps", -1) in (-1, 0, None):
        which = "first" if strategy == "interleave_under" else "last"
        file.remarks.append(
            f"With {strategy}, an epoch ends when the {which} data set is used up. Here it has as "
            "many rows as all the sources together. `safetune preview` shows the repeats."
        )


def convert_streaming(file: SourceFile) -> None:
    """Stream what the file streams, if that can be done. Convert the data and the length first."""
    if not file.take("streaming dataset_streaming", bool):
        return
    cause = _why_not_streamed(file)
    if cause:
        file.remarks.append(f"The data is prepared once and not streamed, since {cause}.")
        return
    file.recipe["data.streaming"] = True
    if file.recipe.get("data.shuffle", True):
        file.carry("data.shuffle_buffer", "buffer_size", PositiveInt)


def _why_not_streamed(file: SourceFile) -> str | None:
    recipe = file.recipe | file.overrides
    sources = [_as_mapping(source) for source in file.recipe.get("data.train", [])]
    if not recipe.get("train.steps") or "train.epochs" in file.overrides:
        return "the run's length is in epochs"
    if recipe.get("data.max_rows"):
        return "only its first rows are used"
    if any("weight" in source or "[" in source.get("split", "") for source in sources):
        return "only a part of a data set is used"
    if recipe.get("data.max_pixels") or recipe.get("adapter.train_tower"):
        return "it has images"
    if recipe.get("objective.kind") == "classify":
        return "its labels are found in all its rows"
    return None


def _as_mapping(source: str | Json) -> Json:
    if isinstance(source, str):
        return {"path": source}
    return source
