"""What draws a step's completions: the ranks themselves, or a vLLM server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from safetune.execution.batching import Batching
from safetune.generation.requests import Completion, Request, RolloutPrompt
from safetune.generation.rollouts import HELD_OUT, rollout_requests, with_seed_of_answer
from safetune.training.server_sampler import ServerSampler
from safetune.training.tuner import Tuner


class RolloutSampler(Protocol):
    """Draws groups of answers from the policy. Every rank makes the same calls with it."""

    @property
    def is_exact(self) -> bool:
        """Whether its log-probabilities are the policy's own, and so need no correction."""

    def sample(
        self,
        prompts: Sequence[RolloutPrompt],
        step: int,
        following: Sequence[RolloutPrompt] = (),
        *,
        held_out: bool = False,
        generations: int | None = None,
    ) -> list[list[Completion]]:
        """Return each prompt's answers, by default `objective.generations`, on every rank.

        `following` are the prompts of the next call, if they are known. `held_out` prompts have
        the same random numbers at every step, so that evaluations differ only by the policy.
        """

    def metrics(self) -> dict[str, float]:
        """Return what to add to the metrics of the step that was last sampled."""

    def close(self) -> None:
        """Take away what the sampler has left on a server or on disk."""


def open_sampler(tuner: Tuner) -> RolloutSampler:
    """Return the sampler that `objective.sampler` names."""
    if tuner.recipe.objective.has_server:
        return ServerSampler(tuner)
    return LocalSampler(tuner)


@dataclass
class LocalSampler:
    """Draws with the model that is trained, between its steps."""

    tuner: Tuner
    is_exact: bool = True

    def sample(
        self,
        prompts: Sequence[RolloutPrompt],
        step: int,
        following: Sequence[RolloutPrompt] = (),
        *,
        held_out: bool = False,
        generations: int | None = None,
    ) -> list[list[Completion]]:
        recipe = self.tuner.recipe
        count = generations or recipe.objective.generations
        requests: list[Request] = []
        for request in rollout_requests(recipe, prompts, HELD_OUT if held_out else step):
            requests += [with_seed_of_answer(request, number) for number in range(count)]
        batching = Batching(rows=self.tuner.execution.sampler_rows)
        completions = self.tuner.sampler.complete(requests, batching)
        return [completions[start : start + count] for start in range(0, len(completions), count)]

    def metrics(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass
