"""A sharded model with its step. Every rank makes the same calls with the same arguments."""

import gc
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from PIL import Image

from safetune.cluster.device import DTYPES
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import forget_trace, free_storage, loss_scaler, release_trained
from safetune.data.corpus import Corpus
from safetune.data.sample import Sample, SampleLike, as_sample
from safetune.data.stops import stop_tokens
from safetune.errors import UserError
from safetune.memory.meter import Meter, meter_for
from safetune.model.attention.interface import own_attention
from safetune.model.attention.split import sequence_group
from safetune.model.build import FindWeights, build_model
from safetune.model.head import TokenLoss, cross_entropy
from safetune.model.savers import LOSS, PADDING
from safetune.objectives.objective import Objective
from safetune.objectives.policy import Policy
from safetune.objectives.sft import Sft
from safetune.training.job import Job, find_weights
from safetune.training.probes import check_loaded_model
from safetune.zero.engine import backward, update

Rows = Sequence[SampleLike]


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the global batch, by the objective's weights
    grad_norm: float | None  # before clipping. None if it was not finite: then no rank changed its weights
    lr: float
    tokens: int  # supervised
    total_tokens: int
    metrics: dict[str, float] = field(default_factory=dict)  # the objective's, as means like the loss


class Interrupted(Exception):
    """A step was given up between two micro-batches. The weights are whole and can be saved, but not stepped."""


class Tuner:
    def __init__(self, job: Job, ranks: Ranks, meter: Meter | None = None, find: FindWeights | None = None) -> None:
        self.job = job = job.proven(ranks)
        self.recipe, self.tokenizer, self.ranks = job.recipe, job.tokenizer, ranks
        self.meter, self.batching = meter or meter_for(job.recipe.memory, ranks.device), job.batching
        find = find or partial(find_weights, job, ranks)
        self.sharded = build_model(job.recipe, job.base, self.batching, find, self.meter)
        self.model, self.engine = self.sharded.model, self.sharded.engine
        dtype, joined = DTYPES[job.recipe.model.dtype], self.batching.joined
        self.policy = Policy(self.model, job.modality, ranks.device, dtype, joined, self.sharded.cross_entropy)
        self.policy.expert_load = self.sharded.expert_load
        self.policy.split = sequence_group(self.batching.shared_by, dist.group.WORLD)
        self.reports = ranks.rank % self.batching.shared_by == 0  # the ranks of a group all have its sums
        self.schedule: Callable[[int], float] = lambda updates: job.recipe.train.lr
        self.steps = self.updates = 0
        if LOSS not in job.base.dropped_savers:
            with self.inference("load"):
                self.engine(self.policy.probe)
            if self.policy.transform is None:
                tell("This model changes its logits after its head, so they are computed whole, not in chunks.")
        if not job.base.shape_only:
            check_loaded_model(job, lambda example: self.evaluate([example], cross_entropy)[0])

    def step(
        self,
        rows: Rows,
        token_loss: TokenLoss | None = None,
        lr: float | None = None,
        stopping: Callable[[], bool] = lambda: False,
        objective: Objective | None = None,
    ) -> StepResult:
        """One optimizer step on a global batch, which is split among the ranks here. docs/recipes.md has the forms."""
        samples, objective = self.as_samples(rows), self._objective(token_loss, objective)
        weight, sums = sum(map(objective.weight, samples)) or 1, dict[str, torch.Tensor]()
        self.meter.begin_step()
        micro_batches, load = self._my_micro_batches(samples), self.sharded.expert_load
        if load and load.begin_step(len(micro_batches)):
            self._count_routes(objective, micro_batches)
        self._seed_dropout()
        for number, (indices, micro_batch) in enumerate(micro_batches, 1):
            if number > 1 and stopping():
                raise Interrupted
            counts = 1 if indices else 0
            scale = counts * self.ranks.size / weight  # DeepSpeed averages gradients over ranks
            found = self._accumulate(objective, micro_batch, scale, last=number == len(micro_batches))
            sums = {name: sums.get(name, 0) + counts * self.reports * value.detach() for name, value in found.items()}
        self.meter.enter("optimizer")
        lr = self.schedule(self.updates) if lr is None else lr
        release_trained(self.sharded.resident)
        grad_norm = update(self.engine, lr)
        self.sharded.gather_resident()
        self.steps += 1
        self.updates += grad_norm is not None
        dist.all_reduce(totals := torch.stack([value.float() for value in sums.values()]))
        means = {name: total / weight for name, total in zip(sums, totals.tolist(), strict=True)}
        if load:
            means |= load.metrics()
            means["loss"] += load.coefficient * means.get("aux_loss", 0)
        self.meter.enter("rest")
        tokens = sum(sample.supervised_tokens for sample in samples), sum(sample.total_tokens for sample in samples)
        return StepResult(means.pop("loss"), grad_norm, lr, *tokens, means)

    def try_longest(self, length: int) -> None:
        """Meet the worst micro-batch now. It has weight zero, so the next step's gradient is unchanged."""
        # A short pass comes first: the peak is higher once gradients accumulate and ZeRO prefetches.
        for lengths in [2], *self.job.worst_lengths(self.ranks.size, length):
            self._accumulate(self.job.objective, list(map(self.job.worst_case, lengths)), 0.0, last=False)
        self.meter.enter("rest")

    def evaluate(
        self, rows: Rows | Corpus, token_loss: TokenLoss | None = None, objective: Objective | None = None
    ) -> tuple[float, float]:
        """The mean loss of all rows, each taken once, and their weight: by default, their supervised tokens."""
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        weight: float = 0
        objective, size = self._objective(token_loss, objective), self.recipe.train.global_batch
        with self.inference("eval"):
            for start in range(0, len(rows), size):  # so that no micro-batch is larger than in training
                samples = self.as_samples([rows[index] for index in range(len(rows))[start : start + size]])
                weight += sum(map(objective.weight, samples))
                part = torch.zeros((), device=self.ranks.device)
                for indices, micro_batch in self._my_micro_batches(samples):
                    loss = self._forward(objective, micro_batch)["loss"]
                    part += loss if indices and self.reports else 0
                dist.all_reduce(part)  # each time, since the watchdog takes collectives for progress
                total += part
        return float(total) / (weight or 1), weight

    def score(self, rows: Rows) -> list[list[float]]:
        """For each sample in order, on every rank, the summed log-probability of each of its sequences."""
        samples, found = self.as_samples(rows), []
        with self.inference("eval"):
            for indices, micro_batch in self._my_micro_batches(samples):
                sequences = [each for sample in micro_batch for each in sample.sequences]
                sums = iter(self.engine(partial(self.policy.log_probs, sequences)).sum(1).tolist())
                found += [(index, [next(sums) for _ in samples[index].sequences]) for index in indices]
        return [
            scores
            for _, scores in sorted(
                pair for of_rank in self.ranks.gather(found)[:: self.batching.shared_by] for pair in of_rank
            )
        ]

    def generate(self, ids: list[int], max_new_tokens: int = 64, image: Image.Image | None = None) -> list[int]:
        """Continue a prompt greedily. The ranks step together until all have ended."""
        inputs = {key: self.policy.on_device(value) for key, value in self.job.modality.prompt(ids, image).items()}
        options = {"max_new_tokens": max_new_tokens, "do_sample": False, "num_beams": 1, "use_cache": True}
        ends = {"eos_token_id": self.end_tokens, "pad_token_id": self.end_tokens[0], "synced_gpus": self.ranks.size > 1}
        with self.inference("generate"), own_attention(self.model):
            output = self.engine(partial(self.model.generate, **inputs, **options, **ends))
        return output[0, len(ids) + self.job.modality.prompt_tokens_added :].tolist()

    @property
    def end_tokens(self) -> list[int]:
        of_model = self.sharded.inner.generation_config.eos_token_id
        return stop_tokens(self.tokenizer, of_model) if self.tokenizer else [1]  # a plan has no tokenizer

    @contextmanager
    def inference(self, phase: str) -> Iterator[None]:
        """Run the model without learning. ZeRO's order of prefetches is another then."""
        self.meter.enter(phase)
        self.engine.eval()
        self._start_afresh()
        with torch.no_grad():
            yield
        self.engine.train()
        self._start_afresh()
        self.meter.enter("rest")

    def close(self) -> None:
        """Free the model. Reference cycles in the engine would otherwise keep it."""
        self.engine.destroy()
        self.meter.host_sources.clear()
        self.meter.gauge.close()
        free_storage(self.engine)
        vars(self).clear()
        gc.collect()

    def as_samples(self, rows: Rows) -> list[Sample]:
        samples = [as_sample(row, self.recipe.data.packing, self.job.modality.row_encoder.label_shift) for row in rows]
        if PADDING in self.job.base.dropped_savers and any(len(sample.sequences) > 1 for sample in samples):
            raise UserError("Padding changes this model's result, so a sample cannot hold several sequences.")
        return samples

    def _start_afresh(self) -> None:
        self.sharded.blocks.release()
        forget_trace(self.engine)
        self.sharded.gather_resident()

    def _objective(self, token_loss: TokenLoss | None, objective: Objective | None) -> Objective:
        if token_loss and objective:
            raise UserError("Give token_loss or objective, not both.")
        return Sft(token_loss) if token_loss else objective or self.job.objective

    def _my_micro_batches(self, samples: list[Sample]) -> list[tuple[list[int], list[Sample]]]:
        """Each with its indices. One with none holds a filler: every rank runs the model in every accumulation step."""
        sizes = [sample.total_tokens if self.batching.joined else sample.padded_tokens for sample in samples]
        mine = (step[self.ranks.rank] for step in self.batching.split(sizes, self.ranks.size))
        return [(indices, [samples[index] for index in indices] or [samples[0].filler()]) for indices in mine]

    def _seed_dropout(self) -> None:
        """By the step, so that a resumed run draws the same with no state to save."""
        torch.manual_seed(zlib.crc32(f"{self.recipe.train.seed} {self.steps} {self.ranks.rank}".encode()))

    @torch.no_grad()
    def _count_routes(self, objective: Objective, micro_batches: list[tuple[list[int], list[Sample]]]) -> None:
        """The balancing loss's gradient in the first micro-batch depends on the routes of the last."""
        self.meter.enter("forward")
        self._seed_dropout()
        self._start_afresh()
        for number, (indices, micro_batch) in enumerate(micro_batches, 1):
            self._forward(objective, micro_batch, bool(indices), number == len(micro_batches))
        self._start_afresh()

    def _accumulate(
        self, objective: Objective, samples: list[Sample], scale: float, last: bool
    ) -> dict[str, torch.Tensor]:
        self.meter.enter("forward")
        self.engine.set_gradient_accumulation_boundary(last)
        sums = self._forward(objective, samples, bool(scale), last)
        self.meter.enter("backward")
        if load := self.sharded.expert_load:
            load.scale = bool(scale) * self.ranks.size * loss_scaler(self.engine).get("cur_scale", 1.0)
        # The second term makes the gradient of an infinite loss NaN, which makes all ranks skip the step.
        backward(self.engine, sums["loss"] * (scale + 0 * sums["loss"].detach()))
        self.sharded.blocks.release()
        return sums

    def _forward(
        self, objective: Objective, samples: list[Sample], counted: bool = False, last: bool = False
    ) -> dict[str, torch.Tensor]:
        self.policy.passes, load = 0, self.sharded.expert_load
        with load.micro_batch(counted, last) if load else nullcontext():
            sums = self.engine(partial(objective.loss, self.policy, samples))
        if self.policy.passes != 1:  # ZeRO would reduce a gradient twice, or ranks would wait for each other
            raise UserError("An objective runs the model once for a micro-batch. Give it all the sequences together.")
        return sums
