"""The encoding in which a run of version 0 or 1 read a file.

Those versions guessed it. Such a run must keep its rows, so it goes on guessing in the same way.
"""

import codecs
import re

import chardet

from safetune.recipe.versions import Rules

UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be"
CODE_PAGES = "cp1252 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp932 cp949 gb18030 big5"
PRIOR_ODDS = {"Windows-1252": 1.5}


def guessed_encoding(head: bytes, rules: Rules) -> str:
    """Return the encoding that a run with these `rules` chose for a file beginning with `head`."""
    guesses = chardet.detect_all(
        head,
        ignore_threshold=True,
        max_bytes=len(head) + 1,
        include_encodings=UNICODE.split() + CODE_PAGES.split(),
    )
    best = max(
        guesses, key=lambda guess: guess["confidence"] * PRIOR_ODDS.get(guess["encoding"] or "", 1)
    )
    name = codecs.lookup(best["encoding"] or "utf-8").name
    if name.startswith("utf"):
        return name
    if _is_damaged_utf8(head):
        return "utf-8"
    if rules is Rules.FORMAT_1:
        return "cp1252"
    return name


def _is_damaged_utf8(head: bytes) -> bool:
    """Return whether at least half of the characters beyond ASCII are valid UTF-8."""
    non_ascii = re.sub(r"[\x00-\x7f]", "", head.decode(errors="replace"))
    return 2 * non_ascii.count("\ufffd") <= len(non_ascii)
