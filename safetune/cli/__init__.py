"""The command line: arguments in, text out."""

import base64
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import safetune
from safetune.cluster.topology import is_first_rank, tell, topology
from safetune.compat.versions import installed_version
from safetune.errors import SafetuneError, UserError
from safetune.recipe.foreign import INSTEAD

DEFAULT_RECIPE = "llama7b_lora_zero3"

PLAIN: dict = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
app = typer.Typer(help=safetune.__doc__, no_args_is_help=True, **PLAIN)
RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A file, or a name from `safetune ls`.")
]
RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run's folder, its best/, a checkpoint, or a PEFT adapter."
    ),
]
Longest = Annotated[
    int | None, typer.Option(min=1, help="The longest answer. By default it follows the data.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="key=value", help="Such as train.lr=1e-4.")
]
Count = Annotated[
    int | None,
    typer.Option("--num_gpus", "--num-gpus", min=1, help="Ranks: GPUs, or CPU processes."),
]
Cpu = Annotated[
    bool, typer.Option("--cpu", help="Run on the CPU although a GPU is named or present.")
]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the run's model.")
]
NewFolder = Annotated[str, typer.Argument(help="A new folder.")]
Dequantized = Annotated[
    bool | None,
    typer.Option(
        help="After QLoRA: the weights that training saw (the default), or the originals."
    ),
]
Rows = Annotated[
    int | None, typer.Option(min=1, help="How many. By default 3, or with --json all.")
]
RecipeOrModel = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A recipe, or a model's hub id or folder.")
]
Gpu = Annotated[str | None, typer.Option(help="Such as t4, rtx3080, l40s, a100-80 or 48GiB.")]
Names = Annotated[
    list[str] | None, typer.Argument(metavar="NAME", help="By default, every shipped recipe.")
]
Update = Annotated[bool, typer.Option("--update", help="Store the new figures.")]
Page = Annotated[str | None, typer.Option(help="The file to write.")]
File = Annotated[str, typer.Option(help="The JSON file to write.")]
Only = Annotated[list[str] | None, typer.Option(help="Run only the checks whose names begin so.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _version(wanted: bool) -> None:
    if wanted:
        print(
            f"safetune {installed_version('safetune') or '(not installed, so its version is unknown)'}"
        )
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
]


@app.callback()
def _options(version: Version = False) -> None:
    pass


@app.command()
def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    num_gpus: Count = None,
    hostfile: Annotated[str | None, typer.Option(help="DeepSpeed's list of nodes.")] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Move the old run aside, and start again.")
    ] = False,
    cpu: Cpu = False,
) -> None:
    """Train, or resume the run in the recipe's output."""
    safetune.train(recipe, overrides or (), num_gpus, hostfile, fresh, cpu)


@app.command()
def plan(
    recipe: RecipeOrModel,
    overrides: Overrides = None,
    num_gpus: Count = None,
    gpu: Gpu = None,
    as_json: AsJson = False,
) -> None:
    """Say what a rank will need, and whether it fits."""
    from safetune.cli.tables import print_plan

    result = safetune.plan(recipe, overrides or (), num_gpus, gpu)
    print(json.dumps(result)) if as_json else print_plan(result)


@app.command()
def rehearse(recipe: RecipeName, overrides: Overrides = None, num_gpus: Count = None) -> None:
    """Measure a rank's memory on one CPU, without weights or data."""
    from safetune.cli.tables import print_rehearsal

    print_rehearsal(safetune.rehearse(recipe, overrides or (), num_gpus))


@app.command()
def baseline(names: Names = None, update: Update = False) -> None:
    """Measure recipes against their stored memory figures."""
    if not safetune.baseline(names or (), update):
        raise typer.Exit(1)


@app.command()
def preview(
    recipe: RecipeName, overrides: Overrides = None, rows: Rows = None, as_json: AsJson = False
) -> None:
    """Show rows as the model sees them."""
    safetune.preview(recipe, overrides or (), rows, as_json)


@app.command("eval")
def evaluate(
    run: RunName,
    overrides: Overrides = None,
    num_gpus: Count = None,
    cpu: Cpu = False,
    trust: Trust = False,
    base: Annotated[
        bool, typer.Option("--base", help="Measure the base too, and compare.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="exact_match, bleu, chrf, rouge_l or valid_json; or several."),
    ] = None,
    max_new_tokens: Longest = None,
    output: Annotated[
        str | None, typer.Option(help="A file for the answers that were scored, as JSON lines.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's loss on held-out rows, as JSON. With --base or --metric, a table of figures."""
    from safetune.cli.tables import print_scores

    more = [
        word for word in overrides or () if metric and "=" not in word
    ]  # as in --metric bleu chrf
    settings, names = (
        [word for word in overrides or () if word not in more],
        [*(metric or ()), *more],
    )
    result = safetune.evaluate(
        run, settings, num_gpus, cpu, trust, base, names, max_new_tokens, output
    )
    if is_first_rank():
        print_scores(result) if (base or metric) and not as_json else print(json.dumps(result))


@app.command()
def generate(
    run: RunName,
    overrides: Overrides = None,
    prompt: Annotated[str, typer.Option(help="What the user says.")] = "",
    image: Annotated[
        list[str] | None, typer.Option(help="An image's file. Repeat it for several.")
    ] = None,
    rows: Annotated[
        str | None,
        typer.Option("--input", help="A file of prompts or chats, in any format of data."),
    ] = None,
    output: Annotated[
        str | None, typer.Option(help="For its rows with their answers, as JSON lines.")
    ] = None,
    base: Annotated[bool, typer.Option("--base", help="Answer without the adapter.")] = False,
    system: Annotated[
        str | None, typer.Option(help="A system prompt, for rows that have none.")
    ] = None,
    temperature: Annotated[
        float, typer.Option(help="Sample at this temperature. 0 is greedy.")
    ] = 0.0,
    top_p: Annotated[
        float, typer.Option(help="Sample from the likeliest tokens that make up this share.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(help="Of the sampling.")] = 0,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Prompts a rank takes at once. By default what fits.")
    ] = None,
    max_new_tokens: Longest = None,
    num_gpus: Count = None,
    cpu: Cpu = False,
    trust: Trust = False,
    completion: Annotated[
        str | None, typer.Option(help="An answer to the prompt, for a reward model to score.")
    ] = None,
) -> None:
    """Answer a prompt, or a file of them. A classifier gives its label, and a reward model its score."""
    first = run, prompt, image, max_new_tokens, num_gpus, cpu, trust, completion
    result = safetune.generate(
        *first, rows, output, base, system, temperature, top_p, seed, batch_size, overrides or ()
    )
    if is_first_rank() and not output:
        print("\n".join(json.dumps(row, ensure_ascii=False) for row in result) if rows else result)


@app.command()
def merge(
    run: RunName,
    folder: NewFolder,
    overrides: Overrides = None,
    dequantized: Dequantized = None,
    trust: Trust = False,
) -> None:
    """Write base plus adapter as a plain transformers model."""
    safetune.merge(run, folder, dequantized, trust, overrides or ())


@app.command()
def gguf(
    run: RunName,
    folder: NewFolder,
    overrides: Overrides = None,
    llama_cpp: Annotated[
        str | None, typer.Option(help="A checkout of llama.cpp. By default $LLAMA_CPP.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the base and the adapter apart.")
    ] = False,
    quantize: Annotated[
        str, typer.Option(help="Such as f16, bf16, q8_0 or q4_k_m. auto keeps 16 bits.")
    ] = "auto",
    trust: Trust = False,
) -> None:
    """Write a run's model for llama.cpp and Ollama, with llama.cpp's own converters."""
    safetune.gguf(run, folder, llama_cpp, adapter, quantize, trust, overrides or ())


@app.command()
def sweep(
    recipe: RecipeName,
    grid: Annotated[
        list[str],
        typer.Argument(metavar="key=a,b,c", help="A key with one value holds for all runs."),
    ],
    num_gpus: Count = None,
    cpu: Cpu = False,
) -> None:
    """Train a run for each combination of values, and rank them. The same command resumes."""
    from safetune.cli.tables import print_sweep

    print_sweep(records := safetune.sweep(recipe, grid, num_gpus, cpu))
    if any("error" in record for record in records):
        raise typer.Exit(1)


@app.command()
def convert(
    file: Annotated[str, typer.Argument(help="An Axolotl, LLaMA-Factory or TRL YAML file.")],
    overrides: Overrides = None,
    num_gpus: Annotated[
        int | None, typer.Option("--num_gpus", "--num-gpus", min=1, help="How many it was run on.")
    ] = None,
) -> None:
    """Print a recipe that means the same. Its comments list what was not carried over."""
    print(text := safetune.convert(file, overrides or (), num_gpus), end="")
    if not sys.stdout.isatty():  # or they would go into a file unseen
        tell("\n".join(line[2:] for line in text.splitlines() if line.startswith("# ")))


@app.command()
def report(runs: Annotated[list[str], typer.Argument(metavar="RUN")], output: Page = None) -> None:
    """Chart a run, or compare several, in one offline HTML file."""
    print(safetune.report(runs, output))


@app.command()
def ls() -> None:
    """List the shipped recipes."""
    from safetune.cli.tables import print_recipes

    print_recipes()


@app.command()
def show(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Print a recipe with every key resolved."""
    print(safetune.show(recipe, overrides or ()), end="")


@app.command()
def cp(recipe: RecipeName, file: Path) -> None:
    """Copy a recipe to a file of your own that stands alone."""
    from safetune.recipe.copy import copy_recipe

    print(copy_recipe(recipe, file))


@app.command()
def schema() -> None:
    """Print the JSON Schema with which editors complete recipes."""
    from safetune.recipe.editor import json_schema

    print(json.dumps(json_schema(), indent=1))


@app.command()
def doctor() -> None:
    """Check this machine, and train one step on it."""
    from safetune.cli.doctor import examine

    if not examine():
        raise typer.Exit(1)


@app.command()
def verify(
    num_gpus: Count = None,
    output: File = "safetune-verify.json",
    check: Only = None,
    cpu: Cpu = False,
) -> None:
    """Check results, memory and speed on this machine's GPUs, against plain PEFT."""
    if not safetune.verify(num_gpus, output, check or (), cpu)["passed"]:
        raise typer.Exit(1)


def _refuse_other_tools_flags(words: list[str]) -> None:
    for flag in [
        word.partition("=")[0] for word in words if word.startswith("--") and words[0] == "train"
    ]:
        if advice := INSTEAD.get(flag[2:].replace("-", "_")):
            raise UserError(
                f"{flag} is another tool's flag; {advice}. Settings are given as key=value."
            )


def main(arguments: list[str] | None = None) -> None:
    from safetune.cluster.environment import configure, quieten

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for an ASCII locale
    if sys.argv[1:2] == ["--packed"]:  # from `train --hostfile`
        arguments = ["train", *json.loads(base64.urlsafe_b64decode(sys.argv[2]))]
    configure()
    quieten()
    try:
        _refuse_other_tools_flags(arguments or sys.argv[1:])
        app(arguments, prog_name="safetune")
    except SafetuneError as error:
        if topology().local_rank == 0:
            print(f"safetune: {error}", file=sys.stderr)
        else:  # every rank has found the same; the launcher must not end the first before it has spoken
            time.sleep(3)
        sys.exit(error.exit_code)


def train_from_launcher() -> None:
    arguments = [
        word for word in sys.argv[1:] if not word.startswith(("--local_rank=", "--local-rank="))
    ]
    values = {
        index + 1
        for index, word in enumerate(arguments)
        if word in ("--num_gpus", "--num-gpus", "--hostfile")
    }
    if not any(
        "=" not in word and word[:1] != "-" and index not in values
        for index, word in enumerate(arguments)
    ):
        arguments.insert(0, DEFAULT_RECIPE)
        tell(f"No recipe was given, so this runs {DEFAULT_RECIPE}.")
    main(["train", *arguments])
