"""A result's README.md. It may be published, so it names files without their folders."""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from safetune.data.sources import as_sources
from safetune.model.fingerprint import ends_fingerprint
from safetune.recipe.adapter_folder import settings_to_keep
from safetune.recipe.data import Source
from safetune.recipe.files import map_text, to_yaml
from safetune.recipe.keys import nest
from safetune.recipe.rewards import MODEL
from safetune.recipe.schema import Json, ModelSection, Recipe
from safetune.run import GIVEN_ROWS

CARD_FILE = "README.md"
# The user may edit a card. Only the facts between these marks are ever written again.
BEGIN = "<!-- safetune writes this part again when it uploads the model. -->"
END = "<!-- The end of safetune's part. -->"
FACTS = re.compile(f"{re.escape(BEGIN)}.*?{re.escape(END)}\n?", re.DOTALL)
SOURCE_OPTIONS = {"subset", "split", "weight", "share"}
HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")


def model_card(recipe: Recipe, facts: str, merged: bool = False) -> str:
    """Return the whole card, with the `facts` that one of the functions below has made."""
    model = recipe.model
    method = recipe.adapter.method
    base_name = _without_folder(model.path)
    if merged or method == "none":
        library = "transformers"
        title = f"A fine-tuned {base_name}"
    else:
        library = "PEFT"
        title = f"A {method} adapter for {base_name}"

    metadata: Json = {"library_name": library.lower(), "tags": ["safetune"]}
    if base_name == model.path:
        metadata["base_model"] = model.path
    paths = [source.path for source in as_sources(recipe.data.train)]
    hub_data = list(dict.fromkeys(filter(HUB_ID.fullmatch, paths)))
    if hub_data:
        metadata["datasets"] = hub_data

    text = (
        f"It loads with plain {library}. This folder's tokenizer gives the ids that training saw."
    )
    if merged:
        text += f" A {method} adapter is merged into its weights."
    elif model.quantize != "none":
        text += (
            " Its base is the weights as 4 bits rounded them: "
            "`safetune merge` gives the model that was trained."
        )
    return f"---\n{yaml.safe_dump(metadata)}---\n\n# {title}\n\n{text}\n\n{facts}"


def training_facts(recipe: Recipe, steps: int, scores: str = "") -> str:
    """Return the part of a card that says how the model was trained. `scores` is Markdown."""
    precision: str = recipe.model.dtype
    if recipe.model.quantize != "none":
        precision += f" on a {recipe.model.quantize} base"
    rows = {
        "Objective": recipe.objective.kind,
        "Data": "; ".join(map(_describe_source, as_sources(recipe.data.train))),
        "Steps": f"{steps:,}",
        "Precision": precision,
    }
    settings = f"```yaml\n{to_yaml(_settings(recipe))}```\n"
    return facts_of(recipe.model, rows, f"{scores}## Settings\n\n{settings}")


def facts_of(model: ModelSection, rows: Mapping[str, str], more: str = "") -> str:
    """Return a card's marked part: a list of the base and these `rows`, and then `more`."""
    listed = {"Base": _without_folder(model.path), "Base's revision": _revision(model), **rows}
    lines = "".join(f"- **{name}:** {value}\n" for name, value in listed.items())
    return f"{BEGIN}\n\n## How it was made\n\n{lines}\n{more}\n{END}\n"


def read_card(folder: Path) -> str:
    """Return the folder's card, or "" if it has none."""
    path = folder / CARD_FILE
    if not path.is_file():
        return ""
    return path.read_text(encoding="utf-8", errors="replace")


def facts_in(card: str) -> str:
    """Return a card's marked part, or "" if it has none."""
    match = FACTS.search(card)
    return match[0] if match else ""


def with_facts(card: str, facts: str) -> str:
    """Return the card with these facts in place of its own, and all else as it is."""
    old_facts = facts_in(card)
    if old_facts:
        return card.replace(old_facts, facts)
    return f"{card}\n{facts}"


def _revision(model: ModelSection) -> str:
    if Path(model.path).is_dir():
        fingerprint = ends_fingerprint(Path(model.path))
        return f"none, since it is a local folder. Its fingerprint is {fingerprint}"
    return model.revision or "not recorded"


def _describe_source(source: Source) -> str:
    name = _without_folder(source.path)
    if Path(source.path).parent.name == GIVEN_ROWS:
        name = "rows that a program gave"
    options = source.model_dump(include=SOURCE_OPTIONS, exclude_defaults=True)
    if not options:
        return name
    listed = ", ".join(f"{key} {value}" for key, value in options.items())
    return f"{name} ({listed})"


def _settings(recipe: Recipe) -> Json:
    settings = recipe.model_dump(include={"adapter", "train"}, exclude={"adapter": {"init_from"}})
    objective = recipe.objective
    if objective.kind != "sft":
        settings["objective"] = objective.model_dump(include={"kind", *objective.traits.keys})
    prompt_settings = nest(settings_to_keep(recipe, is_adapter=False))
    return map_text(settings, _without_folder) | prompt_settings


def _without_folder(text: str) -> str:
    """Return only the name of a local file, and nothing of a server. A hub's id stays whole."""
    if "://" in text:
        return "a URL"
    if text.startswith(MODEL):
        return MODEL + _without_folder(text.removeprefix(MODEL))
    if Path(text).is_absolute():
        return Path(text).name
    return text
