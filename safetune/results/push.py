"""`safetune push`: uploads a result as it is, or merged into its base."""

import tempfile
from pathlib import Path

from safetune.cluster.topology import tell
from safetune.data.tokenizer import has_tokenizer, open_tokenizer
from safetune.disk import cache_folder, explaining_a_failed_write
from safetune.errors import UserError
from safetune.export.file_lists import files_of_result
from safetune.export.model_card import read_card
from safetune.recipe.schema import Recipe
from safetune.results.merge import merge
from safetune.results.provenance import current_card
from safetune.results.publish import Upload, check_upload, send
from safetune.run import is_checkpoint


def push(recipe: Recipe, source: Path, repository: str, public: bool, merged: bool) -> None:
    """Upload the weights in `source`, with a card that has the run's newest scores."""
    has_adapter = recipe.adapter.method != "none"
    merges = merged and has_adapter
    if is_checkpoint(source) and not merges:
        raise UserError(
            f"{source} is a checkpoint, which only safetune can load. Push the finished run or its "
            "best/. An adapter's checkpoint can be pushed with --merged."
        )
    upload = Upload(repository, public, has_adapter and not merged, "push", "--public")
    check_upload(upload)

    if not merges:
        if has_adapter and Path(recipe.model.path).is_absolute():
            tell(
                f"The adapter names its base as the folder {recipe.model.path}, which others do "
                "not have. --merged uploads a model that needs no base."
            )
        send(upload, source, _files(recipe, source), current_card(recipe, source), saved_in=source)
        return

    scratch_root = cache_folder("uploads")  # the system's temporary folder is often too small
    with explaining_a_failed_write(scratch_root):
        scratch_root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch_root) as scratch:
        folder = Path(scratch, "merged")
        merge(recipe, source, folder)
        send(upload, folder, _files(recipe, folder), read_card(folder), saved_in=source)


def _files(recipe: Recipe, folder: Path) -> list[Path]:
    tokenizer = None
    if has_tokenizer(folder):
        tokenizer = open_tokenizer(str(folder), recipe.model.trust_remote_code)
    files = files_of_result(folder, tokenizer)
    if not any(file.suffix == ".safetensors" for file in files):
        raise UserError(f"{folder} has no weights in a .safetensors file, so nothing was pushed.")
    return files
