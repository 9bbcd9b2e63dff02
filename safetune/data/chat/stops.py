"""The tokens at which a server stops generating."""

import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, CALL, QUESTION, RESULT, form_of, render_text
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Message

_NEXT_QUESTION = {"role": "user", "content": "Tock"}
_NEVER_MATCHES = re.compile("(?!)")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches each of the tokens, and prefers the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    if not any(longest_first):
        return _NEVER_MATCHES
    return re.compile("|".join(map(re.escape, longest_first)))


def stop_tokens(
    tokenizer: PreTrainedTokenizerBase, model_stops: int | list[int] | None
) -> list[int]:
    """Returns the ids of all tokens that end an answer.

    They are the tokenizer's end token, the `model_stops` of the model's generation config, and
    any other token with which the chat template closes an answer or a tool call.
    """
    listed = [tokenizer.eos_token_id]
    if isinstance(model_stops, list):
        listed += model_stops
    else:
        listed.append(model_stops)
    stops = list(dict.fromkeys(token for token in listed if token is not None))
    if not isinstance(tokenizer.chat_template, str):
        return stops

    after_last = _added_tokens_in(tokenizer, _text_after(tokenizer, [QUESTION, ANSWER], "Pong"))
    if not after_last:
        return stops
    after_earlier = _added_tokens_in(tokenizer, text_after_earlier_answer(tokenizer))
    last_lacks_a_stop = set(stops).isdisjoint(after_last)
    # The end token may follow only the whole conversation, while another token closes each turn.
    closes_each_turn = after_earlier[:1] == after_last[:1] and set(stops).isdisjoint(after_earlier)
    if last_lacks_a_stop or closes_each_turn:
        stops.append(after_last[0])

    after_call = _added_tokens_in(tokenizer, _text_after(tokenizer, [QUESTION, CALL], "Tick"))
    if after_call and set(stops).isdisjoint(after_call):
        stops.append(after_call[-1])
    return stops


def text_after_earlier_answer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns what the chat template writes between an answer and the next question."""
    return _text_after(tokenizer, [QUESTION, ANSWER, _NEXT_QUESTION], "Pong")


def text_after_earlier_call(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns what the chat template writes between a tool call's argument and its result."""
    return _text_after(tokenizer, [QUESTION, CALL, RESULT, ANSWER], "Tick")


def _text_after(tokenizer: PreTrainedTokenizerBase, messages: list[Message], word: str) -> str:
    """Returns what follows a word of a trial conversation, up to the next message's text."""
    template = tokenizer.chat_template
    shaped = form_of(template).shaped(messages)
    try:
        text = render_text(template, shaped, **tokenizer.special_tokens_map)
    except BadRow:
        return ""
    if word not in text:
        return ""
    rest = text.rpartition(word)[2]
    return rest.partition("Tock")[0]


def _added_tokens_in(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Returns the ids of the added tokens in a text, in order, except those of white space."""
    ids = {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip()
    }
    return [ids[token] for token in any_of(ids).findall(text)]
