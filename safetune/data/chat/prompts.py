"""Renders a conversation as the prompt that a model is to answer."""

import re
from collections.abc import Mapping

from safetune.data.chat.forms import ANSWER, form_of, render_text
from safetune.data.schemas.messages import Chat

_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


def render_prompt(template: str, chat: Chat, special_tokens: Mapping[str, object]) -> str:
    """Returns the text of the conversation, followed by the beginning of the next answer."""
    form = form_of(template)
    messages = form.shaped([form.with_reasoning_moved(message) for message in chat.messages])
    return render_text(
        template, messages, tools=chat.tools, add_generation_prompt=True, **special_tokens
    )


def render_prompt_without_reasoning(
    template: str, chat: Chat, special_tokens: Mapping[str, object]
) -> str:
    """Like `render_prompt`, for a model that was trained only on answers with no reasoning.

    Some templates end a prompt with `<think>`, which training never wrote before such an answer.
    The prompt is then cut where it parts from the text that training had.
    """
    prompt = render_prompt(template, chat, special_tokens)
    form = form_of(template)
    history = [form.with_reasoning_moved(message) for message in chat.messages]
    answered = form.shaped([*history, ANSWER])
    trained_text = render_text(template, answered, tools=chat.tools, **special_tokens)
    if trained_text.startswith(prompt):
        return prompt

    shared = shared_opening(prompt, trained_text)
    conversation = render_text(template, answered[:-1], tools=chat.tools, **special_tokens)
    if len(shared) < len(conversation.rstrip()):
        # They part within the conversation, so the template rewrites earlier turns.
        return prompt
    return shared


def shared_opening(one: str, other: str) -> str:
    """Returns the text that both begin with, in whole tags and words."""
    shared = []
    for left, right in zip(_TAG_OR_WORD.findall(one), _TAG_OR_WORD.findall(other), strict=False):
        if left != right:
            break
        shared.append(left)
    return "".join(shared)
