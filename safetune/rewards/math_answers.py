"""Whether two mathematical answers are equal, by the library math-verify.

The library runs in a process of its own, which is this file. An answer such as 9^{9^{9^9}} keeps
sympy busy where no signal reaches it, and must cost a few seconds and not the run.
"""

import faulthandler
import json
import re
import subprocess
import sys
from dataclasses import dataclass

from safetune.errors import UserError

SECONDS_PER_ANSWER = 10.0
READY = "ready\n"
NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?")
# Without any of these marks, the library would not look for LaTeX in a right answer.
LATEX_MARKS = ("$", "\\boxed", "\\[", "\\(")


@dataclass
class MathChecker:
    """Starts the process when it is first needed, and again whenever an answer has ended it."""

    seconds: float = SECONDS_PER_ANSWER
    process: subprocess.Popen | None = None

    def is_right(self, answer: str, right_answers: list[str]) -> bool | None:
        """Return whether the answer equals a right one, or None if none of those can be read."""
        if self.process is None:
            self.process = self._start()
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps([answer, right_answers]), file=self.process.stdin, flush=True)
            verdict = self.process.stdout.readline()
        except BaseException:  # or else this verdict would be taken for the next answer's
            self.close()
            raise
        if not verdict:  # it ran out of time
            self.close()
            return False
        return json.loads(verdict)

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.process = None

    def _start(self) -> subprocess.Popen:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self.seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # so that Ctrl-C does not turn answers into wrong ones
        )
        assert process.stdout
        if process.stdout.readline() != READY:
            raise UserError("math-verify cannot be imported. Install it again")
        return process


def _values_in(text: str) -> list:
    """Return the text's final answer: that of its LaTeX, or else its last number.

    The library's parser of plain expressions is left out, since it passes text to Python's `eval`.
    """
    from math_verify import LatexExtractionConfig, parse

    only_latex = [LatexExtractionConfig(boxed_match_priority=0)]
    values = parse(text, only_latex, fallback_mode="no_fallback", parsing_timeout=None)
    numbers = NUMBER.findall(text)
    if values or not numbers:
        return values
    return parse(f"${numbers[-1].replace(',', '')}$", only_latex, parsing_timeout=None)


def _right_values_in(text: str) -> list:
    """A right answer may be a bare formula, or a worked solution that ends as GSM8K's do."""
    text = text.rpartition("####")[2].strip()
    has_words = re.search(r"(?<![\\\w])[A-Za-z]{3,}", text)
    if not (has_words or NUMBER.fullmatch(text) or any(mark in text for mark in LATEX_MARKS)):
        text = f"${text}$"
    return _values_in(text)


def _compare(answer: str, right_answers: list[str]) -> bool | None:
    from math_verify import verify

    right_values = []
    for text in right_answers:
        right_values += _right_values_in(text)
    if not right_values:
        return None
    return verify(right_values, _values_in(answer), timeout_seconds=None)


def _serve(seconds: float) -> None:
    """Answer each line of the standard input, until that is closed."""
    verdicts = sys.stdout
    sys.stdout = sys.stderr  # for whatever the libraries print
    _compare("1", ["1"])  # the first call imports them
    print(READY, end="", file=verdicts, flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs no interpreter
        verdict = _compare(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
