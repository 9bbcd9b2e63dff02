"""The verbs that keep a model loaded, and answer whatever comes."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from safetune.api.arguments import Overrides, PathLike
from safetune.api.launch import launch
from safetune.api.results import check_sampling
from safetune.api.saved_weights import answer_length, recipe_for_inference
from safetune.errors import UserError
from safetune.recipe.schema import Json
from safetune.run import open_run
from safetune.serving.address import KEY_VARIABLE, check_address


def chat(
    run: PathLike,
    turns: Sequence[str] | None = None,
    base: bool = False,
    system: str | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    max_new_tokens: int | None = None,
    num_gpus: int | None = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> list[Json]:
    """Hold a conversation with the model, and return its messages.

    The user's `turns` are by default the lines of standard input. Each answer is printed as it is
    written.
    """
    check_sampling(temperature, top_p, seed)
    if isinstance(turns, str):
        turns = [turns]
    recipe, checkpoint = recipe_for_inference(run, overrides, trust_remote_code, announce=not base)
    return launch(
        "chat",
        recipe,
        num_gpus,
        cpu,
        checkpoint=checkpoint,
        max_new_tokens=_limit(run, max_new_tokens),
        base=base,
        system=system,
        turns=None if turns is None else list(turns),
        temperature=temperature,
        top_p=top_p,
        seed=seed,
    )


def serve(
    run: PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    base: bool = False,
    max_new_tokens: int | None = None,
    num_gpus: int | None = None,
    cpu: bool = False,
    trust_remote_code: bool = False,
    overrides: Overrides = (),
) -> None:
    """Serve the model through OpenAI's API, until Ctrl-C.

    Clients ask for it by `name`, which by default is its folder's, and for its base as `base`. Any
    `host` but the loopback needs an `api_key`, which by default is `SAFETUNE_API_KEY`.
    """
    key = api_key or os.environ.get(KEY_VARIABLE)
    check_address(host, port, key)
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UserError('serve needs an extra. In safetune\'s checkout: pip install ".[serve]"')
    if name == "base" and not base:
        raise UserError("--name: base is the name of the model without its adapter. Give another.")
    recipe, checkpoint = recipe_for_inference(run, overrides, trust_remote_code, announce=not base)
    launch(
        "serve",
        recipe,
        num_gpus,
        cpu,
        checkpoint=checkpoint,
        max_new_tokens=_limit(run, max_new_tokens),
        name=name or _default_name(run, base),
        host=host,
        port=port,
        key=key,
        base=base,
    )


def _limit(run: PathLike, max_new_tokens: int | None) -> int:
    if max_new_tokens is None:
        return answer_length(run)
    if max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more.")
    return max_new_tokens


def _default_name(run: PathLike, base: bool) -> str:
    if base:
        return "base"
    try:
        folder = open_run(run)[0].folder
    except UserError:  # an adapter or a model that stands alone
        folder = Path(run).expanduser()
    name = folder.resolve().name
    return "tuned" if name == "base" else name
