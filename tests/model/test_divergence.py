"""A head's divergence from a teacher, in pieces and in chunks, against the formula."""

import pytest
import torch
from support.teachers import token_values
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from safetune.model.loss import head_pieces
from safetune.model.loss.distillation import SUMS, TABLE, distillation_sums
from safetune.model.loss.divergence import Divergence
from safetune.model.loss.head import HeadInput
from safetune.model.loss.teacher import TeacherHead, top_k_table
from safetune.model.loss.transforms import Transform
from safetune.model.weights.linear import use_sharded_linears

WIDTH = 5
TEACHER_WIDTH = 7
TOKENS = 19
BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.3}
CAP = Transform(cap=4.0)
SCALE = Transform(scale=1.7)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(head_pieces, "PIECE_BYTES", 500)
    monkeypatch.setattr(head_pieces, "BLOCK_LOGITS", 1)
    monkeypatch.setattr(head_pieces, "MIN_BLOCK_TOKENS", 8)


class WidestProduct(TorchDispatchMode):
    columns = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.columns = max(self.columns, result.shape[1])
        return result


def new_head(width, rows, trained=False):
    head = nn.Linear(width, rows).requires_grad_(trained)
    head.weight.data *= 4
    use_sharded_linears(head)
    return head


def head_input(head, transform, hidden, positions, targets, extras):
    trained = [weight for weight in head.parameters() if weight.requires_grad]
    return HeadInput(head, head, transform, trained, hidden, positions, targets, extras)


def as_teacher_head(head, rows, transform):
    padded = TeacherHead(rows, TEACHER_WIDTH, torch.float32, transform)
    missing = rows - head.out_features
    padded.weight.data = nn.functional.pad(head.weight.data, (0, 0, 0, missing))
    padded.bias = nn.functional.pad(head.bias.data, (0, missing))
    return padded


@pytest.mark.parametrize("trained", [False, True], ids=["in pieces", "in chunks"])
@pytest.mark.parametrize("top_k", [None, 3, 40])
@pytest.mark.parametrize("divergence", BETAS)
@pytest.mark.parametrize(
    ("rows", "teacher_rows", "temperature", "label_share", "transforms"),
    [
        (61, 61, 1.0, 0.0, (SCALE, CAP)),
        (90, 61, 2.0, 0.3, (CAP, SCALE)),
        (61, 70, 0.7, 0.0, (CAP, CAP)),
    ],
)
def test_sums_and_gradients_are_the_formulas(
    rows, teacher_rows, temperature, label_share, transforms, divergence, top_k, trained
):
    torch.manual_seed(0)
    transform, teacher_transform = transforms
    head = new_head(WIDTH, rows, trained)
    teacher = new_head(TEACHER_WIDTH, teacher_rows, trained)
    hidden = torch.randn(2 * TOKENS, WIDTH, requires_grad=True)
    positions = torch.randperm(2 * TOKENS)[:TOKENS]
    states = torch.randn(TOKENS, TEACHER_WIDTH)
    shared = min(rows, teacher_rows)
    targets = torch.randint(shared, (TOKENS,))

    table = states
    teacher_head = as_teacher_head(teacher, rows, teacher_transform)
    if top_k:
        at_teacher = head_input(teacher, teacher_transform, states, torch.arange(TOKENS), None, {})
        with torch.no_grad():
            table = top_k_table(top_k, temperature, shared, at_teacher)
        teacher_head = None
    given = head_input(head, transform, hidden, positions, targets, {TABLE: table})
    settings = Divergence(BETAS[divergence], temperature, label_share, shared)
    with WidestProduct() as widest:
        sums = distillation_sums(settings, teacher_head, given)
    assert (widest.columns < shared / 2) != trained

    expected = token_values(
        transform(head(hidden[positions])),
        teacher_transform(teacher(states)).detach(),
        targets,
        divergence,
        BETAS["jsd"],
        temperature,
        label_share,
        top_k,
    )
    assert sums.tolist() == pytest.approx([expected[name].sum().item() for name in SUMS], rel=2e-5)
    leaves = [hidden, *given.trained]
    ours = torch.autograd.grad(0.5 * sums[0], leaves)
    torch.testing.assert_close(ours, torch.autograd.grad(0.5 * expected["loss"].sum(), leaves))
    with torch.no_grad():
        torch.testing.assert_close(distillation_sums(settings, teacher_head, given), sums)
