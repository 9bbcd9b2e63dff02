"""The verbs. Mistakes raise `UserError`, and failures `SafetuneError`. Heavy imports wait until needed."""

import base64
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetune.cluster.environment import configure
from safetune.cluster.gpus import Target, cpu_ranks, gpu_ranks
from safetune.cluster.launch import run_children
from safetune.cluster.machine import choose_ranks, visible_gpus
from safetune.cluster.topology import is_first_rank, tell, topology
from safetune.consent import with_consent
from safetune.data.in_memory import with_rows_kept, with_rows_written
from safetune.disk import is_empty, read_json
from safetune.errors import SafetuneError, UserError
from safetune.jobs.rank import Request, run_as_rank
from safetune.recipe.adapter_folder import is_adapter, recipe_of_adapter
from safetune.recipe.files import find_recipe, to_yaml
from safetune.recipe.load import default_recipe, load_recipe, load_stored_recipe
from safetune.recipe.schema import ANSWER_TOKENS, Json, Recipe
from safetune.results.output_files import are_our_answers, checked_output, write_answers
from safetune.results.scores import metric_names, some_wrong
from safetune.run import DATA_KEYS, EVALUATIONS, Run, is_checkpoint, open_run, paths_in
from safetune.sizing.child import plan_in_child, rehearse_in_child, within_budget
from safetune.sizing.records import Plan

if TYPE_CHECKING:
    from safetune.training.prepared import Prepared

Name = str | Path
Given = (
    Name | Mapping[str, Any]
)  # a recipe. In a mapping, a source of data may be the rows themselves
Overrides = Sequence[str] | Mapping[str, Any]  # each `key=value`, or values by their dotted keys
Count = int | None


def train(
    recipe: Given,
    overrides: Overrides = (),
    num_gpus: Count = None,
    hostfile: Name | None = None,
    fresh: bool = False,
    cpu: bool = False,
) -> Path:
    """Train, or resume, and return the run's folder. Under a launcher, this process is one of the ranks."""
    if hostfile and isinstance(recipe, Mapping):
        raise UserError("With a hostfile each node reads the recipe, so give it as a file.")
    loaded = with_rows_kept(_load(recipe, overrides))
    if hostfile:
        flags = [flag for flag, given in (("--fresh", fresh), ("--cpu", cpu)) if given]
        _on_several_nodes(
            hostfile, num_gpus, [str(find_recipe(str(recipe))), *_spelt(overrides), *flags]
        )
    else:
        _launch("train", loaded, num_gpus, cpu, fresh=fresh)
    return Path(loaded.output)


def prepare(recipe: Given, overrides: Overrides = ()) -> "Prepared":
    """The sharded model, its tokenizer, its step and `save`, for a loop of your own. Call it on every rank."""
    loaded = _load(recipe, overrides)
    configure()
    from safetune.jobs.prepare import prepare_here

    return prepare_here(loaded)


def plan(
    recipe: Given, overrides: Overrides = (), num_gpus: Count = None, gpu: str | None = None
) -> Plan:
    """One rank's peak and its parts, and whether they fit, from the model's shape alone.

    In place of a recipe it takes a model's hub id or folder, and plans the defaults for it.
    """
    loaded = (
        _load(recipe, overrides)
        if isinstance(recipe, Mapping)
        else _recipe_or_model(str(recipe), _spelt(overrides))
    )
    return plan_in_child(loaded, _target(loaded, num_gpus, gpu), limits=True)


def rehearse(recipe: Given, overrides: Overrides = (), num_gpus: Count = None) -> Json:
    """Run the real loop as rank 0 of N without its arithmetic. Returns memory.json, and the `folder` it is in."""
    loaded = _load(recipe, overrides)
    target, run = _target(loaded, num_gpus, None), Run(Path(loaded.output))
    while (run.folder / "recipe.yaml").exists() or run.is_begun() or run.foreign_entries():
        run = Run(run.folder / "rehearsal")
    with run.lock():
        record = rehearse_in_child(within_budget(loaded, target), target)
        (run.folder / "metrics.jsonl").write_text(
            "".join(json.dumps(line) + "\n" for line in record.pop("metrics"))
        )
        run.write("memory.json", record)
    return record | {"folder": str(run.folder)}


def baseline(names: Sequence[str] = (), update: bool = False) -> bool:
    """Measure recipes again and print the difference from their stored figures. True if all hold."""
    from safetune.sizing.baselines import check_baselines

    return check_baselines(
        names, update, lambda recipe: _launch("measure", recipe, recipe.hardware.num_gpus, False)
    )


def preview(
    recipe: Given, overrides: Overrides = (), rows: int | None = None, as_json: bool = False
) -> None:
    """Print rows as the model sees them."""
    loaded = _load(recipe, overrides)
    from safetune.data.preview import preview as show_rows
    from safetune.resolve.inputs import read_data
    from safetune.resolve.job import resolve

    job = resolve(
        loaded.changed({"zero.config": None}), cpu_ranks(1)
    )  # its batch may be meant for other ranks
    job.with_data(data := read_data(job, progress=True))  # for its refusals
    show_rows(data, job.tokenizer, rows, as_json, job.modality.row_encoder.label_shift)


def evaluate(
    run: Name,
    overrides: Overrides = (),
    num_gpus: Count = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    base: bool = False,
    metrics: Sequence[str] = (),
    max_new_tokens: Count = None,
    output: Name | None = None,
) -> dict[str, float]:
    """The loss on `data.eval`, with the perplexity or the objective's own metrics.

    `metrics` score greedy answers, which `output` gets. With `base`, each figure is also there with `base_` in front.
    """
    names, own = metric_names(metrics), Run(Path(run).expanduser())
    finished = _finished(own)  # first, since a run that is training may finish at any moment
    recipe, checkpoint = _trained(run, overrides, trust_remote_code)
    if recipe.data.eval is None:
        raise UserError(f"{run} has no rows to evaluate. Add data.eval=FILE.")
    if _answers_file(output, recipe) and not names:
        raise UserError(
            "--output is for the answers that a metric scores. Add one, such as --metric exact_match."
        )
    options = {"base": base, "metrics": names, "max_new_tokens": max_new_tokens}
    result = _launch("eval", recipe, num_gpus, cpu, checkpoint=checkpoint, **options)
    answers = result.pop("answers", [])
    if is_first_rank() and (path := _answers_file(output, recipe)):
        write_answers(path, answers)
    if is_first_rank() and names and not overrides and not checkpoint:
        _keep_scores(own, finished, result | {"wrong": some_wrong(answers)})
    return result


def generate(
    run: Name,
    prompt: str = "",
    image: Name | Sequence[Name] | None = None,
    max_new_tokens: Count = None,
    num_gpus: Count = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    completion: str | None = None,
    input: Any = None,
    output: Name | None = None,
    base: bool = False,
    system: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: Count = None,
    overrides: Overrides = (),
) -> Any:
    """The model's answer to `prompt`, with the run's own template. It is greedy unless given a temperature.

    `input` is a file of prompts or chats, or the rows themselves: then each row comes back with its `answer`.
    A classifier gives its label, and a reward model its score, for the prompt and any `completion`.
    """
    if isinstance(input, list | tuple):
        input = [
            row
            if isinstance(row, Mapping)
            else {"prompt" if isinstance(row, str) else "messages": row}
            for row in input
        ]
    rows, typed = with_rows_written(input, "data.eval"), any([prompt, image, completion])
    faults = {
        "Give --input, or else --prompt, --image and --completion.": rows is not None and typed,
        "--input has no rows.": rows is not None and not (rows and isinstance(rows, str)),
        "--output is for the answers to --input.": output and rows is None,
        "--temperature must be 0 or more, and --top-p above 0 and at most 1.": not (
            temperature >= 0 and 0 < top_p <= 1
        ),
        "--top-p and --seed are for sampling, so give a --temperature.": (top_p < 1 or seed)
        and not temperature,
    }
    for fault in filter(faults.get, faults):
        raise UserError(fault)
    recipe, checkpoint = _trained(run, overrides, trust_remote_code)
    _answers_file(output, recipe, rows)
    options: Json = {
        "prompt": prompt or None,
        "image": image,
        "completion": completion,
        "rows": rows,
        "base": base,
        "system": system,
    }
    options |= {
        "max_new_tokens": _answer_length(run) if max_new_tokens is None else max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "batch_size": batch_size,
    }
    result = _launch("generate", recipe, num_gpus, cpu, checkpoint=checkpoint, **options)
    if is_first_rank() and (path := _answers_file(output, recipe, rows)):
        write_answers(path, result)
    return result


def merge(
    run: Name,
    folder: Name,
    dequantized: bool | None = None,
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> Path:
    """Write base plus adapter as a plain transformers checkpoint.

    After QLoRA that is the base as training rounded it, or with `dequantized=False` its original weights.
    """
    recipe, source = _weights_of(run, overrides)
    recipe = with_consent(recipe, source, trust_remote_code)
    from safetune.results.merge import merge as merge_into

    print(merge_into(recipe, source, Path(folder).expanduser().absolute(), dequantized))
    return Path(folder)


def gguf(
    run: Name,
    folder: Name,
    llama_cpp: Name | None = None,
    adapter: bool = False,
    quantize: str = "auto",
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> Path:
    """Write the merged model, or the base and its `adapter`, for llama.cpp and Ollama. `llama_cpp` is its checkout."""
    recipe, source = _weights_of(run, overrides)
    recipe = with_consent(recipe, source, trust_remote_code)
    from safetune.results.gguf import write_gguf

    print(
        write_gguf(
            recipe, source, Path(folder).expanduser().absolute(), llama_cpp, adapter, quantize
        )
    )
    return Path(folder)


def sweep(recipe: Given, grid: Overrides, num_gpus: Count = None, cpu: bool = False) -> list[Json]:
    """Train a run for each combination, or resume it. Returns a record for each, the best first.

    `grid` is `["train.lr=1e-4,2e-4"]` or `{"train.lr": [1e-4, 2e-4]}`. A run that fails has its `error`.
    """
    from safetune.sweeps import report_of, run_sweep

    if topology().launched:
        raise UserError("A sweep starts the ranks of each run itself, so run it with no launcher.")
    given = with_rows_written(recipe) if isinstance(recipe, Mapping) else recipe
    folder, records = run_sweep(
        partial(load_recipe, given),
        grid,
        lambda each: _launch("train", with_rows_kept(each), num_gpus, cpu, fresh=False),
    )
    if done := [record["run"] for record in records if "error" not in record]:
        tell(f"\nThe report is {report(done, report_of(folder))}.")
    return records


def convert(file: Name, overrides: Overrides = (), num_gpus: Count = None) -> str:
    """A recipe, as YAML, for an Axolotl, LLaMA-Factory or TRL file. What cannot be carried over is refused.

    `num_gpus` is how many that file was run on, which its global batch depends on.
    """
    from safetune.recipe.convert import convert_file

    return convert_file(Path(file).expanduser(), _spelt(overrides), num_gpus)


def report(runs: Name | Sequence[Name], output: Name | None = None) -> Path:
    """Write one offline HTML file: into the run, or for several runs into the working folder."""
    from safetune.results.report import is_report, write_report

    names = [runs] if isinstance(runs, str | Path) else runs
    opened = [
        Run(Path(name)) if Path(name, "memory.json").exists() else open_run(name)[0]
        for name in names
    ]
    path = Path(output or (opened[0].folder if len(opened) == 1 else Path()) / "report.html")
    path = path / "report.html" if path.is_dir() else path
    write_report(opened, checked_output(path, is_report))
    return path


def show(recipe: Given, overrides: Overrides = ()) -> str:
    """The recipe with every key resolved, as YAML."""
    return to_yaml(
        _load(recipe, overrides).model_dump(), "utf" not in (sys.stdout.encoding or "utf").lower()
    )


def verify(
    num_gpus: Count = None,
    output: Name = "safetune-verify.json",
    checks: Sequence[str] = (),
    cpu: bool = False,
) -> Json:
    """Check this machine against plain PEFT, and print a table. Returns what it writes to `output`."""
    from safetune.verification.driver import verify as verify_here

    path = Path(output).expanduser()
    checked_output(path / "safetune-verify.json" if path.is_dir() else path, _is_verify_record)
    return verify_here(*choose_ranks(None, None, num_gpus, cpu), path, checks)


def _is_verify_record(path: Path) -> bool:
    with suppress(UserError):
        return read_json(path).keys() >= {"passed", "checks", "versions"}
    return False


def _load(recipe: Given, overrides: Overrides) -> Recipe:
    return load_recipe(
        with_rows_written(recipe) if isinstance(recipe, Mapping) else recipe, _spelt(overrides)
    )


def _spelt(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [
        f"{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in with_rows_written(overrides).items()
    ]


def _answers_file(output: Name | None, recipe: Recipe, rows: str | None = None) -> Path | None:
    """Checked before anything is loaded, and again before it is written."""
    if output is None:
        return None
    inputs = [path for key in DATA_KEYS for path in paths_in(recipe.value(key))]
    return checked_output(output, are_our_answers, [*inputs, *paths_in(rows)])


def _keep_scores(run: Run, before: Json, scores: Json) -> None:
    """For the report, if the result that was scored is still the run's."""
    if not before or before != _finished(run):
        return
    with suppress(SafetuneError):  # the run may be someone else's, and read-only
        run.add_evaluations({"scores": scores})
        report(run.folder)


def _finished(run: Run) -> Json:
    """Tells one finished result from another in the same folder. Empty while there is none."""
    with suppress(OSError):
        return run.read("finished.json") | {
            "written": (run.folder / "finished.json").stat().st_mtime_ns
        }
    return {}


def _answer_length(run: Name) -> int:
    """Enough for any answer that the run was trained on."""
    with suppress(UserError):
        return max(ANSWER_TOKENS, open_run(run)[0].read(EVALUATIONS).get("longest_row", 0))
    return ANSWER_TOKENS


def _launch(verb: str, recipe: Recipe, num_gpus: Count, cpu: bool, **options: object) -> Any:
    written_for = (
        (recipe.hardware.gpu, recipe.hardware.num_gpus) if verb == "train" else (None, None)
    )
    count, cpu = choose_ranks(*written_for, num_gpus, cpu)
    request: Request = {"verb": verb, "recipe": recipe.model_dump(), "cpu": cpu, "options": options}
    return (
        run_as_rank(request)
        if topology().launched
        else run_children("safetune.jobs", request, count, {})
    )


def _on_several_nodes(hostfile: Name, num_gpus: Count, arguments: list[str]) -> None:
    if not Path(hostfile).is_file():
        raise UserError(
            f"--hostfile: there is no file {hostfile}. It has a line `HOST slots=GPUS` for each node."
        )
    launcher = [
        sys.executable,
        "-m",
        "deepspeed.launcher.runner",
        f"--hostfile={hostfile}",
        "--no_local_rank",
    ]
    launcher += [f"--num_gpus={num_gpus}"] if num_gpus else []
    # As one plain word: DeepSpeed passes the arguments to each node's shell without quoting them.
    packed = base64.urlsafe_b64encode(json.dumps(arguments).encode()).decode()
    if code := subprocess.call([*launcher, "--module", "safetune", "--packed", packed]):
        raise SafetuneError.of("The job ended with the error above.", code)


def _recipe_or_model(name: str, overrides: Sequence[str]) -> Recipe:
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
            raise (
                no_model
                if "/" in name
                else UserError(f"{no_recipe}\nNor is it a model. {no_model}")
            ) from None
        return recipe
    return load_recipe(path, overrides)


def _target(recipe: Recipe, num_gpus: Count, gpu: str | None) -> Target:
    """The named hardware, else the recipe's, else this machine."""
    ranks = num_gpus or recipe.hardware.num_gpus
    if name := gpu or recipe.hardware.gpu:
        return gpu_ranks(name, ranks or 1)
    if cards := visible_gpus():
        least, ampere = min(card.mib for card in cards), all(card.ampere for card in cards)
        return Target(cards[0].name, ranks or len(cards), least, ampere)
    return cpu_ranks(ranks or 1)


def _weights_of(path: Name, overrides: Overrides) -> tuple[Recipe, Path]:
    """A run's recipe, and the folder with the weights meant: the one named, its result, or its last checkpoint."""
    try:
        run, inside = open_run(path)
    except UserError:
        if not is_adapter(path):
            raise
        return recipe_of_adapter(
            folder := Path(path).expanduser().absolute(), _spelt(overrides)
        ), folder
    recipe = load_stored_recipe(run.folder / "recipe.yaml", _spelt(overrides))
    if Path(recipe.model.path).is_dir():  # a hub model's copy, which is compared by its content
        recipe = recipe.changed({"model.revision": None})
    # A run whose upload failed has its result, and no finished.json.
    has_result = run.read("finished.json") or "result_step" in run.read(EVALUATIONS)
    finished = [run.result(recipe)] if has_result else []
    for folder in [inside] if inside else [*finished, *run.checkpoints(), run.result(recipe)]:
        if folder.is_dir() and (inside or not is_empty(folder)):
            if not (inside or finished):
                tell(f"{run.folder} is not finished, so this uses {folder}.")
            return recipe, folder
    raise UserError(f"{run.folder} has saved nothing yet.")


def _trained(
    path: Name, overrides: Overrides, trust_remote_code: bool
) -> tuple[Recipe, str | None]:
    """A recipe that loads a run's weights, and the checkpoint to load on top, if any."""
    recipe, folder = _weights_of(path, overrides)
    recipe = recipe.changed({"data.packing": False})
    if not is_checkpoint(folder) and recipe.adapter.method == "none":
        model = recipe.model.model_dump(include={"dtype", "trust_remote_code"}) | {
            "path": str(folder)
        }
        recipe = recipe.changed({"model": model})
    elif not is_checkpoint(folder):
        recipe = recipe.changed({"adapter.init_from": str(folder)})
    trusted = trust_remote_code or "model.trust_remote_code=true" in _spelt(overrides)
    return with_consent(recipe, folder, trusted), str(folder) if is_checkpoint(folder) else None
