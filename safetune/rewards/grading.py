"""GRPO's `Grader`: it has the rewards score the completions, and makes the step's samples."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from transformers import TrainerState

from safetune.cluster.topology import tell
from safetune.data.corpus import Corpus
from safetune.data.in_memory import as_json
from safetune.data.sample import IGNORE, Example, Sample
from safetune.objectives.grpo import OLD, REFERENCE, SAMPLER, Grpo
from safetune.objectives.objective import add_extras
from safetune.recipe.rewards import MODEL, PATTERN, reward_names
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.user_code import is_reference, load_user_object
from safetune.resolve.second_model import reward_model_recipe
from safetune.rewards.advantages import advantages_of, spread, total_rewards
from safetune.rewards.built_in import built_in_reward
from safetune.rewards.functions import FunctionReward, Scored
from safetune.rewards.model import RewardModel
from safetune.training.rollouts import Graded, GradingFailed, Group, mean_of
from safetune.training.tuner import Tuner


def check_rewards(recipe: Recipe, splits: Iterable[Corpus]) -> None:
    """Refuse a reward that cannot be loaded, or that needs a column which these rows lack."""
    if recipe.objective.reward_model:
        reward_model_recipe(recipe)
    functions = _load_functions(recipe).values()
    for rows in splits:
        for function in functions:
            first_row = rows[0]
            assert isinstance(first_row, Example)
            function.check_columns(first_row)


def _load_functions(recipe: Recipe) -> dict[str, FunctionReward]:
    entries = recipe.objective.rewards
    functions = {}
    for name, entry in zip(reward_names(entries), entries, strict=True):
        if entry.startswith(MODEL):
            continue
        if is_reference(entry) and not entry.startswith(PATTERN):
            functions[name] = FunctionReward(name, load_user_object(entry, "objective.rewards"))
        else:
            functions[name] = FunctionReward(name, built_in_reward(entry))
    return functions


@dataclass(frozen=True)
class _Scores:
    """All that the rewards have said of some groups."""

    values: np.ndarray  # [groups, generations, rewards]
    extras: list[Json]  # what they logged of each completion
    logged: dict[str, list[float]]  # what they logged as metrics


class RewardGrader:
    """Scores completions by the recipe's rewards. `total` is the number of steps in the run."""

    def __init__(self, tuner: Tuner, total: int) -> None:
        self.tuner = tuner
        self.settings = tuner.recipe.objective
        self.names = reward_names(self.settings.rewards)
        self.functions = _load_functions(tuner.recipe)
        self.model = RewardModel(tuner) if self.settings.reward_model else None
        self.total = total
        self.has_warned = False

    def grade(self, groups: list[Group], step: int) -> Graded:
        scores = self._score(groups, step)
        totals = total_rewards(scores.values, self.settings)
        advantages = advantages_of(scores.values, self.settings)
        self._warn_of_unscored(groups, totals)

        metrics = {name: mean_of(values) for name, values in self._figures(scores).items()}
        metrics["reward_std"] = spread(totals).item()
        for index, name in enumerate(self.names):
            metrics[f"rewards/{name}/std"] = spread(scores.values[..., index]).item()
        metrics["frac_reward_zero_std"] = float((advantages == 0).all(axis=1).mean())

        records = []
        for index, values in enumerate(scores.values.reshape(-1, len(self.names))):
            record = {
                "reward": totals.item(index),
                "rewards": dict(zip(self.names, values.tolist(), strict=True)),
                "advantage": advantages.item(index),
            }
            if scores.extras[index]:
                record["extras"] = scores.extras[index]
            records.append(as_json(record))
        return Graded(self._samples(groups, advantages), metrics, records)

    def evaluate(self, groups: list[Group], step: int) -> dict[str, list[float]]:
        """The loss of a held-out completion is minus its reward."""
        figures = self._figures(self._score(groups, step))
        return {"loss": [-reward for reward in figures["reward"]]} | figures

    def close(self) -> None:
        if self.model:
            self.model.close()
        self.model = None

    def _figures(self, scores: _Scores) -> dict[str, list[float]]:
        figures = {"reward": total_rewards(scores.values, self.settings).ravel().tolist()}
        for index, name in enumerate(self.names):
            figures[f"rewards/{name}/mean"] = scores.values[..., index].ravel().tolist()
        return figures | {f"rewards/{name}": values for name, values in scores.logged.items()}

    def _score(self, groups: list[Group], step: int) -> _Scores:
        generations = len(groups[0].completions)
        values = np.full((len(groups), generations, len(self.names)), math.nan)
        extras: list[Json] = [{} for _ in range(len(groups) * generations)]
        logged = defaultdict(list)
        for reward_index, name in enumerate(self.names):
            for group_index, scored in enumerate(self._results_of(name, groups, step)):
                values[group_index, :, reward_index] = scored["values"]
                for column, entries in scored["extras"].items():
                    for index, entry in enumerate(entries, group_index * generations):
                        extras[index][column] = entry
                for metric, value in scored["metrics"]:
                    logged[metric].append(value)
        return _Scores(values, extras, logged)

    def _results_of(self, name: str, groups: list[Group], step: int) -> list[Scored]:
        if name in self.functions:
            return self._call(self.functions[name], groups, step)
        assert self.model
        return self.model.score(groups)

    def _call(self, function: FunctionReward, groups: list[Group], step: int) -> list[Scored]:
        """Deal the groups out to the ranks, and return all their results on every rank."""
        ranks = self.tuner.ranks
        state = TrainerState(global_step=step - 1, max_steps=self.total)
        # The watchdog, which cannot name a reward, must not come first.
        seconds = self.tuner.recipe.train.timeout / 2
        outcome: Json = {}
        try:
            outcome["scored"] = function.score(groups[ranks.rank :: ranks.size], state, seconds)
        except GradingFailed as failure:
            outcome["failure"] = str(failure)
        outcomes = ranks.gather(outcome)
        dist.all_reduce(torch.zeros(1, device=ranks.device))  # which it takes as progress

        for outcome in outcomes:
            if "failure" in outcome:
                raise GradingFailed(outcome["failure"])
        return [
            outcomes[index % ranks.size]["scored"][index // ranks.size]
            for index in range(len(groups))
        ]

    def _warn_of_unscored(self, groups: list[Group], totals: np.ndarray) -> None:
        unscored = np.flatnonzero(np.isnan(totals).any(axis=1))
        if self.has_warned or not len(unscored):
            return
        self.has_warned = True
        origin = groups[unscored[0]].prompt.origin
        tell(
            f"Warning: every reward gave None for a completion of {origin}. "
            "Such completions teach nothing, and have a reward of null in rollouts.jsonl."
        )

    def _samples(self, groups: list[Group], advantages: np.ndarray) -> list[Sample]:
        """Return a sample for each completion, with the log-probabilities that its loss needs."""
        samples = []
        for group, of_group in zip(groups, advantages.tolist(), strict=True):
            for index, sequence in enumerate(group.sequences()):
                if self.settings.mask_truncated_completions and not group.completions[index].ended:
                    sequence = replace(sequence, labels=np.full_like(sequence.labels, IGNORE))
                samples.append(Sample([sequence], {"advantage": of_group[index]}))

        if self.settings.num_iterations > 1:
            samples = self._with_log_probs(samples, OLD)
        if self.tuner.start_weights:
            with self.tuner.start_weights.in_use():
                samples = self._with_log_probs(samples, REFERENCE)
        return samples

    def _with_log_probs(self, samples: list[Sample], name: str) -> list[Sample]:
        """Add the model's log-probabilities as extras. Samples that teach nothing are not run."""
        has_gradient = Grpo(self.settings).has_gradient
        to_run = list(filter(has_gradient, samples))
        log_probs = iter(self.tuner.token_log_probs(to_run, self.settings.temperature))
        scored = []
        for sample in samples:
            if has_gradient(sample):
                values = next(log_probs)
            else:
                [sequence] = sample.sequences
                values = sequence.extras[SAMPLER][sequence.labels != IGNORE]
            scored.append(add_extras(sample, name, values))
        return scored
