"""The encoding in which an older stored run read a file. It was guessed, and such a run must keep its rows."""

import codecs
import re

import chardet

UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be"
CODE_PAGES = "cp1252 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp932 cp949 gb18030 big5"
ODDS = {"Windows-1252": 1.5}


def guessed_encoding(head: bytes, format_1: bool) -> str:
    candidates = f"{UNICODE} {CODE_PAGES}".split()
    guesses = chardet.detect_all(
        head, ignore_threshold=True, max_bytes=len(head) + 1, include_encodings=candidates
    )
    best = max(
        guesses, key=lambda guess: guess["confidence"] * ODDS.get(guess["encoding"] or "", 1)
    )
    name = codecs.lookup(best["encoding"] or "utf-8").name
    if name.startswith("utf"):
        return name
    accents = re.sub(r"[\x00-\x7f]", "", head.decode(errors="replace"))
    if 2 * accents.count("\ufffd") <= len(accents):  # UTF-8 with some damage
        return "utf-8"
    if format_1:
        return "cp1252"
    return name
