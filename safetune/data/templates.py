"""Choosing the chat template, and leaving it on the tokenizer so that it is saved with the adapter."""

import json
import re
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from safetune.data.chat import forms
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Message
from safetune.data.tokenizer import plain_ids, start_ids
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import is_jinja
from safetune.recipe.files import read_text
from safetune.recipe.schema import Recipe

# Ordinary text and the native end token, so a base model has no token to learn from scratch.
DEFAULT_TEMPLATE = r"""
{%- if tools %}{{ '### Tools:\n' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- ('\n' if message.content or not loop.first else '') + 'Call: ' + call.function | tojson }}
    {%- endfor %}
    {{- eos_token + '\n' if message.role == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}
""".strip()
ROOM_FOR_SPACES = 4  # tokens: some templates write white space before their start token
_PROBE = [forms.QUESTION, forms.ANSWER]


def own_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    own = tokenizer.chat_template
    return own.get("default") or next(iter(own.values()), None) if isinstance(own, dict) else own


def install_template(tokenizer: PreTrainedTokenizerBase, recipe: Recipe, kinds: set[str]) -> None:
    """`kinds` are the kinds of row in the data. Afterwards `tokenizer.chat_template` is a string or None."""
    choice, own = recipe.data.template, own_template(tokenizer)
    if choice == "none" and "chat" in kinds:
        raise UserError(
            "data.template: is none, but rows with messages, a history or tools need a template. Set it to auto."
        )
    if choice not in ("auto", "none") and not kinds & {"chat", "prompted", "tokens"}:
        raise UserError(
            "data.template: the data has no prompts or messages to apply it to. Set it to auto."
        )
    if choice == "none":
        template = None
    elif choice == "default" and not Path(choice).is_file():
        template = DEFAULT_TEMPLATE
    elif choice in ("auto", "chat"):
        template = own or (DEFAULT_TEMPLATE if choice == "chat" or "chat" in kinds else None)
    elif is_jinja(choice):
        template = choice
        choice = "the given template"  # for messages
    else:
        template = _read_template(choice)
    if template and (choice != "auto" or kinds & {"chat", "prompted"}):
        try:
            text, _ = render_with(tokenizer, template, forms.form_of(template).shaped(_PROBE))
        except BadRow as problem:
            raise UserError(
                f"data.template: {choice}: on one question and answer, {problem}."
            ) from None
        if not all(message["content"] in text for message in _PROBE):
            raise UserError(
                f"data.template: {choice} leaves out the messages. Write each one's content in it."
            )
        [ids], start = plain_ids(tokenizer, [text]), start_ids(tokenizer)
        if template not in (own, DEFAULT_TEMPLATE):
            _refuse_unlearned_tokens(tokenizer, recipe, template, own or "")
        # Servers add no start token to a rendered chat, so it has to be part of the template.
        if start and start[0] not in ids[:ROOM_FOR_SPACES]:
            template = (
                "{{ " + repr("".join(tokenizer.convert_ids_to_tokens(start))) + " }}" + template
            )
    tokenizer.chat_template = template
    tokenizer.init_kwargs.pop("chat_template", None)


def _read_template(name: str) -> str:
    if not Path(name).is_file():
        hint = did_you_mean(name[:80], ["auto", "none", "chat", "default"])
        raise UserError(
            f"data.template: there is no file {name}.{hint} Give a file, auto, none, chat or default."
        )
    if not (template := read_text(Path(name)).replace("\r\n", "\n")).strip():
        raise UserError(f"data.template: {name} is empty. Write a Jinja chat template in it.")
    return template


def _refuse_unlearned_tokens(
    tokenizer: PreTrainedTokenizerBase, recipe: Recipe, template: str, own: str
) -> None:
    """Base models reserve special tokens that their training never showed them, and LoRA cannot teach."""
    learned = {tokenizer.bos_token, tokenizer.eos_token, *recipe.model.new_tokens}
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if unlearned := [
        token
        for token in special
        if token in template and token not in own and token not in learned
    ]:
        raise UserError(
            f"data.template uses special tokens that may be untrained in this model. "
            f"Train their embeddings with model.new_tokens: {[*recipe.model.new_tokens, *unlearned]}."
        )


def render_with(
    tokenizer: PreTrainedTokenizerBase, template: str, messages: list[Message], **options: object
) -> tuple[str, list[tuple[int, int]]]:
    return forms.render(template, messages, **options, **tokenizer.special_tokens_map)


def parse_answer(text: str) -> Message:
    """The message that a model wrote under the default template, with its `reasoning_content` and `tool_calls`."""
    message: Message = {"role": "assistant"}
    if thought := re.match(r"(?s)<think>\n(.*?)\n</think>\n\n", text):
        message["reasoning_content"], text = thought[1], text[thought.end() :]
    lines, calls = text.split("\n"), []
    with suppress(ValueError):
        while lines and lines[-1].startswith("Call: {"):
            calls.append(
                {"type": "function", "function": json.loads(lines[-1].removeprefix("Call: "))}
            )
            lines.pop()
    return message | {"content": "\n".join(lines)} | ({"tool_calls": calls[::-1]} if calls else {})
