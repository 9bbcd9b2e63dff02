"""What a job will need, before launch and from the model's shape alone. Only a child process may run this."""

from dataclasses import asdict
from itertools import accumulate
from operator import or_

from safetune.cluster.cards import PROCESS_MIB, Target
from safetune.data.batches import total_steps
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Changes, Recipe, as_overrides
from safetune.sizing.blank import longest_prompt, shape_only_job
from safetune.sizing.budget import (
    LEAST_SPLIT_ROW,
    MARGIN,
    PINNED,
    Search,
    choose,
    fastest,
    new_in,
    room_mib,
    splits,
)
from safetune.sizing.child import Plan
from safetune.sizing.dry_run import DryRun, StorageGauge, mapped_zeros
from safetune.sizing.footprint import Estimator, Footprint
from safetune.sizing.limits import find_limits
from safetune.sizing.rehearsal import fake_cluster

SQUARE = "Here attention keeps a mask or scores of the square of a row's length, so long rows cost much more."
WORTH_TELLING = 1.1  # times as fast
QUICK_BLOCKS = 12  # with more in each rehearsal, a search would hold up the run for minutes


def plan(
    recipe: Recipe,
    target: Target,
    limits: bool,
    prompt_tokens: int,
    longest: int | None,
    spare: bool,
) -> Plan:
    """For rows of `longest` tokens. With `limits`, also how far the job could grow and how few GPUs would do.

    With `spare`, also what a budget would gain.
    """
    job, gauge = shape_only_job(recipe, target), StorageGauge()
    with fake_cluster(target, DryRun(mapped_zeros, gauge)) as cluster:
        length = longest or job.recipe.data.max_length
        estimator = Estimator(cluster, gauge, job, length, prompt_tokens or longest_prompt(job))
        chosen = choose(search := Search(job.recipe, target, estimator))
        recipe = job.recipe.changed(chosen)
        time, worst = search.timing(chosen), estimator.worst_lengths(recipe)
        footprint, room = estimator.footprint(recipe), room_mib(recipe, target)
        figures, peak = footprint.figures, footprint.peak_mib
        # On a CPU, what is offloaded takes the same memory as the rest.
        host = figures["host"] / 2**20 + _federated_mib(recipe, figures, target)
        needed = peak + (0 if target.gpu else host)
        on_node = min(target.ranks, target.per_node) if target.gpu else target.ranks
        per_rank = PROCESS_MIB["gpu"] + PINNED * host if target.gpu else PROCESS_MIB["cpu"] + needed
        result: Plan = {
            "peak_mib": round(peak, 1),
            "fits": needed <= room,
            "parts": _rounded(footprint.parts),
            "phase": footprint.phase,
            "phases": _rounded(footprint.phases),
            "allowance_mib": round(target.allowance_mib(peak)),
            "headroom_mib": round(room - needed),
            "target": asdict(target),
            "micro_batch": max(sum(worst) // length, 1),
            "micro_batch_tokens": sum(worst) * estimator.sequences_at_once(recipe),
            "length": length,
            "dtype": recipe.model.dtype,
            "chosen": new_in(chosen, job.recipe),
            "execution": job.changed(chosen).execution.to_json(),
            "offloaded_mib": round(host, 1),
            "host_mib_per_rank": round(per_rank),
            "host_mib_per_node": round(on_node * per_rank),
            "checkpoint_mib": round(3 * 4 * figures["trainable"] / 2**20, 1),
            "sent_mib_per_step": round(figures["bytes"] / 2**20, 1),
            "collectives_per_step": round(figures["collectives"]),
            "sent_across_nodes_mib_per_step": round(figures["across nodes"] / 2**20, 1),
            "operations_per_step": round(figures["operations"]),
            "seconds_per_step": round(time.seconds, 4),
            "seconds_by_part": {part: round(seconds, 4) for part, seconds in time.parts.items()},
            "bound_by": time.bound_by,
            "rates": asdict(time.rates),
            "hours_per_run": round(steps * time.seconds / 3600, 3)
            if (steps := _steps(recipe))
            else None,
            "quadratic": bool(job.verdict and job.verdict.quadratic),
            "advice": [],
        }
        if (
            spare
            and not (recipe.memory.budget or chosen)
            and result["fits"]
            and (line := _what_a_budget_gains(search))
        ):
            result["spare"] = line
        if limits or not result["fits"]:
            result.update(find_limits(recipe, target, estimator, room))  # type: ignore[typeddict-item]
            notes = job.verdict.notes if job.verdict else []
            notes = [
                *notes,
                *filter(None, [job.warning_for(length), SQUARE if result["quadratic"] else None]),
            ]
            result["advice"] = [
                *notes,
                *_advice(recipe, target, estimator, footprint, result, room),
            ]
    return result


def _what_a_budget_gains(search: Search) -> str | None:
    if search.estimator.blocks_rehearsed(search.recipe) > QUICK_BLOCKS:
        free = search.room - (peak := search.peak({}))
        return (
            f"memory.budget=auto would spend the spare {free:,.0f} MiB on speed."
            if free > peak
            else None
        )
    faster = fastest(search)
    if (gain := search.timing({}).seconds / search.timing(faster).seconds) < WORTH_TELLING:
        return None
    return f"memory.budget=auto would be an estimated {gain:.1f} times as fast, with {as_overrides(faster)}."


def _steps(recipe: Recipe) -> int | None:
    """None where they follow from the data, which a plan does not read."""
    return total_steps(recipe, 0) or None


def _rounded(sizes: dict[str, float]) -> dict[str, float]:
    return {name: round(size, 1) for name, size in sizes.items()}


def _federated_mib(recipe: Recipe, figures: dict[str, float], target: Target) -> float:
    rounds = recipe.federated
    return (
        ((rounds.per_round or rounds.clients) + 1) * 4 * figures["trainable"] / target.ranks / 2**20
        if rounds
        else 0
    )


def _advice(
    recipe: Recipe,
    target: Target,
    estimator: Estimator,
    footprint: Footprint,
    result: Plan,
    room: float,
) -> list[str]:
    def peak_with(changes: Changes) -> float:
        return estimator.footprint(recipe.changed(changes)).peak_mib

    advice, figures = [], footprint.figures
    if recipe.zero.config and (
        passed_on(recipe).get("zero_optimization") or recipe.zero.reuse_distance
    ):
        derived = peak_with({"zero.config": None, "zero.reuse_distance": 0})
        if (cost := footprint.peak_mib - derived) > 0.01 * derived:
            advice.append(
                f'The ZeRO sizes in zero.config cost {cost:,.0f} MiB. With "auto" they follow the model.'
            )
    if result["fits"]:
        whole = footprint.peak_mib + figures["whole"] / 2**20 * (1 - 1 / target.ranks)
        if (
            recipe.zero.stage == 3
            and target.ranks > 1
            and not recipe.zero.offload_params
            and whole < 1.1 * room
        ):
            lower = estimator.footprint(
                recipe.changed({"zero.stage": 2, "zero.shard_within": "world"})
            )
            if lower.peak_mib <= MARGIN * room:
                then = f"peaks at {lower.peak_mib:,.0f} MiB and sends {lower.figures['bytes'] / 2**20:,.0f} MiB a step"
                advice.append(
                    f"The model fits whole, so ZeRO-3 only costs time: zero.stage=2 {then}."
                )
        return advice
    if footprint.phase == "generate":
        training = max(size for phase, size in footprint.phases.items() if phase != "generate")
        prompt = f"a prompt of {estimator.prompt_tokens:,} tokens in samples"
        advice.append(
            f"The peak is in answering {prompt}. Without it, a rank peaks at {training:,.0f} MiB."
        )
    if recipe.model.quantize == "none" and recipe.adapter.method != "none":
        peak = peak_with({"model.quantize": "nf4"})
        advice.append(
            f"model.quantize=nf4 {'fits' if peak <= room else 'is not enough alone'}: {peak:,.0f} MiB."
        )
    if target.gpu and result["min_gpus"]:
        advice.append(f"{result['min_gpus']} GPUs would fit it.")
    if result["max_micro_batch"] and not recipe.train.micro_batch_tokens:
        advice.append(f"train.micro_batch={result['max_micro_batch']} fits.")
    search = Search(recipe, target, estimator)
    apart: Changes = {"memory.pairs_apart": True, "train.micro_batch_tokens": None}
    if estimator.sequences_at_once(recipe) > 1 and search.fits(apart, 1):
        advice.append(f"{as_overrides(new_in(apart, recipe))} fits: {search.peak(apart):,.0f} MiB.")
    offload: Changes = (
        {"memory.offload_activations": True} if target.gpu and recipe.memory.checkpointing else {}
    )
    for changes in (
        accumulate(splits(search), or_, initial=offload)
        if result["length"] >= LEAST_SPLIT_ROW
        else ()
    ):
        if new_in(changes, recipe) and search.fits(changes, 1):
            advice.append(
                f"{as_overrides(new_in(changes, recipe))} fits: {search.peak(changes):,.0f} MiB."
            )
            break
    length = result["max_length"]
    advice.append(
        f"data.max_length={length} fits." if length > 15 else "Shorter rows alone are not enough."
    )
    if target.gpu and not recipe.memory.budget:
        advice.append("memory.budget=auto looks for settings that fit, offloading included.")
    if not target.gpu:
        advice.append(
            "More GPUs or RAM would fit it; `safetune rehearse` measures it here without either."
        )
    return advice
