"""What a GPU would spend on a step of one row a rank, by kind of operation, beside plain PEFT.

    python benchmarks/roofline.py RECIPE [--gpu h100] [--ranks 1] [key=value ...]

Both sides are rehearsed on the CPU, at full depth and without arithmetic. Each of torch's
operations costs the longer of its flops and of the bytes that it moves, and at least 2 µs. That is
a model, not a measurement. It leaves out the link and Python's time.

safetune runs the lean layout in eager mode, with the optimizer's update. Plain PEFT runs only its
forward and backward passes on one GPU, with checkpointing and under autocast.
"""

import argparse
import os
from collections import Counter

from safetune.cluster.environment import configure, quieten

configure(cpu=True)  # before torch is imported, so that it sees no GPU
quieten()

import peft  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402
from torch import nn  # noqa: E402

from safetune.cluster.device import CPU, DTYPES  # noqa: E402
from safetune.cluster.gpus import gpu_ranks  # noqa: E402
from safetune.cluster.topology import Topology  # noqa: E402
from safetune.compat.torch import DispatchMode, Operator  # noqa: E402
from safetune.compat.transformers import enable_checkpointing  # noqa: E402
from safetune.memory.meter import Meter  # noqa: E402
from safetune.model.weights.four_bit import FourBitLayout  # noqa: E402
from safetune.model.weights.quantized_linear import QuantizedLinear  # noqa: E402
from safetune.recipe.load import load_recipe  # noqa: E402
from safetune.resolve.job import Job  # noqa: E402
from safetune.sizing.blank import shape_only_job  # noqa: E402
from safetune.sizing.fake.cluster import FakeCluster, fake_cluster  # noqa: E402
from safetune.sizing.fake.counts import Counts  # noqa: E402
from safetune.sizing.fake.memory import StorageGauge  # noqa: E402
from safetune.training.tuner import Tuner  # noqa: E402

# The flops and the bytes a second that large kernels sustain.
CARDS = {"h100": (650e12, 2.7e12), "rtx4090": (155e12, 0.88e12)}
SHORTEST_KERNEL = 2e-6  # seconds
ATTENTION_SLOWDOWN = 1.6  # it sustains fewer flops a second than a product does
THIN_PRODUCT = 100  # flops for each byte moved, below which a product counts as thin
KINDS_SHOWN = 12
LEAN_AND_EAGER = ["memory.budget=min", "model.kernels=torch", "model.dtype=bf16"]


class Profile(DispatchMode):
    """Prices what a rehearsal counts for each operation, and sums the seconds by kind."""

    def __init__(self, counts: Counts, gpu: str) -> None:
        super().__init__()
        self.counts = counts
        self.flops_per_s, self.bytes_per_s = CARDS[gpu]
        self.seconds = Counter[str]()

    def dispatch(self, op: Operator, args: tuple, kwargs: dict) -> object:
        before = self._totals()
        result = op.call(*args, **kwargs)
        operations, flops, moved = (
            now - earlier for now, earlier in zip(self._totals(), before, strict=True)
        )
        if not moved:
            return result

        kind = op.name
        if "attention" in kind:
            kind = "attention"
            flops *= ATTENTION_SLOWDOWN
        elif flops > THIN_PRODUCT * moved:
            kind = "products"
        elif flops:
            kind = "thin products"
        self.seconds[kind] += max(
            flops / self.flops_per_s, moved / self.bytes_per_s, operations * SHORTEST_KERNEL
        )
        return result

    def _totals(self) -> tuple[float, float, float]:
        return self.counts.operations, self.counts.flops, self.counts.bytes_moved


def our_step(job: Job, cluster: FakeCluster, gauge: StorageGauge, gpu: str) -> Counter[str]:
    """Return the seconds by kind of a second step. The first learns what a recompute can skip."""
    tuner = Tuner(job, cluster.ranks, Meter(CPU, gauge))
    rows = [job.worst_case(job.recipe.data.max_length)] * cluster.ranks.size
    tuner.step(rows)
    with Profile(cluster.counts, gpu) as profile:
        tuner.step(rows)
    tuner.close()
    return profile.seconds


def plain_step(job: Job, cluster: FakeCluster, gpu: str) -> Counter[str]:
    """Return the seconds by kind of plain PEFT's forward and backward passes."""
    model = plain_model(job)
    ids = torch.ones(1, job.recipe.data.max_length, dtype=torch.long)
    with Profile(cluster.counts, gpu) as profile:
        with torch.autocast("cpu", DTYPES[job.recipe.model.dtype]):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    return profile.seconds


def plain_model(job: Job) -> peft.PeftModel:
    """Return the text model with LoRA on all its linear layers, and with blank weights."""
    recipe = job.recipe
    config = type(job.base.text_config).from_dict(job.base.text_config.to_dict())
    with torch.device("meta"):
        base = hf.AutoModelForCausalLM.from_config(config, dtype=DTYPES[recipe.model.dtype])
    base.to_empty(device=CPU)
    enable_checkpointing(base)
    adapter = peft.LoraConfig(
        r=recipe.adapter.r, lora_dropout=recipe.adapter.dropout, target_modules="all-linear"
    )
    model = peft.get_peft_model(base, adapter)
    if recipe.model.quantize != "none":
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.Linear):
                hold_in_four_bits(layer.base_layer, recipe.model.quantize)
    return model.train()


def hold_in_four_bits(layer: nn.Linear, quant_type: str) -> None:
    """Have the layer dequantize for each product, as bitsandbytes does for many tokens.

    Its own layer is one operator in forward, whose flops a rehearsal would not see.
    """
    shape = tuple(layer.weight.shape)
    layer.__class__ = QuantizedLinear
    layer.quant_layout = FourBitLayout(shape, quant_type, True, dtype=layer.weight.dtype)
    packed = torch.empty(layer.quant_layout.nbytes, dtype=torch.uint8)
    layer.weight = nn.Parameter(packed, requires_grad=False)


def describe(seconds: Counter[str]) -> str:
    parts = [f"{kind} {1000 * value:.1f}" for kind, value in seconds.most_common(KINDS_SHOWN)]
    return f"{1000 * seconds.total():.1f} ms ({', '.join(parts)})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--gpu", choices=CARDS, default="h100")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_intermixed_args()

    os.environ.update(Topology(size=options.ranks, local_size=options.ranks).variables())
    target = gpu_ranks(options.gpu, options.ranks)
    job = shape_only_job(load_recipe(options.recipe, LEAN_AND_EAGER + options.overrides), target)
    gauge = StorageGauge()
    with fake_cluster(target, gauge) as cluster:
        ours = our_step(job, cluster, gauge, options.gpu)
        plain = plain_step(job, cluster, options.gpu)
    print(f"safetune: {describe(ours)}")
    print(f"plain PEFT: {describe(plain)}")
    print(f"{ours.total() / plain.total():.3f} of plain PEFT's time")


if __name__ == "__main__":
    main()
