"""`safetune serve`'s front end: OpenAI's endpoints, on Starlette."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from safetune.cluster.topology import tell
from safetune.recipe.schema import Json
from safetune.serving.address import is_loopback
from safetune.serving.bodies import ChatBody, RequestBody, TextBody, explain
from safetune.serving.orders import Accepted, Event, Finished, Order, Refused, TextPiece, Ticket
from safetune.serving.responses import ResponseWriter, error_of, usage_of

MIB = 2**20
# A client may not read its answer until it has sent everything, so we read on for this long.
DISCARD_SECONDS = 2
GONE = Refused("The client has gone.", HTTPStatus.REQUEST_TIMEOUT)


@dataclass(frozen=True)
class Offer:
    """What the server offers, and to whom."""

    # Whether each model is answered with the adapter switched off. The first is the default.
    without_adapter_by_name: dict[str, bool]
    default_tokens: int  # for a chat's answer
    context: int
    max_body_mib: int
    key: str | None


def create_app(offer: Offer, submit: Callable[[Ticket], None]) -> Starlette:
    """Return the application. `submit` hands an order to the model."""
    endpoints = _Endpoints(offer, submit)
    routes = [
        Route("/v1/models", endpoints.models),
        Route("/v1/models/{name:path}", endpoints.model),
        Route("/v1/chat/completions", partial(endpoints.complete, ChatBody), methods=["POST"]),
        Route("/v1/completions", partial(endpoints.complete, TextBody), methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refuse})


class _Endpoints:
    def __init__(self, offer: Offer, submit: Callable[[Ticket], None]) -> None:
        self.offer = offer
        self.submit = submit
        self.started = int(time.time())

    async def models(self, request: Request) -> Response:
        self._check_client(request)
        models = [self._describe(name) for name in self.offer.without_adapter_by_name]
        return _json_response({"object": "list", "data": models})

    async def model(self, request: Request) -> Response:
        self._check_client(request)
        return _json_response(self._describe(self._known_model(request.path_params["name"])))

    async def complete(self, body_class: type[RequestBody], request: Request) -> Response:
        self._check_client(request)
        sent = await self._read_json(request)
        try:
            body = body_class.model_validate(sent)
        except ValidationError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, explain(error)) from None
        model = self._known_model(body.model)
        if body.max_tokens and body.max_tokens > self.offer.context:
            message = f"max_tokens is more than this model's context, {self.offer.context:,}."
            raise HTTPException(HTTPStatus.BAD_REQUEST, message)

        without_adapter = self.offer.without_adapter_by_name[model]
        orders = body.orders(sent, self.offer.default_tokens, without_adapter)
        exchange = _Exchange(request, body, model, orders, self.submit)
        await exchange.wait_until_accepted()
        if body.stream:
            return StreamingResponse(exchange.stream(), media_type="text/event-stream")
        return _json_response(await exchange.whole())

    def _check_client(self, request: Request) -> None:
        key = self.offer.key
        if key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.encode("latin-1"), key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise HTTPException(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")
            return
        # A web page could otherwise reach the loopback under a name of its own.
        host = re.sub(r":\d*$", "", request.headers.get("host", "")).strip("[]")
        if not is_loopback(host):
            message = "Address this server as localhost, or start it with --api-key."
            raise HTTPException(HTTPStatus.FORBIDDEN, message)

    async def _read_json(self, request: Request) -> Json:
        limit = self.offer.max_body_mib * MIB
        message = f"A request may have {self.offer.max_body_mib} MiB at most."
        if int(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, message)
        content = bytearray()
        try:
            async for chunk in request.stream():
                content += chunk
                if len(content) > limit:
                    raise HTTPException(413, message)
            return from_json(content, allow_inf_nan=False)
        except ClientDisconnect:
            raise HTTPException(GONE.status, GONE.message) from None
        except ValueError as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"The body is not JSON: {error}.") from None

    def _known_model(self, name: str | None) -> str:
        names = list(self.offer.without_adapter_by_name)
        if name is None:
            return names[0]
        if name not in names:
            message = f"There is no model {name[:200]!r}. There are: {', '.join(names)}."
            raise HTTPException(HTTPStatus.NOT_FOUND, message)
        return name

    def _describe(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "safetune",
            "max_model_len": self.offer.context,
        }


class _Exchange:
    """One request, from handing in its orders to its last event."""

    def __init__(
        self,
        request: Request,
        body: RequestBody,
        model: str,
        orders: list[Order],
        submit: Callable[[Ticket], None],
    ) -> None:
        self.body = body
        self.writer = ResponseWriter(model, is_chat=False)
        if isinstance(body, ChatBody):
            self.writer = ResponseWriter(model, True, body.parallel_tool_calls)
        self.prompt_tokens: dict[int, int] = {}  # these three are by the order's number
        self.answers: dict[int, Finished] = {}
        self.early: list[tuple[int, Event]] = []  # of orders that began before all were accepted

        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self.tickets = [
            Ticket(order, partial(self._notify, number)) for number, order in enumerate(orders)
        ]
        self.watcher = asyncio.create_task(self._cancel_when_gone(request))
        for ticket in self.tickets:
            submit(ticket)

    async def wait_until_accepted(self) -> None:
        """Only until then can a refusal be the response's status."""
        early: list[tuple[int, Event]] = []
        while len(self.prompt_tokens) < len(self.tickets):
            number, event = await self._next_event()
            if isinstance(event, Accepted):
                self.prompt_tokens[number] = event.prompt_tokens
            else:
                early.append((number, event))
        self.early = early

    async def whole(self) -> Json:
        async for _ in self._remaining_events():
            pass
        answers = [self.answers[number] for number in sorted(self.answers)]
        return self.writer.whole(answers, self._usage())

    async def stream(self) -> AsyncIterator[str]:
        """Yield the server-sent events of the response."""
        writer = self.writer
        if writer.is_chat:
            for number in range(len(self.tickets)):
                yield _as_event(writer.opening_chunk(number))
        try:
            async for number, event in self._remaining_events():
                if isinstance(event, TextPiece) and event.text:
                    yield _as_event(writer.text_chunk(number, event.text))
                if isinstance(event, Finished):
                    yield _as_event(writer.closing_chunk(number, event))
        except HTTPException as error:
            yield _as_event(error_of(Refused(error.detail, HTTPStatus(error.status_code))))
            return
        if self.body.stream_options.include_usage:
            yield _as_event(writer.usage_chunk(self._usage()))
        yield "data: [DONE]\n\n"

    async def _remaining_events(self) -> AsyncIterator[tuple[int, Event]]:
        while len(self.answers) < len(self.tickets):
            number, event = await self._next_event()
            if isinstance(event, Finished):
                self.answers[number] = event
            yield number, event

        usage = self._usage()
        line = (
            f"{self.writer.model}: {usage['prompt_tokens']} + {usage['completion_tokens']} tokens"
        )
        if self.body.user:
            line += f", for {self.body.user[:200]!r}"
        tell(line)

    async def _next_event(self) -> tuple[int, Event]:
        if self.early:
            return self.early.pop(0)
        number, event = await self.events.get()
        if isinstance(event, Refused):
            self._cancel()
            raise HTTPException(event.status, event.message)
        return number, event

    def _usage(self) -> Json:
        first_choices = range(0, len(self.tickets), self.body.n)  # a prompt counts once
        prompt_tokens = sum(self.prompt_tokens[number] for number in first_choices)
        return usage_of(prompt_tokens, list(self.answers.values()))

    def _notify(self, number: int, event: Event) -> None:
        with suppress(RuntimeError):  # the server has stopped, and its loop is closed
            self.loop.call_soon_threadsafe(self.events.put_nowait, (number, event))

    async def _cancel_when_gone(self, request: Request) -> None:
        """The next message says that the client has gone, or that the response is complete."""
        await request.receive()
        self._cancel()
        self.events.put_nowait((0, GONE))

    def _cancel(self) -> None:
        for ticket in self.tickets:
            ticket.is_cancelled = True


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 413:
        await _discard_body(request)
    refusal = Refused(error.detail, HTTPStatus(error.status_code))
    tell(f"Refused with {error.status_code}: {refusal.message[:500]!r}")
    return _json_response(error_of(refusal), error.status_code)


async def _discard_body(request: Request) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(DISCARD_SECONDS):
            while (await request.receive()).get("more_body"):
                pass


def _json_response(content: Json, status: int = HTTPStatus.OK) -> Response:
    # In ASCII, since a model's tool call may spell half a surrogate pair.
    return Response(json.dumps(content), status, media_type="application/json")


def _as_event(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"
