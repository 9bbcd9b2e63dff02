"""Starts a job in the layout that its plan chose, or else, if memory runs out, in the lean one."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.device import release_cache, synchronize
from safetune.cluster.gpus import Target
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import agree_on_parameter_ids, free_model
from safetune.data.batches import total_steps
from safetune.data.corpus import Data
from safetune.errors import SafetuneError
from safetune.jobs.on_policy import open_rollouts
from safetune.memory.exhaustion import explain, is_out_of_memory, usage_now
from safetune.memory.lockstep import Lockstep
from safetune.memory.meter import meter_for
from safetune.model.weights.stored import Stored
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Json
from safetune.resolve.inputs import find_weights
from safetune.resolve.job import Job
from safetune.sizing.child import plan_in_child
from safetune.sizing.records import Plan, training_peak_mib
from safetune.training.prepared import Prepared

T = TypeVar("T")


class StoppedInStep(Exception):
    """A rank has run out of memory, and all have stopped where they can start again."""


class Attempt:
    """One start of a job, with the keys that its plan chose. Every rank makes the same calls."""

    def __init__(self, job: Job, plan: Plan | None, ranks: Ranks) -> None:
        chosen = plan["chosen"] if plan else {}
        self.job = job.changed(chosen)
        self.plan = plan
        self.ranks = ranks
        self._may_fall_back = bool(chosen) and job.recipe.memory.budget != LEAN
        self.meter = meter_for(job.recipe.memory, ranks.device)
        # If this rank has run out of memory: its `rank`, the `phase`, and the `message`.
        self.failure: Json | None = None
        self._lockstep = Lockstep(ranks)
        self._skeleton: nn.Module | None = None
        self._tuner: Prepared | None = None

    def run(self, work: Callable[["Attempt"], T]) -> T:
        """Return `work(self)`. A lack of memory raises `StoppedInStep`, or else its message."""
        voting = self._lockstep.voting() if self._may_fall_back else nullcontext()
        try:
            with voting:
                return work(self)
        except Exception as error:
            if is_out_of_memory(error):
                self.failure = self._describe_failure()
            self.meter.gauge.close()
            if self._lockstep.has_stopped:
                # Copies and collectives may still use the tensors that the error's frames hold.
                synchronize(self.ranks.device)
            elif self.failure:
                raise SafetuneError(self.failure["message"]) from None
            else:
                raise
        raise StoppedInStep  # not in the handler, or it would keep those frames

    def load(self, data: Data) -> Prepared:
        """Load the model."""
        job = replace(self.job, templated=data.templated)

        def find(skeleton: PreTrainedModel) -> dict[str, Stored]:
            self._skeleton = skeleton  # to free it, if no tuner comes of it
            return find_weights(job, self.ranks, skeleton)

        self._tuner = Prepared(job, data, self.ranks, self.meter, find)
        if job.recipe.objective.samples_answers:
            total = total_steps(job.recipe, len(data.train))
            self._tuner.rollouts = open_rollouts(self._tuner, total)
        return self._tuner

    def commit(self) -> None:
        """Keep this layout from now on: it has reached its peak on every rank."""
        self._lockstep.end()

    def free(self) -> None:
        """Give back all memory that the attempt has taken, wherever it has stopped."""
        if self._tuner:
            self._tuner.close()
        if self._skeleton:
            free_model(self._skeleton)
        self._tuner = None
        self._skeleton = None
        self.meter.host_sources.clear()
        release_cache(self.ranks.device)
        agree_on_parameter_ids(self.ranks.gather)

    def _describe_failure(self) -> Json:
        rank = self.ranks.rank
        phase = self.meter.phase
        planned_mib = training_peak_mib(self.plan) if self.plan else None
        leak = self._tuner.guard.alarm if self._tuner else None
        usage = usage_now(self.meter)
        message = explain(self.job.recipe, rank, phase, usage, planned_mib, leak)
        return {"rank": rank, "phase": phase, "message": message}


def run_or_fall_back(job: Job, plan: Plan | None, ranks: Ranks, work: Callable[[Attempt], T]) -> T:
    """Return what `work` gives for an attempt with the plan's keys, or else with the lean layout.

    `job` is without those keys. If any rank runs out of memory before `work` returns or calls
    `commit`, then `work` is called again on all ranks.
    """
    attempt = Attempt(job, plan, ranks)
    try:
        return attempt.run(work)
    except StoppedInStep:
        attempt.free()
    assert plan
    failure = next(filter(None, ranks.gather(attempt.failure)))

    lean_job = job.changed({"memory.budget": LEAN})
    target = Target(**plan["target"])
    lean_plan = ranks.first_only(
        lambda: plan_in_child(lean_job.recipe_to_plan, target, longest=plan["length"])
    )
    if not _may_help(job, plan, lean_plan):
        raise SafetuneError(failure["message"])
    tell(
        f"Rank {failure['rank']} ran out of memory in phase {failure['phase']}, so the run falls "
        f"back to memory.budget={LEAN}: a planned peak of {lean_plan['peak_mib']:,.0f} MiB a rank, "
        f"in place of {plan['peak_mib']:,.0f}."
    )
    return Attempt(lean_job, lean_plan, ranks).run(work)


def _may_help(job: Job, plan: Plan, lean_plan: Plan) -> bool:
    """Whether the plan had spent memory on speed. It may have been saving some already."""
    if job.recipe.memory.has_limit:
        return training_peak_mib(lean_plan) < training_peak_mib(plan)
    return lean_plan["chosen"] != plan["chosen"]
