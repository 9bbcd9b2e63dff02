"""Ollama's Modelfile, with a Go template that writes the prompts that training wrote."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.fitting import fit_to_template
from safetune.data.chat.prompts import render_prompt
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Chat
from safetune.data.schemas.prompts import fill_first_slot
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.data.tokenizer import start_ids
from safetune.recipe.data import DataSection

SLOT = "\uf8f5"  # a private-use character, in each message's place
IS_LAST_MESSAGE = "eq (len (slice $.Messages $i)) 1"
# `ollama create` gives these a renderer of its own, which takes the place of any TEMPLATE.
RENDERED_BY_OLLAMA = "gemma4", "laguna", "nemotron_h"


@dataclass(frozen=True)
class ChatFrame:
    """The text that a chat template writes around the messages."""

    before_system: str
    after_system: str  # up to the first question
    without_system: str  # before the first question, if there is no system prompt
    before_answer: str  # between a question and its answer in the history
    after_answer: str  # up to the next question
    before_generation: str  # after the last question


def ollama_can_prompt(
    model_type: str, tokenizer: PreTrainedTokenizerBase, data: DataSection
) -> bool:
    """Whether Ollama can write training's prompt. Its renderers know only the family's template."""
    if not model_type.startswith(RENDERED_BY_OLLAMA):
        return True
    if data.prompt_template or data.template not in ("auto", "chat"):
        return False
    return bool(tokenizer.chat_template) and DEFAULT_TEMPLATE not in tokenizer.chat_template


def modelfile(
    tokenizer: PreTrainedTokenizerBase, prompt_template: str | None, stops: list[int], adapter: bool
) -> str:
    """Return the Modelfile for model.gguf, and with `adapter` for adapter.gguf on top of it."""
    template = _go_template(tokenizer, prompt_template)
    lines = ["FROM ./model.gguf"]
    if adapter:
        lines.append("ADAPTER ./adapter.gguf")
    lines.append(f'TEMPLATE """{template}"""')
    lines.append(f"PARSER {_parser(template)}")
    for token in tokenizer.convert_ids_to_tokens(stops):
        if token and not re.search(r'["\n\r]', token):  # a Modelfile cannot quote these
            lines.append(f'PARAMETER stop "{token}"')
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: PreTrainedTokenizerBase, prompt_template: str | None) -> str:
    """Return the chat template in Go's template language, which Ollama reads."""
    frame = _chat_frame(tokenizer)
    system = [_text(frame.before_system), ".System", _text(frame.after_system)]
    # As in training, the prompt template wraps the last question, and not the history.
    last_question = [*_filled_question(tokenizer, prompt_template), _text(frame.before_generation)]
    earlier_question = [".Content", _text(frame.before_answer)]
    answer = [".Content", _text(frame.after_answer)]

    actions = ["if .System", *system, "else", _text(frame.without_system), "end"]
    actions += ["range $i, $_ := .Messages", 'if eq .Role "user"']
    actions += [f"if {IS_LAST_MESSAGE}", *last_question, "else", *earlier_question, "end"]
    actions += ['else if eq .Role "assistant"', *answer, "end"]
    actions += ["end"]
    return "".join("{{ " + action + " }}" for action in actions if action)


def _parser(template: str) -> str:
    """Without a parser, Ollama ignores TEMPLATE if the GGUF's own mentions tools or thinking."""
    if "<|start|>" in template and "<|end|>" in template:  # gpt-oss, whose answers come in channels
        return "harmony"
    return "passthrough"  # it leaves the answer as it is


def _filled_question(tokenizer: PreTrainedTokenizerBase, prompt_template: str | None) -> list[str]:
    """Return the actions that put a message in each of its places in the prompt template."""
    filled = fill_first_slot(prompt_template, SLOT)
    if tokenizer.chat_template:  # which may trim the text
        before, after = _rendered(tokenizer, ["user"], SLOT).split(SLOT)
        filled = _rendered(tokenizer, ["user"], filled).removeprefix(before).removesuffix(after)
    first, *others = filled.split(SLOT)
    actions = [_text(first)]
    for text in others:
        actions += [".Content", _text(text)]
    return actions


def _chat_frame(tokenizer: PreTrainedTokenizerBase) -> ChatFrame:
    """Find the text that the chat template puts around each message, by rendering slots."""
    if not tokenizer.chat_template:
        return ChatFrame("", "\n\n", "", "", tokenizer.eos_token, "")
    dialogue = _rendered(tokenizer, ["user", "assistant", "user"], SLOT)
    start, before_answer, after_answer, before_generation = dialogue.split(SLOT)

    # A template that takes no system prompt gets it before the question.
    before_system = start
    after_system = "\n\n"
    with suppress(BadRow, ValueError):
        before_system, after_system, _ = _rendered(tokenizer, ["system", "user"], SLOT).split(SLOT)
    return ChatFrame(
        before_system, after_system, start, before_answer, after_answer, before_generation
    )


def _rendered(tokenizer: PreTrainedTokenizerBase, roles: list[str], content: str) -> str:
    """Render a chat in which every message has this content."""
    template = tokenizer.get_chat_template()
    messages = [{"role": role, "content": content} for role in roles]
    chat = fit_to_template(template, Chat(messages, None, []))
    text = render_prompt(template, chat, tokenizer.special_tokens_map)
    start_token = "".join(tokenizer.convert_ids_to_tokens(start_ids(tokenizer)))
    return text.removeprefix(start_token)  # llama.cpp adds it itself


def _text(text: str) -> str:
    """Return a Go string, so that nothing in the text is read as an action or ends the template."""
    return json.dumps(text, ensure_ascii=False) if text else ""
