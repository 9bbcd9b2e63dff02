"""The real training code as rank 0 of N on a fake process group. Only a child process may run this."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd.function import FunctionCtx

from safetune.cluster.cards import Target
from safetune.cluster.device import CPU
from safetune.cluster.ranks import Ranks
from safetune.cluster.rehearsal import Rehearsal, rehearsing
from safetune.compat.deepspeed import replace_all_gather, start_deepspeed
from safetune.compat.torch import join_fake_group
from safetune.memory.meter import Meter, memory_record
from safetune.model.attention import flash, split
from safetune.model.attention.metadata import Spans
from safetune.model.experts import forward as experts
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.blank import blank_run, shape_only_job
from safetune.sizing.dry_run import MOST_REAL, DryRun, untouched_zeros
from safetune.zero import pieces, units

COUNTED = "bytes", "collectives", "operations"


@dataclass(frozen=True)
class FakeCluster:
    ranks: Ranks
    traffic: Counter[
        str
    ]  # operations, flops, collectives, and the bytes that this rank sends by the ring algorithm


@contextmanager
def fake_cluster(target: Target, mode: DryRun) -> Iterator[FakeCluster]:
    join_fake_group(target.ranks)
    start_deepspeed()
    traffic = mode.counts

    def send(size: int, ranks: int) -> None:
        sent = size * (ranks - 1) // ranks
        traffic.update(
            {
                "collectives": 1,
                "bytes": sent,
                "across nodes": sent if ranks > target.per_node else 0,
            }
        )

    def count(name: str, tensors: list[torch.Tensor]) -> None:
        passes = 2 if name.startswith("allreduce") else 1
        send(passes * max((tensor.nbytes for tensor in tensors), default=0), target.ranks)

    def gather(
        wholes: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup | None
    ) -> list:
        """In one collective, as NCCL does."""
        if (ranks := dist.get_world_size(group)) > 1:
            send(sum(whole.nbytes for whole in wholes), ranks)
        traffic["shards"] += sum(shard.nbytes for shard in shards)
        for whole in wholes:
            if (
                whole.numel() <= MOST_REAL
            ):  # larger ones are zeros already, and this would count as an operation
                whole.detach().zero_()
            if mode.gauge:
                mode.gauge.add(whole, "gathered")
        return []

    def all_gather(
        output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: object, async_op: bool
    ) -> object:
        gather([output_tensor], [input_tensor], group)
        return SimpleNamespace(wait=lambda: None)

    def fetch(
        flat: torch.Tensor, start: int, shard: torch.Tensor, group: dist.ProcessGroup
    ) -> list:
        gather([flat], [shard[: len(flat) // group.size()]], group)
        traffic["collectives"] += (start + len(flat) - 1) // len(shard) - start // len(
            shard
        )  # one for each owner
        return []

    def start(part: torch.Tensor, owner: int, group: dist.ProcessGroup, summed: bool) -> object:
        send(part.nbytes, group.size())
        return SimpleNamespace(wait=lambda: None)

    replace_all_gather(all_gather)
    mode.collective = count
    with ExitStack() as stack:
        stack.enter_context(patch.object(units, "gather", gather))
        stack.enter_context(patch.object(pieces, "fetch", fetch))
        stack.enter_context(patch.object(split, "start", start))
        if (
            target.gpu
        ):  # leave out what only a CPU allocates: quadratic attention with dropout, and wide masks
            attention = F.scaled_dot_product_attention
            stack.enter_context(
                patch.object(F, "scaled_dot_product_attention", _without_dropout(attention))
            )
            stack.enter_context(patch.object(F, "dropout", _gpu_dropout))
            stack.enter_context(patch.object(F, "rms_norm", _gpu_norm))
        # Any routes take these flops and this output. torch's own function has no meta kernel for fp32.
        stack.enter_context(patch.object(experts, "grouped_mm", _GroupedProduct.apply))
        if target.gpu and target.ampere:
            stack.enter_context(patch.object(flash, "forward", partial(_flash_forward, mode)))
            stack.enter_context(patch.object(flash, "backward", partial(_flash_backward, mode)))
        mode.rehearsal = Rehearsal(target, bool(mode.gauge), lambda *_: None)
        stack.enter_context(rehearsing(mode.rehearsal))
        stack.enter_context(mode)
        yield FakeCluster(Ranks(0, target.ranks, CPU), traffic)


def _count_attention(mode: DryRun, spans: Spans, query: torch.Tensor, products: int) -> None:
    rows = zip(spans.queries, spans.keys, strict=True)
    pairs = sum(
        count * min(keys - count * spans.causal / 2, spans.window or keys) for count, keys in rows
    )
    mode.counts["flops"] += round(mode.rehearsal.repeats * 2 * products * pairs * query[0].numel())


def _flash_forward(
    mode: DryRun, spans: Spans, scale: float, query: torch.Tensor, *others: torch.Tensor
) -> tuple:
    _count_attention(mode, spans, query, 2)
    return query.new_zeros(query.shape), torch.zeros(query.shape[1], len(query))


def _flash_backward(mode: DryRun, spans: Spans, scale: float, *states: torch.Tensor) -> tuple:
    """With the scratch that FlashAttention 2's `mha_varlen_bwd` allocates."""
    query, key = states[1:3]
    _count_attention(mode, spans, query, 5)
    tokens, heads, width = query.shape
    padded_tokens = tokens + 128 * len(spans.queries)
    multiple = 32 if width <= 128 else 64
    padded_width = math.ceil(width / multiple) * multiple
    size = 4 * padded_tokens * heads * (padded_width + 1)  # `dq_accum` and `softmax_d`, in fp32
    if key.shape[1] < heads:  # the keys' and values' gradients, for each query head
        size += 2 * len(key) * heads * width * query.itemsize
    scratch = query.new_empty(size // query.itemsize)
    return tuple(scratch.new_zeros(each.shape) for each in states[1:4])


def _without_dropout(attention: Callable) -> Callable:
    """Its fifth argument is `dropout_p`."""
    return lambda *args, dropout_p=0.0, **more: attention(
        *args[:4], *([0.0, *args[5:]] if args[4:] else []), **more
    )


def _gpu_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input


class _GpuNorm(torch.autograd.Function):
    """Allocates and keeps what the fused kernel does, in as many operations. On a CPU it is spelt out, in fp32."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = ctx.saved_tensors[1]
        return grad * weight, torch.zeros_like(weight) if ctx.needs_input_grad[1] else None


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, rows: torch.Tensor, matrices: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(rows, matrices)
        return rows @ matrices[0]

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        matrices = ctx.saved_tensors[1]
        return grad @ matrices[0].T, torch.zeros_like(matrices), None


def _gpu_norm(
    x: torch.Tensor, shape: object, weight: torch.Tensor | None = None, eps: object = None
) -> torch.Tensor:
    return _GpuNorm.apply(x, x.new_ones(()) if weight is None else weight)


def rehearse(recipe: Recipe, target: Target) -> Json:
    """memory.json's content, with the lines of `metrics`, and the `traffic` of a step of one micro-batch."""
    job, meter = shape_only_job(recipe, target), Meter(CPU)
    with fake_cluster(target, DryRun(untouched_zeros)) as cluster:
        totals: list[Counter[str]] = []
        lines, summary = blank_run(
            job, cluster.ranks, meter, lambda: totals.append(cluster.traffic.copy())
        )
    record, step = memory_record([summary], f"cpu, as rank 0 of {target}"), totals[1] - totals[0]
    return {
        **record,
        "rehearsal": True,
        "metrics": lines,
        "traffic": {key: step[key] for key in COUNTED},
    }
