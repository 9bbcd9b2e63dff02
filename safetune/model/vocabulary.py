"""Finds the special tokens of a chat template that a base model has rows for but never learnt."""

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, QUESTION, form_of
from safetune.errors import UserError
from safetune.model.weights.stored import Stored

ORDINARY_ROWS = 16  # are read to learn the usual length of a row
SPARE_ROWS = 8  # of special tokens that the template does not use, to compare with
NEAR_ZERO = 1e-3  # of the usual length
NEARLY_EQUAL = 0.01  # of the row's own length


def refuse_untrained_tokens(
    tokenizer: PreTrainedTokenizerBase, embedding: Stored, trained: tuple[int, ...]
) -> None:
    """Refuse a chat template whose special tokens have untrained rows in the `embedding`.

    Pretraining leaves a row that it never saw near zero, or equal to the other rows that it never
    saw. The tokens in `trained` are not checked, since this run trains their rows.
    """
    vocab_size = embedding.shape[0]
    special = {token for token in tokenizer.added_tokens_decoder if token < vocab_size}
    used = special & _tokens_of_a_chat(tokenizer)
    likely_unseen = [*sorted(special - used)[-SPARE_ROWS:], vocab_size - 1]
    ordinary = range(vocab_size // 4, vocab_size // 4 + ORDINARY_ROWS)
    usual_length = embedding.select_rows(ordinary).norm(dim=1).median()

    untrained = []
    for token in sorted(used - set(trained)):
        is_near_zero = embedding.select_rows([token]).norm() < NEAR_ZERO * usual_length
        if is_near_zero or _has_a_twin(embedding, token, likely_unseen):
            untrained.append(tokenizer.convert_ids_to_tokens(token))
    if untrained:
        raise UserError(
            f"The chat template uses {', '.join(untrained)}, which this model never learnt. "
            f"Train their rows with model.new_tokens={untrained}, "
            "or use the model's instruction-tuned version."
        )


def _tokens_of_a_chat(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    messages = [QUESTION | {"content": "a"}, ANSWER | {"content": "b"}]
    chat = form_of(tokenizer.get_chat_template()).shaped(messages)
    return set(tokenizer.apply_chat_template(chat, return_dict=False))


def _has_a_twin(embedding: Stored, token: int, candidates: list[int]) -> bool:
    """Return whether the row of another token among `candidates` is nearly equal to this one's."""
    others = [candidate for candidate in candidates if candidate != token]
    if not others:
        return False
    row = embedding.select_rows([token])
    distances = (embedding.select_rows(others) - row).norm(dim=1)
    return bool(distances.min() < NEARLY_EQUAL * row.norm())
