"""A global batch as this rank's micro-batches, and their passes through the engine. All ranks make as many."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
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
from safetune.objectives.objective import Objective, Sums
from safetune.objectives.policy import Policy, Sides
from safetune.zero.engine import backward

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    indices: list[
        int
    ]  # into the global batch. With none it holds a filler: every rank runs the model each time
    samples: list[Sample]
    sides: int = 1  # how many passes its samples' sequences are spread over

    def new_sides(self) -> Sides | None:
        return (
            Sides(self.sides, int(torch.randint(2**62, (), device="cpu")))
            if self.sides > 1
            else None
        )


@dataclass
class Passes:
    sharded: ShardedModel
    policy: Policy
    batching: Batching
    ranks: Ranks
    meter: Meter
    can_pad: bool  # with no change to the model's result
    media_learn: bool = False  # whether some trained weights are reached only by rows with media

    def micro_batches(self, samples: list[Sample], learning: bool = False) -> list[MicroBatch]:
        """In one accumulation step, either every rank has media or none has, so all run the same modules."""
        found, modality = [], self.policy.modality
        with_media, without = (
            [at for at, each in enumerate(samples) if each.has_media == has]
            for has in (True, False)
        )
        for indices in filter(None, (with_media, without)):
            for parts in self.batching.split(
                [self._size(samples[index]) for index in indices], self.ranks.size
            ):
                step = [[indices[at] for at in part] for part in parts]
                sides, mine = (
                    self.sides([samples[index] for index in chain(*step)]),
                    step[self.ranks.rank],
                )
                own = [samples[index] for index in mine] or [
                    modality.filler(samples[next(chain(*step))])
                ]
                found.append(MicroBatch(mine, own, sides))
        if not (learning and self.media_learn and without):
            return found
        # ZeRO begins a weight's gradient in the first pass, and with offload hands it to the host in the last.
        blank = MicroBatch(
            [], [modality.filler(samples[0], with_media=True)], self.sides(samples[:1])
        )
        return (
            [blank] * (not with_media)
            + found
            + [blank] * bool(self.sharded.engine.zero_offload_optimizer())
        )

    def expect(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Have their media made ready while the passes before them run."""
        listed = (
            ([one for row in each.samples for one in row.sequences], each.sides)
            for each in micro_batches
        )
        self.policy.modality.expect(
            all_[side::sides] for all_, sides in listed for side in range(sides)
        )
        return micro_batches

    def sides(self, samples: list[Sample]) -> int:
        """For the samples of all ranks in one accumulation step."""
        counts = {len(sample.sequences) for sample in samples}
        if len(counts) > 1 and not self.can_pad:
            raise UserError(
                "Padding changes this model's result, so all samples need the same number of sequences."
            )
        return (
            counts.pop()
            if len(counts) == 1 and self.batching.splits_pairs(max(map(self._size, samples)))
            else 1
        )

    def accumulate(
        self, objective: Objective, micro_batch: MicroBatch, scale: float, last: bool
    ) -> Sums:
        """Adds the gradient of `scale` times the micro-batch's loss."""
        engine, sides = self.sharded.engine, micro_batch.new_sides()
        call = partial(objective.loss, self.policy, micro_batch.samples)
        if sides:  # the first side's gradient depends on the results of the others
            self.meter.enter("forward")
            self.reset()
            with torch.no_grad():
                for side in range(1, sides.count):
                    self._forward(call, sides, side)
            self.reset()
        for side in range(micro_batch.sides):
            is_last = last and side + 1 == micro_batch.sides
            self.meter.enter("forward")
            engine.set_gradient_accumulation_boundary(is_last)
            sums = self._forward(call, sides, side, bool(scale), is_last)
            self.meter.enter("backward")
            if load := self.sharded.expert_load:
                load.scale = (
                    bool(scale) * self.ranks.size * loss_scaler(engine).get("cur_scale", 1.0)
                )
            # The second term makes the gradient of an infinite loss NaN, which makes all ranks skip the step.
            backward(engine, sums["loss"] * (scale + 0 * sums["loss"].detach()))
            self.sharded.gathers.release()
            # The loss's graph holds each block's masks and position tables, which the next pass makes anew.
            sums = {name: value.detach() for name, value in sums.items()}
        return sums

    def infer(
        self,
        call: Callable[[], T],
        micro_batch: MicroBatch,
        counted: bool = False,
        last: bool = False,
    ) -> T:
        """With no gradient. The last side's pass has the results of those before it."""
        sides, count = micro_batch.new_sides(), micro_batch.sides
        return [
            self._forward(call, sides, side, counted, last and side + 1 == count)
            for side in range(count)
        ][-1]

    @torch.no_grad()
    def count_routes(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        """The balancing loss's gradient in the first micro-batch depends on the routes of the last."""
        self.meter.enter("forward")
        self.reset()
        for number, each in enumerate(micro_batches, 1):
            call = partial(objective.loss, self.policy, each.samples)
            self.infer(call, each, bool(each.indices), number == len(micro_batches))
        self.reset()

    def reset(self) -> None:
        """Release what earlier passes left gathered, and gather the trained weights afresh."""
        self.sharded.gathers.release()
        release_all(self.sharded.engine)
        self.sharded.gather_resident()

    def _size(self, sample: Sample) -> int:
        return sample.total_tokens if self.batching.padding_free else sample.padded_tokens

    def _forward(
        self,
        call: Callable[[], T],
        sides: Sides | None,
        side: int,
        counted: bool = False,
        last: bool = False,
    ) -> T:
        self.policy.passes, self.policy.sides = 0, sides and replace(sides, current=side)
        with (
            load.micro_batch(counted, last) if (load := self.sharded.expert_load) else nullcontext()
        ):
            result = self.sharded.engine(call)
        self.policy.sides = None
        if (
            self.policy.passes != 1
        ):  # ZeRO would reduce a gradient twice, or ranks would wait for each other
            raise UserError(
                "An objective runs the model once for a micro-batch. Give it all the sequences together."
            )
        return result
