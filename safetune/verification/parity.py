"""A few steps on the sharded model, beside plain PEFT in fp32 on the same device."""

from dataclasses import dataclass, replace
from itertools import chain, pairwise

import peft
import torch
from transformers import AutoModelForCausalLM

from safetune.cluster.ranks import Ranks, target_of
from safetune.data.sample import Sample
from safetune.model.weights.formats.fp8 import Fp8Layout
from safetune.model.weights.formats.mxfp4 import Mxfp4Layout
from safetune.proof.verdict import Verdict
from safetune.recipe.schema import Recipe
from safetune.resolve.job import resolve
from safetune.training.tuner import Rows, Tuner
from safetune.verification.fixtures import (
    LOW_LOSS_SCALE,
    TokenRow,
    first_adapter,
    on_the_mixture,
    small_rows,
)
from safetune.verification.results import VARIANTS, Result, judged

# The largest relative errors in the loss, and in the gradient and its norm.
TOLERANCES = {"fp32": (1e-4, 1e-3), "fp16": (2e-3, 0.02), "bf16": (1e-2, 0.08)}


@dataclass(frozen=True)
class Learnt:
    losses: torch.Tensor
    norms: torch.Tensor
    # Adam's running mean of it, flat. The weights would hide a gradient that is wrong by a factor.
    gradient: torch.Tensor
    weights: torch.Tensor


def check_parity(name: str, small: Recipe, ranks: Ranks) -> Result:
    variant, _, dtype = name.rpartition(" ")
    if dtype == "16-bit":
        dtype = "bf16" if target_of(ranks).ampere else "fp16"
    small = on_the_mixture(small) if variant.startswith("experts") else small
    if variant == "split rows":
        if ranks.size == 1:
            return Result(name, "skip", "it needs several ranks")
        small = small.changed({"zero.sequence_parallel": ranks.size})
    start = {
        "model.dtype": dtype,
        "adapter.init_from": str(first_adapter(small)),
        "zero.config": LOW_LOSS_SCALE,
    }
    recipe, rows, size = (
        small.changed(start | VARIANTS[variant]),
        small_rows(),
        small.train.global_batch,
    )
    batches = [rows[at : at + size] for at in range(0, len(rows), size)]
    ours, plain = _sharded(recipe, ranks, batches), _plain(recipe, ranks.device, batches)

    errors = {
        "loss": float((ours.losses / plain.losses - 1).abs().max()),
        "norm": float((ours.norms / plain.norms - 1).abs().max()),
        "gradient": float((ours.gradient - plain.gradient).norm() / plain.gradient.norm()),
        "adapter": float((ours.weights - plain.weights).norm() / plain.weights.norm()),
    }
    of_loss, of_gradient = TOLERANCES[dtype]
    limits = dict.fromkeys(errors, of_gradient) | {"loss": of_loss}
    wrong = [key for key in errors if not errors[key] <= limits[key]]  # NaN is wrong too
    shown = ", ".join(f"{key} {errors[key]:.0e}" for key in wrong or ("loss", "gradient"))
    summary = f"{dtype}, off plain PEFT by: {shown}" + (
        f" (limit {limits[wrong[0]]:g})" if wrong else ""
    )
    finite = {key: error if error == error else None for key, error in errors.items()}
    return judged(name, not wrong, summary, dtype=dtype, errors=finite, limits=limits)


def check_scaled_formats(ranks: Ranks) -> Result:
    """This device dequantizes every byte as a CPU does in fp32."""
    dtype = torch.bfloat16 if target_of(ranks).ampere else torch.float16
    every = torch.arange(256, dtype=torch.uint8)
    cases = {
        Fp8Layout((2, 127), (1, 1)): [
            torch.tensor([0.25]).view(torch.uint8),
            every[every % 128 < 127],
        ],
        Mxfp4Layout((1, 2, 8)): [every[120:136], every],
    }
    wrong = [
        layout.name
        for layout, parts in cases.items()
        if not torch.equal(
            replace(layout, dtype=dtype)
            .dequantize(torch.cat(parts).to(ranks.device))
            .float()
            .cpu(),
            layout.dequantize(torch.cat(parts)),
        )
    ]
    return judged(
        "fp8 and mxfp4",
        not wrong,
        f"{wrong[0]} gives other values" if wrong else "every value is exact",
    )


def _flat(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensors[name].detach().flatten().cpu() for name in sorted(tensors)])


def _pack(rows: list[TokenRow]) -> TokenRow:
    joined = {key: list(chain(*(row[key] for row in rows))) for key in ("input_ids", "labels")}
    return joined | {"position_ids": [place for row in rows for place in range(len(row["labels"]))]}


def _sharded(recipe: Recipe, ranks: Ranks, batches: list[list[TokenRow]]) -> Learnt:
    job = replace(
        resolve(recipe, target_of(ranks)), verdict=Verdict()
    )  # with every memory saver, proven or not
    tuner = Tuner(job, ranks)
    given: list[Rows] = [
        [_pack(rows[:3]), _pack(rows[3:])] if recipe.data.packing else rows for rows in batches
    ]
    if recipe.objective.kind == "dpo":  # each row is preferred to the one before it
        alone = [[sample.sequences[0] for sample in tuner.as_samples(rows)] for rows in batches]
        given = [[Sample([row, before]) for before, row in pairwise(rows)] for rows in alone]
        tuner.score_reference(given)
    steps = [tuner.step(rows) for rows in given]
    state = tuner.sharded.state
    losses = torch.tensor([step.loss for step in steps])
    norms = torch.tensor(
        [torch.nan if step.grad_norm is None else step.grad_norm for step in steps]
    )
    gradient, weights = (
        _flat({name: state.read(name, k) for name in state.shapes}) for k in ("exp_avg", "weight")
    )
    tuner.close()
    return Learnt(losses, norms, gradient, weights)


def _supervised(row: TokenRow) -> int:
    return sum(label != -100 for label in row["labels"][1:])


def _summed_losses(model: peft.PeftModel, rows: list[TokenRow]) -> torch.Tensor:
    means = (
        model(**{key: torch.tensor([row[key]], device=model.device) for key in row}).loss
        for row in rows
    )
    return torch.stack([mean * _supervised(row) for mean, row in zip(means, rows, strict=True)])


def _plain(recipe: Recipe, device: torch.device, batches: list[list[TokenRow]]) -> Learnt:
    """Each row alone, through transformers' own forward pass and loss."""
    spelt_out = {
        "attn_implementation": "eager",
        "experts_implementation": "eager",
    } | recipe.model.config
    base = AutoModelForCausalLM.from_pretrained(
        recipe.model.path, dtype=torch.float32, **spelt_out
    ).to(device)
    if recipe.model.quantize != "none":
        import bitsandbytes.functional as bnb

        for weight in [weight for name, weight in base.named_parameters() if "_proj" in name]:
            packed = bnb.quantize_4bit(
                weight.data.view(1, -1), quant_type="nf4", compress_statistics=True
            )
            weight.data = bnb.dequantize_4bit(*packed).reshape(weight.shape)
    model = peft.PeftModel.from_pretrained(base, str(recipe.adapter.init_from), is_trainable=True)
    trained = {
        name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad
    }
    optimizer = torch.optim.AdamW(
        trained.values(), lr=recipe.train.lr, eps=recipe.train.eps, weight_decay=0.0
    )
    losses, norms = [], []
    with torch.no_grad():
        references = [
            _summed_losses(model, rows) if recipe.objective.kind == "dpo" else None
            for rows in batches
        ]
    for rows, reference in zip(batches, references, strict=True):
        sums = _summed_losses(model, rows)
        if reference is None:
            loss = sums.sum() / sum(map(_supervised, rows))
        else:
            rewards = recipe.objective.beta * (reference - sums)
            loss = torch.log1p(torch.exp(-rewards.diff())).mean()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), recipe.train.clip).item())
        optimizer.step()
        optimizer.zero_grad()
    means_of_gradients = {name: optimizer.state[p]["exp_avg"] for name, p in trained.items()}
    return Learnt(
        torch.tensor(losses), torch.tensor(norms), _flat(means_of_gradients), _flat(trained)
    )
