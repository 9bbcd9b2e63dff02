"""New tokens, of which only the rows in the embedding and in the head are trained."""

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
    """Return PEFT's `trainable_token_indices` that trains these tokens in embedding and head."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return list(ids)  # PEFT follows the tie
    paths = [path for path, module in model.named_modules() if module in (embedding, head)]
    return {path: list(ids) for path in paths}


def trained_rows(layer: TrainableTokensLayer) -> nn.Parameter:
    """Return the trained [new tokens, width], which both ends of a tie share."""
    return layer.trainable_tokens_delta[DEFAULT]


def new_ids(layer: TrainableTokensLayer, device: torch.device) -> torch.Tensor:
    """Return the [new tokens] ids. They are sent to the device only once."""
    if "token_ids" not in vars(layer):
        layer.token_ids = to_device(torch.tensor(layer.token_indices[DEFAULT]), device)
    return layer.token_ids


def forward(layer: TrainableTokensLayer, x: torch.Tensor) -> torch.Tensor:
    """Compute an embedding, [...] -> [..., width], or a head, [..., width] -> [..., vocabulary].

    The new tokens' results are put into the frozen layer's. PEFT copies the whole table instead,
    and makes a gradient as large.
    """
    output = layer.base_layer(x)
    is_head = x.is_floating_point()
    if is_head:
        return output.index_copy(-1, new_ids(layer, x.device), new_logits(layer, x))
    rows = trained_rows(layer)
    is_new, row_index = (x[..., None] == new_ids(layer, x.device)).max(dim=-1)
    scale: torch.Tensor = getattr(layer.base_layer, "embed_scale", 1.0)
    if torch.is_tensor(scale):
        scale = scale.to(rows.dtype)
    return torch.where(is_new[..., None], F.embedding(row_index, rows) * scale, output)


def new_logits(head: TrainableTokensLayer, x: torch.Tensor) -> torch.Tensor:
    """Compute the new tokens' logits: [..., width] -> [..., new tokens]."""
    bias = head.base_layer.bias
    if bias is not None:
        bias = bias[new_ids(head, x.device)]
    return F.linear(x, trained_rows(head), bias)


def written_into(piece: torch.Tensor, first: int, layer: TrainableTokensLayer) -> torch.Tensor:
    """Return a [tokens, width] piece of the table, from token `first` on, with its trained rows.

    The piece itself is not changed, and the rows get no gradient through the result.
    """
    tokens_in_piece = range(first, first + len(piece))
    tokens = layer.token_indices[DEFAULT]
    row_indices = [index for index, token in enumerate(tokens) if token in tokens_in_piece]
    if not row_indices:
        return piece
    selection = to_device(torch.tensor(row_indices), piece.device)
    places = new_ids(layer, piece.device)[selection] - first
    return piece.index_copy(0, places, trained_rows(layer).detach()[selection])


def first_values(layer: TrainableTokensLayer, table: Stored) -> torch.Tensor:
    """Return the new tokens' rows of the base's table, as [new tokens, width] in fp32."""
    return table.select_rows(layer.token_indices[DEFAULT])


def merged(layer: TrainableTokensLayer, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return an fp32 copy of the table with the trained `rows` in it. PEFT makes several copies."""
    ids = torch.tensor(layer.token_indices[DEFAULT])
    return table.to(torch.float32, copy=True).index_copy_(0, ids, rows.float())
