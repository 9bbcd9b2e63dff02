"""Which files belong to a model's folder.

A base's folder may hold anything, and a result gets published. So only the paths that match these
patterns are ever copied or uploaded.
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

from safetune.disk import read_json
from safetune.model.hub import weight_files

TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken)\.json",
    r"tokenizer\.model(\.v\d+)?",
    r"vocab\.(json|txt)",
    r"merges\.txt",
    r"(spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model",
    r"[\w.-]+\.tiktoken",
    r"chat_template\.(jinja|json)",
    r"additional_chat_templates/[^/]+\.jinja",
)
PROCESSOR_FILES = (r"(preprocessor|video_preprocessor|processor|audio_tokenizer)_config\.json",)
LICENCE_FILES = (
    r"(?i:(model_)?licen[cs]e(-[a-z]+|_(model|code))?)(\.(txt|md))?",
    r"(?i:notice|copying|(prohibited_)?use_policy)(\.(txt|md))?",
    r"(?i:licen[cs]es)/[^/]+\.(txt|md)",
)
WRITTEN_FILES = (
    r"(adapter_|generation_)?config\.json",
    r"safetune\.json",
    r"README\.md",
    r"(adapter_)?model[^/]*\.safetensors(\.index\.json)?",
)
# Each of these may name Python files beside it, in its `auto_map`.
CONFIGS_THAT_NAME_CODE = (
    "config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
)


def files_of_result(folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> list[Path]:
    """Return the files of a result, without any that a user has put beside them."""
    files = _matching(folder, WRITTEN_FILES)
    if tokenizer is not None:
        files += tokenizer_files(folder, tokenizer)
    files += supporting_files(folder)
    for name in weight_files(folder):
        files.append(folder / name)
    return sorted(set(files))


def tokenizer_files(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[Path]:
    """Return the files that the tokenizer loads from, with any code of its own."""
    own_names = tuple(map(re.escape, tokenizer.vocab_files_names.values()))
    files = _matching(folder, TOKENIZER_FILES + own_names)
    return files + _python_files_named_in(folder / "tokenizer_config.json")


def supporting_files(folder: Path) -> list[Path]:
    """Return a model's processor settings, its own code and its licence."""
    files = _matching(folder, PROCESSOR_FILES + LICENCE_FILES)
    for name in CONFIGS_THAT_NAME_CODE:
        files += _python_files_named_in(folder / name)
    return files


def copy_files(source: Path, files: list[Path], folder: Path) -> None:
    """Copy the files' content only, since the hub's cache has links to read-only files."""
    for file in files:
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    any_pattern = re.compile("|".join(patterns))
    files = []
    for path in [*folder.glob("*"), *folder.glob("*/*")]:
        if any_pattern.fullmatch(path.relative_to(folder).as_posix()) and path.is_file():
            files.append(path)
    return files


def _python_files_named_in(config: Path) -> list[Path]:
    """Return the Python files that a config's `auto_map` names, and those that they import."""
    auto_map = json.dumps(read_json(config).get("auto_map"))
    files = []
    for module in re.findall(r'"(\w+)\.\w+"', auto_map):
        file = config.with_name(f"{module}.py")
        if not file.is_file():
            continue
        files.append(file)
        with suppress(FileNotFoundError):  # code that cannot be imported was not used
            files += map(Path, get_relative_import_files(file))
    return [file for file in files if file.is_relative_to(config.parent)]
