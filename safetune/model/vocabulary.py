"""Finds the special tokens of a chat template that a base model has rows for but never learnt."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, QUESTION, form_of
from safetune.errors import UserError
from safetune.model.weights.stored import Stored


def refuse_untrained_tokens(
    tokenizer: PreTrainedTokenizerBase, embedding: Stored, trained: tuple[int, ...]
) -> None:
    """Pretraining leaves a row that it never saw near zero, or the same as the other rows that it never saw."""
    count, width = embedding.shape
    exchange = form_of(tokenizer.get_chat_template()).shaped(
        [QUESTION | {"content": "a"}, ANSWER | {"content": "b"}]
    )
    special = {token for token in tokenizer.added_tokens_decoder if token < count}
    used = special & set(tokenizer.apply_chat_template(exchange, return_dict=False))

    def rows(tokens: Iterable[int]) -> torch.Tensor:
        return torch.stack(
            [embedding.read(token * width, (token + 1) * width).float() for token in tokens]
        )

    usual = rows(range(count // 4, count // 4 + 16)).norm(dim=1).median()
    spare, untrained = sorted(special - used)[-8:], []
    for token in sorted(used - set(trained)):
        row, others = rows([token])[0], [other for other in (*spare, count - 1) if other != token]
        twin = others and (rows(others) - row).norm(dim=1).min() < 0.01 * row.norm()
        if twin or row.norm() < 1e-3 * usual:
            untrained.append(tokenizer.convert_ids_to_tokens(token))
    if untrained:
        cure = f"Train their rows with model.new_tokens={untrained}, or use the model's instruction-tuned version."
        raise UserError(
            f"The chat template uses {', '.join(untrained)}, which this model never learnt. {cure}"
        )
