"""LLaMA-Factory's data sets, which a file names and dataset_info.json describes."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeFloat

from safetune.recipe.convert.base_model import ModelInfo, read_json_object
from safetune.recipe.convert.chat_format import convert_named_format
from safetune.recipe.convert.mixing import convert_interleaving
from safetune.recipe.convert.source_file import SourceFile, data_source
from safetune.recipe.schema import Json

INFO_FILE = "dataset_info.json"
DEFAULT_MAX_PIXELS = 768 * 768
# The keys of a data set's `columns`, and their roles here.
ROLES = {
    "prompt": "prompt",
    "query": "input",
    "response": "completion",
    "history": "history",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "images": "images",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "label",
}
# The keys of messages, and the names of speakers, that safetune reads with nothing set.
KNOWN_TAGS = {
    "role_tag": ("role", "from"),
    "content_tag": ("content", "value"),
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system",),
    "observation_tag": ("tool", "observation"),
    "function_tag": ("function_call",),
}


@dataclass(frozen=True)
class DatasetCatalog:
    """A `dataset_dir`, and the content of its dataset_info.json, which is {} if it is not here."""

    folder: Path
    entries: Json


def convert_data(
    file: SourceFile, model: ModelInfo, *, is_pretraining: bool, can_pack: bool
) -> None:
    """Set the recipe's `data` keys."""
    catalog = _find_catalog(file)
    for ours, theirs in {"data.train": "dataset", "data.eval": "eval_dataset"}.items():
        names = file.take_list(theirs)
        if names:
            file.recipe[ours] = [
                _convert_dataset(file, name, catalog, is_pretraining) for name in names
            ]
    convert_interleaving(file)
    validation_size = file.take("val_size", NonNegativeFloat, 0)
    if validation_size:
        file.recipe["data.eval"] = validation_size

    file.carry("data.max_length", "cutoff_len", int, 2048)
    file.carry("data.max_rows", "max_samples", int)
    packing = file.take("packing", bool, default=is_pretraining)
    neat_packing = file.take("neat_packing", bool)
    if can_pack and (packing or neat_packing):
        file.recipe["data.packing"] = True
    if file.take("disable_shuffling", bool):
        file.recipe["data.shuffle"] = False
    if file.take("train_on_prompt", bool):
        file.recipe["data.supervise"] = "all"
    tokenized_path = file.take("tokenized_path", str)
    if tokenized_path and Path(tokenized_path).exists():
        file.refuse(
            "tokenized_path",
            "it is read in place of the data sets. To read those, add tokenized_path=null",
        )
    _convert_images(file, catalog)

    template = file.take("template", str)
    if is_pretraining:
        return
    file.remark_that_no_answer_is_cut()
    if template == "empty":
        file.recipe["data.template"] = "none"
    elif template:
        convert_named_format(file, model, "template", template)


def _convert_images(file: SourceFile, catalog: DatasetCatalog) -> None:
    file.carry("data.image_folder", "media_dir", str)
    max_pixels = file.take("image_max_pixels", int)
    sources = [source for source in file.recipe["data.train"] if isinstance(source, dict)]
    if any("images" in source.get("columns", ()) for source in sources):
        file.recipe["data.max_pixels"] = max_pixels or DEFAULT_MAX_PIXELS
    elif max_pixels and not catalog.entries:  # the columns are unknown, but the file expects images
        file.recipe["data.max_pixels"] = max_pixels


def _find_catalog(file: SourceFile) -> DatasetCatalog:
    """`dataset_dir` starts from where the tool ran: the working folder, or one above the file."""
    dataset_dir = file.take("dataset_dir", str, "data")
    if dataset_dir.startswith(("REMOTE:", "ONLINE")):
        file.refuse(
            f"dataset_dir: {dataset_dir}",
            "it is not on this machine. Download it, and add dataset_dir=FOLDER",
        )
        return DatasetCatalog(Path(dataset_dir), {})
    for start in (Path(), *file.path.absolute().parents):
        folder = start / dataset_dir
        if (folder / INFO_FILE).is_file():
            return DatasetCatalog(folder, read_json_object(folder / INFO_FILE))
    file.remarks.append(
        f"There is no {Path(dataset_dir, INFO_FILE)} here, so each data set is taken to be a file "
        "of its name."
    )
    return DatasetCatalog(Path(dataset_dir), {})


def _convert_dataset(
    file: SourceFile, name: str, catalog: DatasetCatalog, is_pretraining: bool
) -> str | Json:
    """Return the data source for a name in the catalog."""
    what = f"dataset: {name}"
    if name not in catalog.entries:
        if catalog.entries:
            file.refuse(what, f"{catalog.folder / INFO_FILE} does not have it")
        return str(catalog.folder / f"{name}.json")

    entry = catalog.entries[name]
    columns = {}
    for key, column in entry.get("columns", {}).items():
        if column is None:
            continue
        if is_pretraining and key == "prompt":
            columns["text"] = column
        elif key in ROLES:
            columns[ROLES[key]] = column
        else:
            file.refuse(what, f"its column {column} is for {key}, which safetune would not read")
    for key, tag in entry.get("tags", {}).items():
        if tag not in KNOWN_TAGS.get(key, ()):
            file.refuse(what, f"its messages have the tag {tag}. Rename it as OpenAI's are")
    for key in sorted(entry.keys() & {"folder", "num_samples"}):
        reason = f"its {key} chooses rows in a way that safetune lacks"
        file.refuse(what, reason, settled_by="data.train")

    if "hf_hub_url" in entry:
        return data_source(
            entry["hf_hub_url"],
            subset=entry.get("subset"),
            split=entry.get("split"),
            columns=columns,
        )
    if "file_name" not in entry:
        reason = "it is neither a file nor on the Hugging Face hub"
        file.refuse(what, reason, settled_by="data.train")
    return data_source(str(catalog.folder / entry.get("file_name", "")), columns=columns)
