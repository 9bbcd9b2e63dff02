"""A step's time and peak beside plain PEFT with checkpointing, on the full-size job with random weights."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing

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
from safetune.verification.results import NO_ROOM, Result

WARM_UP_STEPS = 2  # ZeRO prefetches from its second pass on
LEAST_STEPS, MOST_STEPS = 2, 8
SECONDS_A_SIDE = 10  # of timed steps, so that a slow card ends in time too


def check_speed(name: str, quantize: str, small: Recipe, ranks: Ranks) -> Result:
    """A measurement, which has no limit to fail. Every rank runs both sides, each on one row."""
    sized = full_size_job(small, ranks, quantize, beside_plain_peft=True)
    if sized is None:
        return Result(name, "skip", NO_ROOM)
    job = shape_only_job(sized.recipe, target_of(ranks))
    tokens = job.recipe.data.max_length
    ids = torch.randint(
        job.base.text_config.vocab_size, (tokens,), generator=torch.Generator().manual_seed(0)
    )
    ours = _sharded(job, ranks, ids)
    release_cache(ranks.device)
    plain = _plain(job, ranks, ids)
    for side in ours, plain:
        side["tokens_per_second"] = round(tokens / side["seconds"], 1)

    estimate = sized.plan["seconds_per_step"]
    summary = (
        f"{sized.name}: {ours['tokens_per_second']:,.0f} tokens a second a rank in {ours['peak_mib']:,.0f} MiB "
        f"(estimated {tokens / estimate:,.0f}); "
        f"plain PEFT, unsharded: {plain['tokens_per_second']:,.0f} in {plain['peak_mib']:,.0f} MiB"
    )
    if is_simulated(ranks.device):
        summary = f"Timed on the CPU, since the card is simulated: no GPU's speed. On {summary}"
    figures = {
        "safetune": ours,
        "plain_peft": plain,
        "estimated_seconds": estimate,
        "tokens": tokens,
        "dtype": job.recipe.model.dtype,
        "shape": job.recipe.model.shape,
        "timed_on": "gpu" if computes_on_a_gpu(ranks.device) else "cpu",
    }
    return Result(name, "ok", summary, figures)


def _timed(step: Callable[[], object], meter: Meter, ranks: Ranks) -> dict[str, float]:
    def seconds_of_a_step() -> float:
        began = time.perf_counter()
        step()
        synchronize(ranks.device)
        return time.perf_counter() - began

    warm_up = [seconds_of_a_step() for _ in range(WARM_UP_STEPS)]
    count = LEAST_STEPS
    if computes_on_a_gpu(ranks.device):
        slowest = max(ranks.gather(warm_up[-1]))  # all ranks must take as many steps
        count = min(max(int(SECONDS_A_SIDE / slowest), LEAST_STEPS), MOST_STEPS)
    seconds = statistics.median(seconds_of_a_step() for _ in range(count))
    return {"seconds": round(seconds, 4), "peak_mib": meter.summary()["peak_mib"]}


def _noise(shape: tuple[int, ...], count: int, device: torch.device) -> torch.Tensor:
    """So many values for a weight of this shape. Not zeros, which a GPU multiplies faster."""
    is_norm = len(shape) == 1
    return torch.empty(count, device=device).normal_(1.0 if is_norm else 0.0, 0.02)


def _sharded(job: Job, ranks: Ranks, ids: torch.Tensor) -> dict[str, float]:
    def random_weight(shape: tuple[int, ...]) -> Stored:
        return Stored(shape, lambda start, stop: _noise(shape, stop - start, ranks.device))

    def random_weights(model: PreTrainedModel) -> dict[str, Stored]:
        return {
            name: random_weight(tuple(tensor.shape)) for name, tensor in model.state_dict().items()
        }

    with closing(Tuner(job, ranks, find=random_weights)) as tuner:
        return _timed(lambda: tuner.step([{"input_ids": ids}] * ranks.size), tuner.meter, ranks)


def _plain(job: Job, ranks: Ranks, ids: torch.Tensor) -> dict[str, float]:
    meter = Meter(ranks.device)
    adapter = job.recipe.adapter
    base = _plain_base(job, ranks.device)
    enable_checkpointing(base)
    config = peft.LoraConfig(
        r=adapter.r, lora_alpha=adapter.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    # Adapters in the base's precision, as ours are. PEFT's default of fp32 would slow it.
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:  # on 4 bits PEFT leaves them in fp32 all the same
        parameter.data = parameter.data.to(DTYPES[job.recipe.model.dtype])
    optimizer = torch.optim.AdamW(trained, lr=0.0, eps=1e-4, fused=True)
    batch = ids[None].to(ranks.device)

    def step() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with closing(meter.gauge):
        return _timed(step, meter, ranks)


def _plain_base(job: Job, device: torch.device) -> PreTrainedModel:
    """Filled a layer at a time, so that a model in 4 bits is never dense, on the device or on a disk."""
    section = job.recipe.model
    dtype = DTYPES[section.dtype]
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(
            job.base.config, dtype=dtype, attn_implementation="sdpa"
        )
    in_four_bits = section.quantize != "none"
    for name, layer in list(model.named_modules()):
        if not hasattr(layer, "weight"):
            continue
        shape = tuple(layer.weight.shape)
        values = _noise(shape, layer.weight.numel(), device).view(shape).to(dtype)
        if (
            in_four_bits
            and isinstance(layer, nn.Linear)
            and layer is not model.get_output_embeddings()
        ):
            model.set_submodule(
                name, _four_bit_linear(values, section.quantize, section.double_quant)
            )
        else:
            layer.weight = nn.Parameter(values)
    model.to(device)  # the buffers
    model.is_loaded_in_4bit = in_four_bits  # by which PEFT chooses its layers
    return model


def _four_bit_linear(weight: torch.Tensor, kind: str, double: bool) -> nn.Module:
    import bitsandbytes as bnb

    outputs, inputs = weight.shape
    settings = {"quant_type": kind, "compress_statistics": double}
    layer = bnb.nn.Linear4bit(
        inputs, outputs, bias=False, compute_dtype=weight.dtype, device="meta", **settings
    )
    layer.weight = bnb.nn.Params4bit(weight, requires_grad=False, module=layer, **settings).to(
        weight.device
    )
    return layer
