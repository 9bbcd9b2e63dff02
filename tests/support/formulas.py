"""The objectives' formulas on plain PEFT, a row at a time, with nothing of safetune. Rows are model-written."""

import torch
import torch.nn.functional as F

from support.models import byte_tokenizer

TOKENIZER = byte_tokenizer()
PAIRS = [
    {
        "prompt": f"{'so ' * (n % 4)}{n} + 1 =",
        "chosen": f" {n + 1}{'!' * (n % 3)}",
        "rejected": " no idea at all"[: n + 2],
    }
    for n in range(11)
]
UNPAIRED = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if n % 3 else "rejected"],
        "label": bool(n % 3),
    }
    for n, pair in enumerate(PAIRS)
]
CLASSES = ["many", "none", "one"]
LABELLED = [
    {"text": pair["prompt"] + pair["chosen"], "label": CLASSES[n % 3 - 1]}
    for n, pair in enumerate(PAIRS)
]


def token_log_probs(model, prompt, answer):
    """Those of the prompt but for its first token, and those of the answer with its end token."""
    asked = TOKENIZER.encode(prompt)
    ids = torch.tensor([*asked, *TOKENIZER.encode(answer), 2])
    each = (
        model(input_ids=ids[None])
        .logits[0, -len(ids) : -1]
        .log_softmax(-1)
        .gather(1, ids[1:, None])[:, 0]
    )
    return each[: len(asked) - 1], each[len(asked) - 1 :]


def log_ratio(model, reference, prompt, answer):
    return (
        token_log_probs(model, prompt, answer)[1]
        - token_log_probs(reference, prompt, answer)[1].detach()
    )


def pairwise(
    model,
    reference,
    batch,
    kind,
    beta=0.1,
    label_smoothing=0.0,
    loss_type="sigmoid",
    sft_weight=0.0,
    **own,
):
    losses, margins, learnt = [], [], []
    for pair in batch:
        (prompt, good), (_, bad) = (
            token_log_probs(model, pair["prompt"], pair[k]) for k in ("chosen", "rejected")
        )
        learnt += [prompt, good] if kind == "orpo" else [good]
        if kind in ("dpo", "ipo"):
            good, bad = (
                log_ratio(model, reference, pair["prompt"], pair[key])
                for key in ("chosen", "rejected")
            )
        total, mean, flip = (
            beta * (good.sum() - bad.sum()),
            good.mean() - bad.mean(),
            label_smoothing,
        )
        margins.append(total if kind in ("dpo", "ipo") else beta * mean)
        if kind == "ipo":
            losses.append((mean - 1 / (2 * beta)) ** 2)
        elif kind == "orpo":
            odds = [side.mean().exp() / (1 - side.mean().exp()) for side in (good, bad)]
            losses.append(-beta * torch.log(odds[0] / (odds[0] + odds[1])))
        elif loss_type == "robust":
            losses.append(
                ((1 - flip) * F.softplus(-total) - flip * F.softplus(total)) / (1 - 2 * flip)
            )
        else:
            logit = total if kind == "dpo" else beta * mean - own.get("simpo_gamma", 0.5)
            losses.append(F.binary_cross_entropy_with_logits(logit, torch.tensor(1 - flip)))
    loss = (
        torch.stack(losses).mean()
        - (1 if kind == "orpo" else sft_weight) * torch.cat(learnt).mean()
    )
    return loss, of_margins(margins)


def of_margins(margins):
    margins = torch.stack(margins).detach()
    return {
        "reward_margin": margins.mean().item(),
        "reward_accuracy": (margins > 1e-4).float().mean().item(),
    }


def kto(model, reference, batch, kind, beta=0.1, desirable_weight=1.0, undesirable_weight=1.0):
    def ratio(asked, answered):
        return log_ratio(model, reference, asked["prompt"], answered["completion"]).sum()

    others = zip(batch, [batch[-1], *batch[:-1]], strict=True)
    divergence = max(sum(ratio(*rows).item() for rows in others) / len(batch), 0)
    losses = [
        desirable_weight * (1 - torch.sigmoid(beta * (ratio(row, row) - divergence)))
        if row["label"]
        else undesirable_weight * (1 - torch.sigmoid(beta * (divergence - ratio(row, row))))
        for row in batch
    ]
    return torch.stack(losses).mean(), {"kl": divergence}


def logits_of(model, text):
    return model(input_ids=torch.tensor([TOKENIZER.encode(text)])).logits[0]


def reward(model, reference, batch, kind, center_rewards_coefficient=0.0):
    sides = [
        [logits_of(model, f"{pair['prompt']}{pair[key]}</s>")[0] for key in ("chosen", "rejected")]
        for pair in batch
    ]
    losses = [
        F.softplus(bad - good) + center_rewards_coefficient * (good + bad) ** 2
        for good, bad in sides
    ]
    return torch.stack(losses).mean(), of_margins([good - bad for good, bad in sides])


def classify(model, reference, batch, kind, label_smoothing=0.0):
    logits = torch.stack([logits_of(model, row["text"]) for row in batch])
    labels = torch.tensor([CLASSES.index(row["label"]) for row in batch])
    guesses, scores = logits.argmax(1), []
    for label in {*labels.tolist(), *guesses.tolist()}:
        hits = int(((labels == label) & (guesses == label)).sum())
        precision, recall = (
            hits / max(int((side == label).sum()), 1) for side in (guesses, labels)
        )
        scores.append(2 * precision * recall / (precision + recall) if hits else 0)
    metrics = {
        "accuracy": (guesses == labels).float().mean().item(),
        "macro_f1": sum(scores) / len(scores),
    }
    return F.cross_entropy(logits, labels, label_smoothing=label_smoothing), metrics


def rows_for(kind):
    return {"kto": UNPAIRED, "classify": LABELLED}.get(kind, PAIRS)


def loss_of(model, reference, batch, objective):
    formula = {"kto": kto, "reward": reward, "classify": classify}.get(objective["kind"], pairwise)
    return formula(model, reference, batch, **objective)
