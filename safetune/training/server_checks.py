"""Checks that a server's answers are draws from our policy, by scoring them with it.

A server on another base gives its tokens other log-probabilities than we do. One that ignores the
adapter does not, as long as the adapter is new and changes nothing. So it is also tried with an
adapter that has random values, whose effect it must share.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError
from safetune.export.vllm_command import how_to_start_sampler
from safetune.generation.requests import Completion, Request
from safetune.training.tuner import Tuner

TOKENS_OF_A_GLANCE = 256  # of an answer, in the check of every step
# The random adapter. An effect is the root mean square of its change to log-probabilities.
FIRST_DEVIATION = 0.002  # of the values that are added to each B matrix
WANTED_EFFECT = 0.5  # far above rounding, and far below chaos
MOST_GROWTH = 8  # of the deviation, from one try to the next
MOST_TRIES = 5
# With it, the server may differ from us by this many times what it does without, and by this share
# of the effect.
TIMES_THE_ROUNDING = 3
SHARE_OF_THE_EFFECT = 0.1
MOST_SHARE_OF_THE_EFFECT = 0.7  # however coarse the rounding


@dataclass(frozen=True)
class Answer:
    """A prompt with one of the server's completions."""

    prompt: np.ndarray
    completion: Completion


def as_answers(requests: Sequence[Request], groups: list[list[Completion]]) -> list[Answer]:
    """Return the first answer of each group, then the second of each, and so on."""
    answers = []
    for completions in zip(*groups, strict=True):
        for request, completion in zip(requests, completions, strict=True):
            answers.append(Answer(request.prompt.input_ids, completion))
    return answers


def check_answers(tuner: Tuner, answers: Sequence[Answer]) -> float:
    """Return the KL between the server and the policy for a token, or raise if it is too high.

    The start of one answer for each rank is enough to pass. A refusal rests on all of them.
    """
    limit = tuner.recipe.objective.sampler_max_kl
    kl = _kl(_differences(tuner, answers[: tuner.ranks.size], TOKENS_OF_A_GLANCE))
    if kl <= limit:
        return kl
    differences = _differences(tuner, answers)
    _refuse_high_kl(tuner, differences)
    return _kl(differences)


def prove_server(tuner: Tuner, draw: Callable[[], list[Answer]]) -> float:
    """Raise `UserError` unless the server has our base and applies our adapters. Returns its KL.

    `draw` sends the adapter as it is at that moment, and returns some answers of the server.
    """
    answers = draw()
    unchanged = _our_log_probs(tuner, answers)
    rounding = unchanged - _their_log_probs(answers)
    _refuse_high_kl(tuner, rounding)

    with _adapter_to_disturb(tuner) as disturb:
        deviation = FIRST_DEVIATION
        for _ in range(MOST_TRIES):
            disturb(deviation)
            effect = _size(_our_log_probs(tuner, answers) - unchanged)
            if WANTED_EFFECT / 2 <= effect <= WANTED_EFFECT * 2:
                break
            deviation *= WANTED_EFFECT / max(effect, WANTED_EFFECT / MOST_GROWTH)
        answers = draw()
        disturbed = _our_log_probs(tuner, answers)

    effect = _size(disturbed - _our_log_probs(tuner, answers))
    error = _size(disturbed - _their_log_probs(answers))
    allowed = TIMES_THE_ROUNDING * _size(rounding) + SHARE_OF_THE_EFFECT * effect
    if not error <= min(allowed, MOST_SHARE_OF_THE_EFFECT * effect):
        raise UserError(
            f"The server at {tuner.recipe.objective.sampler} ignores the adapter, or some of its "
            f"layers. A trial adapter moves our log-probabilities by {effect:.3f}, and the "
            f"server's then differ from ours by {error:.3f}. vLLM skips layers that it knows by "
            "other names, or cannot adapt. Leave those out of adapter.targets, or set "
            "objective.sampler=local."
        )
    return _kl(rounding)


def _refuse_high_kl(tuner: Tuner, differences: np.ndarray) -> None:
    objective = tuner.recipe.objective
    kl = _kl(differences)
    if not kl <= objective.sampler_max_kl:  # NaN is refused too
        raise UserError(
            f"The server at {objective.sampler} does not draw from this policy: their KL "
            f"divergence is {kl:.3f} a token, and objective.sampler_max_kl is "
            f"{objective.sampler_max_kl:g}. It has another base model or quantization, ignores "
            f"the adapter, or lacks an option. {how_to_start_sampler(tuner.recipe)}"
        )


@contextmanager
def _adapter_to_disturb(tuner: Tuner) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds noise of some deviation to each B. All is undone afterwards."""
    state = tuner.sharded.state
    names = [name for name in state.shapes if "lora_B" in name or "lora_embedding_B" in name]
    originals = {name: state.read(name).cpu() for name in names}

    def disturb(deviation: float) -> None:
        generator = torch.Generator().manual_seed(0)  # the same on every rank
        for name, original in originals.items():
            noise = torch.randn(original.shape, generator=generator)
            state.write(name, original + deviation * noise)
        state.finish_writes()

    try:
        yield disturb
    finally:
        for name, original in originals.items():
            state.write(name, original)
        state.finish_writes()


def _differences(tuner: Tuner, answers: Sequence[Answer], tokens: int | None = None) -> np.ndarray:
    return _our_log_probs(tuner, answers, tokens) - _their_log_probs(answers, tokens)


def _our_log_probs(
    tuner: Tuner, answers: Sequence[Answer], tokens: int | None = None
) -> np.ndarray:
    """Return those of each answer's first `tokens`, or of all its tokens, end to end."""
    examples = []
    for answer in answers:
        ids = answer.completion.ids[:tokens]
        if max(ids) >= tuner.job.base.text_config.vocab_size:
            raise UserError(
                f"The server at {tuner.recipe.objective.sampler} has another base model: it drew "
                f"token {max(ids)}, which ours lacks. {how_to_start_sampler(tuner.recipe)}"
            )
        labels = np.append(np.full(len(answer.prompt), IGNORE), ids)
        examples.append(Example(np.append(answer.prompt, ids), labels))
    return np.concatenate(tuner.token_log_probs(examples, tuner.recipe.objective.temperature))


def _their_log_probs(answers: Sequence[Answer], tokens: int | None = None) -> np.ndarray:
    return np.concatenate([answer.completion.log_probs[:tokens] for answer in answers])


def _kl(differences: np.ndarray) -> float:
    """Estimate the KL as half the mean square, which one stray token sways less than others."""
    return _size(differences) ** 2 / 2


def _size(differences: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(differences))))
