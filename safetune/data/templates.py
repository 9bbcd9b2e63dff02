"""Chooses the chat template, and leaves it on the tokenizer to be saved with the adapter."""

import json
import re
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from safetune.data.chat import forms
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Message
from safetune.data.tokenizer import plain_ids, special_tokens_of, start_ids
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import is_jinja
from safetune.recipe.files import read_text
from safetune.recipe.schema import Recipe

# Ordinary text and the native end token, so a base model has no token to learn from scratch.
# Stored runs hold this text, so not even its white space may change.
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
""".strip()  # noqa: E501
# Some templates write white space before their start token, so it is looked for in so many tokens.
START_TOKEN_WITHIN = 4
_CALL_PREFIX = "Call: "
_REASONING = re.compile(r"(?s)<think>\n(.*?)\n</think>\n\n")


def own_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the tokenizer's chat template. Of several, return `default`, or else the first."""
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        return templates
    return templates.get("default") or next(iter(templates.values()), None)


def install_template(tokenizer: PreTrainedTokenizerBase, recipe: Recipe, kinds: set[str]) -> None:
    """Set `tokenizer.chat_template` to the string that `data.template` asks for, or to None.

    `kinds` has the `Layout.kind` of every table in the data.
    """
    choice = recipe.data.template
    if choice == "none" and "chat" in kinds:
        raise UserError(
            "data.template: is none, but rows with messages, a history or tools need a template. "
            "Set it to auto."
        )
    if choice not in ("auto", "none") and not kinds & {"chat", "prompted", "tokens"}:
        raise UserError(
            "data.template: the data has no prompts or messages to apply it to. Set it to auto."
        )
    own = own_template(tokenizer)
    template = _chosen_template(choice, own, kinds)
    is_used = choice != "auto" or bool(kinds & {"chat", "prompted"})
    if template and is_used:
        name = "the given template" if is_jinja(choice) else choice
        sample_text = _render_a_sample(tokenizer, template, name)
        if template not in (own, DEFAULT_TEMPLATE):
            _refuse_unlearned_tokens(tokenizer, recipe, template, own or "")
        template = _with_start_token(tokenizer, template, sample_text)
    tokenizer.chat_template = template
    tokenizer.init_kwargs.pop("chat_template", None)


def _chosen_template(choice: str, own: str | None, kinds: set[str]) -> str | None:
    if choice == "none":
        return None
    if choice == "default" and not Path(choice).is_file():
        return DEFAULT_TEMPLATE
    if choice == "auto" and "chat" not in kinds:
        return own or None
    if choice in ("auto", "chat"):
        return own or DEFAULT_TEMPLATE
    if is_jinja(choice):
        return choice
    return _read_template(choice)


def _read_template(name: str) -> str:
    path = Path(name)
    if not path.is_file():
        hint = did_you_mean(name[:80], ["auto", "none", "chat", "default"])
        raise UserError(
            f"data.template: there is no file {name}.{hint} "
            "Give a file, auto, none, chat or default."
        )
    template = read_text(path).replace("\r\n", "\n")
    if not template.strip():
        raise UserError(f"data.template: {name} is empty. Write a Jinja chat template in it.")
    return template


def _render_a_sample(tokenizer: PreTrainedTokenizerBase, template: str, name: str) -> str:
    """Return the text of one question and answer, and refuse a template that cannot write them."""
    messages = [forms.QUESTION, forms.ANSWER]
    try:
        text, _ = render_with(tokenizer, template, forms.form_of(template).shaped(messages))
    except BadRow as problem:
        raise UserError(f"data.template: {name}: on one question and answer, {problem}.") from None
    if not all(message["content"] in text for message in messages):
        raise UserError(
            f"data.template: {name} leaves out the messages. Write each one's content in it."
        )
    return text


def _with_start_token(tokenizer: PreTrainedTokenizerBase, template: str, sample_text: str) -> str:
    """Servers add no start token to a rendered chat, so it has to be part of the template."""
    start = start_ids(tokenizer)
    [ids] = plain_ids(tokenizer, [sample_text])
    if not start or start[0] in ids[:START_TOKEN_WITHIN]:
        return template
    start_text = "".join(tokenizer.convert_ids_to_tokens(start))
    return "{{ " + repr(start_text) + " }}" + template


def _refuse_unlearned_tokens(
    tokenizer: PreTrainedTokenizerBase, recipe: Recipe, template: str, own: str
) -> None:
    """Base models reserve special tokens that they never saw in training, and LoRA cannot teach."""
    learned = {tokenizer.bos_token, tokenizer.eos_token, *recipe.model.new_tokens}
    unlearned = [
        token
        for token in special_tokens_of(tokenizer)
        if token in template and token not in own and token not in learned
    ]
    if unlearned:
        new_tokens = [*recipe.model.new_tokens, *unlearned]
        raise UserError(
            "data.template uses special tokens that may be untrained in this model. "
            f"Train their embeddings with model.new_tokens: {new_tokens}."
        )


def render_with(
    tokenizer: PreTrainedTokenizerBase, template: str, messages: list[Message], **options: object
) -> tuple[str, list[tuple[int, int]]]:
    """Render messages with the tokenizer's special tokens as the template's variables.

    Return the text, and the spans of it that the template marks with `{% generation %}`.
    """
    return forms.render(template, messages, **options, **tokenizer.special_tokens_map)


def parse_answer(text: str) -> Message:
    """Read the text that a model wrote under the default template as an assistant's message.

    The message has `role` and `content`, and also `reasoning_content` and `tool_calls` if the text
    has them.
    """
    message: Message = {"role": "assistant"}
    reasoning = _REASONING.match(text)
    if reasoning:
        message["reasoning_content"] = reasoning[1]
        text = text[reasoning.end() :]

    lines = text.split("\n")
    calls: list[Message] = []
    while lines and lines[-1].startswith(_CALL_PREFIX + "{"):
        try:
            function = json.loads(lines[-1].removeprefix(_CALL_PREFIX))
        except ValueError:
            break  # A call that is not JSON stays in the content.
        calls.insert(0, {"type": "function", "function": function})
        lines.pop()
    message["content"] = "\n".join(lines)
    if calls:
        message["tool_calls"] = calls
    return message
