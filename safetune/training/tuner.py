"""A sharded model with its step. Every rank makes the same calls with the same arguments."""

import gc
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain
from typing import TypeVar

import torch
import torch.distributed as dist
from PIL import Image
from tqdm import tqdm

from safetune.cluster.device import DTYPES
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import forget_trace, free_storage, loss_scaler, release_trained
from safetune.data.batches import in_batches
from safetune.data.corpus import Corpus
from safetune.data.sample import Example, Sample, SampleLike, as_sample
from safetune.data.stops import stop_tokens
from safetune.errors import UserError
from safetune.memory.meter import Meter, meter_for
from safetune.model.attention.interface import own_attention
from safetune.model.attention.split import sequence_group
from safetune.model.build import FindWeights, build_model
from safetune.model.head import TokenLoss, cross_entropy
from safetune.model.savers import LOSS, PADDING
from safetune.objectives.objective import Objective, RowObjective, Scorers, Sums
from safetune.objectives.policy import Policy, Sides
from safetune.objectives.sft import Sft
from safetune.training import sampling
from safetune.training.job import Job, find_weights
from safetune.training.probes import check_loaded_model
from safetune.training.reference import Reference
from safetune.zero.engine import backward, update

Rows = Sequence[SampleLike]
T = TypeVar("T")


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the global batch, by the objective's weights
    grad_norm: float | None  # before clipping. None if it was not finite: then no rank changed its weights
    lr: float
    tokens: int  # supervised
    total_tokens: int
    metrics: dict[str, float] = field(default_factory=dict)  # the objective's, as means like the loss


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # into the global batch. With none it holds a filler: every rank runs the model each time
    samples: list[Sample]
    sides: int = 1  # how many passes its samples' sequences are spread over

    def new_sides(self) -> Sides | None:
        return Sides(self.sides, int(torch.randint(2**62, (), device="cpu"))) if self.sides > 1 else None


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
        self.steps = self.updates = self.draws = 0
        self.reference = Reference(self.score, lambda: self.updates > 0)
        if LOSS not in job.base.dropped_savers and job.modality.generates:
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
        objective, sums = self._objective(token_loss, objective), Sums()
        samples = self._with_targets(objective, rows)
        weight = sum(map(objective.weight, samples)) or 1
        self.meter.begin_step()
        micro_batches, load = self._my_micro_batches(samples), self.sharded.expert_load
        if load and load.begin_step(sum(each.sides for each in micro_batches)):
            self._count_routes(objective, micro_batches)
        self._seed_dropout()
        for number, micro_batch in enumerate(micro_batches, 1):
            if number > 1 and stopping():
                raise Interrupted
            scale = bool(micro_batch.indices) * self.ranks.size / weight  # DeepSpeed averages gradients over ranks
            found = self.accumulate(objective, micro_batch, scale, last=number == len(micro_batches))
            sums = self._added(sums, found, micro_batch)
        self.meter.enter("optimizer")
        lr = self.schedule(self.updates) if lr is None else lr
        release_trained(self.sharded.resident)
        grad_norm = update(self.engine, lr)
        self.sharded.gather_resident()
        self.steps, self.draws = self.steps + 1, 0
        self.updates += grad_norm is not None
        means = _means(objective, _over_ranks(sums), weight)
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
            samples = list(map(self.job.worst_case, lengths))
            self.accumulate(self.job.objective, MicroBatch([], samples, self._sides(samples)), 0.0, last=False)
        self.meter.enter("rest")

    def evaluate(
        self, rows: Rows | Corpus, token_loss: TokenLoss | None = None, objective: Objective | None = None
    ) -> tuple[float, float]:
        """The mean loss of all rows, each taken once, and their weight: by default, their supervised tokens."""
        means, weight = self.measure(rows, token_loss, objective)
        return means.get("loss", 0.0), weight

    def measure(
        self, rows: Rows | Corpus, token_loss: TokenLoss | None = None, objective: Objective | None = None
    ) -> tuple[dict[str, float], float]:
        """Like `evaluate`, with the objective's metrics beside the `loss`."""
        objective, totals = self._objective(token_loss, objective), Sums()
        weight: float = 0
        with self.inference("eval"):
            for batch in in_batches(rows, self.recipe.train.global_batch):  # so no micro-batch outgrows training's
                samples, sums = self._with_targets(objective, batch), Sums()
                weight += sum(map(objective.weight, samples))
                for each in self._my_micro_batches(samples):
                    sums = self._added(
                        sums, self._all_sides(partial(objective.loss, self.policy, each.samples), each), each
                    )
                # Each time, since the watchdog takes collectives for progress.
                totals = {name: totals.get(name, 0) + value for name, value in _over_ranks(sums).items()}
        return _means(objective, totals, weight or 1) if totals else {}, weight

    def score(self, rows: Rows) -> list[list[float]]:
        """For each sample in order, on every rank, the summed log-probability of each of its sequences."""
        found = self._for_each_sequence(rows, lambda sequences: self.policy.log_probs(sequences).sum(1, keepdim=True))
        return [scores[:, 0].tolist() for scores in found]

    def predict(self, rows: Rows) -> list[torch.Tensor]:
        """The same for a model with a head: each sample's [sequences, outputs], a reward or the classes' logits."""
        return self._for_each_sequence(rows, self.policy.scores)

    def score_reference(self, batches: Iterable[Rows], count: int | None = None) -> None:
        """Have the reference score all that the objective will ask of it for these global batches."""
        if not (isinstance(objective := self.job.objective, RowObjective) and self.recipe.objective.has_reference):
            return
        interval, title = 0.2 if sys.stderr.isatty() else 30, "Scoring the reference"
        with self.inference("eval"):
            for batch in tqdm(batches, title, count, disable=not self.ranks.first, delay=1, mininterval=interval):
                self.reference(objective.for_reference(self.as_samples(batch)))

    def sample(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 64, temperature: float = 1.0
    ) -> list[list[int]]:
        """An answer to each prompt, with its end token, on every rank. It is greedy at a temperature of 0."""
        return sampling.sample(self, prompts, max_new_tokens, temperature)

    def generate(self, ids: list[int], max_new_tokens: int = 64, image: Image.Image | None = None) -> list[int]:
        """Continue a prompt greedily. The ranks step together until all have ended."""
        if not self.job.modality.generates:
            raise UserError("A reward model or classifier writes no text. `predict` gives its scores.")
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
        if not self.engine.training and not torch.is_grad_enabled():  # within another
            yield
            return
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
        return [as_sample(row, self.recipe.data.packing, self.job.modality.row_encoder.label_shift) for row in rows]

    def _start_afresh(self) -> None:
        self.sharded.blocks.release()
        forget_trace(self.engine)
        self.sharded.gather_resident()

    def _objective(self, token_loss: TokenLoss | None, objective: Objective | None) -> Objective:
        if token_loss and objective:
            raise UserError("Give token_loss or objective, not both.")
        return Sft(token_loss) if token_loss else objective or self.job.objective

    def _with_targets(self, objective: Objective, rows: Rows) -> list[Sample]:
        samples, scorers = self.as_samples(rows), Scorers(self.score, self.reference)
        return objective.with_targets(samples, scorers) if isinstance(objective, RowObjective) else samples

    def _my_micro_batches(self, samples: list[Sample]) -> list[MicroBatch]:
        sizes, found = list(map(self._size, samples)), []
        for step in self.batching.split(sizes, self.ranks.size):
            sides = self._sides([samples[index] for index in chain(*step)])
            mine, first = step[self.ranks.rank], next(chain(*step), 0)
            found.append(MicroBatch(mine, [samples[index] for index in mine] or [samples[first].filler()], sides))
        return found

    def _size(self, sample: Sample) -> int:
        return sample.total_tokens if self.batching.joined else sample.padded_tokens

    def _sides(self, samples: list[Sample]) -> int:
        """For the samples of all ranks in one accumulation step, since they run the model equally often."""
        counts = {len(sample.sequences) for sample in samples}
        if len(counts) > 1 and PADDING in self.job.base.dropped_savers:
            raise UserError("Padding changes this model's result, so all samples need the same number of sequences.")
        return counts.pop() if len(counts) == 1 and self.batching.goes_apart(max(map(self._size, samples))) else 1

    def _added(self, sums: Sums, found: Sums, micro_batch: MicroBatch) -> Sums:
        counts = self.reports and bool(micro_batch.indices)
        parts = {name: value.detach() if counts else torch.zeros_like(value) for name, value in found.items()}
        return {name: sums.get(name, 0) + part for name, part in parts.items()}

    def _for_each_sequence(self, rows: Rows, compute: Callable[[list[Example]], torch.Tensor]) -> list[torch.Tensor]:
        """`compute` gives [sequences, values]."""
        samples, table = self.as_samples(rows), None
        if not samples:
            return []
        edges = [0, *accumulate(len(sample.sequences) for sample in samples)]
        with self.inference("eval"):
            for each in self._my_micro_batches(samples):
                found = self._all_sides(partial(compute, [one for row in each.samples for one in row.sequences]), each)
                table = found.new_zeros(edges[-1], found.shape[1]) if table is None else table
                if places := [at for index in each.indices for at in range(edges[index], edges[index + 1])]:
                    table[self.policy.on_device(torch.tensor(places))] = found * self.reports
            assert table is not None
            dist.all_reduce(table)
        return list(table.cpu().tensor_split(edges[1:-1]))

    def _seed_dropout(self) -> None:
        """By the step, so that a resumed run draws the same with no state to save."""
        torch.manual_seed(zlib.crc32(f"{self.recipe.train.seed} {self.steps} {self.ranks.rank}".encode()))

    @torch.no_grad()
    def _count_routes(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        """The balancing loss's gradient in the first micro-batch depends on the routes of the last."""
        self.meter.enter("forward")
        self._seed_dropout()
        self._start_afresh()
        for number, each in enumerate(micro_batches, 1):
            call = partial(objective.loss, self.policy, each.samples)
            self._all_sides(call, each, bool(each.indices), number == len(micro_batches))
        self._start_afresh()

    def accumulate(self, objective: Objective, micro_batch: MicroBatch, scale: float, last: bool) -> Sums:
        """Adds the gradient of `scale` times the micro-batch's loss."""
        call, sides = partial(objective.loss, self.policy, micro_batch.samples), micro_batch.new_sides()
        if sides:  # the first side's gradient depends on the results of the others
            self.meter.enter("forward")
            self._start_afresh()
            with torch.no_grad():
                for side in range(1, sides.count):
                    self._forward(call, sides, side)
            self._start_afresh()
        for side in range(micro_batch.sides):
            is_last = last and side + 1 == micro_batch.sides
            self.meter.enter("forward")
            self.engine.set_gradient_accumulation_boundary(is_last)
            sums = self._forward(call, sides, side, bool(scale), is_last)
            self.meter.enter("backward")
            if load := self.sharded.expert_load:
                load.scale = bool(scale) * self.ranks.size * loss_scaler(self.engine).get("cur_scale", 1.0)
            # The second term makes the gradient of an infinite loss NaN, which makes all ranks skip the step.
            backward(self.engine, sums["loss"] * (scale + 0 * sums["loss"].detach()))
            self.sharded.blocks.release()
        return sums

    def _all_sides(
        self, call: Callable[[], T], micro_batch: MicroBatch, counted: bool = False, last: bool = False
    ) -> T:
        """With no gradient. The last pass has the results of those before it."""
        sides, count = micro_batch.new_sides(), micro_batch.sides
        return [self._forward(call, sides, side, counted, last and side + 1 == count) for side in range(count)][-1]

    def _forward(
        self, call: Callable[[], T], sides: Sides | None, side: int, counted: bool = False, last: bool = False
    ) -> T:
        self.policy.passes, self.policy.sides = 0, sides and replace(sides, current=side)
        with load.micro_batch(counted, last) if (load := self.sharded.expert_load) else nullcontext():
            result = self.engine(call)
        self.policy.sides = None
        if self.policy.passes != 1:  # ZeRO would reduce a gradient twice, or ranks would wait for each other
            raise UserError("An objective runs the model once for a micro-batch. Give it all the sequences together.")
        return result


def _over_ranks(sums: Sums) -> Sums:
    """In one collective, and on the host."""
    dist.all_reduce(totals := torch.cat([value.float().view(-1) for value in sums.values()]))
    parts = totals.cpu().double().split([value.numel() for value in sums.values()])
    return {name: part.view(value.shape) for (name, value), part in zip(sums.items(), parts, strict=True)}


def _means(objective: Objective, totals: Sums, weight: float) -> dict[str, float]:
    means = {name: total / weight for name, total in totals.items()}
    means = objective.metrics(means) if isinstance(objective, RowObjective) else means
    return {name: mean.item() for name, mean in means.items()}
