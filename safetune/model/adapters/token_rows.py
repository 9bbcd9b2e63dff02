"""New tokens: only their rows of the embedding and the head are trained."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.device import to_device
from safetune.model.adapters.lora import DEFAULT
from safetune.model.weights.stored import Stored


def indices(model: PreTrainedModel, ids: Sequence[int]) -> list[int] | dict[str, list[int]]:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or ends[0].weight is ends[1].weight:
        return list(ids)  # PEFT follows the tie
    return {name: list(ids) for name, module in model.named_modules() if module in ends}


def forward(layer: TrainableTokensLayer, x: torch.Tensor) -> torch.Tensor:
    """Use the trained rows. PEFT copies the whole embedding, and makes a gradient as large."""
    rows, output = layer.trainable_tokens_delta[DEFAULT], layer.base_layer(x)
    if x.is_floating_point():  # the head
        return output.index_copy(-1, new_ids(layer, x.device), new_logits(layer, x))
    found, index = (x[..., None] == new_ids(layer, x.device)).max(dim=-1)
    scale: torch.Tensor = getattr(layer.base_layer, "embed_scale", 1.0)
    scale = scale.to(rows.dtype) if torch.is_tensor(scale) else scale
    return torch.where(found[..., None], F.embedding(index, rows) * scale, output)


def new_ids(layer: TrainableTokensLayer, device: torch.device) -> torch.Tensor:
    if "token_ids" not in vars(layer):
        layer.token_ids = to_device(torch.tensor(layer.token_indices[DEFAULT]), device)
    return layer.token_ids


def new_logits(head: TrainableTokensLayer, x: torch.Tensor) -> torch.Tensor:
    bias = head.base_layer.bias
    return F.linear(x, trained_rows(head), None if bias is None else bias[new_ids(head, x.device)])


def written_into(piece: torch.Tensor, first: int, layer: TrainableTokensLayer) -> torch.Tensor:
    """A piece of the table that begins at token `first`, with the trained rows that fall in it."""
    own = [
        at
        for at, token in enumerate(layer.token_indices[DEFAULT])
        if first <= token < first + len(piece)
    ]
    if not own:
        return piece
    places = to_device(torch.tensor(own), piece.device)
    return piece.index_copy(
        0, new_ids(layer, piece.device)[places] - first, trained_rows(layer).detach()[places]
    )


def trained_rows(layer: TrainableTokensLayer) -> nn.Parameter:
    """[new tokens, width], which both ends of a tie share."""
    return layer.trainable_tokens_delta[DEFAULT]


def first_values(layer: TrainableTokensLayer, table: Stored) -> torch.Tensor:
    width = table.shape[1]
    return torch.stack(
        [table.read(row * width, (row + 1) * width).float() for row in layer.token_indices[DEFAULT]]
    )


def merged(layer: TrainableTokensLayer, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Without PEFT's several copies of the whole embedding."""
    return table.to(torch.float32, copy=True).index_copy_(
        0, torch.tensor(layer.token_indices[DEFAULT]), rows.float()
    )
