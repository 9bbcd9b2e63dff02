"""Loads the tokenizer, and finds its start tokens and special tokens."""

import copy
import json
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers
from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from safetune.errors import UserError
from safetune.recipe.schema import Recipe

# A Unicode noncharacter. It is put inside a special token that a user typed, so that it stays text.
BREAK = "\ufdd3"
# From a config.json alone, transformers builds a tokenizer with no more ordinary tokens than this.
STUB_VOCABULARY = 2


def load_tokenizer(recipe: Recipe, folder: str) -> PreTrainedTokenizerBase:
    """Return the tokenizer in a local folder, with `model.new_tokens` added."""
    new_tokens = recipe.model.new_tokens
    for token in new_tokens:
        if not token.strip(" "):
            raise UserError(f"model.new_tokens: {token!r} is empty. Remove it.")
        if new_tokens.count(token) > 1:
            raise UserError(f"model.new_tokens: {token} is listed twice. Keep one.")
    tokenizer = open_tokenizer(folder, recipe.model.trust_remote_code, key="model.path: ")
    if recipe.objective.has_head and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # transformers needs one to score a batch.
    if new_tokens:
        known = tokenizer.get_vocab()
        tokenizer.add_tokens(
            [AddedToken(token, normalized=False) for token in new_tokens if token not in known]
        )
    return tokenizer


def has_tokenizer(folder: str | Path) -> bool:
    """Return whether a folder has a tokenizer's files."""
    return any(Path(folder).glob("tokenizer*"))


def open_tokenizer(folder: str, trust: bool, key: str = "") -> PreTrainedTokenizerBase:
    """Return the tokenizer in a local folder as it is.

    `trust` lets it run its own code. `key` begins each error.
    """
    missing = f"{key}{folder} has no tokenizer. Copy the model's tokenizer files there."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust, local_files_only=True
        )
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{key}the tokenizer in {folder} runs its own code. "
                "Read it, then set model.trust_remote_code: true."
            ) from None
        if not has_tokenizer(folder):
            raise UserError(missing) from None
        cause = " ".join(str(error).split())
        raise UserError(
            f"{key}the tokenizer in {folder} does not load ({cause}). Copy it again."
        ) from None
    vocabulary_files = ["tokenizer.json", *tokenizer.vocab_files_names.values()]
    has_vocabulary_file = any(Path(folder, name).is_file() for name in vocabulary_files)
    ordinary_tokens = len(tokenizer) - len(tokenizer.added_tokens_decoder)
    if ordinary_tokens <= STUB_VOCABULARY and not has_vocabulary_file:
        raise UserError(missing)
    return tokenizer


def plain_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Return the ids of each text, with no start or end token added."""
    if not texts:
        return []
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return encoded["input_ids"]


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids that the tokenizer puts before a text. It need not add its `bos_token`."""
    [bare] = plain_ids(tokenizer, ["a"])
    whole = tokenizer("a")["input_ids"]
    for start in range(len(whole)):
        if whole[start : start + len(bare)] == bare:
            return whole[:start]
    return []


def with_start(ids: list[int], start: list[int]) -> list[int]:
    """Return `ids` with `start` before them, unless they begin with it already."""
    if ids[: len(start)] == start:
        return ids
    return start + ids


def special_tokens_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """Return the id of each special token, by its text."""
    return {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special
    }


def reading_broken_tokens(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a copy that reads a special token with `BREAK` inside it as ordinary text.

    The copy looks for special tokens first, and only then drops `BREAK`, in its normalizer.
    """
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    # A `normalized` token is looked for after the normalizer, which would have mended it.
    unnormalized = [
        AddedToken(**token.__getstate__() | {"normalized": False})
        for token in tokenizer.added_tokens_decoder.values()
        if token.special and token.normalized
    ]
    backend.add_special_tokens(unnormalized)
    steps = [normalizers.Replace(BREAK, "")]
    if backend.normalizer:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    if isinstance(backend.model, models.Unigram):
        backend.model = _without_special_pieces(backend, special_tokens_of(tokenizer))
    return tokenizer


def _without_special_pieces(backend: Tokenizer, special: dict[str, int]) -> models.Unigram:
    """A Unigram model has the special tokens among its likeliest pieces too, so rename those."""
    model = json.loads(backend.to_str())["model"]
    pieces = []
    for piece, score in model["vocab"]:
        if piece in special:
            piece = BREAK + piece
        pieces.append((piece, score))
    return models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
