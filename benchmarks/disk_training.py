"""Trains a Llama that is larger than the RAM it may use, with its weights on disk, on one CPU rank.

    python benchmarks/disk_training.py MODEL FOLDER [--nf4]

MODEL is the folder of any Llama in bf16. It takes two steps in FOLDER, and prints the peak of
resident memory and that of tensors, each beside its plan. Without --nf4 it then computes the first
step again with plain PEFT, holding one block at a time. It does so in bf16 and in fp32, and the
difference between those two is what rounding alone does.
"""

import json
import random
import sys
import threading
from pathlib import Path

import peft
import psutil
import torch
import transformers as hf
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from safetensors import safe_open

import safetune

ROWS = 2
ROW_TOKENS = 12
RANK = 8
ALPHA = 16
MIB = 2**20
SAMPLE_SECONDS = 0.05


def random_rows():
    draw = random.Random(0)
    return [[draw.randrange(3, 1000) for _ in range(ROW_TOKENS)] for _ in range(2 * ROWS)]


def write_recipe(model, folder, quantize):
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in random_rows()))
    recipe = {
        "model": {"path": str(model), "dtype": "bf16", "quantize": quantize},
        "adapter": {"r": RANK, "alpha": ALPHA},
        "data": {"train": str(rows), "max_length": ROW_TOKENS, "shuffle": False},
        "train": {"steps": 2, "global_batch": ROWS, "micro_batch_tokens": ROWS * ROW_TOKENS},
        "zero": {"offload_params": "disk"},
        "output": str(folder / "run"),
    }
    path = folder / "job.yaml"
    path.write_text(json.dumps(recipe))
    return path


def train_and_watch(recipe):
    """Return the run's folder, and the most MiB that any of its processes had resident."""
    peaks = [0]
    done = threading.Event()

    def watch():
        while not done.wait(SAMPLE_SECONDS):
            for process in psutil.Process().children(recursive=True):
                peaks.append(high_water_mark(process.pid))

    threading.Thread(target=watch, daemon=True).start()
    run = safetune.train(recipe, num_gpus=1)
    done.set()
    return Path(run), max(peaks) / MIB


def high_water_mark(pid):
    """The kernel's own peak of resident bytes, which counts the pages of mapped files too."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    except (OSError, IndexError):  # it has ended
        return 0


class BlockByBlock:
    """Plain PEFT on a model whose frozen weights are loaded one module at a time."""

    def __init__(self, folder, dtype):
        self.dtype = dtype
        self.files = {}
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)
        with init_empty_weights(include_buffers=False):
            self.base = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
        self.keys = {module: path for path, module in self.base.named_modules()}
        # PEFT draws an adapter only beside a weight that is not on the meta device.
        for module in self.base.modules():
            if isinstance(module, torch.nn.Linear):
                zeros = torch.zeros(1, dtype=dtype).expand(module.weight.shape)
                module.weight = torch.nn.Parameter(zeros, requires_grad=False)
        torch.manual_seed(0)
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        self.model = peft.get_peft_model(self.base, config)

    def call(self, module, *args, **kwargs):
        """Call the module with its weights loaded. Only autograd keeps them afterwards."""
        owners = [
            part for part in module.modules() if f"{self.keys.get(part)}.weight" in self.files
        ]
        for owner in owners:
            key = f"{self.keys[owner]}.weight"
            with safe_open(self.files[key], "pt") as file:
                values = file.get_tensor(key).to(self.dtype)
            owner.weight = torch.nn.Parameter(values, requires_grad=False)
        output = module(*args, **kwargs)
        for owner in owners:
            set_module_tensor_to_device(owner, "weight", "meta")
        return output

    def loss_and_gradient_norm(self, rows):
        llama = self.base.model
        ids = torch.tensor(rows)
        with torch.no_grad():
            states = [self.call(llama.embed_tokens, ids)]
            rotary = llama.rotary_emb(states[0], torch.arange(ids.shape[1])[None])
            for block in llama.layers:
                states.append(self.call(block, states[-1], position_embeddings=rotary))

        hidden = states.pop().requires_grad_()
        logits = self.call(self.base.lm_head, self.call(llama.norm, hidden)).float()
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        for block in reversed(llama.layers):
            gradient = hidden.grad
            hidden = states.pop().requires_grad_()
            self.call(block, hidden, position_embeddings=rotary).backward(gradient)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return loss.item(), torch.nn.utils.get_total_norm(gradients).item()


def main(model, folder, quantize):
    folder.mkdir(parents=True, exist_ok=True)
    run, resident_mib = train_and_watch(write_recipe(model, folder, quantize))
    memory = json.loads((run / "memory.json").read_text())
    plan = memory["plan"]
    print(f"Resident: {resident_mib:,.0f} MiB. Planned: {plan['host_mib_per_rank']:,}")
    print(f"Tensors: {memory['peak_mib']:,.1f} MiB. Planned: {plan['peak_mib']:,.1f}")
    print(f"Offloaded: {memory['host_mib']:,.1f} MiB. Planned: {plan['offloaded_mib']:,.1f}")

    first_step = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    print(f"First step: loss {first_step['loss']:.4f}, norm {first_step['grad_norm']:.4f}")
    if quantize != "none":
        return
    for dtype in torch.bfloat16, torch.float32:
        loss, norm = BlockByBlock(model, dtype).loss_and_gradient_norm(random_rows()[:ROWS])
        print(f"Plain PEFT in {dtype}: loss {loss:.4f}, norm {norm:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), "nf4" if "--nf4" in sys.argv else "none")
