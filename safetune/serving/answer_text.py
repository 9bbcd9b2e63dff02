"""Turns an answer's tokens into text as they come, and never sends what it must take back."""

from collections.abc import Callable, Sequence

from safetune.recipe.schema import Json
from safetune.serving.orders import Finished, Order
from safetune.serving.tool_calls import CallFormat

INCOMPLETE = "\ufffd"  # how a character decodes while only some of its bytes have been drawn


class AnswerText:
    """One answer so far."""

    def __init__(
        self, order: Order, decode: Callable[[list[int]], str], call_format: CallFormat | None
    ) -> None:
        """Tool calls are looked for only with a `call_format`."""
        self.order = order
        self.decode = decode
        self.call_format = call_format
        self.ids: list[int] = []
        self.text = ""  # up to any stop string
        self.has_stop_string = False
        self.sent = 0  # characters

    def add(self, token: int) -> None:
        self.ids.append(token)
        text = self.decode(self.ids)
        if self._is_stripped:
            text = text.lstrip()
        places = [text.index(stop) for stop in self.order.stop if stop in text]
        self.has_stop_string = bool(places)
        self.text = text[: min(places, default=len(text))]

    def take_certain(self) -> str:
        """Return the new characters that are part of the answer, whatever follows them."""
        text = self.text.rstrip(INCOMPLETE)
        endings = list(self.order.stop)
        if self.call_format:
            text = text.partition(self.call_format.marker)[0]
            endings.append(self.call_format.marker)
        return self.take_rest_of(_before_a_start_of(endings, text).rstrip())

    def take_rest_of(self, text: str) -> str:
        """Return what has not been sent of this text, and count it as sent."""
        rest = text[self.sent :]
        self.sent += len(rest)
        return rest

    def finished(self, is_cut: bool) -> Finished:
        """Return the whole answer. In one that is cut, calls may be incomplete, and stay text."""
        text = self.text
        if self._is_stripped and not self.has_stop_string:
            text = text.rstrip()
        calls: list[Json] = []
        if self.call_format and not is_cut:
            text, calls = self.call_format.split(text, self.order.tools or [])
        return Finished(text, calls, len(self.ids), is_cut)

    @property
    def _is_stripped(self) -> bool:
        """An answer is stripped, as `generate`'s is. A continued text needs its white space."""
        return self.order.text is None


def _before_a_start_of(endings: Sequence[str], text: str) -> str:
    """Return the text without the longest end of it that may still become one of the `endings`."""
    longest = max(map(len, endings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(ending.startswith(text[start:]) for ending in endings):
            return text[:start]
    return text
