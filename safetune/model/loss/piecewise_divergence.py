"""A divergence from a teacher, in two passes over the pieces of both frozen heads.

The first pass finds each token's log-sum-exps. With them, any block of logits gives probabilities,
so the second pass adds up the divergence and its gradient. A block is the logits of one chunk of
tokens for one piece of the vocabulary, and only one exists at a time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from safetune.compat.deepspeed import full_nbytes
from safetune.model.kernels.compiler import FusedKernel
from safetune.model.loss.divergence import FORWARD_KL, Comparison, Divergence, kl_terms
from safetune.model.loss.head import HeadInput
from safetune.model.loss.head_pieces import count_pieces, head_pieces, token_chunks
from safetune.model.loss.large_vocabulary import TablePiece
from safetune.model.loss.teacher import TeacherStates, TeacherTopK
from safetune.model.loss.transforms import Transform

LEFT_OUT = torch.finfo(torch.float32).min  # added to a logit, it takes that out of a log-sum-exp


@dataclass(frozen=True)
class _Block:
    """The heads' outputs for some tokens and some of the vocabulary, each [chunk, columns]."""

    chunk: slice
    first: int  # the token of its first column
    rows: Tensor  # of the student's head, [columns, width]
    output: Tensor
    teacher_output: Tensor | None

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return a column for each of the chunk's `ids` [n, k], and 1 where it is that token's."""
        offsets = ids[self.chunk] - self.first
        columns = offsets.clamp(0, len(self.rows) - 1)
        return columns, (columns == offsets).float()


class PiecewiseDivergence:
    """The loss of one micro-batch. `summed_loss` makes it differentiable."""

    def __init__(
        self,
        divergence: Divergence,
        given: HeadInput,
        teacher: TeacherStates | TeacherTopK,
        comparison: Comparison,
    ) -> None:
        """`compute` fills in the `comparison`."""
        self.divergence = divergence
        self.given = given
        self.teacher = teacher
        self.comparison = comparison

    def compute(self, hidden: Tensor, *, with_gradients: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the losses [n] and, if asked, their sum's gradient for `hidden`."""
        given = self.given
        divergence = self.divergence
        gradient = _Gradient(given, divergence)
        labels = _LabelSums(given)
        sums: _ExactSums | _TopKSums
        if isinstance(self.teacher, TeacherStates):
            sums = _ExactSums(given, divergence, self.teacher.head.transform)
        else:
            sums = _TopKSums(given, divergence, self.teacher)

        def first_pass(block: _Block) -> None:
            labels.measure(block)
            sums.measure(block, labels)

        def second_pass(block: _Block) -> None:
            if with_gradients:
                gradient.add(block, sums.add(block, gradient), labels)
            else:
                sums.add(block, gradient=None)

        self._for_each_block(hidden, first_pass)
        sums.end_first_pass()
        if with_gradients or isinstance(sums, _ExactSums):
            self._for_each_block(hidden, second_pass)

        self.comparison.kl.copy_(sums.kl)
        self.comparison.agreement.copy_(labels.choice.ids == sums.teacher_choice)
        self.comparison.label_loss.copy_((labels.lse - labels.target_logit)[:, 0])
        losses = divergence.with_labels(sums.divergences, self.comparison.label_loss)
        if not with_gradients:
            return losses, []
        return losses, [gradient.for_hidden(hidden)]

    def _for_each_block(self, hidden: Tensor, visit: Callable[[_Block], None]) -> None:
        head = self.given.head
        teacher_pieces: Iterator[TablePiece | None] = repeat(None)
        count = count_pieces(head)
        if isinstance(self.teacher, TeacherStates):
            count = count_pieces(head, full_nbytes(self.teacher.head.weight))
            teacher_pieces = head_pieces(self.teacher.head, count, hidden.device)
        for piece in head_pieces(head, count, hidden.device):
            self._visit_piece(hidden, piece, next(teacher_pieces), visit)
            del piece  # before the one after next is fetched

    def _visit_piece(
        self,
        hidden: Tensor,
        piece: TablePiece,
        teacher_piece: TablePiece | None,
        visit: Callable[[_Block], None],
    ) -> None:
        columns = self.divergence.vocabulary_size - piece.first
        if columns <= 0:  # it is all padding
            return
        positions = self.given.positions
        for chunk in token_chunks(len(positions), piece):
            output = _project(hidden[positions[chunk]], piece, columns)
            teacher_output = None
            if teacher_piece and isinstance(self.teacher, TeacherStates):
                teacher_output = _project(self.teacher.hidden[chunk], teacher_piece, columns)
            visit(_Block(chunk, piece.first, piece.rows[:columns], output, teacher_output))
            del output, teacher_output


def _project(hidden: Tensor, piece: TablePiece, columns: int) -> Tensor:
    """Return the outputs of at most the first `columns` rows of a piece."""
    if piece.bias is None:
        return F.linear(hidden, piece.rows[:columns])
    return F.linear(hidden, piece.rows[:columns], piece.bias[:columns])


def _empty_sums(given: HeadInput) -> Tensor:
    """Return the log-sum-exp of no logits for each token, [n, 1]."""
    return torch.full((len(given.positions), 1), -math.inf, device=given.hidden.device)


class _Choice:
    """Each token's likeliest next token so far. No cap or scale changes which that is."""

    def __init__(self, given: HeadInput) -> None:
        self.ids = torch.zeros_like(given.targets)  # [n]
        self._outputs = _empty_sums(given)[:, 0]

    def add(self, block: _Block, output: Tensor) -> None:
        chunk = block.chunk
        largest, columns = output.max(1)
        is_larger = largest > self._outputs[chunk]
        self.ids[chunk] = torch.where(is_larger, columns + block.first, self.ids[chunk])
        self._outputs[chunk] = torch.maximum(self._outputs[chunk], largest)


class _LabelSums:
    """What the cross-entropy needs of the student's logits, each [n, 1], and its first choice."""

    def __init__(self, given: HeadInput) -> None:
        self.transform = given.transform
        self.targets = given.targets[:, None]
        self.lse = _empty_sums(given)
        self.target_logit = torch.zeros_like(self.lse)
        self.choice = _Choice(given)

    def measure(self, block: _Block) -> None:
        chunk = block.chunk
        self.lse[chunk] = with_logits(
            block.output, self.lse[chunk], transform=self.transform, temperature=1.0
        )
        columns, is_here = block.find(self.targets)
        self.target_logit[chunk] += self.transform(block.output.gather(1, columns)) * is_here
        self.choice.add(block, block.output)

    def slopes(self, block: _Block) -> Tensor:
        """Return the cross-entropy's gradient for the block's logits."""
        probabilities = (self.transform(block.output).float() - self.lse[block.chunk]).exp_()
        columns, is_here = block.find(self.targets)
        return probabilities.scatter_add_(1, columns, -is_here)


class _Gradient:
    """Adds up the gradient of the supervised tokens' hidden states, [n, width] in fp32.

    The gradient of the logits is slopes − q × the sum of the slopes, and that sum is known only
    after the last block. So the two terms go through the head apart.
    """

    def __init__(self, given: HeadInput, divergence: Divergence) -> None:
        self.given = given
        self.label_share = divergence.label_share
        self.scale = (1 - divergence.label_share) / divergence.temperature
        self.of_slopes: Tensor | None = None
        self.of_probabilities: Tensor | None = None
        self.slope_sums = torch.zeros_like(_empty_sums(given))

    def add(self, block: _Block, slopes: Tensor, labels: _LabelSums) -> None:
        """Add the divergence's `slopes` [chunk, columns], which this changes, and the labels'."""
        if self.scale != 1:
            slopes *= self.scale
        if self.label_share:
            slopes.add_(labels.slopes(block), alpha=self.label_share)
        self.of_slopes = self._through_head(self.of_slopes, block, slopes)

    def add_probabilities(self, block: _Block, probabilities: Tensor, slopes: Tensor) -> None:
        """Note the second term, for slopes whose sum over the vocabulary is not 0."""
        self.slope_sums[block.chunk] += self.scale * slopes.sum(1, keepdim=True)
        self.of_probabilities = self._through_head(self.of_probabilities, block, probabilities)

    def for_hidden(self, hidden: Tensor) -> Tensor:
        """Return the gradient of all of `hidden`, which is 0 where no token is supervised."""
        gradient = torch.zeros_like(hidden, memory_format=torch.contiguous_format)
        if self.of_slopes is None:  # this rank has no such token
            return gradient
        if self.of_probabilities is not None:
            self.of_slopes.addcmul_(self.of_probabilities, self.slope_sums, value=-1)
        return gradient.index_copy_(0, self.given.positions, self.of_slopes.to(hidden.dtype))

    def _through_head(self, total: Tensor | None, block: _Block, grad_logits: Tensor) -> Tensor:
        if total is None:
            total = self.slope_sums.new_zeros(len(self.slope_sums), block.rows.shape[1])
        output = block.output
        grad_output = self.given.transform.backward(grad_logits.to(output.dtype), output)
        total[block.chunk] += grad_output @ block.rows
        return total


class _ExactSums:
    """The divergence over the whole vocabulary."""

    def __init__(
        self, given: HeadInput, divergence: Divergence, teacher_transform: Transform
    ) -> None:
        self.divergence = divergence
        self.transform = given.transform
        self.teacher_transform = teacher_transform
        self.lse = _empty_sums(given)
        self.teacher_lse = _empty_sums(given)
        self.choice = _Choice(given)
        self.teacher_choice = self.choice.ids
        self.divergences = torch.zeros_like(self.lse[:, 0])
        self.kl = torch.zeros_like(self.divergences)

    def measure(self, block: _Block, labels: _LabelSums) -> None:
        chunk = block.chunk
        temperature = self.divergence.temperature
        if temperature == 1:
            self.lse[chunk] = labels.lse[chunk]
        else:
            self.lse[chunk] = with_logits(
                block.output, self.lse[chunk], transform=self.transform, temperature=temperature
            )
        self.teacher_lse[chunk] = with_logits(
            block.teacher_output,
            self.teacher_lse[chunk],
            transform=self.teacher_transform,
            temperature=temperature,
        )
        self.choice.add(block, block.teacher_output)

    def end_first_pass(self) -> None:
        """Do nothing, since the divergence itself takes the second pass."""

    def add(self, block: _Block, gradient: _Gradient | None) -> Tensor:
        """Add the block's terms, and return its slopes."""
        chunk = block.chunk
        divergences, kl, slopes, probabilities = exact_terms(
            block.output,
            block.teacher_output,
            self.lse[chunk],
            self.teacher_lse[chunk],
            transform=self.transform,
            teacher_transform=self.teacher_transform,
            divergence=self.divergence,
            with_gradients=gradient is not None,
        )
        self.divergences[chunk] += divergences
        self.kl[chunk] += kl
        if gradient and probabilities is not None:
            gradient.add_probabilities(block, probabilities, slopes)
        return slopes


class _TopKSums:
    """The divergence over the teacher's k likeliest tokens and the class of all others.

    That class has a log-sum-exp of its own, since 1 − the sum of the k would round to 0.
    """

    def __init__(self, given: HeadInput, divergence: Divergence, teacher: TeacherTopK) -> None:
        self.divergence = divergence
        self.transform = given.transform
        self.teacher = teacher
        self.teacher_choice = teacher.ids[:, 0]
        self.top_logits = torch.zeros_like(teacher.log_probs[:, 1:])
        self.rest_lse = _empty_sums(given)

    def measure(self, block: _Block, labels: _LabelSums) -> None:
        chunk = block.chunk
        columns, is_here = block.find(self.teacher.ids)
        logits = self._logits(block)
        self.top_logits[chunk] += logits.gather(1, columns) * is_here
        rest_lse = logits.scatter_add_(1, columns, LEFT_OUT * is_here).logsumexp(1, keepdim=True)
        self.rest_lse[chunk] = torch.logaddexp(self.rest_lse[chunk], rest_lse)

    def end_first_pass(self) -> None:
        """Find the divergences, and their gradients for the k + 1 classes' logits."""
        log_p = self.teacher.log_probs
        log_q = torch.cat([self.top_logits, self.rest_lse], dim=1).log_softmax(1)
        self.divergences = self.divergence.terms(log_q, log_p).sum(1)
        self.kl = kl_terms(log_p, log_q).sum(1)
        slopes = self.divergence.slopes(log_q, log_p)
        self.grad_classes = slopes - log_q.exp() * slopes.sum(1, keepdim=True)

    def add(self, block: _Block, gradient: _Gradient | None) -> Tensor:
        """Return the gradient of the block's logits. The rest share their class's by softmax."""
        grad_classes = self.grad_classes[block.chunk]
        columns, is_here = block.find(self.teacher.ids)
        rest = self._logits(block).scatter_add_(1, columns, LEFT_OUT * is_here)
        slopes = rest.sub_(self.rest_lse[block.chunk]).exp_().mul_(grad_classes[:, -1:])
        return slopes.scatter_add_(1, columns, grad_classes[:, :-1] * is_here)

    def _logits(self, block: _Block) -> Tensor:
        return self.transform(block.output).float() / self.divergence.temperature


@FusedKernel
def with_logits(output: Tensor, lse: Tensor, *, transform: Transform, temperature: float) -> Tensor:
    """Return the log-sum-exp `lse` [n, 1], with the logits of `output` [n, columns] added to it."""
    logits = transform(output).float()
    if temperature != 1:
        logits = logits / temperature
    return torch.logaddexp(lse, logits.logsumexp(1, keepdim=True))


@FusedKernel
def exact_terms(
    output: Tensor,
    teacher_output: Tensor,
    lse: Tensor,
    teacher_lse: Tensor,
    *,
    transform: Transform,
    teacher_transform: Transform,
    divergence: Divergence,
    with_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return a block's part of the divergence and of the forward KL, both [n].

    Then come its slopes and the student's probabilities, [n, columns], where a gradient needs them.
    """
    scale = 1 / divergence.temperature
    log_q = torch.add(-lse, transform(output), alpha=scale)
    log_p = torch.add(-teacher_lse, teacher_transform(teacher_output), alpha=scale)
    is_forward = divergence.beta == FORWARD_KL
    kl = kl_terms(log_p, log_q).sum(1)
    divergences = kl
    if not is_forward:
        divergences = divergence.terms(log_q, log_p).sum(1)
    if not with_gradients:
        return divergences, kl, None, None
    slopes = divergence.slopes(log_q, log_p)
    if is_forward:
        return divergences, kl, slopes, None
    return divergences, kl, slopes, log_q.exp()
