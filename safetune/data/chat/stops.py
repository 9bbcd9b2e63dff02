"""The tokens at which a server stops generating."""

import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, CALL, QUESTION, RESULT, form_of, render
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Message


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def endings(tokenizer: PreTrainedTokenizerBase, turn: Message) -> tuple[str, str]:
    """What the template writes after an answer or a call: as the last message, and before the next one."""
    template, word = tokenizer.chat_template, "Tick" if turn is CALL else "Pong"
    following = RESULT if turn is CALL else {"role": "user", "content": "Tock"}

    def after(messages: list[Message]) -> str:
        try:
            text = render(
                template, form_of(template).shaped(messages), **tokenizer.special_tokens_map
            )[0]
        except BadRow:
            return ""
        return text.rpartition(word)[2].partition("Tock")[0] if word in text else ""

    return after([QUESTION, turn]), after(
        [QUESTION, turn, following, ANSWER][: 4 if turn is CALL else 3]
    )


def stop_tokens(tokenizer: PreTrainedTokenizerBase, of_model: int | list[int] | None) -> list[int]:
    """The tokenizer's end token, those of the model's generation config, and any other that closes a turn."""
    listed = [tokenizer.eos_token_id, *(of_model if isinstance(of_model, list) else [of_model])]
    ids = list(dict.fromkeys(token for token in listed if token is not None))
    if not isinstance(tokenizer.chat_template, str):
        return ids
    added = {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip()
    }
    tokens = any_of(added).findall
    last, between = (
        [added[token] for token in tokens(text)] for text in endings(tokenizer, ANSWER)
    )
    # The end token may follow the whole conversation only, while another closes each turn.
    if last and (
        not set(ids) & set(last) or (last[:1] == between[:1] and not set(ids) & set(between))
    ):
        ids.append(last[0])
    after_call = [added[token] for token in tokens(endings(tokenizer, CALL)[0])]
    if last and after_call and not set(ids) & set(after_call):
        ids.append(after_call[-1])
    return ids
