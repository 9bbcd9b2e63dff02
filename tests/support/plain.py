"""The reference: plain PEFT and plain torch in one process, with nothing of safetune."""

import peft
import torch
import transformers as hf
from safetensors.torch import load_file


def base_model(folder, quantize=None, double=True):
    """Load the model in fp32. With `quantize`, its linear layers are rounded to 4 bits."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if quantize:
        head = model.get_output_embeddings()
        layers = [
            module
            for module in model.modules()
            if isinstance(module, torch.nn.Linear | hf.Conv1D) and module is not head
        ]
        round_to_four_bits(layers, quantize, double)
    return model


def in_four_bits(weight, quant_type, double_quant):
    """Return the values that bitsandbytes gives back for a weight that it has quantized."""
    import bitsandbytes.functional as bnb

    packed, state = bnb.quantize_4bit(
        weight.contiguous().view(1, -1), quant_type=quant_type, compress_statistics=double_quant
    )
    return bnb.dequantize_4bit(packed, state).view(weight.shape)


def round_to_four_bits(layers, kind, double):
    for layer in layers:
        if isinstance(layer, hf.Conv1D):  # which stores its weight transposed
            layer.weight.data = in_four_bits(layer.weight.data.T, kind, double).T.contiguous()
        else:
            layer.weight.data = in_four_bits(layer.weight.data, kind, double)


def adapted(model, config=None, seed=0, **lora):
    """Add the adapter of this PEFT `config`, or else LoRA with these options."""
    torch.manual_seed(seed)
    options = {
        "r": 4,
        "lora_alpha": 32,
        "target_modules": "all-linear",
        "task_type": "CAUSAL_LM",
    } | lora
    return peft.get_peft_model(model, config or peft.LoraConfig(**options))


def summed_loss(model, row):
    """Return the model's own loss summed over one unpadded row, and its supervised tokens."""
    ids = torch.tensor([row["input_ids"]])
    labels = torch.tensor([row["labels"]])
    count = int((labels[0, 1:] != -100).sum())
    return model(input_ids=ids, labels=labels).loss * count, count


def _mean_per_token(model, rows, loss):
    sums, counts = zip(*(loss(model, row) for row in rows), strict=True)
    return sum(sums) / sum(counts)


@torch.no_grad()
def mean_loss(model, rows, loss=summed_loss):
    return float(_mean_per_token(model.eval(), rows, loss))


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
    """Take one step of AdamW on each batch, and return each step's loss and gradient norm."""
    parameters = []
    groups = []
    for name, parameter in model.train().named_parameters():
        if parameter.requires_grad:
            ratio = b_ratio if "lora_B" in name else 1
            parameters.append(parameter)
            groups.append({"params": [parameter], "lr": lr * ratio})
    optimizer = torch.optim.AdamW(groups, weight_decay=decay, eps=1e-6)
    scheduler = hf.get_scheduler(schedule, optimizer, warmup, len(batches))
    steps = []
    for batch in batches:
        mean = _mean_per_token(model, batch, loss)
        mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, clip)
        steps.append((mean.item(), norm.item()))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return steps


def in_batches(rows, size, steps):
    """Return `steps` batches in order. The last batch of an epoch may be short."""
    epoch = [rows[start : start + size] for start in range(0, len(rows), size)]
    return (epoch * steps)[:steps]


def distance(one, other):
    """Return the distance between two sets of named tensors, relative to the second's norm."""
    assert one.keys() == other.keys()
    squared_difference = sum(float((one[name] - other[name]).square().sum()) for name in one)
    squared_norm = sum(float(tensor.square().sum()) for tensor in other.values())
    return (squared_difference / squared_norm) ** 0.5


def adapter_in(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def adapter_of(model):
    """Return the tensors that PEFT would save."""
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {name: tensor.detach() for name, tensor in tensors.items()}
