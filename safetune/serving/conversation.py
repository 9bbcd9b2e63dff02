"""`safetune chat`'s front end: a turn for each line, and the answer as it is written."""

import os
import queue
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

from safetune.cluster.topology import tell
from safetune.data.schemas.messages import Message
from safetune.data.schemas.record import text_message
from safetune.errors import counted
from safetune.serving.answerer import STOPPING, Answerer
from safetune.serving.orders import Event, Finished, Order, Refused, TextPiece, Ticket

STDIN = 0
CLEAR = "/clear"


class Conversation:
    """The turns so far. `settings` is an order with everything but its messages."""

    def __init__(self, answerer: Answerer, settings: Order, system: str | None) -> None:
        self.answerer = answerer
        self.settings = settings
        self.system = [text_message("system", system)] if system else []
        self.has_history = bool(answerer.tuner.tokenizer.chat_template)
        self.history: list[Message] = []  # what the model is shown, in pairs
        self.transcript: list[Message] = []

    def hold(self, turns: Iterable[str] | None) -> None:
        """Answer each of the turns, which by default are the lines of standard input."""
        if not self.has_history:
            tell("This model was trained with no chat template, so each turn is answered alone.")
        if turns is None:
            turns = _typed_lines()
        for turn in turns:
            if turn.strip() == CLEAR:
                self.history = []
            elif turn.strip():
                outcome = self._take_turn(text_message("user", turn))
                if outcome is STOPPING:
                    return

    def _take_turn(self, question: Message) -> Finished | Refused:
        history = self.history
        outcome = self._ask([*history, question])
        while isinstance(outcome, Refused) and outcome is not STOPPING and history:
            history = history[2:]  # the conversation may have outgrown the context
            outcome = self._ask([*history, question])
        if isinstance(outcome, Refused):
            if outcome is not STOPPING:
                tell(f"That turn was left out. {outcome.message}")
            return outcome

        print(flush=True)
        forgotten = (len(self.history) - len(history)) // 2
        if forgotten:
            tell(f"To fit the model's context, {counted(forgotten, 'early turn')} had to go.")
        if outcome.is_cut:
            tell("That answer was cut before the model ended it. Raise --max-new-tokens.")
        self.transcript += [question, text_message("assistant", outcome.text)]
        # Templates leave earlier reasoning out, and some refuse it. None takes an empty answer.
        said = self.answerer.replies.final(outcome.text) or outcome.text
        self.history = history
        if self.has_history and said:
            self.history = [*history, question, text_message("assistant", said)]
        return outcome

    def _ask(self, messages: list[Message]) -> Finished | Refused:
        """Print the answer as it comes, and return it."""
        seed = f"{self.settings.seed} {len(self.transcript) // 2}"
        order = replace(self.settings, messages=[*self.system, *messages], seed=seed)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.answerer.submit(Ticket(order, events.put))
        while True:
            event = events.get()
            if isinstance(event, TextPiece):
                print(event.text, end="", flush=True)
            if isinstance(event, Finished | Refused):
                return event


def _typed_lines() -> Iterator[str]:
    is_terminal = os.isatty(STDIN)
    if is_terminal:
        tell(f"Type a message and press Enter. {CLEAR} forgets the history, and Ctrl-D ends.")
    # A reader of our own, since Python could not close `sys.stdin` while this thread waits in it.
    with open(STDIN, encoding="utf-8", errors="replace", closefd=False) as lines:
        while True:
            if is_terminal:
                print("\n> ", end="", file=sys.stderr, flush=True)
            line = lines.readline()
            if not line:
                return
            yield line.removesuffix("\n")
