"""Measures a step's time and peak beside plain PEFT's, on the full-size job with random weights."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass

import peft
import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from safetune.cluster.device import (
    DTYPES,
    computes_on_a_gpu,
    is_simulated,
    release_cache,
    synchronize,
)
from safetune.cluster.ranks import Ranks, target_of
from safetune.compat.transformers import enable_checkpointing
from safetune.memory.meter import Meter
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import Recipe
from safetune.resolve.job import Job
from safetune.sizing.blank import shape_only_job
from safetune.training.tuner import Tuner
from safetune.verification.full_size import full_size_job
from safetune.verification.results import NO_ROOM, CheckResult

WARM_UP_STEPS = 2  # the first steps also make the optimizer state and fill caches
LEAST_STEPS = 2
MOST_STEPS = 8
TIMED_SECONDS = 10  # for each of the two trainers, so that a slow GPU ends in time too
WEIGHT_STD = 0.02


@dataclass(frozen=True)
class Speed:
    """What one trainer achieves on one rank."""

    seconds: float  # of the median step
    peak_mib: float
    tokens_per_second: float


def check_speed(name: str, quantize: str, small: Recipe, ranks: Ranks) -> CheckResult:
    """Time safetune, and plain PEFT with checkpointing, on one row a rank. This cannot fail."""
    sized = full_size_job(small, ranks, quantize, beside_plain_peft=True)
    if sized is None:
        return CheckResult(name, "skip", NO_ROOM)
    job = shape_only_job(sized.recipe, target_of(ranks))
    tokens = job.recipe.data.max_length
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(job.base.text_config.vocab_size, (tokens,), generator=generator)

    sharded = _speed_of_safetune(job, ranks, ids)
    release_cache(ranks.device)
    plain = _speed_of_plain_peft(job, ranks, ids)

    estimated_seconds = sized.plan["seconds_per_step"]
    summary = (
        f"{sized.name}: {sharded.tokens_per_second:,.0f} tokens a second a rank "
        f"in {sharded.peak_mib:,.0f} MiB (estimated {tokens / estimated_seconds:,.0f}); "
        f"plain PEFT, unsharded: {plain.tokens_per_second:,.0f} in {plain.peak_mib:,.0f} MiB"
    )
    if is_simulated(ranks.device):
        summary = f"Timed on the CPU, since the card is simulated: no GPU's speed. On {summary}"
    figures = {
        "safetune": asdict(sharded),
        "plain_peft": asdict(plain),
        "estimated_seconds": estimated_seconds,
        "tokens": tokens,
        "dtype": job.recipe.model.dtype,
        "shape": job.recipe.model.shape,
        "timed_on": "gpu" if computes_on_a_gpu(ranks.device) else "cpu",
    }
    return CheckResult(name, "ok", summary, figures)


def _time_steps(step: Callable[[], object], tokens: int, meter: Meter, ranks: Ranks) -> Speed:
    """Time a function that takes one step on so many tokens."""

    def timed_step() -> float:
        began = time.perf_counter()
        step()
        synchronize(ranks.device)
        return time.perf_counter() - began

    warm_up_seconds = [timed_step() for _ in range(WARM_UP_STEPS)]
    steps = LEAST_STEPS
    if computes_on_a_gpu(ranks.device):
        slowest = max(ranks.gather(warm_up_seconds[-1]))  # all ranks must take as many steps
        steps = min(max(int(TIMED_SECONDS / slowest), LEAST_STEPS), MOST_STEPS)
    seconds = round(statistics.median(timed_step() for _ in range(steps)), 4)
    return Speed(seconds, meter.summary()["peak_mib"], round(tokens / seconds, 1))


def _random_values(shape: tuple[int, ...], count: int, device: torch.device) -> torch.Tensor:
    """Return `count` values for a weight of this shape. A GPU would multiply zeros faster."""
    is_norm = len(shape) == 1
    mean = 1.0 if is_norm else 0.0
    return torch.empty(count, device=device).normal_(mean, WEIGHT_STD)


def _speed_of_safetune(job: Job, ranks: Ranks, ids: torch.Tensor) -> Speed:
    def random_weight(shape: tuple[int, ...]) -> Stored:
        return Stored(shape, lambda start, stop: _random_values(shape, stop - start, ranks.device))

    def random_weights(model: PreTrainedModel) -> dict[str, Stored]:
        tensors = model.state_dict()
        return {name: random_weight(tuple(tensor.shape)) for name, tensor in tensors.items()}

    global_batch = [{"input_ids": ids}] * ranks.size
    with closing(Tuner(job, ranks, find=random_weights)) as tuner:
        tuner.compile_kernels()
        return _time_steps(lambda: tuner.step(global_batch), len(ids), tuner.meter, ranks)


def _speed_of_plain_peft(job: Job, ranks: Ranks, ids: torch.Tensor) -> Speed:
    meter = Meter(ranks.device)
    adapter = job.recipe.adapter
    base = _plain_base(job, ranks.device)
    enable_checkpointing(base)
    config = peft.LoraConfig(
        r=adapter.r, lora_alpha=adapter.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    # The adapters are in the base's precision, as ours are. PEFT's default of fp32 would slow it.
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:  # on a 4-bit base, PEFT leaves them in fp32 all the same
        parameter.data = parameter.data.to(DTYPES[job.recipe.model.dtype])
    optimizer = torch.optim.AdamW(trained, lr=0.0, eps=1e-4, fused=True)
    batch = ids[None].to(ranks.device)

    def step() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with closing(meter.gauge):
        return _time_steps(step, len(ids), meter, ranks)


def _plain_base(job: Job, device: torch.device) -> PreTrainedModel:
    """Return the job's model with random weights, as transformers and bitsandbytes hold it.

    It is filled a layer at a time, so that a 4-bit model is never dense, on the device or on disk.
    """
    section = job.recipe.model
    dtype = DTYPES[section.dtype]
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(
            job.base.config, dtype=dtype, attn_implementation="sdpa"
        )
    is_quantized = section.quantize != "none"
    head = model.get_output_embeddings()
    for name, layer in list(model.named_modules()):
        if not hasattr(layer, "weight"):
            continue
        shape = tuple(layer.weight.shape)
        values = _random_values(shape, layer.weight.numel(), device).view(shape).to(dtype)
        if is_quantized and isinstance(layer, nn.Linear) and layer is not head:
            quantized = _four_bit_linear(values, section.quantize, section.double_quant)
            model.set_submodule(name, quantized)
        else:
            layer.weight = nn.Parameter(values)
    model.to(device)  # moves the buffers
    model.is_loaded_in_4bit = is_quantized  # PEFT chooses its layers by this
    return model


def _four_bit_linear(weight: torch.Tensor, quant_type: str, double_quant: bool) -> nn.Module:
    """Return a bitsandbytes layer with this weight, [outputs, inputs], quantized on its device."""
    import bitsandbytes as bnb  # slow to import

    outputs, inputs = weight.shape
    settings = {"quant_type": quant_type, "compress_statistics": double_quant}
    layer = bnb.nn.Linear4bit(
        inputs, outputs, bias=False, compute_dtype=weight.dtype, device="meta", **settings
    )
    parameter = bnb.nn.Params4bit(weight, requires_grad=False, module=layer, **settings)
    layer.weight = parameter.to(weight.device)  # the move quantizes it
    return layer
