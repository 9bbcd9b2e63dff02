"""What a run records of its settings, base model and data, so that it can tell when they change."""

from pathlib import Path

from safetune.checkpoint.files import Identity
from safetune.data.corpus import Data
from safetune.disk import file_digest
from safetune.generation.vllm import VllmClient
from safetune.model.fingerprint import ends_fingerprint, weight_digests
from safetune.recipe.load import KEYS
from safetune.recipe.schema import Recipe
from safetune.recipe.user_code import without_folder
from safetune.resolve.job import Job
from safetune.resolve.teacher import teacher_fingerprint

# A resumed run may change the keys that begin with one of these. They set how it is computed or
# reported, or how long it lasts, but not what a step learns.
FREE_KEYS = (
    "output",
    "trackers",
    "push_to_hub",
    "samples",
    "callbacks",
    "hardware.",
    "memory.",
    "zero.",
    "model.shape",
    "model.kernels",
    "objective.teacher_shape",
    "objective.sampler",
    "train.micro_batch",
    "train.save_every",
    "train.eval_every",
    "train.keep_checkpoints",
    "train.timeout",
    "train.steps",
    "train.epochs",
    "federated.rounds",
    "data.max_images",
    "data.fetch_urls",
    "data.image_folder",
)
# Files may move, so these are compared by what they hold and not by their paths.
DATA_KEYS = "data.train", "data.eval"
BASE_KEYS = "model.path", "model.encoder"
TEACHER = "its files"  # the name under which a teacher's fingerprint is recorded
FOLDER_NAME = "a folder with fingerprint"  # how a local model's recorded name begins


def identity_of(job: Job, data: Data) -> Identity:
    """Return what a run's folder and each of its checkpoints record of it."""
    recipe = job.recipe
    settings = {key: recipe.value(key) for key in KEYS if not key.startswith(FREE_KEYS)}
    for key in DATA_KEYS:
        if not isinstance(settings[key], float | None):  # a held-out fraction stays as it is
            settings[key] = "given"
    start = start_identity(recipe)
    settings |= start["settings"]
    # A reward is known by its name, since its file may move, or be mended after it has failed.
    settings["objective.rewards"] = list(map(without_folder, recipe.objective.rewards))
    settings["train.best_by"] = without_folder(recipe.train.best_by)
    if recipe.data.streaming:  # it may meet its first bad row hours into the run
        del settings["data.bad_rows"]
    if job.teacher:  # its files may move too
        start["weights"]["objective.teacher"] = {TEACHER: teacher_fingerprint(job.teacher)}
        if Path(str(recipe.objective.teacher)).is_dir():
            settings["objective.teacher"] = "given"
    elif recipe.objective.teacher:  # a server may move, and is known by its model
        settings["objective.teacher"] = VllmClient(recipe.objective.teacher).base_model().root
    deepspeed_json = recipe.value("zero.config") or {}
    settings["zero.config.scheduler"] = deepspeed_json.get("scheduler")
    return Identity(
        settings=settings,
        weights=start["weights"],
        data=data.fingerprint,
        raw=data.raw,
        version=data.rules.value,
        rows=data.counts,
        roles=list(data.trained.roles),
        labels_by_place=data.trained.labels_by_place,
        has_reasoning=data.trained.has_reasoning,
        template=job.tokenizer.chat_template,
    )


def base_identity(recipe: Recipe) -> Identity:
    """Return the record of the base. A hub model is known by name, and a folder by its content."""
    settings = {}
    weights = {}
    for key in BASE_KEYS:
        path = recipe.value(key)
        settings[key] = path
        if path and Path(path).is_dir():
            settings[key] = f"{FOLDER_NAME} {ends_fingerprint(Path(path))}"
            if recipe.model.pretrained:
                weights[key] = weight_digests(Path(path))
    return Identity(settings=settings, weights=weights)


def start_identity(recipe: Recipe) -> Identity:
    """Return the record of the base, and of a starting adapter that is part of a reference."""
    identity = base_identity(recipe)
    folder = recipe.adapter.init_from
    if folder and (recipe.objective.has_reference or recipe.objective.has_kl_term):
        files = sorted(Path(folder).glob("adapter_model.*"))
        identity["weights"]["adapter.init_from"] = {file.name: file_digest(file) for file in files}
    return identity


def changed_weights(saved: Identity, now: Identity) -> list[str]:
    """Return a line for each weight file that differs. The oldest checkpoints recorded none."""
    lines = []
    for key, saved_digests in saved.get("weights", {}).items():
        for name, digest in now["weights"].get(key, {}).items():
            if saved_digests.get(name) != digest:
                lines.append(f"  {key}: the content of {name}")
    return lines


def describe_changed_data(saved: Identity, row_counts: dict[str, int]) -> str:
    """Say how data that is not the saved run's differs from it, as far as its counts show."""
    changes = []
    for part, saved_count in saved.get("rows", {}).items():
        count = row_counts.get(part, 0)
        if count != saved_count:
            changes.append(f"{part} {saved_count:,} -> {count:,}")
    description = "the data's content, or how it is tokenized"
    if changes:
        description += f" (rows: {', '.join(changes)})"
    return description
