"""Distillation as its formulas say, on whole logits and with nothing of safetune."""

import torch
import torch.nn.functional as F


def token_values(
    logits,
    teacher_logits,
    targets,
    divergence="forward_kl",
    jsd_beta=0.5,
    temperature=1.0,
    label_share=0.0,
    top_k=None,
):
    """Return each token's loss and metrics by name, from logits of [tokens, a vocabulary]."""
    shared = min(logits.shape[1], teacher_logits.shape[1])
    logits = logits[:, :shared].double()
    teacher_logits = teacher_logits[:, :shared].double()
    q = (logits / temperature).softmax(1)
    p = (teacher_logits / temperature).softmax(1)
    if top_k:
        ids = p.topk(top_k).indices
        q = _with_the_rest(q.gather(1, ids))
        p = _with_the_rest(p.gather(1, ids))

    mixture = jsd_beta * p + (1 - jsd_beta) * q
    divergences = {
        "forward_kl": _kl(p, q),
        "reverse_kl": _kl(q, p),
        "jsd": jsd_beta * _kl(p, mixture) + (1 - jsd_beta) * _kl(q, mixture),
    }
    label_loss = F.cross_entropy(logits, targets, reduction="none")
    return {
        "loss": (1 - label_share) * divergences[divergence] + label_share * label_loss,
        "kl": _kl(p, q),
        "agreement": (logits.argmax(1) == teacher_logits.argmax(1)).double(),
        "label_loss": label_loss,
    }


def row_values(model, teacher, row, **settings):
    """Return `token_values` for the supervised tokens of one unpadded row."""
    ids = torch.tensor([row["input_ids"]])
    targets = torch.tensor(row["labels"][1:])
    supervised = targets != -100
    with torch.no_grad():
        teacher_logits = teacher(input_ids=ids).logits[0, :-1][supervised]
    logits = model(input_ids=ids).logits[0, :-1][supervised]
    return token_values(logits, teacher_logits, targets[supervised], **settings)


def summed_loss(teacher, settings, model, row):
    """With its first two arguments given, this is a `loss` for `plain.train`."""
    losses = row_values(model, teacher, row, **settings)["loss"]
    return losses.sum(), len(losses)


def _with_the_rest(probabilities):
    return torch.cat([probabilities, 1 - probabilities.sum(1, keepdim=True)], dim=1)


def _kl(first, second):
    return (first * (first / second).log()).sum(1)
