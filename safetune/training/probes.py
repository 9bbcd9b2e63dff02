"""Checks that only the loaded model can answer. The start-up proof does the rest on a thin copy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError
from safetune.proof.prove import not_causal_error
from safetune.resolve.job import Job

LossOf = Callable[[Example], float]
ROUNDING = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2}  # of a loss, relative


def check_loaded_model(job: Job, loss_of: LossOf, has_experts: bool) -> None:
    """Raise `UserError` if the model is not causal, or lets packed rows see each other."""
    had_no_thin_copy = job.verdict is not None and not job.verdict.checked
    if had_no_thin_copy and job.modality.generates:
        _check_causal(job, loss_of)
    if job.recipe.data.packing:
        _check_packing(job, loss_of, has_experts)


def _check_causal(job: Job, loss_of: LossOf) -> None:
    """The loss of a row's first tokens must not depend on its last ones."""

    def loss_before(token: int) -> float:
        ids = np.array([3, 4, 5, token, token, token])
        labels = np.array([IGNORE, 4, 5, IGNORE, IGNORE, IGNORE])
        return loss_of(replace(job.modality.blank(6), input_ids=ids, labels=labels))

    loss = loss_before(6)
    other_loss = loss_before(7)
    tolerance = 1e-5 if job.recipe.model.dtype == "fp32" else 5e-3
    if abs(loss - other_loss) > tolerance * loss:
        raise not_causal_error(job.recipe, job.base)


def _check_packing(job: Job, loss_of: LossOf, has_experts: bool) -> None:
    """The loss of a pack's second row must be that of the row alone, whatever the first is."""
    recipe = job.recipe
    second_row = np.array([3, 4, 5, 6])

    def loss_after(token: int) -> float:
        ids = np.append([token] * 3, second_row)
        labels = np.array([IGNORE] * 4 + [4, 5, 6])
        return loss_of(Example(ids, labels, position_ids=np.array([0, 1, 2, 0, 1, 2, 3])))

    packed = loss_after(7)
    packed_otherwise = loss_after(8)
    alone = loss_of(Example(second_row, second_row))

    # Experts take both rows' tokens in one product, so the first changes how the second is rounded.
    between_packs = 1e-6
    if has_experts:
        precision = "fp16" if recipe.train.tf32 else recipe.model.dtype
        between_packs = ROUNDING[precision]
    is_exact = recipe.model.dtype == "fp32" and not recipe.train.tf32
    against_alone = 1e-4 if is_exact else 5e-2

    sees_first_row = abs(packed - packed_otherwise) > between_packs * packed
    differs_from_alone = abs(packed - alone) > against_alone * alone
    if sees_first_row or differs_from_alone:
        raise UserError(
            f"data.packing: in {recipe.model.path}, packed rows are not kept apart. "
            "Set it to false."
        )
