"""Answers against their references, by the libraries that papers cite and at their defaults."""

import json
import re
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

from safetune.errors import UserError, did_you_mean

TITLES = {
    "exact_match": "Exact match",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge_l": "ROUGE-L",
    "valid_json": "Valid JSON",
}
_SPELLINGS = {name.replace("_", ""): name for name in TITLES} | {"exact": "exact_match", "em": "exact_match"}
_SPELLINGS |= {"rouge": "rouge_l", "json": "valid_json", "loss": "loss"}


def metric_names(given: Sequence[str]) -> list[str]:
    """However they are spelt. The loss is always taken, so it is not among them."""
    words = [word for text in ([given] if isinstance(given, str) else given) for word in text.split(",")]
    names = {word: _SPELLINGS.get(re.sub(r"[\W_]", "", word).lower()) for word in words}
    for word in (word for word, name in names.items() if name is None):
        raise UserError(f"--metric: there is no {word}.{did_you_mean(word, TITLES)} There are: {', '.join(TITLES)}.")
    return [name for name in dict.fromkeys(names.values()) if name in TITLES]


def score(name: str, answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Each answer has one reference or several. BLEU and chrF go from 0 to 100, and the others to 1."""
    pairs = list(zip(answers, references, strict=True))
    if name == "exact_match":
        return fmean(answer.strip() in map(str.strip, own) for answer, own in pairs)
    if name == "valid_json":
        return fmean(map(_is_json, answers))
    if name == "rouge_l":
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rougeL"])
        return fmean(scorer.score_multi(own, answer)["rougeL"].fmeasure for answer, own in pairs)
    import sacrebleu

    streams = list(map(list, zip_longest(*references)))  # None where a prompt has fewer
    return (sacrebleu.BLEU() if name == "bleu" else sacrebleu.CHRF()).corpus_score(list(answers), streams).score


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is Python's, not JSON")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
