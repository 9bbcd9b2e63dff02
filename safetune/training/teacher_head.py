"""Loads a teacher's head beside the student. It reads none of the teacher's blocks."""

from dataclasses import replace

import torch
from torch import Tensor

from safetune.cluster.device import DTYPES
from safetune.cluster.ranks import Ranks
from safetune.compat.deepspeed import shard_of
from safetune.errors import UserError
from safetune.memory.meter import Meter
from safetune.model.loss.teacher import TeacherHead
from safetune.model.weights.stored import Stored, zeros
from safetune.objectives.distill import Distill
from safetune.resolve.inputs import find_weights
from safetune.resolve.job import Job
from safetune.resolve.teacher import USE_TOP_K, path_of
from safetune.zero.storage import node_group


def with_teacher_head(job: Job, ranks: Ranks, meter: Meter) -> Job:
    """Return the job with the teacher's head in its objective, if that needs one.

    Every rank calls this together.
    """
    objective = job.objective
    if not (job.teacher and isinstance(objective, Distill)):
        return job
    table = objective.table
    assert table and objective.transform
    if table.top_k:
        return job

    weight, bias = _find_head(job.teacher, table.width, ranks)
    group = None
    if job.execution.layout.shard_within == "node":
        group = node_group(ranks.device)
    on_host = job.recipe.offloads_teacher_head
    head = TeacherHead(
        job.base.text_config.vocab_size, table.width, table.dtype, objective.transform
    )
    head.load(weight, bias, ranks.device, group, on_host=on_host)
    if on_host:
        meter.host_sources.append(lambda: [shard_of(head.weight)])
    return replace(job, objective=replace(objective, head=head))


def _find_head(teacher: Job, width: int, ranks: Ranks) -> tuple[Stored, Tensor | None]:
    """Return the head's weight [vocabulary, width], and all that is added to its outputs."""
    shape = (teacher.base.text_config.vocab_size, width)
    if teacher.base.shape_only:
        return zeros(shape, DTYPES[teacher.recipe.model.dtype]), None

    skeleton = teacher.base.skeleton()
    path = path_of(skeleton.get_output_embeddings(), skeleton)
    sources = find_weights(teacher, ranks, skeleton)
    weight = sources[f"{path}.weight"]
    if weight.shape[1:] != (width,) or not weight.dtype.is_floating_point:
        raise UserError(f"objective.teacher has a quantized head. {USE_TOP_K}")

    names = (f"{path}.bias", "final_logits_bias")  # BART and its kin have the second
    biases = [sources[name].whole().float().view(-1) for name in names if name in sources]
    if not biases:
        return weight, None
    return weight, torch.stack(biases).sum(0)
