"""The files beside a result's weights: the base's own, changed only where training changed them.

transformers would write each anew in its newest manner, which older releases and other servers misread or refuse.
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

from safetune.data.chat.stops import stop_tokens
from safetune.data.templates import own_template
from safetune.data.tokenizer import open_tokenizer
from safetune.disk import read_json, write_json
from safetune.modalities.text import Modality
from safetune.model.base import Base
from safetune.model.generation_config import generation_values
from safetune.model.hub import weight_files
from safetune.model.weights.saving import TunedWeights
from safetune.recipe.schema import Json

WEIGHTS = r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx(_data)?|gguf|tflite|ot|npz|mlmodel)(\.index\.json)?$"
# A base's folder may hold anything, and a result gets published. So only files with these paths are copied.
TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken)\.json|tokenizer\.model(\.v\d+)?"
    r"|vocab\.(json|txt)|merges\.txt|(spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model|[\w.-]+\.tiktoken"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
PROCESSOR_FILES = r"(preprocessor|video_preprocessor|processor|audio_tokenizer)_config\.json"
LICENCE_FILES = (
    r"(?i:(model_)?licen[cs]e(-[a-z]+|_(model|code))?|notice|copying|(prohibited_)?use_policy)(\.(txt|md))?"
    r"|(?i:licen[cs]es)/[^/]+\.(txt|md)"
)
WRITTEN_FILES = (
    r"(adapter_|generation_)?config\.json|safetune\.json|README\.md"
    r"|(adapter_)?model[^/]*\.safetensors(\.index\.json)?"
)
NAMING_CODE = (
    "config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
)
TEMPLATE_FILES = "chat_template.jinja", "chat_template.json", "additional_chat_templates"


def write_model(base: Base, weights: TunedWeights, folder: Path) -> None:
    _copy_other_files(base, folder)
    _write_config(base, weights.model, folder, weights.untied, weights.new_dtype)
    weights.write(folder)


def write_serving_files(
    base: Base, modality: Modality, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    _write_tokenizer(base, tokenizer, folder)
    modality.save(folder)
    if not modality.generates:
        return (folder / "generation_config.json").unlink(missing_ok=True)
    values = generation_values(base) | modality.generation_values()
    values["eos_token_id"] = stop_tokens(tokenizer, values.get("eos_token_id"))
    values.pop(
        "_from_model_config", None
    )  # with it, transformers takes config.json's tokens instead
    write_json(folder / "generation_config.json", values)


def files_of_result(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[Path]:
    """Without what a user has put beside them."""
    patterns = [WRITTEN_FILES, _tokenizer_files(tokenizer), PROCESSOR_FILES, LICENCE_FILES]
    files = _matching(folder, "|".join(patterns))
    files += [folder / name for name in weight_files(folder)]
    for name in NAMING_CODE:
        files += _code_named_in(folder / name)
    return sorted(set(files))


def _tokenizer_files(tokenizer: PreTrainedTokenizerBase) -> str:
    return "|".join([TOKENIZER_FILES, *map(re.escape, tokenizer.vocab_files_names.values())])


def _copy_other_files(base: Base, folder: Path) -> None:
    """What a model needs beside its weights, its config and its tokenizer, and the terms that it comes under."""
    assert base.folder is not None
    files = _matching(base.folder, f"{PROCESSOR_FILES}|{LICENCE_FILES}")
    for name in NAMING_CODE:
        files += _code_named_in(base.folder / name)
    copy_files(base.folder, files, folder)


def _matching(source: Path, pattern: str) -> list[Path]:
    files = [*source.glob("*"), *source.glob("*/*")]
    return [
        file
        for file in files
        if re.fullmatch(pattern, file.relative_to(source).as_posix()) and file.is_file()
    ]


def _code_named_in(config: Path) -> list[Path]:
    """The Python files beside it that its `auto_map` names, with those that they import."""
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(read_json(config).get("auto_map")))
    files = [config.with_name(f"{module}.py") for module in modules]
    files = [file for file in files if file.is_file()]
    for file in list(files):
        with suppress(FileNotFoundError):  # code that cannot be imported was not used
            files += map(Path, get_relative_import_files(file))
    return [file for file in files if file.is_relative_to(config.parent)]


def copy_files(source: Path, files: list[Path], folder: Path) -> None:
    """As new files: the hub's cache holds links to files that may be read-only."""
    for file in files:
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _write_config(
    base: Base, model: PreTrainedModel, folder: Path, untied: bool, dtype: torch.dtype | None
) -> None:
    assert base.folder is not None
    now = base.config.to_dict()
    if base.section.encoder:  # no file describes the two together
        values = model.config.to_diff_dict()
    else:
        then = AutoConfig.from_pretrained(
            base.folder, trust_remote_code=base.section.trust_remote_code
        ).to_dict()
        values = _with_changes(read_json(base.folder / "config.json"), then, now)
    values["architectures"] = [type(model).__name__]
    inner = [values[key] for key in base.config.sub_configs if isinstance(values.get(key), dict)]
    text = [values[key] for key in ("text_config", "decoder") if isinstance(values.get(key), dict)]
    for part in values, *inner:
        part.pop("quantization_config", None)
    for part in [values, *text] if untied else ():
        part["tie_word_embeddings"] = False
    for part in [values, *inner] if dtype else ():
        stated = [key for key in ("dtype", "torch_dtype") if key in part]
        part.update(
            dict.fromkeys(
                stated or (["dtype"] if part is values else []), str(dtype).removeprefix("torch.")
            )
        )
    write_json(folder / "config.json", values)


def _with_changes(stored: Json, then: Json, now: Json) -> Json:
    """The file's values, with those that differ between the base's config as loaded and the job's."""
    for key, value in now.items():
        if (
            key.startswith("_")
            or key in ("dtype", "transformers_version")
            or value == then.get(key)
        ):
            continue
        if isinstance(value, dict) and "model_type" in value and isinstance(stored.get(key), dict):
            _with_changes(stored[key], then[key], value)
        elif (
            key == "rope_parameters" and key not in stored and "rope_theta" in value
        ):  # a file in the older manner
            scaling = {name: each for name, each in value.items() if name != "rope_theta"}
            plain = scaling.get("rope_type", "default") == "default"
            stored |= {
                "rope_theta": value["rope_theta"],
                "rope_scaling": None if plain else scaling,
            }
        else:
            stored[key] = value
    return stored


def _write_tokenizer(base: Base, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    assert base.folder is not None
    code = _code_named_in(base.folder / "tokenizer_config.json")
    copy_files(base.folder, _matching(base.folder, _tokenizer_files(tokenizer)) + code, folder)
    original = open_tokenizer(str(base.folder), base.section.trust_remote_code)
    stored = read_json(folder / "tokenizer_config.json")
    settings: Json = {"tokenizer_class": _class_name(tokenizer)} | stored

    added = {str(index): token for index, token in tokenizer.added_tokens_decoder.items()}
    if new := {
        index: token
        for index, token in added.items()
        if int(index) not in original.added_tokens_decoder
    }:
        # Whichever of the two lists exists is the one that is read.
        if "added_tokens_decoder" in settings or not tokenizer.is_fast:
            listed = settings.get("added_tokens_decoder") or {}
            more = new if listed else added
            settings["added_tokens_decoder"] = listed | {
                index: t.__getstate__() for index, t in more.items()
            }
        if tokenizer.is_fast:
            rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {
                "truncation": None,
                "padding": None,
            }
            write_json(folder / "tokenizer.json", rules)
    roles = tokenizer.special_tokens_map
    if changed := {
        role: token
        for role, token in roles.items()
        if token != original.special_tokens_map.get(role)
    }:
        settings |= changed
        if older := read_json(folder / "special_tokens_map.json"):
            write_json(folder / "special_tokens_map.json", older | changed)
    if own_template(tokenizer) != own_template(original):
        _replace_template(own_template(tokenizer), settings, folder)
    if settings != stored:
        write_json(folder / "tokenizer_config.json", settings)


def _class_name(tokenizer: PreTrainedTokenizerBase) -> str:
    """Without one, loading would look for a config.json, which an adapter's folder lacks."""
    name = type(tokenizer).__name__
    return "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name


def _replace_template(template: str | None, settings: Json, folder: Path) -> None:
    for path in (folder / name for name in TEMPLATE_FILES):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    in_settings = settings.pop("chat_template", None)
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        settings |= {"chat_template": template} if in_settings else {}
