"""Answers against their references, by the libraries that papers cite, in any script."""

import json
import math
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
# What users may type, in lower case and without punctuation.
SPELLINGS = {
    **{name.replace("_", ""): name for name in TITLES},
    "exact": "exact_match",
    "em": "exact_match",
    "rouge": "rouge_l",
    "json": "valid_json",
    "loss": "loss",
}
# The keys of an `eval` result that say what its figures are of.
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
MAX_WRONG = 10  # answers in a report
MAX_EXPONENT = 700  # beyond it, exp overflows
# These scripts put no spaces between words. Each character, with its marks, then counts as one.
UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
FULL_WIDTH_PUNCTUATION = r"[\uff01-\uff0f\uff1a-\uff20]"
CHARACTER = rf"(?![\x00-\u036f])(?:{UNSPACED}|{FULL_WIDTH_PUNCTUATION})\p{{M}}*"
LETTER = r"[\p{L}\p{N}]"
# One letter of an unspaced script, a run of other letters, or a symbol such as an emoji.
WORD = rf"(?={LETTER}){CHARACTER}|(?:(?!{CHARACTER}){LETTER}\p{{M}}*)+|\p{{So}}"


def metric_names(given: Sequence[str]) -> list[str]:
    """Return the metrics that a user named, in any spelling. The loss is always taken anyway."""
    if isinstance(given, str):
        given = [given]
    names = []
    for text in given:
        for word in text.split(","):
            name = SPELLINGS.get(re.sub(r"[\W_]", "", word).lower())
            if name is None:
                raise UserError(
                    f"--metric: there is no {word}.{did_you_mean(word, TITLES)} "
                    f"There are: {', '.join(TITLES)}."
                )
            if name in TITLES and name not in names:
                names.append(name)
    return names


def perplexity(loss: float) -> float:
    """Return the perplexity for a mean token loss."""
    return math.exp(min(loss, MAX_EXPONENT))


def score(name: str, answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Score the answers, each against its one or more references.

    BLEU and chrF go from 0 to 100, and the other metrics from 0 to 1.
    """
    answers = list(map(_normalised, answers))
    references = [list(map(_normalised, right)) for right in references]
    if name == "exact_match":
        return fmean(map(is_exact, answers, references))
    if name == "valid_json":
        return fmean(map(is_json, answers))
    if name == "rouge_l":
        return _rouge_l(answers, references)
    import sacrebleu

    metric: sacrebleu.BLEU | sacrebleu.CHRF
    if name == "bleu":
        answers = list(map(_with_spaces_between_characters, answers))
        references = [list(map(_with_spaces_between_characters, right)) for right in references]
        # Without the effective order, right answers of under four words would score 0.
        metric = sacrebleu.BLEU(effective_order=True, force=True)
    else:
        metric = sacrebleu.CHRF()
    streams = list(map(list, zip_longest(*references)))  # None where a prompt has fewer
    return min(metric.corpus_score(answers, streams).score, 100.0)


def is_exact(answer: str, references: Sequence[str]) -> bool:
    """Return whether the answer equals a reference, once both are stripped and normalised."""
    return _normalised(answer) in map(_normalised, references)


def some_wrong(records: Sequence[Json]) -> list[Json]:
    """Return a few of the wrong answers of `eval`, spread over the held-out rows."""
    wrong = [record for record in records if not record["exact_match"]]
    stride = max(len(wrong) // MAX_WRONG, 1)
    return wrong[::stride][:MAX_WRONG]


def row_counts(rows: "Corpus") -> Json:
    """Return how many rows an evaluation scores, leaves out, and has seen in training."""
    counts: Json = {"rows": len(rows)}
    if rows.left_out:
        counts["rows_left_out"] = sum(rows.left_out.values())
        counts["left_out_because"] = rows.left_out
    if rows.trained_on:
        counts["rows_trained_on"] = rows.trained_on
    return counts


def rows_scored(result: Json) -> str:
    """Return an evaluation's `row_counts` as sentences, with the answers that were cut."""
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
        text += f" Left out: {counted(result['rows_left_out'], 'more row')}"
        reasons = result.get("left_out_because")
        if reasons:
            listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
            text += f" ({listed})"
        text += "."
    for key, whose in {"answers_cut": "the tuned model", "base_answers_cut": "the base"}.items():
        if result.get(key):
            answers = counted(result[key], "answer")
            text += f" Cut at {result['max_new_tokens']:,} tokens: {answers} of {whose}."
    return text


def _normalised(text: str) -> str:
    """An accent may be part of its letter or follow it, and reads the same."""
    return unicodedata.normalize("NFC", text).strip()


def _with_spaces_between_characters(text: str) -> str:
    return regex.sub(CHARACTER, r" \g<0> ", text)


def _words(text: str) -> list[str]:
    """Split as rouge-score does in ASCII. A text with no word, such as "+", goes by characters."""
    return regex.findall(WORD, text.casefold()) or list(text)


def _rouge_l(answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_words))
    pairs = zip(answers, references, strict=True)
    return fmean(scorer.score_multi(right, answer)["rougeL"].fmeasure for answer, right in pairs)


def is_json(text: str) -> bool:
    """Return whether the text is one JSON value."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is Python's, not JSON")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
