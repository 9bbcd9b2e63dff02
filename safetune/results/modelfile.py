"""Ollama reads no Jinja, so its Modelfile gets a Go template with what the chat template writes between messages."""

import json
import re
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from safetune.data.layouts import fill_first_slot
from safetune.data.questions import Question
from safetune.data.rows import BadRow
from safetune.data.tokenizer import start_ids

SLOT = "\uf8f5"  # a private-use character, in each message's place
LAST = "eq (len (slice $.Messages $i)) 1"


def modelfile(tokenizer: PreTrainedTokenizerBase, prompt_template: str | None, stops: list[int], adapter: bool) -> str:
    before, _, after = fill_first_slot(prompt_template, SLOT).partition(SLOT)
    system, no_system, answer_begins, answer_ends, last_begins = _between(tokenizer)
    actions = ["if .System", _text(system[0]), ".System", _text(system[1]), "else", _text(no_system), "end"]
    actions += ["range $i, $_ := .Messages", 'if eq .Role "user"', _text(before), ".Content"]
    actions += [_text(after.replace(SLOT, "")), f"if {LAST}", _text(last_begins), "else", _text(answer_begins), "end"]
    actions += ['else if eq .Role "assistant"', ".Content", _text(answer_ends), "end", "end"]
    template = "".join(f"{{{{ {action} }}}}" for action in actions if action)
    tokens = [token for token in tokenizer.convert_ids_to_tokens(stops) if token and not re.search(r'["\n\r]', token)]
    lines = ["FROM ./model.gguf", *(["ADAPTER ./adapter.gguf"] if adapter else []), f'TEMPLATE """{template}"""']
    return "\n".join([*lines, *(f'PARAMETER stop "{token}"' for token in tokens)]) + "\n"


def _between(tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], str, str, str, str]:
    """Around a system prompt; before a question with none; before and after an earlier answer; before the next."""
    if not tokenizer.chat_template:
        return ["", "\n\n"], "", "", tokenizer.eos_token, ""
    start = "".join(tokenizer.convert_ids_to_tokens(start_ids(tokenizer)))  # which llama.cpp adds itself

    def pieces(*roles: str) -> list[str]:
        chat = Question([{"role": role, "content": SLOT} for role in roles])
        return chat.rendered(tokenizer, tokenizer.get_chat_template()).removeprefix(start).split(SLOT)

    first, answer_begins, answer_ends, last_begins = pieces("user", "assistant", "user")
    system = [first, "\n\n"]
    with suppress(BadRow, ValueError):  # a template that has no system prompts gets it before the question
        before, after, _ = pieces("system", "user")
        system = [before, after]
    return system, first, answer_begins, answer_ends, last_begins


def _text(text: str) -> str:
    """As a string of Go's, so that nothing in it is read as an action or as the template's end."""
    return json.dumps(text, ensure_ascii=False) if text else ""
