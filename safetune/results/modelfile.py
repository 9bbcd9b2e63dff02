"""Ollama's Modelfile, with a Go template that writes what the chat template and the prompt template wrote."""

import json
import re
from contextlib import suppress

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
LAST = "eq (len (slice $.Messages $i)) 1"
# `ollama create` gives these a renderer of its own, which takes the place of any TEMPLATE.
RENDERED_BY_OLLAMA = "gemma4", "laguna", "nemotron_h"


def ollama_can_prompt(
    model_type: str, tokenizer: PreTrainedTokenizerBase, data: DataSection
) -> bool:
    """Whether it can write training's prompt. Its own renderers know only the family's chat template."""
    if not model_type.startswith(RENDERED_BY_OLLAMA):
        return True
    if data.prompt_template or data.template not in ("auto", "chat"):
        return False
    return bool(tokenizer.chat_template) and DEFAULT_TEMPLATE not in tokenizer.chat_template


def modelfile(
    tokenizer: PreTrainedTokenizerBase, prompt_template: str | None, stops: list[int], adapter: bool
) -> str:
    system, no_system, answer_begins, answer_ends, last_begins = _between(tokenizer)
    actions = [
        "if .System",
        _text(system[0]),
        ".System",
        _text(system[1]),
        "else",
        _text(no_system),
        "end",
    ]
    actions += ["range $i, $_ := .Messages", 'if eq .Role "user"']
    # As in training, the prompt template wraps the last question, and not the history.
    actions += [f"if {LAST}", *_filled_question(tokenizer, prompt_template), _text(last_begins)]
    actions += ["else", ".Content", _text(answer_begins), "end"]
    actions += ['else if eq .Role "assistant"', ".Content", _text(answer_ends), "end", "end"]
    template = "".join(f"{{{{ {action} }}}}" for action in actions if action)
    tokens = [
        token
        for token in tokenizer.convert_ids_to_tokens(stops)
        if token and not re.search(r'["\n\r]', token)
    ]
    lines = [
        "FROM ./model.gguf",
        *(["ADAPTER ./adapter.gguf"] if adapter else []),
        f'TEMPLATE """{template}"""',
    ]
    lines.append(f"PARSER {_parser(template)}")
    return "\n".join([*lines, *(f'PARAMETER stop "{token}"' for token in tokens)]) + "\n"


def _parser(template: str) -> str:
    """Unless one is named, Ollama prefers a GGUF's chat template that mentions tools or thinking to TEMPLATE."""
    if "<|start|>" in template and "<|end|>" in template:  # gpt-oss, whose answers come in channels
        return "harmony"
    return "passthrough"  # it leaves the answer as it is


def _filled_question(tokenizer: PreTrainedTokenizerBase, prompt_template: str | None) -> list[str]:
    """The actions that put a message in each of its places in the prompt template."""
    filled = fill_first_slot(prompt_template, SLOT)
    if tokenizer.chat_template:  # which may trim the text
        before, after = _rendered(tokenizer, ["user"], SLOT).split(SLOT)
        filled = _rendered(tokenizer, ["user"], filled).removeprefix(before).removesuffix(after)
    first, *others = filled.split(SLOT)
    actions = [_text(first)]
    for text in others:
        actions += [".Content", _text(text)]
    return actions


def _between(tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], str, str, str, str]:
    """Around a system prompt; before a question with none; before and after an earlier answer; before the next."""
    if not tokenizer.chat_template:
        return ["", "\n\n"], "", "", tokenizer.eos_token, ""
    roles = ["user", "assistant", "user"]
    first, answer_begins, answer_ends, last_begins = _rendered(tokenizer, roles, SLOT).split(SLOT)
    system = [first, "\n\n"]
    with suppress(
        BadRow, ValueError
    ):  # a template that has no system prompts gets it before the question
        before, after, _ = _rendered(tokenizer, ["system", "user"], SLOT).split(SLOT)
        system = [before, after]
    return system, first, answer_begins, answer_ends, last_begins


def _rendered(tokenizer: PreTrainedTokenizerBase, roles: list[str], content: str) -> str:
    """A chat in which every message has this content, without the start token, which llama.cpp adds itself."""
    start = "".join(tokenizer.convert_ids_to_tokens(start_ids(tokenizer)))
    template = tokenizer.get_chat_template()
    chat = fit_to_template(
        template, Chat([{"role": role, "content": content} for role in roles], None, [])
    )
    return render_prompt(template, chat, tokenizer.special_tokens_map).removeprefix(start)


def _text(text: str) -> str:
    """As a string of Go's, so that nothing in it is read as an action or as the template's end."""
    return json.dumps(text, ensure_ascii=False) if text else ""
