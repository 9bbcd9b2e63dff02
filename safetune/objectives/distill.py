"""Distillation: the student learns a teacher's distribution over each supervised token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from safetune.data.sample import IGNORE, Example, Sample
from safetune.data.sequence_key import sequence_key
from safetune.data.teacher_store import TeacherStore
from safetune.errors import UserError
from safetune.model.loss.distillation import SUMS, TABLE, distillation_sums
from safetune.model.loss.divergence import FORWARD_KL, REVERSE_KL, Divergence
from safetune.model.loss.teacher import TeacherHead, states_table, top_k_table
from safetune.model.loss.transforms import Transform
from safetune.objectives.objective import Sums, all_sequences
from safetune.objectives.policy import Policy
from safetune.recipe.objective import ObjectiveSection

MEANINGLESS = "is_meaningless"  # the target that marks a worst case, which no teacher has seen


@dataclass(frozen=True)
class TeacherTable:
    """What the teacher's pass keeps of a sequence: a row for each of its supervised tokens."""

    vocabulary_size: int  # the tokens that both models have
    width: int  # of the teacher's hidden states, or 0 with `top_k`
    model_dtype: torch.dtype
    top_k: int | None
    temperature: float

    @property
    def name(self) -> str:
        """Tells apart the stores of one teacher. Its hidden states serve any settings."""
        if self.top_k:
            return f"top{self.top_k}-of{self.vocabulary_size}-at{self.temperature}"
        return "exact"

    @property
    def columns(self) -> int:
        if self.top_k:
            return 2 * self.top_k + 1
        return self.width

    @property
    def dtype(self) -> torch.dtype:
        if self.top_k:
            return torch.float32
        return self.model_dtype

    @property
    def bytes_per_token(self) -> int:
        return self.columns * self.dtype.itemsize

    def compute(self, policy: Policy, samples: Sequence[Sample]) -> Tensor:
        """Run the teacher, and return the tables of all sequences end to end, [n, columns]."""
        at_head = states_table
        if self.top_k:
            at_head = partial(top_k_table, self.top_k, self.temperature, self.vocabulary_size)
        return policy.at_head(all_sequences(samples), at_head).to(self.dtype)


@dataclass(frozen=True)
class Distill:
    """The mean divergence from the teacher, over all the supervised tokens of a global batch.

    A job that only generates needs no teacher, so all but the settings is filled in later.
    """

    settings: ObjectiveSection
    table: TeacherTable | None = None
    store: TeacherStore | None = None  # a plan has none
    transform: Transform | None = None  # what the teacher does after its head
    head: TeacherHead | None = None  # `top_k` needs none

    def weight(self, sample: Sample) -> float:
        return sample.supervised_tokens

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        assert self.table, "Call `with_teacher` on the job first."
        settings = self.settings
        betas = {"forward_kl": FORWARD_KL, "reverse_kl": REVERSE_KL, "jsd": settings.jsd_beta}
        divergence = Divergence(
            beta=betas[settings.divergence],
            temperature=settings.temperature,
            label_share=settings.label_share,
            vocabulary_size=self.table.vocabulary_size,
        )
        sums = policy.at_head(
            all_sequences(samples),
            partial(distillation_sums, divergence, self.head),
            {
                TABLE: self._read_tables(
                    samples, self.table, policy.modality.row_encoder.label_shift
                )
            },
        )
        return dict(zip(SUMS, sums, strict=True))

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest], {MEANINGLESS: 1})

    def _read_tables(
        self, samples: Sequence[Sample], table: TeacherTable, label_shift: int
    ) -> Tensor:
        """Return [n, columns] on the host, for all the samples' supervised tokens in order."""
        parts = []
        for sample in samples:
            for sequence in sample.sequences:
                tokens = int((sequence.labels[label_shift:] != IGNORE).sum())
                if tokens and MEANINGLESS not in sample.targets:
                    parts.append(self._read(sequence).reshape(tokens, -1))
                else:
                    parts.append(np.zeros((tokens, table.bytes_per_token), np.uint8))
        content = np.concatenate(parts)
        if not len(content):  # a filler
            return torch.zeros(0, table.columns, dtype=table.dtype)
        return torch.from_numpy(content).view(table.dtype)

    def _read(self, sequence: Example) -> np.ndarray:
        key = sequence_key(sequence)
        if self.store is None or key not in self.store:
            raise UserError(
                f"The teacher has not seen {sequence.origin or 'this row'}. It goes over the "
                "recipe's data before the student is loaded, so put all rows there."
            )
        return np.frombuffer(self.store.read(key), np.uint8)
