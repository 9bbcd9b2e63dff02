"""Resolves a job's teacher, and checks that the two models can be compared."""

import json
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import xxhash
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from safetune.cluster.device import DTYPES
from safetune.cluster.gpus import Target
from safetune.cluster.ranks import Ranks
from safetune.data.tokenizer import plain_ids
from safetune.disk import file_digest
from safetune.errors import UserError
from safetune.model.adapters.tensors import saved_tensors
from safetune.model.fingerprint import digests_of
from safetune.model.loss.transforms import known_transforms
from safetune.model.weights.linear import is_plain_linear
from safetune.objectives.distill import Distill, TeacherTable
from safetune.recipe.schema import Changes
from safetune.resolve.job import Job, resolve
from safetune.resolve.teacher_recipe import naming_the_teacher, teacher_layout, teacher_recipe

# Two tokenizers with one vocabulary may still merge, split or normalize a text differently.
PROBE_TEXT = "The  café's 1234567 ﬁne cups,\n\tdef f(x): return x**2  # 你好, Привет 🙂 I'LL"
USE_TOP_K = "Set objective.top_k, which needs no head."


def with_teacher(job: Job, target: Target) -> Job:
    """Return the job with its teacher, if it has one. No weight is read.

    `resolve` leaves this out, so that a finished run generates and merges without its teacher.
    """
    settings = job.recipe.objective
    if not settings.loads_teacher:
        return job
    with naming_the_teacher():
        teacher = resolve(teacher_recipe(job.recipe), target, job.base.shape_only)
    _check_kinds_of_model(job, teacher)
    if job.tokenizer and teacher.tokenizer:
        check_tokenizers(job.tokenizer, teacher.tokenizer)

    revision: Changes = {}
    if not teacher.recipe.adapter.init_from:  # else it is that of the adapter's base
        revision["objective.teacher_revision"] = teacher.recipe.model.revision
    job = replace(job.changed(revision), teacher=teacher)
    if not isinstance(job.objective, Distill):
        return job
    # A plan never runs the teacher, so it goes by the config.
    transform = next(known_transforms(teacher.base.text_config, bias=None))
    objective = replace(job.objective, table=_table(job, teacher), transform=transform)
    return replace(job, objective=objective)


def teacher_to_run(job: Job, ranks: Ranks) -> Job:
    """Return the teacher's job, proven, for this job's rows and with the layout that it gives."""
    teacher = job.teacher
    assert teacher, "Call `with_teacher` first."
    length = min(job.recipe.data.max_length, teacher.positions)
    if not teacher.verdict:
        teacher = teacher.with_media(job.modality.most_media).proven(ranks)
    return teacher.changed(teacher_layout(job.recipe, job.ranks) | {"data.max_length": length})


def teacher_fingerprint(teacher: Job) -> str:
    """Return a digest of all that decides the teacher's outputs. It reads every weight once."""
    recipe = teacher.recipe
    assert teacher.base.folder
    files = [
        path
        for path in sorted(teacher.base.folder.glob("*config.json"))
        if path.name not in ("generation_config.json", "tokenizer_config.json")
    ]
    if recipe.adapter.init_from:
        files += sorted(Path(recipe.adapter.init_from).glob("adapter_*"))
    not_deciding = {"path", "revision", "shape", "kernels", "trust_remote_code"}
    content = [
        digests_of(recipe.model),
        {path.name: file_digest(path) for path in files},
        recipe.model.model_dump(exclude=not_deciding),
        recipe.data.max_pixels,
        recipe.train.tf32,
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def check_tokenizers(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase) -> None:
    """Refuse tokenizers that differ in more than padding, and name a token that shows it."""
    student_tokens = {number: token for token, number in student.get_vocab().items()}
    teacher_tokens = {number: token for token, number in teacher.get_vocab().items()}
    padding = {None, student.pad_token, teacher.pad_token}
    for number in sorted(student_tokens.keys() | teacher_tokens.keys()):
        ours = student_tokens.get(number)
        theirs = teacher_tokens.get(number)
        if ours != theirs and not {ours, theirs} <= padding:
            raise _other_tokenizer(
                f"token {number} is {_shown(ours)} for the student, "
                f"and {_shown(theirs)} for the teacher"
            )

    [student_ids] = plain_ids(student, [PROBE_TEXT])
    [teacher_ids] = plain_ids(teacher, [PROBE_TEXT])
    check_same_ids(student, student_ids, teacher_ids)


def check_same_ids(student: PreTrainedTokenizerBase, ours: list[int], theirs: list[int]) -> None:
    """Refuse a teacher that has turned a text into other ids than the student's tokenizer has."""
    for our_id, their_id in zip_longest(ours, theirs):
        if our_id == their_id:
            continue
        token = None
        if our_id is not None:
            token = student.convert_ids_to_tokens(our_id)
        raise _other_tokenizer(
            f"where the student reads {_shown(token)} as token {our_id}, "
            f"the teacher reads token {their_id}"
        )


def path_of(module: nn.Module, model: PreTrainedModel) -> str:
    """Return the dotted name of one of the model's modules."""
    return next(path for path, other in model.named_modules() if other is module)


def _shown(token: str | None) -> str:
    return "absent" if token is None else repr(token)


def _other_tokenizer(difference: str) -> UserError:
    return UserError(
        f"objective.teacher has another tokenizer: {difference}. Choose a teacher with the "
        "student's tokenizer, or train with objective.kind: sft on answers that this one wrote."
    )


def _check_kinds_of_model(job: Job, teacher: Job) -> None:
    for modality in (job.modality, teacher.modality):
        if not (modality.decoder_only or modality.row_encoder.has_source):
            raise UserError("A model that captions images can be neither teacher nor student.")
    if job.modality.decoder_only != teacher.modality.decoder_only:
        raise UserError(
            "objective.teacher and model.path must both be encoder-decoder models, or neither: "
            "they are given the same token ids."
        )


def _table(job: Job, teacher: Job) -> TeacherTable:
    settings = job.recipe.objective
    vocabulary_size = min(job.base.text_config.vocab_size, teacher.base.text_config.vocab_size)
    if settings.top_k and settings.top_k >= vocabulary_size:
        raise UserError(
            f"objective.top_k is {settings.top_k}, and the models have only {vocabulary_size:,} "
            "tokens. Set it to null, which is exact."
        )
    width = 0
    if not settings.top_k:
        width = _width_of_head(teacher)
    dtype = DTYPES[job.recipe.model.dtype]
    return TeacherTable(vocabulary_size, width, dtype, settings.top_k, settings.temperature)


def _width_of_head(teacher: Job) -> int:
    """Return the width of the head's input. Refuse a head that its checkpoint alone cannot give."""
    skeleton = teacher.base.skeleton()
    head = skeleton.get_output_embeddings()
    if not (isinstance(head, nn.Linear) and is_plain_linear(head)):
        raise UserError(f"objective.teacher has no plain linear head. {USE_TOP_K}")

    adapter = teacher.recipe.adapter.init_from
    if adapter:
        modules = [head]
        if skeleton.get_input_embeddings().weight is head.weight:
            modules.append(skeleton.get_input_embeddings())
        paths = [f".{path_of(module, skeleton)}." for module in modules]
        for name in saved_tensors(Path(adapter)):
            if any(path in name for path in paths):
                raise UserError(
                    f"objective.teacher: the adapter in {adapter} changes the head. Give the model "
                    f"that `safetune merge` makes of it. Or: {USE_TOP_K}"
                )
    return head.in_features
