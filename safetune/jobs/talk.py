"""`safetune chat` and `safetune serve` on one rank."""

import socket
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import partial

from safetune.checkpoint.saved import SavedRun
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.schemas.messages import Message
from safetune.errors import UserError
from safetune.recipe.schema import PROMPT_METHODS, Recipe
from safetune.serving.address import listen, url_of
from safetune.serving.answerer import Answerer
from safetune.serving.conversation import Conversation
from safetune.serving.orders import Order
from safetune.training.tuner import Tuner

BASE_NAME = "base"
TEXT_BODY_MIB = 2
MEDIA_BODY_MIB = 16
CLOSING_SECONDS = 3  # for the clients to be told that the server stops


def chat(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    max_new_tokens: int,
    base: bool = False,
    system: str | None = None,
    turns: list[str] | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[Message]:
    """Answer the `turns`, or else standard input, and return the conversation."""
    settings = Order(max_new_tokens, temperature, top_p, str(seed))
    with _answering(SavedRun(recipe, checkpoint, ranks), base, watchdog) as answerer:
        conversation = Conversation(answerer, settings, system)
        answerer.run(partial(conversation.hold, turns))
    return ranks.from_first(conversation.transcript)


def serve(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    max_new_tokens: int,
    name: str,
    host: str,
    port: int,
    key: str | None = None,
    base: bool = False,
) -> None:
    """Serve the model under this `name` until a signal comes."""
    import uvicorn  # these are of the extra

    from safetune.serving.app import Offer, create_app

    with ExitStack() as stack:
        listeners: list[socket.socket] = []  # the first rank has one
        # Before the model loads, so that a port in use costs no time.
        ranks.first_only(lambda: listeners.append(stack.enter_context(listen(host, port))))
        saved = SavedRun(recipe, checkpoint, ranks)
        answerer = stack.enter_context(_answering(saved, base, watchdog))
        tuner = answerer.tuner

        models = {name: False}
        if not (base or saved.is_lone_model):
            obstacle = _why_the_adapter_must_stay(tuner)
            if obstacle:
                tell(f"The base is not served too, since {obstacle}. --base serves it alone.")
            else:
                models[BASE_NAME] = True
        body_mib = MEDIA_BODY_MIB if tuner.job.modality.takes_media else TEXT_BODY_MIB
        offer = Offer(models, max_new_tokens, answerer.context, body_mib, key)
        app = create_app(offer, answerer.submit)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))

        if ranks.first:
            listed = " and ".join(models)
            print(f"Serving {listed} at {url_of(listeners[0])}. Ctrl-C stops it.", flush=True)
        front_end = answerer.run(partial(server.run, listeners))
        if ranks.first:
            server.should_exit = True
            wait([front_end], CLOSING_SECONDS)


@contextmanager
def _answering(saved: SavedRun, base: bool, watchdog: Watchdog) -> Iterator[Answerer]:
    """Load the model as `generate` does."""
    job = saved.as_trained()
    if not job.modality.generates:
        raise UserError(
            "A reward model or classifier writes no text. `safetune generate` gives its scores."
        )
    if base:
        job = saved.as_base(job)
    with (
        saved.loaded(job, tuned=not base) as tuner,
        tuner.sampler.using_free_memory(batch_size=None) as batching,
    ):
        yield Answerer(tuner, batching, watchdog)


def _why_the_adapter_must_stay(tuner: Tuner) -> str | None:
    """Return why switching the adapter off would not give the base, or None if it would."""
    adapter = tuner.recipe.adapter
    if adapter.method == "none":
        return "all of its weights were trained"
    if adapter.method in PROMPT_METHODS:
        return "a learnt prompt cannot be switched off"
    if adapter.init == "pissa":
        return "PiSSA rewrote its weights"
    config = tuner.model.active_peft_config
    trains_biases = getattr(config, "bias", "none") != "none"
    if config.modules_to_save or trains_biases or tuner.sharded.carried:
        return "the adapter replaces some of its weights"
    return None
