"""What only the loaded model can show. `proof.py` shows the rest on a thin copy, before any weight is read."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError
from safetune.proof.prove import not_causal_error
from safetune.resolve.job import Job

ROUNDING = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2}  # of a loss, relative


def check_loaded_model(job: Job, loss_of: Callable[[Example], float], has_experts: bool) -> None:
    recipe = job.recipe
    if job.verdict and not job.verdict.checked and job.modality.generates:
        labels = np.array([IGNORE, 4, 5, IGNORE, IGNORE, IGNORE])
        rows = (np.array([3, 4, 5, token, token, token]) for token in (6, 7))
        one, other = (
            loss_of(replace(job.modality.blank(6), input_ids=ids, labels=labels)) for ids in rows
        )
        if abs(one - other) > (1e-5 if recipe.model.dtype == "fp32" else 5e-3) * one:
            raise not_causal_error(recipe, job.base)
    if recipe.data.packing:  # the second row of a pack must not see the first
        second, positions = np.array([3, 4, 5, 6]), np.array([0, 1, 2, 0, 1, 2, 3])
        packs = [
            Example(np.append([t] * 3, second), np.array([IGNORE] * 4 + [4, 5, 6]), positions)
            for t in (7, 8)
        ]
        one, other, alone = map(loss_of, (*packs, Example(second, second)))
        exact = recipe.model.dtype == "fp32" and not recipe.train.tf32
        # Experts take both rows' tokens in one product, so there the first row changes how the second is rounded.
        rounding = (
            ROUNDING["fp16" if recipe.train.tf32 else recipe.model.dtype] if has_experts else 1e-6
        )
        if (
            abs(one - other) > rounding * one
            or abs(one - alone) > (1e-4 if exact else 5e-2) * alone
        ):
            raise UserError(
                f"data.packing: in {recipe.model.path}, packed rows are not kept apart. Set it to false."
            )
