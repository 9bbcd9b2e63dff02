"""How the answers that a model learns from are drawn, by either sampler."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from safetune.generation.requests import Decoding, Request, RolloutPrompt
from safetune.recipe.schema import Recipe

HELD_OUT = "held out"  # takes the step's place in the seeds of an evaluation


def rollout_decoding(recipe: Recipe) -> Decoding:
    """Return how the recipe's answers are drawn: from the policy itself, with no penalties."""
    objective = recipe.objective
    return Decoding(
        objective.max_new_tokens, objective.temperature, objective.top_p, reshaped=False
    )


def rollout_requests(
    recipe: Recipe, prompts: Sequence[RolloutPrompt], step: int | str
) -> list[Request]:
    """Return a request for each prompt, seeded by the run's seed, the step and the prompt's row."""
    decoding = rollout_decoding(recipe)
    times_seen: Counter[int] = Counter()  # a row that a step has twice gets other answers
    requests = []
    for prompt in prompts:
        seed = f"{recipe.train.seed} {step} {prompt.row} {times_seen[prompt.row]}"
        times_seen[prompt.row] += 1
        requests.append(Request(prompt.prompt, replace(decoding, seed=seed)))
    return requests


def with_seed_of_answer(request: Request, number: int) -> Request:
    """Return the request for one of a group's answers."""
    seed = f"{request.decoding.seed} {number}"
    return replace(request, decoding=replace(request.decoding, seed=seed))
