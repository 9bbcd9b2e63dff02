"""A reward model that safetune trained. It is sharded over the same ranks as the policy."""

import math

from safetune.checkpoint.saved import SavedRun
from safetune.cluster.topology import tell
from safetune.data.encode.questions import Question
from safetune.data.rows import BadRow
from safetune.data.sample import Example
from safetune.data.schemas.prompts import fill_first_slot
from safetune.data.schemas.record import RowRecord, text_message
from safetune.resolve.second_model import reward_model_recipe
from safetune.rewards.functions import Scored, failure_on
from safetune.training.rollouts import Group
from safetune.training.tuner import Tuner

NAME = "model"


class RewardModel:
    """Loads the model of `model:RUN` beside the policy. Every rank makes the same calls."""

    def __init__(self, policy: Tuner) -> None:
        job = SavedRun(reward_model_recipe(policy.recipe), None, policy.ranks).as_trained()
        with policy.meter.during("load"):
            self.tuner = Tuner(job.with_media(0), policy.ranks, policy.meter, is_second=True)
        self.has_warned = False

    def score(self, groups: list[Group]) -> list[Scored]:
        """Return each group's scores, or raise `GradingFailed`."""
        sequences = []
        for group in groups:
            sequences += [self._sequence(group, text) for text in group.texts]
        scores = iter(self.tuner.predict(sequences))
        results = []
        for group in groups:
            values = [next(scores).item() for _ in group.texts]
            if not all(map(math.isfinite, values)):
                raise failure_on(group, NAME, "its score is not finite")
            results.append(Scored(values=values, extras={}, metrics=[]))
        return results

    def close(self) -> None:
        self.tuner.close()

    def _sequence(self, group: Group, text: str) -> Example:
        """Return the prompt and a completion, laid out as the model's training rows were."""
        job = self.tuner.job
        prompt = group.row.prompt
        if isinstance(prompt, str):
            filled = fill_first_slot(job.recipe.data.prompt_template, prompt)
            prompt = [text_message("user", filled)]
        record = RowRecord(prompt, [[text_message("assistant", text)]])
        try:
            sequence = job.modality.read_question(job.encoder, Question(record))
        except BadRow as problem:
            raise failure_on(group, NAME, f"the row {problem}") from None

        limit = job.encoder.encoding.max_length
        if len(sequence.input_ids) == limit and not self.has_warned:
            self.has_warned = True
            tell(
                f"Warning: a completion of {group.prompt.origin} fills the reward model's "
                f"{limit:,} tokens. It scores nothing beyond them."
            )
        return sequence
