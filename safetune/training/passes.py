"""Cuts a global batch into this rank's micro-batches, and runs their passes through the engine.

Every pass takes part in collectives, so all ranks make the same number of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import torch

from safetune.cluster.ranks import Ranks
from safetune.compat.deepspeed import loss_scaler, release_all
from safetune.data.sample import Sample
from safetune.errors import UserError
from safetune.execution.batching import Batching
from safetune.memory.meter import Meter
from safetune.model.build import ShardedModel
from safetune.model.dropout import draw_seed
from safetune.objectives.forward_pass import ForwardPass, Sides
from safetune.objectives.objective import Objective, Sums, all_sequences
from safetune.objectives.policy import Policy
from safetune.zero.engine import backward

T = TypeVar("T")
# Runs the model once on a micro-batch's samples, as `Objective.loss` does.
Compute = Callable[[Policy, list[Sample]], T]


@dataclass(frozen=True)
class MicroBatch:
    """This rank's samples for one accumulation step."""

    # Into the global batch. With none, `samples` holds a filler, so that this rank runs the model.
    indices: list[int]
    samples: list[Sample]
    sides: int = 1  # the number of passes over which each sample's sequences are spread

    def new_sides(self) -> Sides | None:
        if self.sides == 1:
            return None
        return Sides(self.sides, seed=draw_seed())


@dataclass
class Passes:
    """Runs micro-batches forward and backward. Every rank makes the same calls."""

    sharded: ShardedModel
    policy: Policy
    batching: Batching
    ranks: Ranks
    meter: Meter
    can_pad: bool  # whether padding leaves the model's result as it is
    media_learn: bool = False  # whether some trained weights are reached only by rows with media

    def micro_batches(self, samples: list[Sample], learning: bool = False) -> list[MicroBatch]:
        """Return this rank's micro-batch for each accumulation step of a global batch.

        In one accumulation step either every rank has media or none has, so that all run the same
        modules.
        """
        with_media = [index for index, sample in enumerate(samples) if sample.has_media]
        text_only = [index for index, sample in enumerate(samples) if not sample.has_media]
        micro_batches = self._split(samples, with_media) + self._split(samples, text_only)
        if not (learning and self.media_learn and text_only):
            return micro_batches

        # ZeRO begins a weight's gradient in a step's first pass, and with offload hands it to the
        # host in the last. So those passes must reach every trained weight.
        filler = self.policy.modality.filler(samples[0], with_media=True)
        with_blank_media = MicroBatch([], [filler], self.sides(samples[:1]))
        if not with_media:
            micro_batches.insert(0, with_blank_media)
        if self.sharded.engine.zero_offload_optimizer():
            micro_batches.append(with_blank_media)
        return micro_batches

    def expect(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Have their media made ready while the passes before them run. Returns them unchanged."""
        sequences_by_pass = []
        for micro_batch in micro_batches:
            sequences = all_sequences(micro_batch.samples)
            for side in range(micro_batch.sides):
                sequences_by_pass.append(sequences[side :: micro_batch.sides])
        self.policy.modality.expect(sequences_by_pass)
        return micro_batches

    def sides(self, samples: list[Sample]) -> int:
        """Return the number of passes for one accumulation step, given all ranks' samples."""
        sequence_counts = {len(sample.sequences) for sample in samples}
        if len(sequence_counts) > 1 and not self.can_pad:
            raise UserError(
                "Padding changes this model's result, "
                "so all samples need the same number of sequences."
            )
        if len(sequence_counts) == 1 and self.batching.splits_pairs(
            max(map(self._tokens_in_micro_batch, samples))
        ):
            return sequence_counts.pop()
        return 1

    def accumulate(
        self, objective: Objective, micro_batch: MicroBatch, scale: float, last: bool
    ) -> Sums:
        """Add the gradient of `scale` times the micro-batch's loss. Returns the objective's sums.

        `last` says that the global batch ends here. A `scale` of 0 is for a filler or a trial.
        """
        engine = self.sharded.engine
        sides = micro_batch.new_sides()
        if sides:
            self._compute_later_sides(objective, micro_batch, sides)
        is_real = scale != 0
        balancing_scale = 0.0
        if is_real and self.sharded.expert_load:
            # DeepSpeed will average the gradients over the ranks, and undo fp16's loss scale.
            balancing_scale = self.ranks.size * loss_scaler(engine).get("cur_scale", 1.0)

        for side in range(micro_batch.sides):
            is_last = last and side + 1 == micro_batch.sides
            self.meter.enter("forward")
            engine.set_gradient_accumulation_boundary(is_last)
            forward_pass = ForwardPass(sides, side, self._counts_routes(is_real), balancing_scale)
            sums = self._forward(objective.loss, micro_batch, forward_pass)
            if is_last and self.sharded.expert_load:
                self.sharded.expert_load.finish_counting()

            self.meter.enter("backward")
            # The second term gives an infinite loss a NaN gradient, so all ranks skip the step.
            backward(engine, sums["loss"] * (scale + 0 * sums["loss"].detach()))
            self.sharded.gathers.release()
            # The loss's graph holds each block's masks and position tables, so it must go now.
            sums = {name: value.detach() for name, value in sums.items()}
        return sums

    def infer(self, compute: Compute[T], micro_batch: MicroBatch, counts_routes: bool = False) -> T:
        """Return `compute(policy, samples)` for a micro-batch. Call it with gradients off."""
        sides = micro_batch.new_sides()
        for side in range(micro_batch.sides):
            # The last side's result includes those of the sides before it.
            result = self._forward(compute, micro_batch, ForwardPass(sides, side, counts_routes))
        return result

    @torch.no_grad()
    def count_routes(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        """Count the experts' routes over a whole global batch, before any backward pass."""
        assert self.sharded.expert_load is not None
        self.meter.enter("forward")
        self.reset()
        for micro_batch in micro_batches:
            self.infer(objective.loss, micro_batch, counts_routes=bool(micro_batch.indices))
        self.sharded.expert_load.finish_counting()
        self.reset()

    def reset(self) -> None:
        """Release what earlier passes left gathered, and gather the trained weights afresh."""
        self.sharded.gathers.release()
        release_all(self.sharded.engine)
        self.sharded.gather_resident()

    def _split(self, samples: list[Sample], indices: list[int]) -> list[MicroBatch]:
        """Return this rank's micro-batches for the samples at these indices."""
        if not indices:
            return []
        micro_batches = []
        sizes = [self._tokens_in_micro_batch(samples[index]) for index in indices]
        for places_by_rank in self.batching.split(sizes, self.ranks.size):
            of_all_ranks = [samples[indices[place]] for place in chain(*places_by_rank)]
            sides = self.sides(of_all_ranks)
            local_indices = [indices[place] for place in places_by_rank[self.ranks.rank]]
            local_samples = [samples[index] for index in local_indices]
            if not local_samples:
                local_samples = [self.policy.modality.filler(of_all_ranks[0])]
            micro_batches.append(MicroBatch(local_indices, local_samples, sides))
        return micro_batches

    def _tokens_in_micro_batch(self, sample: Sample) -> int:
        return sample.total_tokens if self.batching.padding_free else sample.padded_tokens

    def _counts_routes(self, is_real: bool) -> bool:
        """A training pass counts its routes, unless `count_routes` has already done so."""
        expert_load = self.sharded.expert_load
        return is_real and expert_load is not None and not expert_load.is_complete

    def _compute_later_sides(
        self, objective: Objective, micro_batch: MicroBatch, sides: Sides
    ) -> None:
        """Fill in the results of the other sides, on which the first side's gradient depends."""
        self.meter.enter("forward")
        self.reset()
        with torch.no_grad():
            for side in range(1, sides.count):
                self._forward(objective.loss, micro_batch, ForwardPass(sides, side))
        self.reset()

    def _forward(
        self, compute: Compute[T], micro_batch: MicroBatch, forward_pass: ForwardPass
    ) -> T:
        policy = self.policy.for_pass(forward_pass)
        result = self.sharded.engine(partial(compute, policy, micro_batch.samples))
        # Otherwise ZeRO would reduce a gradient twice, or ranks would wait for each other.
        if forward_pass.model_calls != 1:
            raise UserError(
                "An objective runs the model once for a micro-batch. "
                "Give it all the sequences together."
            )
        return result
