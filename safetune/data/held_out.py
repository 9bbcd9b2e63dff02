"""Which rows ask the same, so that no held-out prompt is trained on."""

import json
import unicodedata

import numpy as np

from safetune.data.images.rows import without_places
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import Message
from safetune.data.schemas.record import RowRecord
from safetune.data.store import hash64

# An opening is a greeting, and no question, if chats go on from it to more prompts than both of these.
GREETING_PROMPTS, GREETING_SHARE = 2, 0.05
START_TOKENS = 2  # so few unsupervised tokens before a tokenized row are no prompt


def prompt_hashes(record: RowRecord, media_hash: bytes, whole: bool) -> tuple[int, int]:
    """Of what a row asks, and of that up to its first answer. If `whole`, the model is given the answer too.

    They depend on no template, tokenizer, layout or white space.
    """
    if record.tokens:
        return _hashes_of_tokens(record.tokens)
    messages = record.prompt
    if whole or not (media_hash or any(message["content"].strip() for message in messages)):
        messages = [message for conversation in record.conversations for message in conversation]
    texts = list(map(_normal, messages))
    context = media_hash + json.dumps(record.tools, default=str).encode()
    prompt = hash64(context + "\0".join(texts).encode())
    first_answer = next(
        (at for at, message in enumerate(messages) if message["role"] == "assistant"), 0
    )
    if whole or not first_answer:
        return prompt, prompt
    return prompt, hash64(context + "\0".join(texts[:first_answer]).encode())


def _normal(message: Message) -> str:
    text = " ".join(unicodedata.normalize("NFC", without_places(message["content"])).split())
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return f"{message['role']} {text} {calls}"


def _hashes_of_tokens(tokens: Tokens) -> tuple[int, int]:
    ids, labels = map(np.array, tokens)
    supervised = labels != IGNORE
    starts = np.flatnonzero(supervised[1:] & ~supervised[:-1]) + 1
    ends = starts[starts > START_TOKENS].tolist() or [len(ids)]
    return hash64(ids[: ends[-1]].tobytes()), hash64(ids[: ends[0]].tobytes())


def question_keys(rows: np.ndarray) -> np.ndarray:
    """For each of a store's rows, a number that those which ask the same share.

    A chat's first answer is learnt too, so chats that open alike ask the same, unless they open with a greeting.
    """
    if _have_one_prompt(rows):
        return np.array(rows["content"])
    return np.where(_open_with_a_greeting(rows), rows["prompt"], rows["opening"])


def _have_one_prompt(rows: np.ndarray) -> bool:
    """Such as "Write a poem.", or an instruction that is all the rows have. Their answers differ."""
    return len(np.unique(rows["prompt"])) == 1


def _open_with_a_greeting(rows: np.ndarray) -> np.ndarray:
    distinct, first = np.unique(rows["prompt"], return_index=True)
    shared, counts = np.unique(rows["opening"][first], return_counts=True)
    greetings = shared[counts > max(GREETING_PROMPTS, GREETING_SHARE * len(distinct))]
    return np.isin(rows["opening"], greetings)


def trained_keys(rows: np.ndarray) -> np.ndarray:
    """All that `were_trained_on` needs to know of the training rows.

    An opening has its bits inverted, so that a row which asks only "Hi" is not taken for all chats that open so.
    """
    if _have_one_prompt(rows):
        return np.unique(rows["content"])
    openings = rows["opening"][~_open_with_a_greeting(rows)]
    return np.union1d(rows["prompt"], np.invert(openings))


def were_trained_on(rows: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """`rows` are all of a store's, since it takes them all to tell a greeting."""
    opens_alike = np.isin(np.invert(rows["opening"]), trained) & ~_open_with_a_greeting(rows)
    return opens_alike | np.isin(rows["prompt"], trained) | np.isin(rows["content"], trained)
