"""The teacher's pass, which goes over a job's rows before the student is loaded.

Like the scores of DPO's reference, its results are kept by each sequence's content. So the pass
computes only what no earlier one has, and does not load the teacher if that is nothing.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from safetune.cluster.device import release_cache
from safetune.cluster.progress import progress_bar
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.sample import Example, Sample, as_sample
from safetune.data.sequence_key import sequence_key
from safetune.data.teacher_store import TeacherStore
from safetune.errors import UserError, counted
from safetune.memory.exhaustion import explain_teacher, explaining_out_of_memory
from safetune.memory.meter import meter_for
from safetune.model.loss.transforms import Transform
from safetune.objectives.distill import Distill, TeacherTable
from safetune.objectives.objective import Objective
from safetune.recipe.schema import Json
from safetune.resolve.job import Job
from safetune.resolve.teacher import USE_TOP_K, teacher_fingerprint, teacher_to_run
from safetune.training.teacher_stores import NodeStores
from safetune.training.tuner import Rows, Tuner

MIB = 2**20
# Gives the global batches that the job will take, afresh at each call.
Batches = Callable[[], Iterable[Rows]]


class Taught(NamedTuple):
    """What a teacher's pass leaves for the student."""

    objective: Objective  # which reads the store
    peaks: dict[str, int]  # as a `Meter` has them. It is empty if the teacher was not loaded


def run_teacher_pass(job: Job, batches: Batches, ranks: Ranks) -> Taught:
    """Make every node's store hold the teacher's results for the `batches`. Call on every rank.

    It does nothing for a job that has no such pass.
    """
    objective = job.objective
    teacher = job.teacher
    if not (teacher and isinstance(objective, Distill) and objective.table):
        return Taught(objective, peaks={})
    table = objective.table
    fingerprint = ranks.first_only(lambda: teacher_fingerprint(teacher))
    stores = NodeStores(TeacherStore(f"{fingerprint}-{table.name}"), ranks)

    sizes = _table_sizes(job, table, batches)
    stores.drop_damaged(list(sizes))
    if job.recipe.memory.preflight:
        _check_disk(stores, sizes, table)
    missing = stores.held_nowhere(list(sizes))
    note = next(filter(None, ranks.gather(stores.local.note())), None)

    peaks = {}
    stored_rows = len(sizes) - len(missing)
    if missing or not note:
        tell(
            f"The teacher goes over {counted(len(missing), 'row')}, and {stored_rows:,} are stored "
            f"already. All take {sum(sizes.values()) / MIB:,.1f} MiB in {stores.local.folder}."
        )
        note, peaks["teacher"] = _load_and_run(job, table, batches, missing, stores)
    else:
        tell(f"The teacher's results for all {counted(stored_rows, 'row')} are stored already.")
    stores.send_to_all_nodes(sizes)
    transform = Transform(cap=note["cap"], scale=note["scale"])
    return Taught(replace(objective, store=stores.local, transform=transform), peaks)


def _sequences(job: Job, batches: Batches) -> Iterator[Sample]:
    """Yield each sequence that has a supervised token, as the student's step will have it."""
    label_shift = job.modality.row_encoder.label_shift
    for batch in batches():
        for row in batch:
            for sequence in as_sample(row, job.recipe.data.packing, label_shift).sequences:
                sample = Sample([sequence])
                if sample.supervised_tokens:
                    yield sample


def _table_sizes(job: Job, table: TeacherTable, batches: Batches) -> dict[int, int]:
    """Return the bytes of each sequence's table, by its key. Refuse rows that the teacher would."""
    sizes = {}
    is_media_checked = False
    for sample in _sequences(job, batches):
        [sequence] = sample.sequences
        _check_sequence(job, table, sequence)
        if sequence.media and not is_media_checked:
            _check_media(job, sequence)
            is_media_checked = True
        sizes[sequence_key(sequence)] = sample.supervised_tokens * table.bytes_per_token
    return sizes


def _check_sequence(job: Job, table: TeacherTable, sequence: Example) -> None:
    assert job.teacher
    length = max(len(sequence.input_ids), sequence.source_length)
    if length > job.teacher.positions:
        raise UserError(
            f"{sequence.origin} has {length:,} tokens, and the teacher has only "
            f"{job.teacher.positions:,} positions. Set data.max_length to that."
        )
    largest_id = int(sequence.input_ids.max())
    if largest_id >= table.vocabulary_size:
        raise UserError(
            f"{sequence.origin} has the token {largest_id}, and the teacher has only "
            f"{table.vocabulary_size:,} tokens."
        )


def _check_media(job: Job, sequence: Example) -> None:
    """Both models are given the same ids, so they must give an image the same tokens."""
    assert job.teacher and job.modality.processor and sequence.media
    theirs = job.teacher.modality.processor
    our_ids = job.modality.processor([sequence.media])["input_ids"]
    if not theirs or not np.array_equal(our_ids, theirs([sequence.media])["input_ids"]):
        raise UserError(
            f"objective.teacher does not turn the images of {sequence.origin} into the student's "
            "tokens. Choose a teacher with the same processor."
        )


def _check_disk(stores: NodeStores, sizes: dict[int, int], table: TeacherTable) -> None:
    store = stores.local
    needed = sum(size for key, size in sizes.items() if key not in store)
    free = shutil.disk_usage(store.folder).free
    for needed_there, free_there in stores.ranks.gather([needed, free]):
        if needed_there <= free_there:
            continue
        cure = f"objective.top_k=64 takes {replace(table, top_k=64).bytes_per_token:,}."
        if table.top_k:
            cure = "A smaller objective.top_k takes less."
        raise UserError(
            f"The teacher's results need {needed_there / MIB:,.0f} MiB of disk at {store.folder}, "
            f"and {free_there / MIB:,.0f} are free. A token takes {table.bytes_per_token:,} bytes. "
            f"{cure} Or set SAFETUNE_CACHE to a folder on a larger disk."
        )


def _load_and_run(
    job: Job, table: TeacherTable, batches: Batches, missing: set[int], stores: NodeStores
) -> tuple[Json, int]:
    """Store the missing tables. Returns what the teacher does after its head, and its peak."""
    ranks = stores.ranks
    teacher = teacher_to_run(job, ranks)
    meter = meter_for(job.recipe.memory, ranks.device)
    message_for = partial(explain_teacher, job.recipe, ranks.rank)
    # The stack is outermost, so that the model is freed only after its memory is read.
    with ExitStack() as stack, explaining_out_of_memory(meter, message_for):
        tuner = stack.enter_context(closing(Tuner(teacher, ranks, meter)))
        note = _after_head(tuner, table)
        if stores.is_writer and stores.local.note() != note:
            stores.local.keep_note(note)

        title = "The teacher's pass"
        with progress_bar(title, "rows", total=len(missing), is_always_slow=True) as progress:
            size = teacher.recipe.train.global_batch
            for batch in _missing_batches(job, batches, set(missing), size):
                for samples, tables in tuner.infer_each(batch, table.compute):
                    _store(samples.values(), tables.cpu(), stores.local)
                    del tables  # before the next micro-batch runs
                ranks.gather(None)  # the watchdog takes collectives as a sign of progress
                progress.update(len(batch))
        peak_bytes = max(meter.peaks.values(), default=0)
    release_cache(ranks.device)
    return note, peak_bytes


def _after_head(tuner: Tuner, table: TeacherTable) -> Json:
    transform = tuner.policy.transform
    if transform is None and not table.top_k:
        raise UserError(
            f"objective.teacher changes its logits after its head in an unknown way. {USE_TOP_K}"
        )
    transform = transform or Transform()
    return {"cap": transform.cap, "scale": transform.scale}


def _missing_batches(
    job: Job, batches: Batches, missing: set[int], size: int
) -> Iterator[list[Sample]]:
    """Yield the sequences whose keys are `missing`, each once. It takes their keys out."""
    batch = []
    for sample in _sequences(job, batches):
        if not missing:
            break
        key = sequence_key(sample.sequences[0])
        if key in missing:
            missing.remove(key)
            batch.append(sample)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch


def _store(samples: Iterable[Sample], tables: torch.Tensor, store: TeacherStore) -> None:
    """Store each sample's rows of `tables` [all their supervised tokens, columns]."""
    start = 0
    for sample in samples:
        rows = tables[start : start + sample.supervised_tokens]
        start += len(rows)
        if not rows.isfinite().all():
            raise UserError(
                f"The teacher's outputs for {sample.origin} are not finite. "
                "Use bf16 or fp32 for model.dtype, in place of fp16."
            )
        store.add(sequence_key(sample.sequences[0]), rows.view(torch.uint8).numpy().tobytes())
