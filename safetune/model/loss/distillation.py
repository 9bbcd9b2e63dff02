"""The loss of a student's head against a teacher's distribution, without the whole logits.

A frozen, plain head goes through `piecewise_divergence.py`. One that is trained or has an adapter
is called on chunks of tokens, as for any other loss, and the teacher's head is then whole.
"""

import math
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from safetune.model.loss.chunked_loss import ChunkedLoss, summed_loss
from safetune.model.loss.divergence import Comparison, Divergence, kl_terms
from safetune.model.loss.head import HeadInput
from safetune.model.loss.head_pieces import takes_pieces
from safetune.model.loss.large_vocabulary import gathered_whole
from safetune.model.loss.piecewise_divergence import PiecewiseDivergence
from safetune.model.loss.teacher import TeacherHead, TeacherStates, TeacherTopK
from safetune.zero.units import gathered

TABLE = "teacher"  # the name of the teacher's table among a head's `extras`
SUMS = ("loss", *Comparison._fields)


def distillation_sums(divergence: Divergence, head: TeacherHead | None, given: HeadInput) -> Tensor:
    """Return the `SUMS` over the supervised tokens. Only the first has a gradient.

    With the teacher's `head`, its table has its hidden states, and else its likeliest tokens.
    """
    teacher: TeacherStates | TeacherTopK
    if head is None:
        teacher = TeacherTopK.from_table(given.extras[TABLE])
    else:
        teacher = TeacherStates(given.extras[TABLE], head)

    comparison = Comparison.zeros(len(given.positions), given.hidden.device)
    if takes_pieces(given):
        in_pieces = PiecewiseDivergence(divergence, given, teacher, comparison)
        loss = summed_loss(in_pieces, given.hidden)
    else:
        loss = _loss_in_chunks(divergence, given, teacher, comparison)
    return torch.stack([loss, *(values.sum() for values in comparison)])


def _loss_in_chunks(
    divergence: Divergence,
    given: HeadInput,
    teacher: TeacherStates | TeacherTopK,
    comparison: Comparison,
) -> Tensor:
    losses_of = partial(_slice_losses, divergence, given, teacher, comparison)
    chunked = ChunkedLoss(
        given.project, losses_of, given.positions, divergence.vocabulary_size, given.trained
    )
    device = given.hidden.device
    with ExitStack() as stack:
        stack.enter_context(gathered_whole(given.head, device))
        if isinstance(teacher, TeacherStates):
            stack.enter_context(gathered([teacher.head.weight], device))
        return chunked.summed(given.hidden)


def _slice_losses(
    divergence: Divergence,
    given: HeadInput,
    teacher: TeacherStates | TeacherTopK,
    comparison: Comparison,
    head_output: Tensor,
    place: slice,
) -> Tensor:
    """Return the losses of the tokens at `place`, and write their part of the `comparison`."""
    shared = slice(divergence.vocabulary_size)
    logits = given.transform(head_output)[:, shared].float()
    class_logits = logits / divergence.temperature
    if isinstance(teacher, TeacherStates):
        head = teacher.head
        teacher_output = F.linear(teacher.hidden[place], head.weight, head.bias)[:, shared]
        log_p = (head.transform(teacher_output).float() / divergence.temperature).log_softmax(1)
        teacher_choice = teacher_output.argmax(1)
    else:
        ids = teacher.ids[place]
        rest_lse = class_logits.scatter(1, ids, -math.inf).logsumexp(1, keepdim=True)
        class_logits = torch.cat([class_logits.gather(1, ids), rest_lse], dim=1)
        log_p = teacher.log_probs[place]
        teacher_choice = ids[:, 0]

    log_q = class_logits.log_softmax(1)
    label_losses = F.cross_entropy(logits, given.targets[place], reduction="none")
    with torch.no_grad():
        comparison.kl[place] = kl_terms(log_p, log_q).sum(1)
        comparison.agreement[place] = logits.argmax(1) == teacher_choice
        comparison.label_loss[place] = label_losses
    return divergence.with_labels(divergence.terms(log_q, log_p).sum(1), label_losses)
