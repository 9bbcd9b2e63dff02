"""Tells which rows ask the same, so that no held-out prompt is trained on.

Each row has two hashes. `prompt` covers all that it asks, and `opening` covers what comes before a
chat's first answer. The arrays of `rows` below are records of a store, which holds both.
"""

import json
import unicodedata
from typing import NamedTuple

import numpy as np

from safetune.data.images.rows import without_places
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import Message
from safetune.data.schemas.record import RowRecord
from safetune.data.store import hash64

# An opening is a greeting, not a question, if more prompts than both of these follow it.
GREETING_PROMPTS = 2
GREETING_SHARE = 0.05
# So few unsupervised tokens at the start of a tokenized row are start tokens, not a prompt.
START_TOKENS = 2


class PromptHashes(NamedTuple):
    """The hashes by which two rows are known to ask the same. See `prompt_hashes`."""

    prompt: int
    opening: int


def prompt_hashes(record: RowRecord, media_hash: bytes, whole: bool) -> PromptHashes:
    """Return a row's hashes, which depend on no template, tokenizer, layout or white space.

    With `whole`, the answer counts as part of the prompt, because a classifier is given it too.
    """
    if record.tokens:
        return _hashes_of_tokens(record.tokens)
    messages = record.prompt
    has_a_prompt = bool(media_hash) or any(message["content"].strip() for message in messages)
    if whole or not has_a_prompt:
        messages = []
        for conversation in record.conversations:
            messages += conversation
    context = media_hash + json.dumps(record.tools, default=str).encode()
    texts = [_normalized(message) for message in messages]
    prompt = hash64(context + "\0".join(texts).encode())

    roles = [message["role"] for message in messages]
    if whole or "assistant" not in roles or roles[0] == "assistant":
        return PromptHashes(prompt, opening=prompt)
    opening_texts = texts[: roles.index("assistant")]
    return PromptHashes(prompt, opening=hash64(context + "\0".join(opening_texts).encode()))


def _normalized(message: Message) -> str:
    words = unicodedata.normalize("NFC", without_places(message["content"])).split()
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return f"{message['role']} {' '.join(words)} {calls}"


def _hashes_of_tokens(tokens: Tokens) -> PromptHashes:
    ids, labels = map(np.array, tokens)
    supervised = labels != IGNORE
    answer_starts = np.flatnonzero(supervised[1:] & ~supervised[:-1]) + 1
    prompt_ends = answer_starts[answer_starts > START_TOKENS].tolist() or [len(ids)]
    return PromptHashes(
        prompt=hash64(ids[: prompt_ends[-1]].tobytes()),
        opening=hash64(ids[: prompt_ends[0]].tobytes()),
    )


def question_keys(rows: np.ndarray) -> np.ndarray:
    """Return a number for each row, which the rows that ask the same share.

    A chat's first answer is learnt too, so chats that open alike ask the same, unless they open
    with a greeting.
    """
    if _have_one_prompt(rows):
        return np.array(rows["content"])
    return np.where(_open_with_a_greeting(rows), rows["prompt"], rows["opening"])


def trained_keys(rows: np.ndarray) -> np.ndarray:
    """Return the hashes of the training rows that `were_trained_on` compares with.

    An opening has its bits inverted, so that a row which asks only "Hi" is not taken for all the
    chats that open so.
    """
    if _have_one_prompt(rows):
        return np.unique(rows["content"])
    openings = rows["opening"][~_open_with_a_greeting(rows)]
    return np.union1d(rows["prompt"], np.invert(openings))


def were_trained_on(rows: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return whether each row asks what a training row does. `trained` is from `trained_keys`.

    `rows` must be all of a store's, since it takes them all to tell a greeting.
    """
    same_opening = np.isin(np.invert(rows["opening"]), trained) & ~_open_with_a_greeting(rows)
    same_prompt = np.isin(rows["prompt"], trained)
    same_content = np.isin(rows["content"], trained)
    return same_opening | same_prompt | same_content


class Withheld:
    """Tells which rows of a stream ask what a held-out row does, and so are not trained on."""

    def __init__(self, held_out: list[np.ndarray], trained: np.ndarray, by_group: bool) -> None:
        """Both are records. With `by_group`, the `held_out` rows' whole groups are withheld."""
        columns = ["content", "prompt", "opening"]
        if by_group:
            columns.append("group")
        rows = np.concatenate([trained[:0], *held_out])
        # What the stream's first training rows have too is a greeting, or the prompt of all rows.
        self._hashes = {name: np.setdiff1d(rows[name], trained[name]) for name in columns}

    def covers(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of these records is withheld."""
        matches = [np.isin(rows[name], hashes) for name, hashes in self._hashes.items()]
        return np.any(matches, axis=0)


def _have_one_prompt(rows: np.ndarray) -> bool:
    """Rows that all ask "Write a poem." can only be told apart by their answers."""
    return len(np.unique(rows["prompt"])) == 1


def _open_with_a_greeting(rows: np.ndarray) -> np.ndarray:
    prompts, first_rows = np.unique(rows["prompt"], return_index=True)
    openings, prompt_counts = np.unique(rows["opening"][first_rows], return_counts=True)
    threshold = max(GREETING_PROMPTS, GREETING_SHARE * len(prompts))
    greetings = openings[prompt_counts > threshold]
    return np.isin(rows["opening"], greetings)
