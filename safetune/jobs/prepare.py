"""`safetune.prepare`: the same model and step as `safetune train`, in the user's own process."""

from dataclasses import replace
from functools import partial

from safetune.cluster.device import use_tf32
from safetune.cluster.ranks import join
from safetune.data.batches import batches_to_come
from safetune.data.corpus import Data
from safetune.jobs.attempt import Attempt, run_or_fall_back
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Recipe
from safetune.resolve.inputs import read_data
from safetune.resolve.job import resolve
from safetune.resolve.teacher import with_teacher
from safetune.rewards.grading import check_rewards
from safetune.sizing.preflight import plan_or_refuse, steady_target_of
from safetune.training.prepared import Prepared
from safetune.training.teacher_grader import check_teacher_of_answers
from safetune.training.teacher_pass import run_teacher_pass


def prepare_here(recipe: Recipe) -> Prepared:
    """Join the other ranks, read the data and load the model."""
    ranks = join(recipe.train.timeout)
    target = steady_target_of(ranks)
    job = with_teacher(resolve(recipe, target), target)
    if recipe.train.tf32:
        use_tf32(job.recipe.model.dtype, ranks.device)
    data = read_data(job, progress=ranks.first)
    check_rewards(job.recipe, data.splits.values())
    check_teacher_of_answers(job, data.longest, ranks)
    job = job.with_data(data).proven(ranks)
    plan = None
    if job.recipe.memory.budget != LEAN or job.teacher:
        # The plan is for rows of data.max_length, since the user's loop may bring rows of its own.
        plan = plan_or_refuse(job.recipe_to_plan.changed({"samples": []}), ranks)
    planned = job.changed(plan["chosen"]) if plan else job
    taught = run_teacher_pass(planned, partial(batches_to_come, job.recipe, data), ranks)
    job = replace(job, objective=taught.objective)
    return run_or_fall_back(job, plan, ranks, partial(_load_and_try, data))


def _load_and_try(data: Data, attempt: Attempt) -> Prepared:
    tuner = attempt.load(data)
    tuner.score_reference(tuner.batches_to_come(), tuner.count_to_come())
    # Once the user's loop has the model, it is too late for another layout.
    if attempt.plan and attempt.plan["chosen"]:
        tuner.try_longest(attempt.plan["length"])
        tuner.try_longest_text(attempt.plan["length"])
        tuner.sampler.try_longest_rollouts(attempt.plan["length"])
    return tuner
