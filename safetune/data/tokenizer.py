"""Loading the tokenizer, and the ids that a prompt begins with."""

import copy
import json
from pathlib import Path

from tokenizers import models, normalizers
from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from safetune.errors import UserError
from safetune.recipe.schema import Recipe

BREAK = "\ufdd3"  # a Unicode noncharacter, which stands inside a special token that is only text


def load_tokenizer(recipe: Recipe, folder: str) -> PreTrainedTokenizerBase:
    """The tokenizer in a local folder, with `model.new_tokens` added."""
    new_tokens = recipe.model.new_tokens
    for token in new_tokens:
        if not token.strip(" "):
            raise UserError(f"model.new_tokens: {token!r} is empty. Remove it.")
        if new_tokens.count(token) > 1:
            raise UserError(f"model.new_tokens: {token} is listed twice. Keep one.")
    tokenizer = open_tokenizer(folder, recipe.model.trust_remote_code, "model.path: ")
    if (
        recipe.objective.has_head and tokenizer.pad_token is None
    ):  # transformers needs one to score a batch
        tokenizer.pad_token = tokenizer.eos_token
    known = tokenizer.get_vocab() if new_tokens else {}
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in new_tokens if token not in known]
    )
    return tokenizer


def has_tokenizer(folder: str | Path) -> bool:
    return any(Path(folder).glob("tokenizer*"))


def open_tokenizer(folder: str, trust: bool, key: str = "") -> PreTrainedTokenizerBase:
    """`key` begins each error."""
    missing = f"{key}{folder} has no tokenizer. Copy the model's tokenizer files there."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust, local_files_only=True
        )
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        if "trust_remote_code" in str(error):
            cure = "Read it, then set model.trust_remote_code: true."
            raise UserError(f"{key}the tokenizer in {folder} runs its own code. {cure}") from None
        if not has_tokenizer(folder):
            raise UserError(missing) from None
        cause = " ".join(str(error).split())
        raise UserError(
            f"{key}the tokenizer in {folder} does not load ({cause}). Copy it again."
        ) from None
    # From a config.json alone, transformers builds a tokenizer that has next to no vocabulary.
    has_files = any(
        Path(folder, name).is_file()
        for name in ["tokenizer.json", *tokenizer.vocab_files_names.values()]
    )
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 2 and not has_files:
        raise UserError(missing)
    return tokenizer


def plain_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)[
        "input_ids"
    ]


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text. Having a `bos_token` does not mean that it adds one."""
    [bare], whole = plain_ids(tokenizer, ["a"]), tokenizer("a")["input_ids"]
    return next((whole[:at] for at in range(len(whole)) if whole[at : at + len(bare)] == bare), [])


def with_start(ids: list[int], start: list[int]) -> list[int]:
    return ids if ids[: len(start)] == start else start + ids


def special_tokens_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special
    }


def reading_broken_tokens(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy that drops `BREAK` only after it has looked for special tokens, so that a broken one is plain text."""
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    late = [
        token
        for token in tokenizer.added_tokens_decoder.values()
        if token.special and token.normalized
    ]
    backend.add_special_tokens(
        [AddedToken(**token.__getstate__() | {"normalized": False}) for token in late]
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(BREAK, ""), *filter(None, [backend.normalizer])]
    )
    if isinstance(
        backend.model, models.Unigram
    ):  # which has the special tokens among its likeliest pieces too
        model, special = json.loads(backend.to_str())["model"], special_tokens_of(tokenizer)
        pieces = [
            (BREAK + piece if piece in special else piece, score) for piece, score in model["vocab"]
        ]
        backend.model = models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
    return tokenizer
