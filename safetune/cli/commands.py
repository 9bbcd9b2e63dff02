"""The commands and their `--help`. Each imports what it needs when it runs, so help is quick."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import safetune
from safetune.cluster.topology import is_first_rank, tell
from safetune.compat.versions import installed_version

app = typer.Typer(
    help=safetune.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# The arguments and options that several commands share.
RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A recipe's file, or a name that `safetune ls` lists.")
]
RunName = Annotated[
    str,
    Argument(
        metavar="RUN",
        help="A run's folder, its best/, a checkpoint, a PEFT adapter, or a whole model's folder.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="key=value", help="Changes to the recipe, such as train.lr=1e-4."),
]
NewFolder = Annotated[str, Argument(help="The folder to write, which must be new or empty.")]
NumGpus = Annotated[
    int | None,
    Option("--num_gpus", "--num-gpus", min=1, help="The number of ranks: GPUs, or CPU processes."),
]
Cpu = Annotated[bool, Option("--cpu", help="Run on the CPU, even if a GPU is named or present.")]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that comes with the run's model.")
]
MaxNewTokens = Annotated[
    int | None,
    Option(min=1, help="The most tokens in an answer. By default, enough for those in the data."),
]
WithoutAdapter = Annotated[bool, Option("--base", help="Answer without the adapter.")]
Temperature = Annotated[float, Option(help="Sample at this temperature. 0 is greedy.")]
TopP = Annotated[
    float, Option(help="Sample from the likeliest tokens whose probabilities add up to this.")
]
Seed = Annotated[int, Option(help="The seed for sampling.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of text.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        version = installed_version("safetune") or "(not installed, so its version is unknown)"
        print(f"safetune {version}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    num_gpus: NumGpus = None,
    hostfile: Annotated[
        str | None, Option(help="Train on the nodes that this DeepSpeed hostfile lists.")
    ] = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Move the old run aside, and start again.")
    ] = False,
    cpu: Cpu = False,
) -> None:
    """Train a recipe, or resume the run in its output folder."""
    safetune.train(recipe, overrides or (), num_gpus, hostfile, fresh, cpu)


@app.command()
def plan(
    recipe: Annotated[
        str, Argument(metavar="RECIPE", help="A recipe, or a model's hub id or folder.")
    ],
    overrides: Overrides = None,
    num_gpus: NumGpus = None,
    gpu: Annotated[
        str | None, Option(help="The GPU to plan for, such as t4, rtx3080, l40s, a100-80 or 48GiB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say how much memory and time a job needs, and whether it fits."""
    from safetune.cli.tables import print_plan

    result = safetune.plan(recipe, overrides or (), num_gpus, gpu)
    if as_json:
        print(json.dumps(result))
    else:
        print_plan(result)


@app.command()
def rehearse(recipe: RecipeName, overrides: Overrides = None, num_gpus: NumGpus = None) -> None:
    """Measure a rank's memory on one CPU, without weights or data."""
    from safetune.cli.tables import print_rehearsal

    print_rehearsal(safetune.rehearse(recipe, overrides or (), num_gpus))


@app.command()
def baseline(
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME", help="The recipes to measure. By default, all shipped ones."),
    ] = None,
    update: Annotated[bool, Option("--update", help="Store the new figures.")] = False,
) -> None:
    """Compare recipes' memory with their stored figures."""
    if not safetune.baseline(names or (), update):
        raise typer.Exit(1)


@app.command()
def preview(
    recipe: RecipeName,
    overrides: Overrides = None,
    rows: Annotated[
        int | None, Option(min=1, help="How many rows to show. By default 3, or all with --json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show training rows as the model sees them."""
    safetune.preview(recipe, overrides or (), rows, as_json)


@app.command("eval")
def evaluate(
    run: RunName,
    overrides: Overrides = None,
    num_gpus: NumGpus = None,
    cpu: Cpu = False,
    trust: Trust = False,
    base: Annotated[
        bool, Option("--base", help="Measure the base model too, and compare the two.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        Option(help="Score answers by exact_match, bleu, chrf, rouge_l or valid_json, or several."),
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    output: Annotated[
        str | None, Option(help="Write the scored answers to this file, as JSON lines.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a run on held-out rows.

    It prints the loss as JSON, or with --base or --metric, a table of figures.
    """
    from safetune.cli.tables import print_scores

    metrics = list(metric or ())
    settings = []
    for word in overrides or ():
        if metric and "=" not in word:  # as in --metric bleu chrf
            metrics.append(word)
        else:
            settings.append(word)
    result = safetune.evaluate(
        run, settings, num_gpus, cpu, trust, base, metrics, max_new_tokens, output
    )
    if not is_first_rank():
        return
    if (base or metrics) and not as_json:
        print_scores(result)
    else:
        print(json.dumps(result))


@app.command()
def generate(
    run: RunName,
    overrides: Overrides = None,
    prompt: Annotated[str, Option(help="The user's message.")] = "",
    image: Annotated[
        list[str] | None, Option(help="An image file for the prompt. Repeat it for several.")
    ] = None,
    rows: Annotated[
        str | None, Option("--input", help="A file of prompts or chats, in any format of data.")
    ] = None,
    output: Annotated[
        str | None, Option(help="Write the input's rows with their answers here, as JSON lines.")
    ] = None,
    base: WithoutAdapter = False,
    system: Annotated[str | None, Option(help="A system prompt, for rows that have none.")] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    batch_size: Annotated[
        int | None, Option(min=1, help="Prompts that a rank takes at once. By default, what fits.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    num_gpus: NumGpus = None,
    cpu: Cpu = False,
    trust: Trust = False,
    completion: Annotated[
        str | None, Option(help="An answer to the prompt, for a reward model to score.")
    ] = None,
) -> None:
    """Answer a prompt, or a file of prompts.

    A classifier gives its label, and a reward model its score.
    """
    result = safetune.generate(
        run,
        prompt=prompt,
        image=image,
        max_new_tokens=max_new_tokens,
        num_gpus=num_gpus,
        cpu=cpu,
        trust_remote_code=trust,
        completion=completion,
        input=rows,
        output=output,
        base=base,
        system=system,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        batch_size=batch_size,
        overrides=overrides or (),
    )
    if output or not is_first_rank():
        return
    if rows:
        for row in result:
            print(json.dumps(row, ensure_ascii=False))
    else:
        print(result)


@app.command()
def chat(
    run: RunName,
    overrides: Overrides = None,
    base: WithoutAdapter = False,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    max_new_tokens: MaxNewTokens = None,
    num_gpus: NumGpus = None,
    cpu: Cpu = False,
    trust: Trust = False,
) -> None:
    """Talk to a run. Each line of standard input is a turn."""
    safetune.chat(
        run,
        base=base,
        system=system,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        max_new_tokens=max_new_tokens,
        num_gpus=num_gpus,
        cpu=cpu,
        trust_remote_code=trust,
        overrides=overrides or (),
    )


@app.command()
def serve(
    run: RunName,
    overrides: Overrides = None,
    host: Annotated[
        str, Option(help="The address to listen on. Any but the loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on, or 0 for any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="The key that clients must send. By default, $SAFETUNE_API_KEY.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name for clients. By default, its folder's.")
    ] = None,
    base: WithoutAdapter = False,
    max_new_tokens: MaxNewTokens = None,
    num_gpus: NumGpus = None,
    cpu: Cpu = False,
    trust: Trust = False,
) -> None:
    """Serve a run and its base through OpenAI's API, to try them from existing clients."""
    safetune.serve(
        run,
        host=host,
        port=port,
        api_key=api_key,
        name=name,
        base=base,
        max_new_tokens=max_new_tokens,
        num_gpus=num_gpus,
        cpu=cpu,
        trust_remote_code=trust,
        overrides=overrides or (),
    )


@app.command()
def merge(
    run: RunName,
    folder: NewFolder,
    overrides: Overrides = None,
    dequantized: Annotated[
        bool | None,
        Option(
            help="After QLoRA, merge into the rounded weights that training saw (the default), "
            "or into the original ones."
        ),
    ] = None,
    trust: Trust = False,
) -> None:
    """Write the base plus the adapter as a plain transformers model."""
    safetune.merge(run, folder, dequantized, trust, overrides or ())


@app.command()
def gguf(
    run: RunName,
    folder: NewFolder,
    overrides: Overrides = None,
    llama_cpp: Annotated[
        str | None, Option(help="A checkout of llama.cpp. By default, $LLAMA_CPP.")
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write the base and the adapter as separate files.")
    ] = False,
    quantize: Annotated[
        str, Option(help="The file's type, such as f16, bf16, q8_0 or q4_k_m. auto keeps 16 bits.")
    ] = "auto",
    trust: Trust = False,
) -> None:
    """Write a run's model for llama.cpp and Ollama."""
    safetune.gguf(run, folder, llama_cpp, adapter, quantize, trust, overrides or ())


class _WithSeveralWeights(TyperCommand):
    """Reads `--weights 1 -0.5`, where Typer would take only one value for each `--weights`."""

    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        spread: list[str] = []
        for word in words:
            is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", word)
            if is_number and spread[-2:-1] == ["--weights"]:
                spread.append("--weights")
            spread.append(word)
        return super().parse_args(context, spread)


@app.command(cls=_WithSeveralWeights)
def combine(
    runs: Annotated[
        list[str], Argument(metavar="RUN", help="Runs or PEFT adapters, and then any key=value.")
    ],
    output: Annotated[str, Option(help="The folder to write, which must be new or empty.")],
    weights: Annotated[
        list[float] | None,
        Option(metavar="W W …", help="One for each run. By default they are equal, and sum to 1."),
    ] = None,
    rank: Annotated[
        int | None, Option(min=1, help="Approximate the sum at this rank. By default it is exact.")
    ] = None,
    trust: Trust = False,
) -> None:
    """Add up the updates of LoRA adapters that have the same base."""
    # The folders of a sweep have an equals sign in their names too.
    overrides = [word for word in runs if re.match(r"[\w.]+=", word) and not Path(word).exists()]
    folders = [word for word in runs if word not in overrides]
    safetune.combine(folders, output, weights or None, rank, trust, overrides)


@app.command()
def push(
    run: RunName,
    repository: Annotated[str, Argument(metavar="NAME/MODEL", help="The repository on the hub.")],
    overrides: Overrides = None,
    public: Annotated[
        bool, Option("--public", help="Let anyone download it. By default it is private.")
    ] = False,
    merged: Annotated[
        bool, Option("--merged", help="Upload the adapter merged into its base.")
    ] = False,
    trust: Trust = False,
) -> None:
    """Upload a finished run to the Hugging Face Hub, with a model card."""
    safetune.push(run, repository, public, merged, trust, overrides or ())


@app.command()
def sweep(
    recipe: RecipeName,
    grid: Annotated[
        list[str],
        Argument(metavar="key=a,b,c", help="Values to try. A single value holds for all runs."),
    ],
    num_gpus: NumGpus = None,
    cpu: Cpu = False,
) -> None:
    """Train a run for each combination of values, and rank them.

    The same command resumes a sweep that was cut off.
    """
    from safetune.cli.tables import print_sweep

    records = safetune.sweep(recipe, grid, num_gpus, cpu)
    print_sweep(records)
    if any("error" in record for record in records):
        raise typer.Exit(1)


@app.command()
def convert(
    file: Annotated[str, Argument(help="An Axolotl, LLaMA-Factory or TRL YAML file.")],
    overrides: Overrides = None,
    num_gpus: Annotated[
        int | None,
        Option("--num_gpus", "--num-gpus", min=1, help="How many GPUs that file was run on."),
    ] = None,
) -> None:
    """Print a recipe that means what another tool's file means.

    Its comments list what was not carried over.
    """
    text = safetune.convert(file, overrides or (), num_gpus)
    print(text, end="")
    if not sys.stdout.isatty():  # the comments would go into a file unseen
        comments = [line.removeprefix("# ") for line in text.splitlines() if line.startswith("# ")]
        tell("\n".join(comments))


@app.command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN", help="The folders of one or more runs.")],
    output: Annotated[str | None, Option(help="The HTML file to write.")] = None,
) -> None:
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
def cp(recipe: RecipeName, file: Annotated[Path, Argument(help="The new file.")]) -> None:
    """Copy a recipe to a file of your own, which needs no other file."""
    from safetune.recipe.copy import copy_recipe

    print(copy_recipe(recipe, file))


@app.command()
def schema() -> None:
    """Print the JSON Schema with which editors complete recipes."""
    from safetune.recipe.editor import json_schema

    print(json.dumps(json_schema(), indent=1))


@app.command()
def doctor() -> None:
    """Check this machine and its libraries, and train one step on it."""
    from safetune.cli.doctor import examine

    if not examine():
        raise typer.Exit(1)


@app.command()
def verify(
    num_gpus: NumGpus = None,
    output: Annotated[str, Option(help="The JSON file to write.")] = "safetune-verify.json",
    check: Annotated[
        list[str] | None, Option(help="Run only the checks whose names begin with this.")
    ] = None,
    cpu: Cpu = False,
) -> None:
    """Check results, memory and speed on this machine against plain PEFT."""
    if not safetune.verify(num_gpus, output, check or (), cpu)["passed"]:
        raise typer.Exit(1)
