"""Moves the tools or the system prompt of a chat, where its template would leave them out."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from safetune.data.chat.forms import ANSWER, QUESTION, SYSTEM, TOOLS, form_of, render_trial
from safetune.data.schemas.messages import Chat

Move = Callable[[Chat], Chat]


def fit_to_template(template: str, chat: Chat) -> Chat:
    """Returns the chat with its tools and its system prompt in a place that the template writes.

    If nothing has to move, the result is the very object that was given.
    """
    has_system = bool(chat.messages) and chat.messages[0]["role"] == "system"
    if not (has_system or chat.tools):
        return chat
    for move in _moves_needed(template, has_system=has_system, has_tools=bool(chat.tools)):
        chat = move(chat)
    return chat


@lru_cache(maxsize=32)
def _moves_needed(template: str, has_system: bool, has_tools: bool) -> tuple[Move, ...]:
    """Returns the fewest moves after which a trial chat loses nothing."""
    trial = Chat([QUESTION], None, [])
    words = []
    if has_system:
        trial = replace(trial, messages=[SYSTEM, QUESTION])
        words.append("Rule")
    if has_tools:
        trial = replace(trial, tools=TOOLS)
        words.append("Listed")

    candidates: list[tuple[Move, ...]] = [
        (),
        (_tools_into_system_prompt,),
        (_system_prompt_into_question,),
        (_tools_into_system_prompt, _system_prompt_into_question),
    ]
    for moves in candidates:
        chat = trial
        for move in moves:
            chat = move(chat)
        if _writes_all(template, chat, words):
            return moves
    return ()


def _writes_all(template: str, chat: Chat, words: list[str]) -> bool:
    """Returns whether the template writes the words both with and without an answer."""
    for messages in (chat.messages, [*chat.messages, ANSWER]):
        text = render_trial(template, form_of(template).shaped(messages), tools=chat.tools)
        if not all(word in text for word in words):
            return False
    return True


def _tools_into_system_prompt(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    tool_list = f"Tools:\n{json.dumps(chat.tools, ensure_ascii=False, default=str)}"
    first, *rest = chat.messages
    if first["role"] == "system":
        system = first | {"content": f"{first['content']}\n\n{tool_list}".lstrip()}
        return Chat([system, *rest], None, chat.supervised)
    system = {"role": "system", "content": tool_list}
    supervised = [index + 1 for index in chat.supervised]
    return Chat([system, first, *rest], None, supervised, added=1)


def _system_prompt_into_question(chat: Chat) -> Chat:
    if len(chat.messages) < 2 or chat.messages[0]["role"] != "system":
        return chat
    system, first, *rest = chat.messages
    if first["role"] != "user":
        return replace(chat, messages=[system | {"role": "user"}, first, *rest])
    texts = [text for text in (system["content"], first["content"]) if text]
    question = first | {"content": "\n\n".join(texts)}
    supervised = [index - 1 for index in chat.supervised]
    return Chat([question, *rest], chat.tools, supervised, added=chat.added - 1)
