"""What a job will need, from its model's shape alone. Only a child process may run this."""

import math
from dataclasses import asdict, replace

from safetune.cluster.gpus import PROCESS_MIB, Target
from safetune.data.batches import total_steps
from safetune.recipe.schema import Changes, Recipe
from safetune.resolve.execution import host_bytes_per_token
from safetune.resolve.job import Job
from safetune.sizing.advice import advise
from safetune.sizing.blank import longest_prompt, shape_only_job, work_of_reward_model
from safetune.sizing.budget import choose_settings
from safetune.sizing.estimator import Estimator
from safetune.sizing.fake.cluster import fake_cluster
from safetune.sizing.fake.memory import StorageGauge
from safetune.sizing.footprint import Footprint
from safetune.sizing.limits import find_limits
from safetune.sizing.records import MIB, Plan
from safetune.sizing.search import PINNED_OVERHEAD, Search, new_in
from safetune.sizing.teacher import TeacherSearch
from safetune.sizing.timing import rates_for

FP32_BYTES = 4
CHECKPOINT_BYTES = 3 * FP32_BYTES  # for each trained parameter, with either optimizer


def plan(
    recipe: Recipe,
    target: Target,
    limits: bool,
    prompt_tokens: int,
    longest: int | None,
) -> Plan:
    """Choose the job's settings, and return its memory, traffic and time on `target`.

    Args:
        limits: Whether to add the limits and advice even if the job fits.
        prompt_tokens: The longest prompt in the recipe's `samples`, or 0 to have it estimated.
        longest: The tokens of the longest row, or None for as many as the recipe allows.
    """
    job = shape_only_job(recipe, target)
    gauge = StorageGauge()
    with fake_cluster(target, gauge, rates_for(job.recipe, target)) as cluster:
        length = longest or job.recipe.data.max_length
        estimator = Estimator(cluster, gauge, length, prompt_tokens or longest_prompt(job))
        if job.reward_model:
            estimator.beside = _footprint_of_reward_model(job.reward_model, estimator)
        as_given = Search(job, target, estimator)
        teacher = TeacherSearch(as_given) if job.teacher else None
        for_teacher = teacher.choose_settings() if teacher else {}
        chosen = choose_settings(as_given)

        search = Search(job.changed(chosen), target, estimator)
        result = _describe(search, new_in(chosen, job.recipe))
        if limits or not search.fits({}, margin=1):
            # What an unset budget spends on speed, it would give up for a larger job.
            adapts = job.recipe.memory.budget is None and as_given.fits({}, margin=1)
            to_grow = as_given if adapts else search
            result.update(find_limits(to_grow))  # type: ignore[typeddict-item]
            result["advice"] = advise(search, result)
        if teacher:
            teacher.add_to(result, for_teacher)
    return result


def _footprint_of_reward_model(job: Job, of_policy: Estimator) -> Footprint:
    """Return what the reward model holds, with the time of scoring a step's completions."""
    length = job.recipe.data.max_length
    estimator = Estimator(
        of_policy.cluster, of_policy.gauge, length, prompt_tokens=0, inference=work_of_reward_model
    )
    footprint = estimator.footprint(job)
    tokens = job.recipe.train.global_batch * of_policy.length / job.ranks
    micro_batches = math.ceil(
        tokens / (footprint.cost.worst_tokens * job.recipe.objective.sequences)
    )
    cost = replace(footprint.cost, update=footprint.cost.worst * micro_batches)
    return replace(footprint, cost=cost)


def _describe(search: Search, chosen: Changes) -> Plan:
    """Return the plan of the search's job as it is, with no limits or advice."""
    job = search.job
    target = search.target
    estimator = search.estimator
    footprint = search.footprint({})
    timing = search.timing({})
    worst_tokens = sum(estimator.worst_lengths(job))  # of one sequence of each row
    global_batch = job.recipe.train.global_batch
    step_tokens = job.recipe.samples_per_step * estimator.length * job.execution.batching.sequences

    offloaded_mib = footprint.offloaded_mib + _federated_mib(job.recipe, footprint, target)
    if target.gpu:
        needed_mib = footprint.peak_mib
        host_mib = PROCESS_MIB["gpu"] + PINNED_OVERHEAD * offloaded_mib
        ranks_on_node = min(target.ranks, target.per_node)
    else:  # on a CPU, what is offloaded takes the same memory as the rest
        needed_mib = footprint.peak_mib + offloaded_mib
        host_mib = PROCESS_MIB["cpu"] + needed_mib
        ranks_on_node = target.ranks

    return {
        "peak_mib": round(footprint.peak_mib, 1),
        "fits": needed_mib <= search.room_mib,
        "parts": _rounded(footprint.parts_mib, digits=1),
        "phase": footprint.peak_phase,
        "phases": _rounded(footprint.phases_mib, digits=1),
        "allowance_mib": round(target.allowance_mib(footprint.peak_mib)),
        "headroom_mib": round(search.room_mib - needed_mib),
        "target": asdict(target),
        "micro_batch": max(worst_tokens // estimator.length, 1),
        "micro_batch_tokens": worst_tokens * estimator.sequences_at_once(job),
        "global_batch": global_batch,
        "length": estimator.length,
        "dtype": job.recipe.model.dtype,
        "chosen": chosen,
        "execution": job.execution.to_json(),
        "offloaded_mib": round(offloaded_mib, 1),
        "host_mib_per_rank": round(host_mib),
        "host_mib_per_node": round(ranks_on_node * host_mib),
        "checkpoint_mib": round(CHECKPOINT_BYTES * footprint.model.trainable_parameters / MIB, 1),
        "sent_mib_per_step": round(footprint.step.bytes_sent / MIB, 1),
        "collectives_per_step": round(footprint.step.collectives),
        "sent_across_nodes_mib_per_step": round(footprint.step.bytes_across_nodes / MIB, 1),
        "copied_mib_per_step": round(footprint.step.bytes_copied / MIB, 1),
        "read_mib_per_step": round(footprint.step.bytes_read / MIB, 1),
        "spilled_mib_per_step": round(footprint.step.bytes_spilled / MIB, 1),
        "weight_cache_mib": round(footprint.model.cached_bytes / MIB, 1),
        "spill_mib_per_node": round(ranks_on_node * _spill_mib(job, worst_tokens), 1),
        "operations_per_step": round(footprint.step.operations),
        "moved_mib_per_step": round(footprint.step.bytes_moved / MIB, 1),
        "seconds_per_step": round(timing.seconds, 4),
        "sampling_seconds_per_step": round(search.sampling_timing({}).seconds, 4),
        "tokens_per_second": round(step_tokens / timing.seconds, 1),
        "seconds_by_part": _rounded(timing.parts, digits=4),
        "exposed_seconds": _rounded(timing.waits, digits=4),
        "bound_by": timing.bound_by,
        "rates": asdict(estimator.cluster.timeline.rates),
        "step_cost": asdict(footprint.cost),
        "hours_per_run": _hours_per_run(job, timing.seconds),
        "quadratic": job.model_facts.verdict.quadratic,
        "advice": [],
    }


def _rounded(values: dict[str, float], digits: int) -> dict[str, float]:
    return {name: round(value, digits) for name, value in values.items()}


def _hours_per_run(job: Job, seconds_per_step: float) -> float | None:
    """Return None where the number of steps follows from the data, which a plan does not read."""
    steps = total_steps(job.recipe, 0)
    if not steps:
        return None
    return round((steps * seconds_per_step + job.execution.compile_seconds) / 3600, 3)


def _spill_mib(job: Job, worst_tokens: int) -> float:
    """Return the disk space for a rank's activations. The tokens count one side of each pair."""
    if not job.execution.activations.spill:
        return 0
    tokens = worst_tokens * job.execution.batching.sequences
    return tokens * host_bytes_per_token(job.recipe, job.checkpointed_values) / MIB


def _federated_mib(recipe: Recipe, footprint: Footprint, target: Target) -> float:
    """Return the host memory for a rank's shards of the global weights and of each client's."""
    federated = recipe.federated
    if not federated:
        return 0
    copies = (federated.per_round or federated.clients) + 1
    return copies * FP32_BYTES * footprint.model.trainable_parameters / target.ranks / MIB
