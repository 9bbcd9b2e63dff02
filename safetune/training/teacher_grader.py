"""Has a teacher score the student's answers: a model that is loaded beside it, or a vLLM server."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from safetune.cluster.ranks import Ranks
from safetune.data.sample import IGNORE, Example, Sample
from safetune.data.tokenizer import plain_ids
from safetune.errors import UserError
from safetune.generation.vllm import VllmClient
from safetune.objectives.grpo import SAMPLER
from safetune.objectives.objective import add_extras
from safetune.objectives.on_policy_distill import TEACHER
from safetune.resolve.job import Job
from safetune.resolve.teacher import PROBE_TEXT, check_same_ids, teacher_to_run
from safetune.training.rollouts import Graded, GradingFailed, Group
from safetune.training.tuner import Tuner


class TeacherGrader:
    """A `Grader` that gives each completion token the teacher's log-probability."""

    def __init__(self, student: Tuner) -> None:
        self.student = student
        self.settings = student.recipe.objective
        self.teacher: Tuner | None = None
        self.server: VllmClient | None = None
        if not self.settings.loads_teacher:
            self.server = VllmClient(str(self.settings.teacher))
            return
        job = teacher_to_run(student.job, student.ranks)
        with student.meter.during("load"):
            self.teacher = Tuner(job, student.ranks, student.meter, is_second=True)

    def grade(self, groups: list[Group], step: int) -> Graded:
        sequences = self._sequences(groups)
        log_probs = self._teacher_log_probs(sequences)
        samples = [
            add_extras(Sample([sequence]), TEACHER, values)
            for sequence, values in zip(sequences, log_probs, strict=True)
        ]
        records = [{"teacher_log_probs": values.tolist()} for values in log_probs]
        return Graded(samples, {}, records)

    def evaluate(self, groups: list[Group], step: int) -> dict[str, list[float]]:
        """The loss is the reverse KL, by the log-probabilities with which the tokens were drawn."""
        sequences = self._sequences(groups)
        differences = []
        for sequence, values in zip(sequences, self._teacher_log_probs(sequences), strict=True):
            differences += (sequence.extras[SAMPLER][sequence.labels != IGNORE] - values).tolist()
        return {"loss": differences, "kl": list(differences)}

    def close(self) -> None:
        if self.teacher:
            self.teacher.close()
        self.teacher = None

    def _sequences(self, groups: list[Group]) -> list[Example]:
        """Return each prompt with each completion, up to any token that the teacher may lack.

        Such a token is a padding row of the student's head, which a trained model hardly draws.
        """
        known_tokens = len(self.student.tokenizer)
        if self.teacher:
            known_tokens = self.teacher.job.base.text_config.vocab_size
        sequences: list[Example] = []
        for group in groups:
            sequences += [_before_unknown(each, known_tokens) for each in group.sequences()]
        return sequences

    def _teacher_log_probs(self, sequences: list[Example]) -> list[np.ndarray]:
        """Return [supervised tokens] for each sequence, on every rank."""
        if self.teacher:
            return self.teacher.token_log_probs(sequences, self.settings.temperature)
        try:
            values = self.student.ranks.first_only(lambda: self._ask_server(sequences))
        except UserError as error:
            raise GradingFailed(f"objective.teacher: {error}") from None
        return [np.array(each, np.float32) for each in values]

    def _ask_server(self, sequences: Sequence[Example]) -> list[list[float]]:
        assert self.server
        all_ids = [sequence.input_ids.tolist() for sequence in sequences]
        answers = self.server.token_log_probs(self.server.base_model().name, all_ids)
        values = []
        for sequence, answer in zip(sequences, answers, strict=True):
            supervised = np.array(answer, float)[sequence.labels[1:] != IGNORE]
            if not np.isfinite(supervised).all():
                raise UserError(f"its log-probabilities for {sequence.origin} are not finite.")
            values.append(supervised.tolist())
        return values


def check_teacher_of_answers(job: Job, longest: int, ranks: Ranks) -> None:
    """Refuse a teacher that cannot score prompts with answers of `longest` tokens together."""
    settings = job.recipe.objective
    if not (settings.teacher and settings.samples_answers):
        return
    positions: int | None
    if job.teacher:
        positions = job.teacher.positions
    else:
        positions = ranks.first_only(lambda: _check_server(job, VllmClient(str(settings.teacher))))
    if positions is not None and longest > positions:
        raise UserError(
            f"A prompt with its answer may have {longest:,} tokens, and objective.teacher takes "
            f"only {positions:,}. Lower objective.max_new_tokens or data.max_length."
        )


def _check_server(job: Job, server: VllmClient) -> int | None:
    """Refuse a server with another tokenizer. Returns the most tokens that it can score."""
    model = server.base_model()
    tokenizer = job.tokenizer
    added = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content != tokenizer.pad_token
    ]
    # A server does not list its vocabulary, so a text is made of tokens from all over it.
    spread = tokenizer.decode(list(range(0, len(tokenizer), max(len(tokenizer) // 200, 1))))
    for text in (PROBE_TEXT, spread, *added[:: max(len(added) // 32, 1)]):
        [ours] = plain_ids(tokenizer, [text])
        check_same_ids(tokenizer, ours, server.tokenize(model.name, text))
    if model.max_length is None:
        return None
    return model.max_length - 1  # it draws one more token


def _before_unknown(sequence: Example, known_tokens: int) -> Example:
    is_unknown = sequence.input_ids >= known_tokens
    if not is_unknown.any():
        return sequence
    kept = slice(int(is_unknown.argmax()))
    extras = {name: values[kept] for name, values in sequence.extras.items()}
    return replace(
        sequence, input_ids=sequence.input_ids[kept], labels=sequence.labels[kept], extras=extras
    )
