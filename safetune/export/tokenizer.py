"""Writes a result's tokenizer: the base's files, with training's tokens and template."""

import json
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from safetune.data.templates import own_template
from safetune.data.tokenizer import open_tokenizer
from safetune.disk import read_json, write_json
from safetune.export.file_lists import copy_files, tokenizer_files
from safetune.model.base import Base
from safetune.recipe.schema import Json

TEMPLATE_FILES = "chat_template.jinja", "chat_template.json", "additional_chat_templates"


def write_tokenizer(base: Base, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write files from which `AutoTokenizer` gives the ids that training saw."""
    assert base.folder is not None
    copy_files(base.folder, tokenizer_files(base.folder, tokenizer), folder)
    original = open_tokenizer(str(base.folder), base.section.trust_remote_code)

    copied_settings = read_json(folder / "tokenizer_config.json")
    settings: Json = {"tokenizer_class": _class_name(tokenizer)} | copied_settings
    _add_new_tokens(tokenizer, original, settings, folder)
    _update_special_tokens(tokenizer, original, settings, folder)
    if own_template(tokenizer) != own_template(original):
        _replace_template(own_template(tokenizer), settings, folder)
    if settings != copied_settings:
        write_json(folder / "tokenizer_config.json", settings)


def _class_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """Without a class, loading would look for a config.json, which an adapter's folder lacks."""
    name = type(tokenizer).__name__
    if name == "TokenizersBackend":  # older releases know it by another name
        return "PreTrainedTokenizerFast"
    return name


def _add_new_tokens(
    tokenizer: PreTrainedTokenizerBase,
    original: PreTrainedTokenizerBase,
    settings: Json,
    folder: Path,
) -> None:
    """Record the tokens that `original` lacks, in `settings` and in the folder's tokenizer.json."""
    added = tokenizer.added_tokens_decoder
    new_ids = [token_id for token_id in added if token_id not in original.added_tokens_decoder]
    if not new_ids:
        return

    # Added tokens are read from tokenizer_config.json if it lists any, else from tokenizer.json.
    if "added_tokens_decoder" in settings or not tokenizer.is_fast:
        listed = settings.get("added_tokens_decoder") or {}
        ids_to_list = new_ids if listed else list(added)
        entries = {str(token_id): added[token_id].__getstate__() for token_id in ids_to_list}
        settings["added_tokens_decoder"] = listed | entries
    if tokenizer.is_fast:
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        write_json(folder / "tokenizer.json", definition | {"truncation": None, "padding": None})


def _update_special_tokens(
    tokenizer: PreTrainedTokenizerBase,
    original: PreTrainedTokenizerBase,
    settings: Json,
    folder: Path,
) -> None:
    """Record changed special tokens in `settings`, and in special_tokens_map.json if it exists."""
    changed = {}
    for role, token in tokenizer.special_tokens_map.items():
        if token != original.special_tokens_map.get(role):
            changed[role] = token
    if not changed:
        return
    settings |= changed
    older_file = read_json(folder / "special_tokens_map.json")
    if older_file:
        write_json(folder / "special_tokens_map.json", older_file | changed)


def _replace_template(template: str | None, settings: Json, folder: Path) -> None:
    """Remove the base's chat templates from the folder and `settings`, and write this one."""
    for name in TEMPLATE_FILES:
        path = folder / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    was_in_settings = settings.pop("chat_template", None)
    if not template:
        return
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    if was_in_settings:
        settings["chat_template"] = template
