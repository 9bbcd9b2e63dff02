"""What a job will need, before launch and from the model's shape alone. Only a child process may run this."""

import math
from dataclasses import asdict
from typing import Any

from safetune.data.batches import largest_hand
from safetune.model.skeleton import position_limit
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Recipe
from safetune.sizing.blank import shape_only_job
from safetune.sizing.budget import MARGIN, fit, room_mib
from safetune.sizing.cards import PROCESS_MIB, Target
from safetune.sizing.footprint import Footprint, Scale
from safetune.sizing.hollow import Hollow, Ledger, mapped_zeros
from safetune.sizing.rehearsal import stage_for

GPUS_PER_NODE = 8
MOST_GPUS = 1024


def plan(recipe: Recipe, target: Target, limits: bool) -> dict[str, Any]:
    """With `limits`, also how far the job could grow and how few GPUs would do."""
    job, ledger = shape_only_job(recipe, target), Ledger()
    with stage_for(target, Hollow(mapped_zeros, ledger)) as stage:
        scale = Scale(stage, ledger, job)
        chosen = fit(job.recipe, target, scale) if recipe.memory.budget else {}
        recipe = job.recipe.changed(chosen)
        footprint, room = scale.footprint(recipe), room_mib(recipe, target)
        figures, peak = footprint.figures, footprint.peak_mib
        # On a CPU, what is offloaded takes the same memory as the rest.
        host = figures["host"] / 2**20 + _federated_mib(recipe, figures, target)
        needed = peak + (0 if target.gpu else host)
        on_node = min(target.ranks, GPUS_PER_NODE) if target.gpu else target.ranks
        # Pinned blocks round up to a power of two, which adds half on average.
        per_rank = PROCESS_MIB["gpu"] + 1.5 * host if target.gpu else PROCESS_MIB["cpu"] + needed
        result = {
            "peak_mib": round(peak, 1),
            "fits": needed <= room,
            "parts": _rounded(footprint.parts),
            "phase": footprint.phase,
            "phases": _rounded(footprint.phases),
            "allowance_mib": round(target.allowance_mib(peak)),
            "headroom_mib": round(room - needed),
            "target": asdict(target),
            "micro_batch": largest_hand(recipe, target.ranks),
            "length": recipe.data.max_length,
            "dtype": recipe.model.dtype,
            "chosen": {
                key: value
                for key, value in chosen.items()
                if job.recipe.changed({key: value} | _needs(key)) != job.recipe
            },
            "offloaded_mib": round(host, 1),
            "host_mib_per_rank": round(per_rank),
            "host_mib_per_node": round(on_node * per_rank),
            "checkpoint_mib": round(3 * 4 * figures["trainable"] / 2**20, 1),
            "sent_mib_per_step": round(figures["bytes"] / 2**20, 1),
            "collectives_per_step": round(figures["collectives"]),
            "advice": [],
        }
        if limits or not result["fits"]:
            result |= _limits(recipe, target, scale, room)
            result["advice"] = _advice(recipe, target, scale, footprint, result, room)
    return result


def _needs(key: str) -> dict[str, bool]:
    return {"memory.checkpointing": True} if key.startswith("memory.") else {}


def _rounded(sizes: dict[str, float]) -> dict[str, float]:
    return {name: round(size, 1) for name, size in sizes.items()}


def _federated_mib(recipe: Recipe, figures: dict[str, float], target: Target) -> float:
    rounds = recipe.federated
    return (
        ((rounds.per_round or rounds.clients) + 1) * 4 * figures["trainable"] / target.ranks / 2**20
        if rounds
        else 0
    )


def _limits(recipe: Recipe, target: Target, scale: Scale, room: float) -> dict[str, Any]:
    """Each phase is taken as a + b·rows·length + c·rows·length², through three rehearsals."""
    rows, length = largest_hand(recipe, target.ranks), recipe.data.max_length

    def phases(rows: int, length: int) -> dict[str, float]:
        batch = {
            "train.micro_batch": rows,
            "train.global_batch": rows * target.ranks,
            "data.max_length": length,
        }
        return scale.footprint(recipe.changed(batch)).phases

    other_rows, other_length = rows + 1, max(length // 2, 2)
    here, more, shorter = (
        scale.footprint(recipe).phases,
        phases(other_rows, length),
        phases(other_rows, other_length),
    )

    def fits(rows_: int, length_: int) -> bool:
        for phase, now in here.items():
            per_row = max(more[phase] - now, 0)
            fixed = now - rows * per_row
            per_short_row = max(shorter[phase] - fixed, 0) / other_rows
            square = max(per_row / length - per_short_row / other_length, 0) / max(length - other_length, 1)
            square = (
                min(square, per_row / length**2) if _attention_is_quadratic(per_row, per_short_row) else 0
            )
            if fixed + rows_ * length_ * (per_row / length + square * (length_ - length)) > room * (
                1 if (rows_, length_) == (rows, length) else MARGIN
            ):
                return False
        return True

    config = scale.job.base.config
    longest = position_limit(config) or getattr(scale.job.base.text_config, "max_position_embeddings", 2**20)
    return {
        "max_micro_batch": max(_largest(lambda n: fits(n, length), 4096), rows * fits(rows, length)),
        "max_length": max(_largest(lambda n: fits(rows, n), longest), length * fits(rows, length)),
        "min_gpus": _fewest_gpus(recipe, target, scale.footprint(recipe), room),
    }


def _attention_is_quadratic(per_row: float, per_half_row: float) -> bool:
    return per_row > 2.2 * per_half_row > 0


def _largest(fits: Any, high: int) -> int:
    low = 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def _fewest_gpus(recipe: Recipe, target: Target, footprint: Footprint, room: float) -> int | None:
    """At this micro-batch. Shards shrink with the number of ranks, and the working set does not."""
    zero, figures = recipe.zero, footprint.figures
    sharded = figures["whole"] * (zero.stage == 3 and not zero.offload_params)
    sharded += (
        figures["trainable"]
        * (16 if zero.stage >= 2 else 12)
        * (zero.stage > 0 and not zero.offload_optimizer)
    )
    working = footprint.peak_mib - sharded / 2**20 / target.ranks
    if (
        target.ranks == 1 and zero.stage == 3 and footprint.peak_mib > room
    ):  # one rank gathers nothing; several do
        working += figures["window"] / 2**20
    if working >= room or (count := max(math.ceil(sharded / 2**20 / (room - working)), 1)) > MOST_GPUS:
        return None
    return count


def _advice(
    recipe: Recipe, target: Target, scale: Scale, footprint: Footprint, result: dict, room: float
) -> list[str]:
    def peak_with(changes: dict[str, Any]) -> float:
        return scale.footprint(recipe.changed(changes)).peak_mib

    advice, figures = [], footprint.figures
    if recipe.zero.config and (passed_on(recipe).get("zero_optimization") or recipe.zero.reuse_distance):
        derived = peak_with({"zero.config": None, "zero.reuse_distance": 0})
        if (cost := footprint.peak_mib - derived) > 0.01 * derived:
            advice.append(
                f'The ZeRO sizes in zero.config cost {cost:,.0f} MiB. Write "auto" to derive them from the model.'
            )
    if result["fits"]:
        whole = footprint.peak_mib + figures["whole"] / 2**20 * (1 - 1 / target.ranks)
        if (
            recipe.zero.stage == 3
            and target.ranks > 1
            and not recipe.zero.offload_params
            and whole < 1.1 * room
        ):
            lower = scale.footprint(recipe.changed({"zero.stage": 2}))
            if lower.peak_mib <= MARGIN * room:
                advice.append(
                    f"The model fits whole, so ZeRO-3 only costs time: zero.stage=2 peaks at {lower.peak_mib:,.0f} MiB "
                    f"and sends {lower.figures['bytes'] / 2**20:,.0f} MiB a step."
                )
        return advice
    if recipe.model.quantize == "none" and recipe.adapter.method != "none":
        peak = peak_with({"model.quantize": "nf4"})
        advice.append(
            f"model.quantize=nf4 {'fits' if peak <= room else 'is not enough alone'}: {peak:,.0f} MiB."
        )
    if target.gpu and result["min_gpus"]:
        advice.append(f"{result['min_gpus']} GPUs would fit it.")
    if result["max_micro_batch"]:
        advice.append(f"train.micro_batch={result['max_micro_batch']} fits.")
    advice.append(
        f"data.max_length={result['max_length']} fits."
        if result["max_length"] > 15
        else "Shorter rows alone are not enough."
    )
    if target.gpu and not recipe.memory.budget:
        advice.append("memory.budget=auto looks for settings that fit, offloading included.")
    if not target.gpu:
        advice.append("More GPUs or RAM would fit it; `safetune rehearse` measures it here without either.")
    return advice
