"""The verbs. Mistakes raise `UserError`, and failures `SafetuneError`. Heavy imports wait until needed."""

import base64
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetune.cluster.cards import Target, cpu_ranks, named_card
from safetune.cluster.environment import configure
from safetune.cluster.launch import run_children
from safetune.cluster.machine import choose_ranks, visible_gpus
from safetune.cluster.topology import tell, topology
from safetune.consent import with_consent
from safetune.disk import is_empty
from safetune.errors import SafetuneError, UserError
from safetune.jobs.rank import Request, run_as_rank
from safetune.recipe.files import find_recipe, to_yaml
from safetune.recipe.load import default_recipe, load_recipe, load_stored_recipe
from safetune.recipe.schema import Json, Recipe
from safetune.run import Run, is_checkpoint, open_run
from safetune.sizing.child import Plan, in_child, plan_in_child, within_budget

if TYPE_CHECKING:
    from safetune.training.prepared import Prepared

Name = str | Path
Overrides = Sequence[str]  # each is `key=value`
Count = int | None


def train(
    recipe: Name,
    overrides: Overrides = (),
    num_gpus: Count = None,
    hostfile: Name | None = None,
    fresh: bool = False,
    cpu: bool = False,
) -> Path:
    """Train, or resume, and return the run's folder. Under a launcher, this process is one of the ranks."""
    loaded = load_recipe(recipe, overrides)
    if hostfile:
        flags = [flag for flag, given in (("--fresh", fresh), ("--cpu", cpu)) if given]
        _on_several_nodes(hostfile, num_gpus, [str(find_recipe(str(recipe))), *overrides, *flags])
    else:
        _launch("train", loaded, num_gpus, cpu, fresh=fresh)
    return Path(loaded.output)


def prepare(recipe: Name, overrides: Overrides = ()) -> "Prepared":
    """The sharded model, its tokenizer, its step and `save`, for a loop of your own. Call it on every rank."""
    loaded = load_recipe(recipe, overrides)
    configure()
    from safetune.jobs.prepare import prepare_here

    return prepare_here(loaded)


def plan(recipe: Name, overrides: Overrides = (), num_gpus: Count = None, gpu: str | None = None) -> Plan:
    """One rank's peak and its parts, and whether they fit, from the model's shape alone.

    In place of a recipe it takes a model's hub id or folder, and plans the defaults for it.
    """
    loaded = _recipe_or_model(str(recipe), overrides)
    return plan_in_child(loaded, _target(loaded, num_gpus, gpu), limits=True)


def rehearse(recipe: Name, overrides: Overrides = (), num_gpus: Count = None) -> Json:
    """Run the real loop as rank 0 of N without its arithmetic. Returns memory.json, and the `folder` it is in."""
    loaded = load_recipe(recipe, overrides)
    target, run = _target(loaded, num_gpus, None), Run(Path(loaded.output))
    while (run.folder / "recipe.yaml").exists() or run.is_begun() or run.foreign_entries():
        run = Run(run.folder / "rehearsal")
    with run.lock():
        record = in_child("rehearse", within_budget(loaded, target), target)
        (run.folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in record.pop("metrics")))
        run.write("memory.json", record)
    return record | {"folder": str(run.folder)}


def baseline(names: Sequence[str] = (), update: bool = False) -> bool:
    """Measure recipes again and print the difference from their stored figures. True if all hold."""
    from safetune.sizing.baselines import check_baselines

    return check_baselines(names, update, lambda recipe: _launch("measure", recipe, recipe.hardware.num_gpus, False))


def preview(recipe: Name, overrides: Overrides = (), rows: int | None = None, as_json: bool = False) -> None:
    """Print rows as the model sees them."""
    loaded = load_recipe(recipe, overrides)
    from safetune.data.preview import preview as show_rows
    from safetune.training.job import read_data, resolve

    job = resolve(loaded.changed({"zero.config": None}), cpu_ranks(1))  # its batch may be meant for other ranks
    job.with_data(data := read_data(job, progress=True))  # for its refusals
    show_rows(data, job.tokenizer, rows, as_json, job.modality.row_encoder.label_shift)


def evaluate(
    run: Name, overrides: Overrides = (), num_gpus: Count = None, cpu: bool = False, trust_remote_code: bool = False
) -> dict[str, float]:
    """The loss on `data.eval`, with the perplexity or the objective's own metrics."""
    recipe, checkpoint = _trained(run, overrides, trust_remote_code or "model.trust_remote_code=true" in overrides)
    if recipe.data.eval is None:
        raise UserError(f"{run} has no rows to evaluate. Add data.eval=FILE.")
    return _launch("eval", recipe, num_gpus, cpu, checkpoint=checkpoint)


def generate(
    run: Name,
    prompt: str = "",
    image: Name | Sequence[Name] | None = None,
    max_new_tokens: int = 128,
    num_gpus: Count = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    completion: str | None = None,
) -> str:
    """The trained model's greedy answer, with the run's own template.

    A classifier gives its label, and a reward model its score, for the prompt and any `completion`.
    """
    recipe, checkpoint = _trained(run, (), trust_remote_code)
    options = {"prompt": prompt or None, "image": image, "most": max_new_tokens, "completion": completion}
    return _launch("generate", recipe, num_gpus, cpu, checkpoint=checkpoint, **options)


def merge(run: Name, folder: Name, dequantized: bool = False, trust_remote_code: bool = False) -> Path:
    """Write base plus adapter as a plain transformers checkpoint."""
    recipe, source = _weights_of(run, ())
    recipe = with_consent(recipe, source, trust_remote_code)
    from safetune.results.merge import merge as merge_into

    print(merge_into(recipe, source, Path(folder).expanduser().absolute(), dequantized))
    return Path(folder)


def report(runs: Name | Sequence[Name], output: Name | None = None) -> Path:
    """Write one offline HTML file: into the run, or for several runs into the working folder."""
    from safetune.results.report import write_report

    names = [runs] if isinstance(runs, str | Path) else runs
    opened = [Run(Path(name)) if Path(name, "memory.json").exists() else open_run(name)[0] for name in names]
    path = Path(output or (opened[0].folder if len(opened) == 1 else Path()) / "report.html")
    path = path / "report.html" if path.is_dir() else path
    write_report(opened, path)
    return path


def show(recipe: Name, overrides: Overrides = ()) -> str:
    """The recipe with every key resolved, as YAML."""
    return to_yaml(load_recipe(recipe, overrides).model_dump(), "utf" not in (sys.stdout.encoding or "utf").lower())


def verify(
    num_gpus: Count = None, output: Name = "safetune-verify.json", checks: Sequence[str] = (), cpu: bool = False
) -> Json:
    """Check this machine against plain PEFT, and print a table. Returns what it writes to `output`."""
    from safetune.verification.driver import verify as verify_here

    return verify_here(*choose_ranks(None, None, num_gpus, cpu), Path(output).expanduser(), checks)


def _launch(verb: str, recipe: Recipe, num_gpus: Count, cpu: bool, **options: object) -> Any:
    written_for = (recipe.hardware.gpu, recipe.hardware.num_gpus) if verb == "train" else (None, None)
    count, cpu = choose_ranks(*written_for, num_gpus, cpu)
    request: Request = {"verb": verb, "recipe": recipe.model_dump(), "cpu": cpu, "options": options}
    return run_as_rank(request) if topology().launched else run_children("safetune.jobs", request, count, {})


def _on_several_nodes(hostfile: Name, num_gpus: Count, arguments: list[str]) -> None:
    if not Path(hostfile).is_file():
        raise UserError(f"--hostfile: there is no file {hostfile}. It has a line `HOST slots=GPUS` for each node.")
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", f"--hostfile={hostfile}", "--no_local_rank"]
    launcher += [f"--num_gpus={num_gpus}"] if num_gpus else []
    # As one plain word: DeepSpeed passes the arguments to each node's shell without quoting them.
    packed = base64.urlsafe_b64encode(json.dumps(arguments).encode()).decode()
    if code := subprocess.call([*launcher, "--module", "safetune", "--packed", packed]):
        raise SafetuneError.of("The job ended with the error above.", code)


def _recipe_or_model(name: str, overrides: Overrides) -> Recipe:
    try:
        path = find_recipe(name)
    except UserError as no_recipe:
        if name.endswith((".yaml", ".yml")):
            raise
        from safetune.model.hub import model_folder

        recipe = default_recipe(name, overrides)
        try:
            model_folder(recipe.model)
        except UserError as no_model:
            raise no_model if "/" in name else UserError(f"{no_recipe}\nNor is it a model. {no_model}") from None
        return recipe
    return load_recipe(path, overrides)


def _target(recipe: Recipe, num_gpus: Count, gpu: str | None) -> Target:
    """The named hardware, else the recipe's, else this machine."""
    ranks = num_gpus or recipe.hardware.num_gpus
    if name := gpu or recipe.hardware.gpu:
        return named_card(name, ranks or 1)
    if cards := visible_gpus():
        least, ampere = min(card.mib for card in cards), all(card.ampere for card in cards)
        return Target(cards[0].name, ranks or len(cards), least, ampere)
    return cpu_ranks(ranks or 1)


def _weights_of(path: Name, overrides: Overrides) -> tuple[Recipe, Path]:
    """A run's recipe, and the folder with the weights meant: the one named, its result, or its last checkpoint."""
    run, inside = open_run(path)
    recipe = load_stored_recipe(run.folder / "recipe.yaml", overrides)
    finished = [run.result(recipe)] if run.read("finished.json") else []
    for folder in [inside] if inside else [*finished, *run.checkpoints(), run.result(recipe)]:
        if folder.is_dir() and (inside or not is_empty(folder)):
            if not (inside or finished):
                tell(f"{run.folder} is not finished, so this uses {folder}.")
            return recipe, folder
    raise UserError(f"{run.folder} has saved nothing yet.")


def _trained(path: Name, overrides: Overrides, trust_remote_code: bool) -> tuple[Recipe, str | None]:
    """A recipe that loads a run's weights, and the checkpoint to load on top, if any."""
    recipe, folder = _weights_of(path, overrides)
    recipe = recipe.changed({"data.packing": False})
    if recipe.adapter.init == "pissa" and recipe.model.quantize != "none" and not is_checkpoint(folder):
        folder = _pissa_checkpoint(Run(folder.parent), folder)
    if not is_checkpoint(folder) and recipe.adapter.method == "none":
        model = recipe.model.model_dump(include={"dtype", "trust_remote_code"}) | {"path": str(folder)}
        recipe = recipe.changed({"model": model})
    elif not is_checkpoint(folder):
        recipe = recipe.changed({"adapter.init_from": str(folder)})
    return with_consent(recipe, folder, trust_remote_code), str(folder) if is_checkpoint(folder) else None


def _pissa_checkpoint(run: Run, result: Path) -> Path:
    """Training rounded what PiSSA left of each weight, and the saved adapter belongs on the whole weight."""
    last = run.folder / "checkpoints" / f"step-{run.read('finished.json').get('step')}"
    if result.name == "adapter" and last.is_dir():
        return last
    tell(f"Training rounded the base after PiSSA, and {result} goes on the base rounded whole, which differs a little.")
    return result
