"""The objectives' formulas on plain PEFT, a row at a time, with nothing of safetune.

Each formula returns a batch's loss and its metrics. The rows are model-written.
"""

import torch
import torch.nn.functional as F
from models import byte_tokenizer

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
    """Return those of the prompt after its first token, and those of the answer and its end."""
    prompt_ids = TOKENIZER.encode(prompt)
    ids = torch.tensor([*prompt_ids, *TOKENIZER.encode(answer), TOKENIZER.eos_token_id])
    logits = model(input_ids=ids[None]).logits[0, -len(ids) : -1]
    log_probs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    answer_start = len(prompt_ids) - 1
    return log_probs[:answer_start], log_probs[answer_start:]


def log_ratio(model, reference, prompt, answer):
    """Return, for each token of the answer, the model's log-probability less the reference's."""
    _, of_model = token_log_probs(model, prompt, answer)
    _, of_reference = token_log_probs(reference, prompt, answer)
    return of_model - of_reference.detach()


def pairwise(
    model,
    reference,
    batch,
    kind,
    beta=0.1,
    label_smoothing=0.0,
    loss_type="sigmoid",
    sft_weight=0.0,
    simpo_gamma=0.5,
    **unused,
):
    """DPO, IPO, SimPO or ORPO."""
    has_reference = kind in ("dpo", "ipo")
    losses = []
    margins = []
    supervised = []
    for pair in batch:
        prompt, chosen = token_log_probs(model, pair["prompt"], pair["chosen"])
        _, rejected = token_log_probs(model, pair["prompt"], pair["rejected"])
        if kind == "orpo":
            supervised.append(prompt)
        supervised.append(chosen)
        if has_reference:
            chosen = log_ratio(model, reference, pair["prompt"], pair["chosen"])
            rejected = log_ratio(model, reference, pair["prompt"], pair["rejected"])
        mean_gap = chosen.mean() - rejected.mean()
        if has_reference:
            margin = beta * (chosen.sum() - rejected.sum())
        else:
            margin = beta * mean_gap
        margins.append(margin)

        if kind == "ipo":
            loss = (mean_gap - 1 / (2 * beta)) ** 2
        elif kind == "orpo":
            loss = -beta * torch.log(_odds(chosen) / (_odds(chosen) + _odds(rejected)))
        elif loss_type == "robust":
            as_labelled = (1 - label_smoothing) * F.softplus(-margin)
            flipped = label_smoothing * F.softplus(margin)
            loss = (as_labelled - flipped) / (1 - 2 * label_smoothing)
        else:
            logit = margin if kind == "dpo" else margin - simpo_gamma
            loss = F.binary_cross_entropy_with_logits(logit, torch.tensor(1 - label_smoothing))
        losses.append(loss)

    if kind == "orpo":
        sft_weight = 1
    sft_loss = -torch.cat(supervised).mean()
    return torch.stack(losses).mean() + sft_weight * sft_loss, of_margins(margins)


def _odds(log_probs):
    probability = log_probs.mean().exp()
    return probability / (1 - probability)


def of_margins(margins):
    margins = torch.stack(margins).detach()
    return {
        "reward_margin": margins.mean().item(),
        "reward_accuracy": (margins > 1e-4).float().mean().item(),
    }


def kto(model, reference, batch, kind, beta=0.1, desirable_weight=1.0, undesirable_weight=1.0):
    def ratio(asked, answered):
        return log_ratio(model, reference, asked["prompt"], answered["completion"]).sum()

    # The KL divergence is estimated on each prompt with the answer of the row before it.
    mismatched = zip(batch, [batch[-1], *batch[:-1]], strict=True)
    divergence = max(sum(ratio(*rows).item() for rows in mismatched) / len(batch), 0)
    losses = []
    for row in batch:
        advantage = beta * (ratio(row, row) - divergence)
        if row["label"]:
            losses.append(desirable_weight * (1 - torch.sigmoid(advantage)))
        else:
            losses.append(undesirable_weight * (1 - torch.sigmoid(-advantage)))
    return torch.stack(losses).mean(), {"kl": divergence}


def logits_of(model, text):
    return model(input_ids=torch.tensor([TOKENIZER.encode(text)])).logits[0]


def reward(model, reference, batch, kind, center_rewards_coefficient=0.0):
    losses = []
    margins = []
    for pair in batch:
        chosen = logits_of(model, f"{pair['prompt']}{pair['chosen']}</s>")[0]
        rejected = logits_of(model, f"{pair['prompt']}{pair['rejected']}</s>")[0]
        centering = center_rewards_coefficient * (chosen + rejected) ** 2
        losses.append(F.softplus(rejected - chosen) + centering)
        margins.append(chosen - rejected)
    return torch.stack(losses).mean(), of_margins(margins)


def classify(model, reference, batch, kind, label_smoothing=0.0):
    logits = torch.stack([logits_of(model, row["text"]) for row in batch])
    labels = torch.tensor([CLASSES.index(row["label"]) for row in batch])
    guesses = logits.argmax(1)
    scores = [_f1(labels, guesses, label) for label in {*labels.tolist(), *guesses.tolist()}]
    metrics = {
        "accuracy": (guesses == labels).float().mean().item(),
        "macro_f1": sum(scores) / len(scores),
    }
    return F.cross_entropy(logits, labels, label_smoothing=label_smoothing), metrics


def _f1(labels, guesses, label):
    hits = int(((labels == label) & (guesses == label)).sum())
    if not hits:
        return 0
    precision = hits / int((guesses == label).sum())
    recall = hits / int((labels == label).sum())
    return 2 * precision * recall / (precision + recall)


def rows_for(kind):
    return {"kto": UNPAIRED, "classify": LABELLED}.get(kind, PAIRS)


def loss_of(model, reference, batch, objective):
    """Return the loss and the metrics of a batch, under a recipe's `objective` section."""
    formula = {"kto": kto, "reward": reward, "classify": classify}.get(objective["kind"], pairwise)
    return formula(model, reference, batch, **objective)
