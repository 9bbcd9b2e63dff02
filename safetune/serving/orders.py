"""What a front end asks of the model, and what it is told in return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

from safetune.recipe.schema import Json


@dataclass(frozen=True)
class Order:
    """One answer that is wanted. It holds only plain values, since it travels to every rank."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: str
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    text: str | None = None  # to continue as it is, in place of answering `messages`
    stop: list[str] = field(default_factory=list)
    without_adapter: bool = False


@dataclass(frozen=True)
class Accepted:
    """The order's prompt is sound, and waits for its batch."""

    prompt_tokens: int


@dataclass(frozen=True)
class TextPiece:
    """The next characters of the answer. All pieces together are `Finished.text`."""

    text: str


@dataclass(frozen=True)
class Finished:
    """The whole answer."""

    text: str
    calls: list[Json]  # each has a `name` and `arguments`
    tokens: int
    is_cut: bool  # it ran out of tokens


@dataclass(frozen=True)
class Refused:
    """There will be no answer, or no more of it."""

    message: str
    status: HTTPStatus = HTTPStatus.BAD_REQUEST


Event = Accepted | TextPiece | Finished | Refused


@dataclass(eq=False)
class Ticket:
    """An order on the first rank, with the way back to whoever gave it."""

    order: Order
    notify: Callable[[Event], None]  # is called on the model's thread
    is_cancelled: bool = False  # set by the front end, once nobody waits for the answer
