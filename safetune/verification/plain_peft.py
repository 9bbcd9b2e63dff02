"""The reference of the parity checks: plain PEFT in fp32, unsharded, on one row at a time."""

from dataclasses import dataclass

import peft
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from safetune.data.sample import IGNORE
from safetune.recipe.schema import Recipe
from safetune.verification.fixtures import TokenRow


@dataclass(frozen=True)
class Learnt:
    """What a few steps of training gave. All four tensors are flat, and on the host."""

    losses: torch.Tensor  # of each step
    norms: torch.Tensor  # of each step's gradient, before clipping
    # Adam's running mean of the gradient. The weights would hide one that is wrong by a factor.
    gradient: torch.Tensor
    weights: torch.Tensor  # of the adapter, at the end


def flattened(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the tensors' values end to end on the host, in the order of their names."""
    return torch.cat([tensors[name].detach().flatten().cpu() for name in sorted(tensors)])


def train_plain_peft(recipe: Recipe, device: torch.device, batches: list[list[TokenRow]]) -> Learnt:
    """Take a step on each batch, through transformers' own forward pass and loss.

    For DPO, each row of a batch is preferred to the one before it.
    """
    model = _load_model(recipe, device)
    trained = {
        name.replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    optimizer = torch.optim.AdamW(
        trained.values(), lr=recipe.train.lr, eps=recipe.train.eps, weight_decay=0.0
    )
    is_dpo = recipe.objective.kind == "dpo"
    reference_losses = []
    if is_dpo:
        with torch.no_grad():
            reference_losses = [_summed_losses(model, rows) for rows in batches]

    losses = []
    norms = []
    for step, rows in enumerate(batches):
        row_losses = _summed_losses(model, rows)
        if is_dpo:
            rewards = recipe.objective.beta * (reference_losses[step] - row_losses)
            loss = torch.log1p(torch.exp(-rewards.diff())).mean()
        else:
            loss = row_losses.sum() / sum(map(_supervised_tokens, rows))
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(trained.values(), recipe.train.clip).item())
        optimizer.step()
        optimizer.zero_grad()

    mean_gradients = {name: optimizer.state[weight]["exp_avg"] for name, weight in trained.items()}
    return Learnt(
        losses=torch.tensor(losses),
        norms=torch.tensor(norms),
        gradient=flattened(mean_gradients),
        weights=flattened(trained),
    )


def _load_model(recipe: Recipe, device: torch.device) -> peft.PeftModel:
    base = AutoModelForCausalLM.from_pretrained(
        recipe.model.path,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        **recipe.model.config,
    ).to(device)
    if recipe.model.quantize != "none":
        _round_to_nf4(base)
    return peft.PeftModel.from_pretrained(base, str(recipe.adapter.init_from), is_trainable=True)


def _round_to_nf4(model: nn.Module) -> None:
    """Give each projection's weight the values that bitsandbytes' nf4 holds, still in fp32."""
    import bitsandbytes.functional as bnb  # slow to import

    for name, weight in model.named_parameters():
        if "_proj" in name:
            packed, state = bnb.quantize_4bit(
                weight.data.view(1, -1), quant_type="nf4", compress_statistics=True
            )
            weight.data = bnb.dequantize_4bit(packed, state).reshape(weight.shape)


def _supervised_tokens(row: TokenRow) -> int:
    return sum(1 for label in row["labels"][1:] if label != IGNORE)


def _summed_losses(model: peft.PeftModel, rows: list[TokenRow]) -> torch.Tensor:
    """Return each row's loss, summed over its supervised tokens: [rows]."""
    sums = []
    for row in rows:
        inputs = {key: torch.tensor([values], device=model.device) for key, values in row.items()}
        sums.append(model(**inputs).loss * _supervised_tokens(row))
    return torch.stack(sums)
