"""The bodies of OpenAI's requests. Each field is honoured or refused, and none is ignored."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from safetune.recipe.schema import Json
from safetune.serving.orders import Order

MAX_CHOICES = 128  # answers to one request
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
# Fields that we cannot honour, and the values with which they ask for nothing. Clients send those.
ASKS_FOR_NOTHING: dict[str, list[object]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "best_of": [1],
    "echo": [False],
    "store": [False],
    "suffix": [""],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kept = {}
        for name, value in values.items():
            if value is not None and value not in ASKS_FOR_NOTHING.get(name, ()):
                kept[name] = value
        return kept


class StreamOptions(_Strict):
    """What else a stream has."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Function(_Strict):
    """A function that the model may call."""

    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = {}
    strict: Literal[False] = False  # nothing holds the arguments to their schema


class Tool(_Strict):
    """An entry of `tools`."""

    type: Literal["function"]
    function: Function


class RequestBody(_Strict):
    """The fields that both endpoints have."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    user: str | None = None  # goes in the log

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.logprobs:
            raise ValueError("logprobs is not supported by this server")
        if self.stream_options.include_usage and not self.stream:
            raise ValueError("stream_options needs stream: true")
        return self

    def orders(self, sent: Json, default_tokens: int, without_adapter: bool) -> list[Order]:
        """Return an order for each choice. `sent` is this body as the client wrote it."""
        seed = self.seed
        if seed is None:
            seed = secrets.randbits(63)

        orders: list[Order] = []
        for prompt in self.prompts(sent):
            for _ in range(self.n):
                order = Order(
                    max_new_tokens=self.max_tokens or default_tokens,
                    temperature=self._temperature(),
                    top_p=self.top_p,
                    seed=f"{seed} {len(orders)}",  # as `generate` seeds its prompts
                    stop=_as_list(self.stop),
                    without_adapter=without_adapter,
                    **prompt,
                )
                orders.append(order)
        return orders

    def prompts(self, sent: Json) -> list[Json]:
        """Return the fields of `Order` that hold each prompt."""
        raise NotImplementedError

    def _temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        asks_for_draws = self.top_p < 1 or self.n > 1 or self.seed is not None
        return 1.0 if asks_for_draws else 0.0


class ChatBody(RequestBody):
    """A request to /v1/chat/completions."""

    messages: list[Json] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _take_the_newer_limit(self) -> Self:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        self.max_tokens = next(iter(limits), None)
        return self

    def prompts(self, sent: Json) -> list[Json]:
        if not self.tools or self.tool_choice == "none":
            return [{"messages": self.messages}]
        # A template writes the tools as JSON, so their keys must keep the client's order.
        return [{"messages": self.messages, "tools": sent["tools"]}]


class TextBody(RequestBody):
    """A request to /v1/completions."""

    prompt: str | Annotated[list[str], Field(min_length=1)]
    max_tokens: int | None = Field(default=COMPLETION_TOKENS, ge=1)

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if len(self.prompts({})) * self.n > MAX_CHOICES:
            raise ValueError(f"a request may ask for {MAX_CHOICES} answers at most")
        return self

    def prompts(self, sent: Json) -> list[Json]:
        return [{"text": text} for text in _as_list(self.prompt)]


def _as_list(texts: str | list[str]) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    return texts


def explain(error: ValidationError) -> str:
    """Return a sentence about a body's first mistake."""
    details = error.errors()[0]
    # The location also names the member of a union, such as `list[str]`.
    names = [str(part) for part in details["loc"] if str(part).isidentifier() and part != "str"]
    field = ".".join(names)[:200] or "The request"
    if details["type"] == "extra_forbidden":
        return f"{field} is not supported by this server. Leave it out."
    if details["type"] == "value_error":
        return f"{details['ctx']['error']}."
    return f"{field}: {details['msg']}."
