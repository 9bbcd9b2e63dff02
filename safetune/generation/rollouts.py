"""How the answers that a model learns from are drawn, by either sampler."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from safetune.generation.requests import Decoding, Request, RolloutPrompt, as_prompt
from safetune.recipe.schema import Recipe
from safetune.resolve.job import Job

HELD_OUT = "held out"  # takes the step's place in the seeds of an evaluation
# Of each of the worst batches. The first follows from the prompts, the second moves the cache to
# where it has room, and the third is like any other.
TRIED_TOKENS = 3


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


def worst_batches(job: Job, length: int, can_pad: bool) -> tuple[list[Request], list[Request]]:
    """Return meaningless requests that take the memory of a rank's batch, in a few tokens.

    The first batch is as at its start, with as many of the longest prompts as it can have. The
    second is as at its end: one prompt stands for all `length` tokens, and fills every row's cache.
    """
    objective = job.recipe.objective
    rows = job.execution.sampler_rows
    tokens = min(TRIED_TOKENS, objective.max_new_tokens)
    decoding = replace(rollout_decoding(job.recipe), max_new_tokens=tokens)

    smallest_group = min(objective.generations, objective.eval_generations or objective.generations)
    groups = math.ceil((rows - 1) / smallest_group) + 1  # a batch may begin inside a group
    groups = min(groups, job.recipe.samples_per_step // smallest_group)
    prompt_tokens = max(length - objective.max_new_tokens, 1)
    vocabulary = job.base.text_config.vocab_size
    prompts = [[1] * (prompt_tokens - 1) + [number % vocabulary] for number in range(groups)]
    if can_pad and groups > 1 and prompt_tokens > 1:
        prompts[-1] = prompts[-1][1:]  # so that attention needs a mask

    at_start = [Request(as_prompt(prompts[row % groups]), decoding) for row in range(rows)]
    at_end = [Request(as_prompt([1] * (length - tokens)), decoding)] * rows
    return at_start, at_end
