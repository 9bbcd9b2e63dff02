"""The verbs that use what a run has saved.

`run` is a run's folder, its best/, one of its checkpoints, a PEFT adapter or a whole model.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetune.api.arguments import Overrides, PathLike
from safetune.api.consent import refuse_code_of_run, refuse_server_of_run, with_consent
from safetune.api.launch import launch
from safetune.api.saved_weights import answer_length, find_saved_weights, recipe_for_inference
from safetune.cluster.topology import is_first_rank
from safetune.data.in_memory import with_rows_written
from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Json, Recipe
from safetune.results.output_files import are_our_answers, checked_output, write_answers
from safetune.results.scores import metric_names, some_wrong
from safetune.run import DATA_KEYS, Run, open_run, paths_in


def evaluate(
    run: PathLike,
    overrides: Overrides = (),
    num_gpus: int | None = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    base: bool = False,
    metrics: Sequence[str] = (),
    max_new_tokens: int | None = None,
    output: PathLike | None = None,
) -> dict[str, float]:
    """Return the loss on `data.eval`, with the perplexity or the objective's own metrics.

    `metrics` score the model's greedy answers, which are written to `output` if it is given. With
    `base`, each figure is also given for the base model, with `base_` in front of its name.
    """
    names = metric_names(metrics)
    run_folder = Run(Path(run).expanduser())
    stamp = _result_stamp(run_folder)  # first, since a run that is training may finish at any time
    recipe, checkpoint = recipe_for_inference(run, overrides, trust_remote_code)
    if recipe.data.eval is None:
        raise UserError(f"{run} has no rows to evaluate. Add data.eval=FILE.")
    refuse_server_of_run(recipe, overrides)
    refuse_code_of_run(recipe, "objective.rewards", overrides, trust_remote_code)
    if output is not None:
        _answers_file(output, recipe)
        if not names:
            raise UserError(
                "--output is for the answers that a metric scores. "
                "Add one, such as --metric exact_match."
            )

    result = launch(
        "eval",
        recipe,
        num_gpus,
        cpu,
        checkpoint=checkpoint,
        base=base,
        metrics=names,
        max_new_tokens=max_new_tokens,
    )
    answers = result.pop("answers", [])
    if not is_first_rank():
        return result
    if output is not None:
        write_answers(_answers_file(output, recipe), answers)
    if names and not overrides and not checkpoint:  # so these are the scores of the run's result
        _store_scores(run_folder, stamp, result | {"wrong": some_wrong(answers)})
    return result


def generate(
    run: PathLike,
    prompt: str = "",
    image: PathLike | Sequence[PathLike] | None = None,
    max_new_tokens: int | None = None,
    num_gpus: int | None = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    completion: str | None = None,
    input: Any = None,
    output: PathLike | None = None,
    base: bool = False,
    system: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: int | None = None,
    overrides: Overrides = (),
) -> Any:
    """Return the model's answer to `prompt`, through the run's own template.

    The answer is greedy unless a `temperature` is given. `input` is a file of prompts or chats, or
    the rows themselves: then a list comes back, of each row with its `answer`. A classifier gives
    its label, and a reward model its score, for the prompt and any `completion`.
    """
    if isinstance(input, list | tuple):
        input = [_as_row(item) for item in input]
    rows_file = with_rows_written(input, "data.eval")
    _check_input(rows_file, any([prompt, image, completion]), output)
    check_sampling(temperature, top_p, seed)

    recipe, checkpoint = recipe_for_inference(run, overrides, trust_remote_code)
    if output is not None:
        _answers_file(output, recipe, rows_file)
    if max_new_tokens is None:
        max_new_tokens = answer_length(run)

    result = launch(
        "generate",
        recipe,
        num_gpus,
        cpu,
        checkpoint=checkpoint,
        prompt=prompt or None,
        image=image,
        completion=completion,
        rows=rows_file,
        base=base,
        system=system,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        batch_size=batch_size,
    )
    if output is not None and is_first_rank():
        write_answers(_answers_file(output, recipe, rows_file), result)
    return result


def merge(
    run: PathLike,
    folder: PathLike,
    dequantized: bool | None = None,
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> Path:
    """Write the base plus the adapter into a new folder, as a plain transformers model.

    After QLoRA the base is the one that training saw, rounded to 4 bits. With `dequantized=False`
    it is the original weights.
    """
    recipe, source = find_saved_weights(run, overrides, announce=True)
    recipe = with_consent(recipe, source, trust_remote_code)
    from safetune.results.merge import merge as merge_into

    print(merge_into(recipe, source, Path(folder).expanduser().absolute(), dequantized))
    return Path(folder)


def gguf(
    run: PathLike,
    folder: PathLike,
    llama_cpp: PathLike | None = None,
    adapter: bool = False,
    quantize: str = "auto",
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> Path:
    """Write the merged model into a new folder, for llama.cpp and Ollama.

    `llama_cpp` is a checkout of llama.cpp. With `adapter`, the base and the adapter stay apart.
    """
    recipe, source = find_saved_weights(run, overrides, announce=True)
    recipe = with_consent(recipe, source, trust_remote_code)
    from safetune.results.gguf import write_gguf

    target = Path(folder).expanduser().absolute()
    print(write_gguf(recipe, source, target, llama_cpp, adapter, quantize))
    return Path(folder)


def report(runs: PathLike | Sequence[PathLike], output: PathLike | None = None) -> Path:
    """Write one offline HTML file that charts a run or ranks several, and return its path.

    By default it goes into the run's folder, or for several runs into the working folder.
    """
    from safetune.results.report import is_report, write_report

    if isinstance(runs, str | Path):
        runs = [runs]
    opened = [_run_or_rehearsal(name) for name in runs]
    if output:
        path = Path(output)
    elif len(opened) == 1:
        path = opened[0].folder / "report.html"
    else:
        path = Path("report.html")
    if path.is_dir():
        path = path / "report.html"
    write_report(opened, checked_output(path, is_report))
    return path


def _run_or_rehearsal(name: PathLike) -> Run:
    if Path(name, "memory.json").exists():  # a rehearsal has little else
        return Run(Path(name))
    run, _ = open_run(name)
    return run


def _as_row(item: Any) -> Mapping:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, str):
        return {"prompt": item}
    return {"messages": item}


def _check_input(rows_file: object, has_typed_prompt: bool, output: PathLike | None) -> None:
    if rows_file is None:
        if output:
            raise UserError("--output is for the answers to --input.")
        return
    if has_typed_prompt:
        raise UserError("Give --input, or else --prompt, --image and --completion.")
    if not (rows_file and isinstance(rows_file, str)):
        raise UserError("--input has no rows.")


def check_sampling(temperature: float, top_p: float, seed: int) -> None:
    """Refuse options for sampling that are out of range, or would have no effect."""
    if not (temperature >= 0 and 0 < top_p <= 1):
        raise UserError("--temperature must be 0 or more, and --top-p above 0 and at most 1.")
    if (top_p < 1 or seed) and not temperature:
        raise UserError("--top-p and --seed are for sampling, so give a --temperature.")


def _answers_file(output: PathLike, recipe: Recipe, rows_file: str | None = None) -> Path:
    """Return the path to write answers to, unless that would replace something.

    It is checked before the model is loaded, and again before it is written.
    """
    inputs = list(paths_in(rows_file))
    for key in DATA_KEYS:
        inputs += paths_in(recipe.value(key))
    return checked_output(output, are_our_answers, inputs)


def _store_scores(run: Run, stamp: Json, scores: Json) -> None:
    """Keep the scores for the report, if the result that was scored is still the run's."""
    if not stamp or stamp != _result_stamp(run):
        return
    with suppress(SafetuneError):  # the run may be someone else's, and read-only
        run.add_evaluations({"scores": scores})
        report(run.folder)


def _result_stamp(run: Run) -> Json:
    """Return what tells one finished result in a folder from the next, or {} if it has none."""
    try:
        written = (run.folder / "finished.json").stat().st_mtime_ns
    except OSError:
        return {}
    return run.read("finished.json") | {"written": written}
