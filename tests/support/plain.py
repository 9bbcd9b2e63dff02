"""The reference: plain PEFT and plain torch in one process, with nothing of safetune."""

import peft
import torch
import transformers as hf
from safetensors.torch import load_file


def base_model(folder, quantize=None, double=True):
    """With `quantize`, the linear layers hold what bitsandbytes makes of them."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    layers = [
        module for module in model.modules() if isinstance(module, torch.nn.Linear | hf.Conv1D)
    ]
    if quantize:
        round_to_four_bits(
            [layer for layer in layers if layer is not model.get_output_embeddings()],
            quantize,
            double,
        )
    return model


def round_to_four_bits(layers, kind, double):
    import bitsandbytes.functional as bnb

    for layer in layers:
        conv = isinstance(layer, hf.Conv1D)
        weight = (layer.weight.data.T if conv else layer.weight.data).contiguous()
        packed, state = bnb.quantize_4bit(
            weight.view(1, -1), quant_type=kind, compress_statistics=double
        )
        rounded = bnb.dequantize_4bit(packed, state).view(weight.shape)
        layer.weight.data = rounded.T.contiguous() if conv else rounded


def adapted(model, config=None, seed=0, **lora):
    torch.manual_seed(seed)
    options = {
        "r": 4,
        "lora_alpha": 32,
        "target_modules": "all-linear",
        "task_type": "CAUSAL_LM",
    } | lora
    return peft.get_peft_model(model, config or peft.LoraConfig(**options))


def summed_loss(model, row):
    """The model's own loss on one unpadded row, and its number of supervised tokens."""
    ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
    count = int((labels[0, 1:] != -100).sum())
    return model(input_ids=ids, labels=labels).loss * count, count


def mean_loss(model, rows, loss=summed_loss):
    with torch.no_grad():
        pairs = [loss(model.eval(), row) for row in rows]
    return float(sum(loss for loss, _ in pairs) / sum(count for _, count in pairs))


def train(
    model,
    batches,
    lr=1e-2,
    clip=1.0,
    schedule="constant",
    warmup=0,
    decay=0.0,
    b_ratio=1,
    loss=summed_loss,
):
    """Returns each step's loss and gradient norm."""
    named = [(name, p) for name, p in model.train().named_parameters() if p.requires_grad]
    groups = [{"params": [p], "lr": lr * (b_ratio if "lora_B" in name else 1)} for name, p in named]
    optimizer = torch.optim.AdamW(groups, weight_decay=decay, eps=1e-6)
    scheduler, steps = hf.get_scheduler(schedule, optimizer, warmup, len(batches)), []
    for batch in batches:
        pairs = [loss(model, row) for row in batch]
        mean = sum(value for value, _ in pairs) / sum(count for _, count in pairs)
        mean.backward()
        steps.append(
            (mean.item(), torch.nn.utils.clip_grad_norm_([p for _, p in named], clip).item())
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return steps


def in_batches(rows, size, steps):
    epoch = [rows[start : start + size] for start in range(0, len(rows), size)]
    return (epoch * steps)[:steps]


def distance(one, other):
    """Relative, over all tensors."""
    assert one.keys() == other.keys()
    return (
        sum(float((one[k] - other[k]).square().sum()) for k in one)
        / sum(float(t.square().sum()) for t in other.values())
    ) ** 0.5


def adapter_in(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def adapter_of(model):
    return {
        name: t.detach()
        for name, t in peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
    }
