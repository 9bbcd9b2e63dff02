"""The command line: arguments in, text out."""

import base64
import json
import sys
import time

from safetune.cli.commands import app
from safetune.cluster.topology import tell, topology
from safetune.errors import SafetuneError, UserError
from safetune.recipe.foreign import INSTEAD

DEFAULT_RECIPE = "llama7b_lora_zero3"
FLAGS_WITH_A_VALUE = "--num_gpus", "--num-gpus", "--hostfile"
FIRST_RANK_HEAD_START = 3  # seconds


def main(arguments: list[str] | None = None) -> None:
    """Run the `safetune` command. An error is printed as its message alone, with no traceback."""
    from safetune.cluster.environment import configure, quieten

    # Printing an answer must not fail in an ASCII locale.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.argv[1:2] == ["--packed"]:  # on each node of `train --hostfile`
        arguments = ["train", *json.loads(base64.urlsafe_b64decode(sys.argv[2]))]
    configure()
    quieten()
    try:
        _refuse_other_tools_flags(arguments or sys.argv[1:])
        app(arguments, prog_name="safetune")
    except SafetuneError as error:
        if topology().local_rank == 0:
            print(f"safetune: {error}", file=sys.stderr)
        else:
            # Every rank has found the same error. If this one exits at once, the launcher ends the
            # first before it has printed it.
            time.sleep(FIRST_RANK_HEAD_START)
        sys.exit(error.exit_code)


def train_from_launcher() -> None:
    """Run `safetune train` as one rank of torchrun or of DeepSpeed's launcher."""
    local_rank_flags = "--local_rank=", "--local-rank="
    arguments = [word for word in sys.argv[1:] if not word.startswith(local_rank_flags)]
    if not _names_a_recipe(arguments):
        arguments.insert(0, DEFAULT_RECIPE)
        tell(f"No recipe was given, so this runs {DEFAULT_RECIPE}.")
    main(["train", *arguments])


def _names_a_recipe(arguments: list[str]) -> bool:
    """Whether any word is neither a flag, nor a flag's value, nor an override."""
    previous = ""
    for word in arguments:
        if "=" not in word and not word.startswith("-") and previous not in FLAGS_WITH_A_VALUE:
            return True
        previous = word
    return False


def _refuse_other_tools_flags(words: list[str]) -> None:
    if words[:1] != ["train"]:
        return
    for word in words:
        if not word.startswith("--"):
            continue
        flag = word.partition("=")[0]
        advice = INSTEAD.get(flag.removeprefix("--").replace("-", "_"))
        if advice:
            raise UserError(
                f"{flag} is another tool's flag; {advice}. Settings are given as key=value."
            )
