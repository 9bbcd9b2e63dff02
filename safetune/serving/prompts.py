"""From an order to its tokens, through the pipeline that `generate` uses."""

from dataclasses import replace

from safetune.data.encode.questions import Question, typed_question
from safetune.data.images.embedded import take_embedded
from safetune.data.rows import BadRow
from safetune.data.sample import Example
from safetune.data.schemas.prompts import fill_first_slot
from safetune.data.schemas.record import RowRecord, text_message
from safetune.errors import UserError
from safetune.resolve.job import Job
from safetune.results.answers import checked_prompt
from safetune.serving.orders import Order


def context_length(job: Job, tokens_in_memory: int) -> int:
    """Return the most tokens that a prompt and its answer may have together.

    A rotary model has no hard limit, but one long request must not exhaust every client's memory.
    """
    limit = min(job.positions, tokens_in_memory)
    pretrained_length = getattr(job.base.text_config, "max_position_embeddings", None)
    if pretrained_length:
        return min(limit, max(pretrained_length, job.recipe.data.max_length))
    return limit


def prompt_of(job: Job, order: Order, context: int) -> Example:
    """Return the order's prompt, or raise `UserError`. It must leave room in the `context`."""
    try:
        prompt = checked_prompt(job, _question(job, order))
    except BadRow as problem:
        raise UserError(f"The request's {problem}.") from None
    length = len(prompt.input_ids)
    if length >= context:
        raise UserError(
            f"The prompt has {length:,} tokens, and this model's context is {context:,}. "
            "Shorten it."
        )
    _refuse_unshown_names(job, order, prompt)
    return prompt


def _refuse_unshown_names(job: Job, order: Order, prompt: Example) -> None:
    """A message may name its speaker, but few templates write that. A tool's name is its call's."""
    unnamed = []
    for message in order.messages:
        if message.get("name") and message.get("role") not in ("tool", "function"):
            message = message | {"name": None}
        unnamed.append(message)
    if unnamed == order.messages:
        return
    without_names = checked_prompt(job, _question(job, replace(order, messages=unnamed)))
    if len(without_names.input_ids) == len(prompt.input_ids):
        raise UserError("messages.name: this model's template does not show it. Leave it out.")


def _question(job: Job, order: Order) -> Question:
    if order.text is not None:
        return Question(RowRecord([text_message("user", order.text)], plain=True))

    data = job.recipe.data
    messages, media = take_embedded(order.messages, job.modality.takes_media, data.max_pixels)
    question = typed_question({"messages": messages, "tools": order.tools}, None)
    last = question.messages[-1]
    if last["role"] == "assistant":
        raise UserError("The last message is the assistant's, so there is nothing to answer.")
    if last["role"] == "user":  # training wrapped a row's prompt, and not its history
        last["content"] = fill_first_slot(data.prompt_template, last["content"])
    return replace(question, images=media)
