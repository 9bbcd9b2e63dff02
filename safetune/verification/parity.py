"""Compares a few steps on the sharded model with those of plain PEFT on the same device."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from safetune.cluster.device import is_gpu
from safetune.cluster.ranks import Ranks, target_of
from safetune.data.sample import Sample
from safetune.model.kernels.start_up import why_no_compiler
from safetune.model.weights.formats.awq import AwqLayout
from safetune.model.weights.formats.fp8 import Fp8Layout
from safetune.model.weights.formats.gptq import GptqLayout, ZeroPoints
from safetune.model.weights.formats.mxfp4 import Mxfp4Layout
from safetune.proof.verdict import Verdict
from safetune.recipe.schema import Changes, Json, Recipe
from safetune.resolve.job import resolve
from safetune.training.tuner import Rows, Tuner
from safetune.verification.fixtures import (
    LOW_LOSS_SCALE,
    TokenRow,
    first_adapter,
    on_the_mixture,
    small_rows,
)
from safetune.verification.plain_peft import Learnt, flattened, train_plain_peft
from safetune.verification.results import VARIANTS, CheckResult, judged

ROWS_IN_FIRST_PACK = 3


@dataclass(frozen=True)
class Tolerance:
    """The largest relative errors that a precision may give."""

    loss: float
    gradient: float  # also for its norm, and for the adapter


TOLERANCES = {
    "fp32": Tolerance(loss=1e-4, gradient=1e-3),
    "fp16": Tolerance(loss=2e-3, gradient=0.02),
    "bf16": Tolerance(loss=1e-2, gradient=0.08),
}


def check_parity(name: str, small: Recipe, ranks: Ranks) -> CheckResult:
    """Run the check of this name, which is a key of `VARIANTS` followed by a precision."""
    variant, _, dtype = name.rpartition(" ")
    if dtype == "16-bit":
        dtype = "bf16" if target_of(ranks).ampere else "fp16"
    if variant == "split rows" and ranks.size == 1:
        return CheckResult(name, "skip", "it needs several ranks")

    if variant.endswith("compiled"):
        cause = why_no_compiler(ranks.device)
        if not is_gpu(ranks.device):
            cause = "it needs a GPU"
        causes = list(filter(None, ranks.gather(cause)))
        if causes:
            return CheckResult(name, "skip", causes[0])

    recipe = _recipe_of(variant, dtype, small, ranks)
    rows = small_rows()
    size = recipe.train.global_batch
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    # With no start-up proof, an optimization that is wrong here fails and does not step aside.
    job = replace(resolve(recipe, target_of(ranks)), verdict=Verdict())
    with closing(Tuner(job, ranks)) as tuner:
        unproven = tuner.compile_kernels()
        if unproven:
            return CheckResult(name, "FAIL", f"these kernels stepped aside: {', '.join(unproven)}")
        sharded = _train_sharded(tuner, batches)
    plain = train_plain_peft(recipe, ranks.device, batches)
    return _judge(name, dtype, _relative_errors(sharded, plain))


def check_scaled_formats(ranks: Ranks) -> CheckResult:
    """Check that this device dequantizes every byte of the released formats as a CPU does."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    fp8_scale = torch.tensor([0.25]).view(torch.uint8)
    fp8_values = every_byte[every_byte % 128 < 127]  # the other two are NaN
    mxfp4_scales = every_byte[120:136]  # powers of two around 1, which fp16 holds too
    integer_scales = torch.full((16,), 0.25, dtype=torch.float16).view(torch.uint8)
    zero_points = every_byte[::35]
    integers = torch.cat([every_byte, zero_points, integer_scales])
    one_group: Json = {"out_features": 16, "in_features": 32, "code_bits": 4, "group_size": 32}
    data_by_layout = {
        AwqLayout(**one_group): integers,
        GptqLayout(**one_group, zero_points=ZeroPoints.LESS_ONE): integers,
        Fp8Layout((2, 127), (1, 1)): torch.cat([fp8_scale, fp8_values]),
        Mxfp4Layout((1, 2, 8)): torch.cat([mxfp4_scales, every_byte]),
    }

    dtype = torch.bfloat16 if target_of(ranks).ampere else torch.float16
    for layout, data in data_by_layout.items():
        on_device = replace(layout, dtype=dtype).dequantize(data.to(ranks.device))
        if not torch.equal(on_device.float().cpu(), layout.dequantize(data)):
            return CheckResult("fp8 and mxfp4", "FAIL", f"{layout.name} gives other values")
    return CheckResult("fp8 and mxfp4", "ok", "every value is exact")


def _recipe_of(variant: str, dtype: str, small: Recipe, ranks: Ranks) -> Recipe:
    """Return the `small` recipe with the keys of one of `VARIANTS`, in this dtype."""
    recipe = small
    if variant.startswith("experts"):
        recipe = on_the_mixture(small)
    changes: Changes = {
        "model.dtype": dtype,
        "adapter.init_from": str(first_adapter(recipe)),
        "zero.config": LOW_LOSS_SCALE,
        **VARIANTS[variant],
    }
    if variant == "split rows":
        changes["zero.sequence_parallel"] = ranks.size
    return recipe.changed(changes)


def _train_sharded(tuner: Tuner, batches: list[list[TokenRow]]) -> Learnt:
    global_batches = [_global_batch(tuner, rows) for rows in batches]
    if tuner.recipe.objective.has_reference:
        tuner.score_reference(global_batches)
    steps = [tuner.step(rows) for rows in global_batches]

    state = tuner.sharded.state
    norms = [math.nan if step.grad_norm is None else step.grad_norm for step in steps]
    return Learnt(
        losses=torch.tensor([step.loss for step in steps]),
        norms=torch.tensor(norms),
        gradient=flattened({name: state.read(name, "exp_avg") for name in state.shapes}),
        weights=flattened({name: state.read(name, "weight") for name in state.shapes}),
    )


def _global_batch(tuner: Tuner, rows: list[TokenRow]) -> Rows:
    """Return the rows in the form that the job trains on: pairs, two packs, or as they are."""
    recipe = tuner.job.recipe
    if recipe.objective.kind == "dpo":  # each row is preferred to the one before it
        examples = [sample.sequences[0] for sample in tuner.as_samples(rows)]
        return [Sample([chosen, rejected]) for rejected, chosen in pairwise(examples)]
    if recipe.data.packing:
        return [_pack(rows[:ROWS_IN_FIRST_PACK]), _pack(rows[ROWS_IN_FIRST_PACK:])]
    return rows


def _pack(rows: list[TokenRow]) -> TokenRow:
    pack: TokenRow = {"input_ids": [], "labels": [], "position_ids": []}
    for row in rows:
        pack["input_ids"] += row["input_ids"]
        pack["labels"] += row["labels"]
        pack["position_ids"] += range(len(row["input_ids"]))
    return pack


def _relative_errors(sharded: Learnt, plain: Learnt) -> dict[str, float]:
    return {
        "loss": float((sharded.losses / plain.losses - 1).abs().max()),
        "norm": float((sharded.norms / plain.norms - 1).abs().max()),
        "gradient": float((sharded.gradient - plain.gradient).norm() / plain.gradient.norm()),
        "adapter": float((sharded.weights - plain.weights).norm() / plain.weights.norm()),
    }


def _judge(name: str, dtype: str, errors: dict[str, float]) -> CheckResult:
    tolerance = TOLERANCES[dtype]
    limits = dict.fromkeys(errors, tolerance.gradient) | {"loss": tolerance.loss}
    wrong = [key for key, error in errors.items() if math.isnan(error) or error > limits[key]]

    shown = ", ".join(f"{key} {errors[key]:.0e}" for key in wrong or ("loss", "gradient"))
    summary = f"{dtype}, off plain PEFT by: {shown}"
    if wrong:
        summary += f" (limit {limits[wrong[0]]:g})"
    json_errors = {key: None if math.isnan(error) else error for key, error in errors.items()}
    return judged(name, not wrong, summary, dtype=dtype, errors=json_errors, limits=limits)
