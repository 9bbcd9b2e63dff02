"""Answers orders as they arrive, in batches, on all ranks.

A front end runs on a thread of the first rank, and only exchanges orders and events. All that
touches the model or the tokenizer happens on the main thread. The first rank tells the others what
to answer next, and they sleep in that exchange while there is nothing.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from http import HTTPStatus
from itertools import chain

from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.sample import Example
from safetune.errors import UserError, first_line
from safetune.execution.batching import Batching
from safetune.generation.requests import Decoding, Request
from safetune.generation.sampling import MAX_BATCH_ROWS
from safetune.results.answers import text_of
from safetune.results.replies import ReplyReader
from safetune.serving.answer_text import AnswerText
from safetune.serving.orders import Accepted, Order, Refused, TextPiece, Ticket
from safetune.serving.prompts import context_length, prompt_of
from safetune.serving.tool_calls import call_format_of
from safetune.training.tuner import Tuner

# An idle first rank wakes the others this often, so that none times out, or misses a signal.
IDLE_SECONDS = 0.5
MAX_WAITING = 1024  # orders
# A tokenizer may drop the space before the first token that it decodes, so these go before it.
LEAD_IN_TOKENS = 4
STOPPING = Refused("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)


@dataclass
class _Work:
    """An order that the first rank has accepted."""

    ticket: Ticket
    request: Request
    answer: AnswerText


class Answerer:
    """Every rank makes one and calls `run`. The first rank's front end calls `submit`."""

    def __init__(self, tuner: Tuner, batching: Batching, watchdog: Watchdog) -> None:
        self.tuner = tuner
        self.ranks = tuner.ranks
        self.batching = batching
        self.watchdog = watchdog
        self.context = context_length(tuner.job, batching.tokens)
        self.replies = ReplyReader(tuner.tokenizer, tuner.sampler.end_tokens)
        self.call_format = call_format_of(self.replies)

        self._inbox: queue.SimpleQueue[Ticket] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._is_closed = False
        # The first rank's alone.
        self._waiting: list[_Work] = []
        self._running: dict[int, _Work] = {}  # by the index in the batch
        self._ended: list[int] = []  # the indices that the other ranks have yet to hear of

    def submit(self, ticket: Ticket) -> None:
        """Hand in an order, from any thread. Its last event is `Finished` or `Refused`."""
        with self._closing:
            if self._is_closed:
                ticket.notify(STOPPING)
            else:
                self._inbox.put(ticket)

    def run(self, front_end: Callable[[], None]) -> Future:
        """Answer until `front_end` returns on its thread, or a signal comes. Returns its future."""
        future: Future = Future()
        if self.ranks.first:
            # A daemon, since it may wait for a line of input that never comes.
            threading.Thread(target=_call_into, args=(front_end, future), daemon=True).start()
        self.watchdog.can_save = True  # so a signal is left to this loop

        while True:
            batch = self._next_batch() if self.ranks.first else []
            orders = [asdict(work.ticket.order) for work in batch]
            is_stopping = future.done() or self.watchdog.signal is not None
            orders_by_rank, stopping = zip(*self.ranks.gather((orders, is_stopping)), strict=True)
            self.watchdog.note_progress()
            self._running = dict(enumerate(batch))
            if any(stopping):
                break
            orders_of_first = [Order(**values) for values in orders_by_rank[0]]
            if orders_of_first:
                self._answer(orders_of_first)

        self._refuse_the_rest()
        if future.done():
            future.result()  # raises what the front end raised
        return future

    def _next_batch(self) -> list[_Work]:
        """Return the oldest order, and the others that can be answered with it."""
        if not self._waiting:
            with suppress(queue.Empty):
                self._accept(self._inbox.get(timeout=IDLE_SECONDS))
        self._accept_arrivals()
        waiting = [work for work in self._waiting if not work.ticket.is_cancelled]
        batch: list[_Work] = []
        self._waiting = []
        for work in waiting:
            is_alike = work.ticket.order.without_adapter == waiting[0].ticket.order.without_adapter
            if is_alike and len(batch) < MAX_BATCH_ROWS * self.ranks.size:
                batch.append(work)
            else:
                self._waiting.append(work)
        return batch

    def _accept_arrivals(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._accept(self._inbox.get())

    def _accept(self, ticket: Ticket) -> None:
        """Check an order before any other rank hears of it, so that a bad one harms only itself."""
        order = ticket.order
        if len(self._waiting) >= MAX_WAITING:
            ticket.notify(Refused("Too many requests are waiting.", HTTPStatus.TOO_MANY_REQUESTS))
            return
        if order.tools and self.call_format is None:
            ticket.notify(Refused("tools: this model's template writes calls in an unknown way."))
            return
        try:
            request = self._request_for(order)
        except UserError as error:
            ticket.notify(Refused(str(error)))
            return
        except Exception as error:  # messages may hold anything
            ticket.notify(Refused(f"The prompt cannot be read ({first_line(error)})."))
            return

        decode = partial(text_of, self.tuner)
        if order.text is not None and self.tuner.job.modality.decoder_only:
            decode = partial(self._continuation, request.prompt)
        call_format = self.call_format if order.tools else None
        self._waiting.append(_Work(ticket, request, AnswerText(order, decode, call_format)))
        ticket.notify(Accepted(len(request.prompt.input_ids)))

    def _request_for(self, order: Order) -> Request:
        job = self.tuner.job
        prompt = prompt_of(job, order, self.context)
        room = self.context - job.modality.answer_start(len(prompt.input_ids))
        limit = min(order.max_new_tokens, room)
        return Request(prompt, Decoding(limit, order.temperature, order.top_p, order.seed))

    def _continuation(self, prompt: Example, ids: list[int]) -> str:
        lead_in = prompt.input_ids[-LEAD_IN_TOKENS:].tolist()
        return text_of(self.tuner, lead_in + ids)[len(text_of(self.tuner, lead_in)) :]

    def _answer(self, orders: list[Order]) -> None:
        if self.ranks.first:
            requests = [work.request for work in self._running.values()]
        else:
            requests = [self._request_for(order) for order in orders]
        adapter_switch: AbstractContextManager = nullcontext()
        if orders[0].without_adapter:
            adapter_switch = self.tuner.model.disable_adapter()
        self._ended = []
        with adapter_switch:
            on_tokens = partial(self._on_tokens, len(orders))
            self.tuner.sampler.complete(requests, self.batching, on_tokens=on_tokens)
        for work in self._running.values():  # which only a signal leaves unfinished
            work.ticket.notify(STOPPING)

    def _on_tokens(self, count: int, tokens: dict[int, int]) -> list[int]:
        """Bring all ranks' new tokens to the first, and return the rows to stop.

        The first rank's decision rides on the next exchange, and so comes one token late.
        """
        has_signal = self.watchdog.signal is not None
        by_rank = self.ranks.gather((list(tokens.items()), self._ended, has_signal))
        self.watchdog.note_progress()
        tokens_by_rank, ended_by_rank, signals = zip(*by_rank, strict=True)
        if any(signals):
            return list(range(count))
        if self.ranks.first:
            for index, token in chain(*tokens_by_rank):
                if index in self._running and not self._pass_on(self._running[index], token):
                    del self._running[index]
                    self._ended.append(index)
            self._accept_arrivals()  # so that a mistake is answered at once
        return ended_by_rank[0]

    def _pass_on(self, work: _Work, token: int) -> bool:
        """Tell the front end what this token adds, and return whether the answer goes on."""
        ticket = work.ticket
        answer = work.answer
        answer.add(token)
        has_ended = answer.has_stop_string or token in self.tuner.sampler.end_tokens
        has_room = len(answer.ids) < work.request.decoding.max_new_tokens
        if ticket.is_cancelled:
            tell(f"Stopped an answer at token {len(answer.ids)}, since nobody waits for it.")
            return False
        if has_room and not has_ended:
            ticket.notify(TextPiece(answer.take_certain()))
            return True
        finished = answer.finished(is_cut=not has_ended)
        ticket.notify(TextPiece(answer.take_rest_of(finished.text)))
        ticket.notify(finished)
        return False

    def _refuse_the_rest(self) -> None:
        with self._closing:
            self._is_closed = True
        tickets = [work.ticket for work in [*self._running.values(), *self._waiting]]
        tickets += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for ticket in tickets:
            ticket.notify(STOPPING)


def _call_into(function: Callable[[], None], future: Future) -> None:
    try:
        function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
