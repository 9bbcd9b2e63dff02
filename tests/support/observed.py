"""Watches what a run's steps really do. An optimization that steps aside changes no result."""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from unittest.mock import patch

from support import jobs


@dataclass
class Step:
    """What one rank did in one optimizer step."""

    passes: list = field(default_factory=list)  # the shape of each forward pass's input_ids
    gathers: Counter = field(default_factory=Counter)  # by the name of the weight
    optimizations: set = field(default_factory=set)
    offloaded: bool = False  # whether any block's input went to the host


def train(recipe, *overrides):
    """Do what `jobs.train` does, and store every rank's steps beside the run's folder."""
    from safetune.training.tuner import Tuner

    steps = []
    real_step = Tuner.step

    def watched_step(tuner, *args, **kwargs):
        steps.append(Step())
        with _watching(tuner, steps[-1]):
            return real_step(tuner, *args, **kwargs)

    with patch.object(Tuner, "step", watched_step):
        run = jobs.train(recipe, *overrides)
    records = []
    for step in steps:
        changes = {"gathers": dict(step.gathers), "optimizations": sorted(step.optimizations)}
        records.append(asdict(step) | changes)
    ranks = jobs.ranks_here()
    by_rank = ranks.gather(records)
    if ranks.first and isinstance(run, str):
        Path(f"{run}.steps.json").write_text(json.dumps(by_rank))
    return run


def steps_of(run):
    """Return the steps of all ranks."""
    by_rank = json.loads(Path(f"{run}.steps.json").read_text())
    return [Step(**record) for records in by_rank for record in records]


def plan_of(run):
    return json.loads(Path(run, "execution.json").read_text())


def check_optimizations(run, expected):
    """The run used these optimizations, and none that its plan does not list."""
    steps = steps_of(run)
    plan = plan_of(run)
    used = set().union(*(step.optimizations for step in steps))
    assert set(expected) <= used <= set(plan["optimizations"])
    assert any(step.offloaded for step in steps) == plan["activations"]["offload"]


@contextmanager
def _watching(tuner, step):
    import torch

    from safetune.cluster.offload import HostSlot
    from safetune.model.activations.long_rows import _TiledCall
    from safetune.model.activations.plain_blocks import _CheapCall
    from safetune.model.activations.recompute import Recompute
    from safetune.model.activations.tiling import Tiling
    from safetune.model.attention import metadata
    from safetune.model.attention.context_parallel import ContextParallelGroup
    from safetune.model.attention.kept import KeptAttention
    from safetune.model.experts.forward import RoutedExperts
    from safetune.model.loss import head
    from safetune.model.skeleton import find_blocks
    from safetune.objectives import policy
    from safetune.zero.units import PendingGather

    blocks = set(find_blocks(tuner.sharded.inner))
    names = {parameter: name for name, parameter in tuner.model.named_parameters()}
    used = step.optimizations

    def on_forward(model, args, kwargs):
        ids = kwargs["input_ids"]
        step.passes.append(list(ids.shape))
        if len(ids) > 1 and kwargs.get("attention_mask") is None:
            used.add("mask_free_padding")

    def on_part_of_block(part, args):
        # A checkpoint runs its block without a graph in forward, and with one in backward.
        if not torch.is_grad_enabled():
            used.add("checkpointing")

    def on_tiles(tiling, tiles, x):
        if len(tiles) > 1 and tiling.module in blocks:
            used.add("layer_major")
        elif len(tiles) > 1 and list(tiling.module.children()):
            used.add("mlp_tiles")

    def on_recompute(recompute, *_):
        if recompute.unneeded:
            used.add("recompute_skipping")

    def on_rows_joined(examples):
        if len(examples) > 1:
            used.add("padding_free")

    def on_token_tiles(call, hidden):
        if len(call.tiles) > 1 and tuner.batching.token_tile < hidden.shape[1]:
            used.add("token_tiles")

    def on_offload(*_):
        step.offloaded = True

    def on_gather(pending, parameters, *_):
        step.gathers.update(names[parameter] for parameter in parameters)

    def using(optimization):
        return lambda *args, **kwargs: used.add(optimization)

    watchers = [
        (head.ChunkedLoss, "compute", using("chunked_loss")),
        (head, "piecewise_losses", using("chunked_loss")),
        (metadata.AttentionMetadata, "from_inputs", using("mask_free_attention")),
        (RoutedExperts, "run", using("grouped_experts")),
        (ContextParallelGroup, "broadcast_chunks", using("context_parallel")),
        (KeptAttention, "_take", using("kept_attention")),
        (_CheapCall, "output", using("lean_plain_blocks")),
        (Tiling, "run", on_tiles),
        (Recompute, "run", on_recompute),
        (policy, "pack_examples", on_rows_joined),
        (_TiledCall, "forward", on_token_tiles),
        (HostSlot, "putting", on_offload),
        (PendingGather, "__init__", on_gather),
    ]
    # Compiled code steps aside if a function that it has traced is replaced.
    if "compiled_kernels" not in tuner.execution.optimizations:
        watchers.append((torch.nn.functional, "rms_norm", using("fused_layers")))
    with ExitStack() as stack:
        stack.enter_context(tuner.model.register_forward_pre_hook(on_forward, with_kwargs=True))
        for block in blocks:
            for child in block.children():
                stack.enter_context(child.register_forward_pre_hook(on_part_of_block))
        for owner, name, watcher in watchers:
            stack.enter_context(patch.object(owner, name, _before(watcher, getattr(owner, name))))
        yield


def _before(watcher, function):
    def watched(*args, **kwargs):
        watcher(*args, **kwargs)
        return function(*args, **kwargs)

    return watched
