"""Answers against their references, by the libraries that papers cite, in any script."""

import json
import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING

import regex

from safetune.errors import UserError, counted, did_you_mean
from safetune.recipe.schema import Json

if TYPE_CHECKING:
    from safetune.data.corpus import Corpus

TITLES = {
    "exact_match": "Exact match",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge_l": "ROUGE-L",
    "valid_json": "Valid JSON",
}
_SPELLINGS = {name.replace("_", ""): name for name in TITLES} | {
    "exact": "exact_match",
    "em": "exact_match",
}
_SPELLINGS |= {"rouge": "rouge_l", "json": "valid_json", "loss": "loss"}
# Beside the figures of `eval`: what they are of.
COUNTS = (
    "rows",
    "rows_left_out",
    "left_out_because",
    "rows_trained_on",
    "tokens",
    "prompts",
    "answers_cut",
    "max_new_tokens",
)
MOST_WRONG = 10  # answers in a report
# These scripts put no spaces between words. Each character, with its marks, then counts as one.
UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
CHARACTER = rf"(?![\x00-\u036f])(?:{UNSPACED}|[\uff01-\uff0f\uff1a-\uff20])\p{{M}}*"  # full-width punctuation too
WORD = rf"(?=[\p{{L}}\p{{N}}]){CHARACTER}|(?:(?!{CHARACTER})[\p{{L}}\p{{N}}]\p{{M}}*)+|\p{{So}}"


def metric_names(given: Sequence[str]) -> list[str]:
    """However they are spelt. The loss is always taken, so it is not among them."""
    words = [
        word for text in ([given] if isinstance(given, str) else given) for word in text.split(",")
    ]
    names = {word: _SPELLINGS.get(re.sub(r"[\W_]", "", word).lower()) for word in words}
    for word in (word for word, name in names.items() if name is None):
        raise UserError(
            f"--metric: there is no {word}.{did_you_mean(word, TITLES)} There are: {', '.join(TITLES)}."
        )
    return [name for name in dict.fromkeys(names.values()) if name in TITLES]


def score(name: str, answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Each answer has one reference or several. BLEU and chrF go from 0 to 100, and the others to 1."""
    answers = list(map(_normalised, answers))
    references = [list(map(_normalised, own)) for own in references]
    if name == "exact_match":
        return fmean(map(is_exact, answers, references))
    if name == "valid_json":
        return fmean(map(_is_json, answers))
    if name == "rouge_l":
        return _rouge_l(answers, references)
    import sacrebleu

    metric: sacrebleu.BLEU | sacrebleu.CHRF
    if name == "bleu":
        answers = list(map(_spaced, answers))
        references = [list(map(_spaced, own)) for own in references]
        # Without the effective order, answers that all have under four words would score 0 however right.
        metric = sacrebleu.BLEU(effective_order=True, force=True)
    else:
        metric = sacrebleu.CHRF()
    streams = list(map(list, zip_longest(*references)))  # None where a prompt has fewer
    return min(metric.corpus_score(answers, streams).score, 100.0)


def is_exact(answer: str, references: Sequence[str]) -> bool:
    return _normalised(answer) in map(_normalised, references)


def some_wrong(records: Sequence[Json]) -> list[Json]:
    """Of the answers of `eval`, spread over the held-out rows."""
    wrong = [record for record in records if not record["exact_match"]]
    return wrong[:: max(len(wrong) // MOST_WRONG, 1)][:MOST_WRONG]


def row_counts(rows: "Corpus") -> Json:
    """What the figures of an evaluation on these rows are of."""
    counts: Json = {"rows": len(rows)}
    if rows.left_out:
        counts["rows_left_out"] = sum(rows.left_out.values())
        counts["left_out_because"] = rows.left_out
    if rows.trained_on:
        counts["rows_trained_on"] = rows.trained_on
    return counts


def rows_scored(result: Json) -> str:
    """The same in sentences, with the answers that were cut."""
    trained_on = result.get("rows_trained_on", 0)
    if not trained_on:
        text = f"On {counted(result['rows'], 'held-out row')}"
    elif trained_on == result["rows"]:
        text = f"On {counted(trained_on, 'training row')}"
    else:
        text = f"On {counted(result['rows'], 'row')} ({trained_on:,} of them trained on)"
    if "prompts" in result:
        text += f", with {counted(result['prompts'], 'prompt')}"
    text += "."
    if result.get("rows_left_out"):
        reasons = ", ".join(
            f"{count:,} {reason}" for reason, count in result.get("left_out_because", {}).items()
        )
        text += f" Left out: {counted(result['rows_left_out'], 'more row')}"
        text += f" ({reasons})." if reasons else "."
    for prefix, whose in ("", "the tuned model"), ("base_", "the base"):
        if cut := result.get(f"{prefix}answers_cut"):
            text += (
                f" Cut at {result['max_new_tokens']:,} tokens: {counted(cut, 'answer')} of {whose}."
            )
    return text


def _normalised(text: str) -> str:
    """An accent may be part of its letter or follow it, and reads the same."""
    return unicodedata.normalize("NFC", text).strip()


def _spaced(text: str) -> str:
    return regex.sub(CHARACTER, r" \g<0> ", text)


def _words(text: str) -> list[str]:
    """In ASCII these are rouge-score's own. A text with no word, such as "+", is taken by its characters."""
    return regex.findall(WORD, text.casefold()) or list(text)


def _rouge_l(answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_words))
    pairs = zip(answers, references, strict=True)
    return fmean(scorer.score_multi(own, answer)["rougeL"].fmeasure for answer, own in pairs)


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is Python's, not JSON")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
