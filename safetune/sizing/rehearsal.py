"""The real training code as rank 0 of N on a fake process group. Only a child process may run this."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

from safetune.cluster.device import CPU
from safetune.cluster.ranks import Ranks
from safetune.data.batches import largest_hand
from safetune.data.example import Example
from safetune.memory.gauges import CpuGauge
from safetune.memory.guard import LeakGuard
from safetune.memory.meter import Meter, memory_record
from safetune.model.base import open_base
from safetune.model.four_bit import adopt_quantization
from safetune.model.skeleton import position_limit
from safetune.model.weights import Stored
from safetune.recipe.deepspeed_json import with_batch_for
from safetune.recipe.schema import PROMPT_METHODS, Recipe
from safetune.sizing.cards import Target
from safetune.sizing.hollow import Hollow, untouched_zeros
from safetune.training.checkpoint import Position
from safetune.training.loop import Surroundings, train
from safetune.training.setup import Job, open_tuner
from safetune.training.tuner import Tuner
from safetune.zero.internals import replace_all_gather, start_deepspeed

STEPS = 3


def shape_only_job(recipe: Recipe, target: Target) -> Job:
    """The job with no tokenizer, data or weights, and with rows as long as the model allows."""
    base = open_base(recipe.model, from_shape=True)
    recipe = with_batch_for(adopt_quantization(recipe, base.config), target.ranks)
    virtual = recipe.adapter.virtual_tokens * (recipe.adapter.method in PROMPT_METHODS)
    length = min(recipe.data.max_length, (position_limit(base.config) or 2**31) - virtual)
    dtype = recipe.model.dtype if recipe.model.dtype != "auto" else "bf16" if target.gpu else "fp32"
    rows = base.text_config.vocab_size
    base = base.with_new_tokens(list(range(rows, rows + len(recipe.model.new_tokens))))
    return Job(recipe.changed({"model.dtype": dtype, "data.max_length": length}), base, None)


@dataclass(frozen=True)
class Stage:
    """Where a rehearsal plays."""

    ranks: Ranks
    traffic: Counter[str]
    """Collectives, and the bytes that this rank sends in them, by the ring algorithm."""

    def open(self, job: Job, meter: Meter) -> Tuner:
        def blank(model: Any) -> dict[str, Stored]:
            def zeros(dtype: torch.dtype, shape: torch.Size) -> Stored:
                return Stored(tuple(shape), lambda start, stop: torch.zeros(stop - start, dtype=dtype))

            return {name: zeros(tensor.dtype, tensor.shape) for name, tensor in model.state_dict().items()}

        return open_tuner(job, self.ranks, meter, blank)


@contextmanager
def stage_for(target: Target, mode: Hollow) -> Iterator[Stage]:
    dist.init_process_group("fake", rank=0, world_size=target.ranks, store=FakeStore())
    start_deepspeed()
    traffic: Counter[str] = Counter()

    def count(name: str, tensors: list[torch.Tensor]) -> None:
        passes = 2 if name.startswith("allreduce") else 1
        size = max((tensor.nbytes for tensor in tensors), default=0)
        traffic.update(collectives=1, bytes=passes * size * (target.ranks - 1) // target.ranks)

    def all_gather(
        output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool
    ) -> Any:
        count("allgather", [output_tensor])
        output_tensor.detach().zero_()
        if mode.ledger:
            mode.ledger.add(output_tensor, "gathered")
        return SimpleNamespace(wait=lambda: None)

    replace_all_gather(all_gather)
    mode.collective = count
    with ExitStack() as stack:
        if (
            target.gpu
        ):  # leave out what only a CPU allocates: quadratic attention with dropout, and wide masks
            attention = F.scaled_dot_product_attention
            stack.enter_context(patch.object(F, "scaled_dot_product_attention", _without_dropout(attention)))
            stack.enter_context(patch.object(F, "dropout", _dropout_as_on_cuda))
        stack.enter_context(mode)
        yield Stage(Ranks(0, target.ranks, CPU), traffic)


def _without_dropout(attention: Any) -> Any:
    def fused(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *rest: Any,
        **options: Any,
    ) -> Any:
        return attention(query, key, value, attn_mask, 0.0, *rest, **options)

    return fused


def _dropout_as_on_cuda(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input


@dataclass(frozen=True)
class BlankRows:
    """A corpus of nothing but the longest possible row."""

    example: Example
    count: int
    groups = None

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(self.example.input_ids)])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        return self.example


def rehearse(recipe: Recipe, target: Target) -> dict[str, Any]:
    """Load, train, evaluate and save. Returns memory.json's content, with the lines of metrics."""
    job = shape_only_job(recipe, target)
    hand = largest_hand(job.recipe, target.ranks)
    # More micro-batches than one add time and no memory.
    short: dict[str, Any] = {"train.global_batch": hand * target.ranks, "train.micro_batch": hand}
    short |= {"train.save_every": None, "train.eval_every": None, "train.patience": None}
    if rounds := recipe.federated:
        clients = rounds.per_round or rounds.clients
        short["federated"] = {
            "clients": clients,
            "rounds": 1,
            "local_steps": -(-STEPS // clients),
            "aggregate": rounds.aggregate,
        }
    else:
        short["train.steps"] = STEPS
    job, lines = replace(job, recipe=job.recipe.changed(short)), []
    meter = Meter(CpuGauge(), CPU)
    with stage_for(target, Hollow(untouched_zeros)) as stage:
        tuner = stage.open(job, meter)
        rows = BlankRows(tuner.longest(job.recipe.data.max_length), job.recipe.train.global_batch * 1000)
        held_out = replace(rows, count=job.recipe.train.global_batch) if recipe.data.eval else None
        guard = LeakGuard(tuner.model, meter, 0)

        def log(line: dict[str, Any], sync: bool) -> None:
            lines.append({key: value for key, value in line.items() if key == "step" or key.endswith("_mib")})

        train(
            tuner,
            SimpleNamespace(train=rows, eval=held_out, test=None),
            Position(),
            Surroundings(None, {}, log, guard),
        )
        tuner.save(None)
    device = f"cpu, rehearsing rank 0 of {target}"
    return memory_record([meter.summary()], device) | {"rehearsal": True, "metrics": lines}
