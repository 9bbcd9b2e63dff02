"""The verbs that look at a recipe or a machine before any training."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetune.api.arguments import Overrides, PathLike, RecipeLike, as_recipe, as_texts
from safetune.api.launch import launch, remembered_gpus
from safetune.cluster.gpus import GROUPED_KERNEL_MAJORS, Target, cpu_ranks, gpu_ranks
from safetune.cluster.machine import choose_ranks
from safetune.disk import read_json
from safetune.errors import UserError
from safetune.recipe.files import find_recipe, to_yaml
from safetune.recipe.load import default_recipe, load_recipe
from safetune.recipe.schema import Json, Recipe
from safetune.results.output_files import checked_output
from safetune.run import Run
from safetune.sizing.child import plan_in_child, rehearse_in_child, within_budget
from safetune.sizing.free_memory import plan_for_free_memory
from safetune.sizing.records import Plan

VERIFY_FILE = "safetune-verify.json"


def plan(
    recipe: RecipeLike,
    overrides: Overrides = (),
    num_gpus: int | None = None,
    gpu: str | None = None,
) -> Plan:
    """Return one rank's peak memory, its parts and whether it fits, from the model's shape alone.

    The hardware is `num_gpus` of `gpu`, else the recipe's, else this machine's. In place of a
    recipe it takes a model's hub id or folder, and plans the defaults for that model.
    """
    if isinstance(recipe, Mapping):
        loaded = as_recipe(recipe, overrides)
    else:
        loaded = _recipe_or_model(str(recipe), as_texts(overrides))
    target = _target(loaded, num_gpus, gpu)
    if target.gpu:
        return plan_in_child(loaded, target, limits=True)
    return plan_for_free_memory(loaded, target, limits=True)


def rehearse(recipe: RecipeLike, overrides: Overrides = (), num_gpus: int | None = None) -> Json:
    """Run the real loop as the first of the ranks, with its allocations and without its arithmetic.

    Returns the content of memory.json, and the `folder` that it was written to.
    """
    loaded = as_recipe(recipe, overrides)
    target = _target(loaded, num_gpus, None)
    run = Run(Path(loaded.output))
    while (run.folder / "recipe.yaml").exists() or run.is_begun() or run.foreign_entries():
        run = Run(run.folder / "rehearsal")  # so that it replaces no file of a real run

    with run.lock():
        record = rehearse_in_child(within_budget(loaded, target), target)
        lines = [json.dumps(line) + "\n" for line in record.pop("metrics")]
        (run.folder / "metrics.jsonl").write_text("".join(lines))
        run.write("memory.json", record)
    return record | {"folder": str(run.folder)}


def baseline(names: Sequence[str] = (), update: bool = False) -> bool:
    """Measure recipes again, and print how they differ from their stored figures.

    Returns whether all figures hold. With `update`, the new ones are stored.
    """
    from safetune.sizing.baselines import check_baselines

    def measure(recipe: Recipe) -> Any:
        return launch("measure", recipe, recipe.hardware.num_gpus, cpu=False)

    return check_baselines(names, update, measure)


def preview(
    recipe: RecipeLike, overrides: Overrides = (), rows: int | None = None, as_json: bool = False
) -> None:
    """Print training rows as the model sees them, with the tokens that it learns marked."""
    loaded = as_recipe(recipe, overrides)
    from safetune.data.preview import preview as show_rows
    from safetune.resolve.inputs import read_data
    from safetune.resolve.job import resolve

    # The batch in a DeepSpeed JSON may be meant for another number of ranks.
    job = resolve(loaded.changed({"zero.config": None}), cpu_ranks(1))
    data = read_data(job, progress=True)
    job.with_data(data)  # refuses what training would refuse
    show_rows(data, job.tokenizer, rows, as_json, job.modality.row_encoder.label_shift)


def show(recipe: RecipeLike, overrides: Overrides = ()) -> str:
    """Return the recipe as YAML, with every key resolved."""
    encoding = sys.stdout.encoding or "utf-8"
    ascii_only = "utf" not in encoding.lower()
    return to_yaml(as_recipe(recipe, overrides).model_dump(), ascii_only)


def convert(file: PathLike, overrides: Overrides = (), num_gpus: int | None = None) -> str:
    """Return a recipe, as YAML, that means what an Axolotl, LLaMA-Factory or TRL file means.

    What cannot be carried over is refused. `num_gpus` is how many GPUs that file was run on, which
    decides its global batch.
    """
    from safetune.recipe.convert import convert_file

    return convert_file(Path(file).expanduser(), as_texts(overrides), num_gpus)


def verify(
    num_gpus: int | None = None,
    output: PathLike = VERIFY_FILE,
    checks: Sequence[str] = (),
    cpu: bool = False,
) -> Json:
    """Check results, memory and speed on this machine against plain PEFT, and print a table.

    Returns the record that it writes to `output`. `checks` selects checks by how their names begin.
    """
    from safetune.verification.driver import verify as verify_here

    path = Path(output).expanduser()
    file = path / VERIFY_FILE if path.is_dir() else path
    checked_output(file, _is_verify_record)
    ranks, cpu = choose_ranks(None, None, num_gpus, cpu)
    return verify_here(ranks, cpu, path, checks)


def _is_verify_record(path: Path) -> bool:
    with suppress(UserError):
        return read_json(path).keys() >= {"passed", "checks", "versions"}
    return False


def _recipe_or_model(name: str, overrides: Sequence[str]) -> Recipe:
    try:
        path = find_recipe(name)
    except UserError as no_recipe:
        if name.endswith((".yaml", ".yml")):
            raise
        return _defaults_for_model(name, overrides, no_recipe)
    return load_recipe(path, overrides)


def _defaults_for_model(name: str, overrides: Sequence[str], no_recipe: UserError) -> Recipe:
    from safetune.model.hub import model_folder

    recipe = default_recipe(name, overrides)
    try:
        model_folder(recipe.model)
    except UserError as no_model:
        if "/" in name:  # so it was surely meant as a model
            raise no_model from None
        raise UserError(f"{no_recipe}\nNor is it a model. {no_model}") from None
    return recipe


def _target(recipe: Recipe, num_gpus: int | None, gpu: str | None) -> Target:
    """Return the hardware that is named, else the recipe's, else this machine's."""
    ranks = num_gpus or recipe.hardware.num_gpus
    name = gpu or recipe.hardware.gpu
    if name:
        return gpu_ranks(name, ranks or 1)
    gpus = remembered_gpus().gpus
    if not gpus:
        return cpu_ranks(ranks or 1)
    smallest_mib = min(device.mib for device in gpus)
    all_ampere = all(device.ampere for device in gpus)
    all_grouped = all(device.major in GROUPED_KERNEL_MAJORS for device in gpus)
    return Target(
        gpus[0].name, ranks or len(gpus), smallest_mib, all_ampere, grouped_kernel=all_grouped
    )
