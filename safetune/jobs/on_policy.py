"""Gives a loaded model what it takes to learn from its own answers, or to be judged by them."""

from safetune.rewards.grading import RewardGrader
from safetune.training.rollouts import Rollouts
from safetune.training.teacher_grader import TeacherGrader
from safetune.training.tuner import Tuner


def open_rollouts(tuner: Tuner, total: int) -> Rollouts:
    """Return the rollouts of an objective that draws answers, in a run of `total` steps."""
    if tuner.recipe.objective.teacher:
        return Rollouts(tuner, TeacherGrader(tuner))
    return Rollouts(tuner, RewardGrader(tuner, total))
