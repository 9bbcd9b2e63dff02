"""Hashes of the tokenizer and of the source code, for the key of the token cache."""

import ast
import hashlib
import inspect
import json
from functools import cache
from pathlib import Path

from transformers import PreTrainedTokenizerBase

DATA_PACKAGE = Path(__file__).parents[1]


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns a hash of all that decides which ids the tokenizer gives a text."""
    if tokenizer.is_fast:
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        definition |= {"truncation": None, "padding": None}  # its last call sets these
    else:
        definition = [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    parts = [
        type(tokenizer).__name__,
        definition,
        tokenizer.special_tokens_map,
        tokenizer("a")["input_ids"],
        tokenizer.split_special_tokens,
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def code_digests(encoder_class: type) -> list[str]:
    """Returns a hash of each file under `data/`, and of the encoder's file.

    Another release may read the same rows differently, so whatever decides tokens belongs there.
    """
    paths = sorted(DATA_PACKAGE.rglob("*.py"))
    paths.append(Path(inspect.getfile(encoder_class)))
    return [syntax_digest(path) for path in paths]


@cache
def syntax_digest(path: Path) -> str:
    """Returns a hash of a Python file's code, without its comments, docstrings and layout."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
