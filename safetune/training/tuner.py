"""A sharded model with its step. Every rank makes the same calls with the same arguments."""

import gc
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from tqdm import tqdm

from safetune.cluster.device import DTYPES
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import free_storage, release_trained
from safetune.data.batches import in_batches
from safetune.data.chat.stops import stop_tokens
from safetune.data.corpus import Corpus
from safetune.data.images.media import Media
from safetune.data.sample import Example, Sample, SampleLike, as_sample
from safetune.errors import UserError
from safetune.execution.batching import Batching
from safetune.execution.optimizations import Optimization
from safetune.generation.sampling import Decoding, answer_all
from safetune.memory.meter import Meter, meter_for
from safetune.model.attention.split import sequence_group
from safetune.model.build import FindWeights, build_model
from safetune.model.experts.stacks import expert_modules
from safetune.model.loss.head import TokenLoss, cross_entropy
from safetune.model.towers import towers_learn
from safetune.objectives.objective import Objective, RowObjective, Scorers, Sums
from safetune.objectives.policy import Policy
from safetune.objectives.sft import Sft
from safetune.resolve.inputs import find_weights
from safetune.resolve.job import Job
from safetune.training.passes import MicroBatch, Passes
from safetune.training.probes import check_loaded_model
from safetune.training.reference import Reference
from safetune.zero.engine import update

Rows = Sequence[SampleLike]


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the global batch, by the objective's weights
    grad_norm: (
        float | None
    )  # before clipping. None if it was not finite: then no rank changed its weights
    lr: float
    tokens: int  # supervised
    total_tokens: int
    metrics: dict[str, float] = field(
        default_factory=dict
    )  # the objective's, as means like the loss


class Interrupted(Exception):
    """A step was given up between two micro-batches. The weights are whole and can be saved, but not stepped."""


class Tuner:
    def __init__(
        self, job: Job, ranks: Ranks, meter: Meter | None = None, find: FindWeights | None = None
    ) -> None:
        self.job = job = job.proven(ranks)
        self.recipe, self.tokenizer, self.ranks = job.recipe, job.tokenizer, ranks
        self.meter, self.batching = (
            meter or meter_for(job.recipe.memory, ranks.device),
            job.execution.batching,
        )
        find = find or partial(find_weights, job, ranks)
        self.sharded = build_model(job.recipe, job.base, job.execution, find, self.meter)
        self.model, self.engine = self.sharded.model, self.sharded.engine
        dtype, joined = DTYPES[job.recipe.model.dtype], self.batching.padding_free
        self.policy = Policy(
            self.model, job.modality, ranks.device, dtype, joined, self.sharded.cross_entropy
        )
        self.policy.expert_load = self.sharded.expert_load
        self.policy.split = sequence_group(self.batching.context_parallel_size, dist.group.WORLD)
        can_pad = job.execution.uses(Optimization.MASK_FREE_PADDING)
        media_learn = bool(job.modality.most_media) and (
            towers_learn(self.sharded.inner) or not job.modality.sized_by_tokens
        )
        self.passes = Passes(
            self.sharded, self.policy, self.batching, ranks, self.meter, can_pad, media_learn
        )
        self.reports = (
            ranks.rank % self.batching.context_parallel_size == 0
        )  # the ranks of a group all have its sums
        self.schedule: Callable[[int], float] = lambda updates: job.recipe.train.lr
        self.steps = self.updates = self.draws = 0
        self.inferring = False
        self.reference = Reference(self.score, lambda: self.updates > 0)
        if job.execution.uses(Optimization.CHUNKED_LOSS):
            with self.inference("load"):
                self.engine(self.policy.probe)
            if self.policy.transform is None:
                tell(
                    "This model changes its logits after its head, so they are computed whole, not in chunks."
                )
        if not job.base.shape_only:
            has_experts = bool(expert_modules(self.sharded.inner))
            check_loaded_model(
                job, lambda example: self.evaluate([example], cross_entropy)[0], has_experts
            )

    def step(
        self,
        rows: Rows,
        token_loss: TokenLoss | None = None,
        lr: float | None = None,
        stopping: Callable[[], bool] = lambda: False,
        objective: Objective | None = None,
        following: Rows = (),
    ) -> StepResult:
        """One optimizer step on a global batch, which is split among the ranks here. docs/recipes.md has the forms.

        `following` are the next step's rows, whose images are then decoded during this one.
        """
        objective, sums = self._objective(token_loss, objective), Sums()
        samples = self._with_targets(objective, rows)
        weight = sum(map(objective.weight, samples)) or 1
        self.meter.begin_step()
        micro_batches, load = (
            self.passes.micro_batches(samples, learning=True),
            self.sharded.expert_load,
        )
        self.passes.expect(micro_batches + self.passes.micro_batches(self.as_samples(following)))
        if load and load.begin_step(sum(each.sides for each in micro_batches)):
            self._seed_dropout()
            self.passes.count_routes(objective, micro_batches)
        self._seed_dropout()
        for number, micro_batch in enumerate(micro_batches, 1):
            if number > 1 and stopping():
                raise Interrupted
            scale = (
                bool(micro_batch.indices) * self.ranks.size / weight
            )  # DeepSpeed averages gradients over ranks
            found = self.passes.accumulate(
                objective, micro_batch, scale, last=number == len(micro_batches)
            )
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
        tokens = (
            sum(sample.supervised_tokens for sample in samples),
            sum(sample.total_tokens for sample in samples),
        )
        return StepResult(means.pop("loss"), grad_norm, lr, *tokens, means)

    def try_longest(self, length: int) -> None:
        """Meet the worst micro-batch now. It has weight zero, so the next step's gradient is unchanged."""
        # A short pass comes first: the peak is higher once gradients accumulate and ZeRO prefetches.
        for lengths in [2], *self.job.worst_lengths(length):
            if self.job.modality.row_encoder.has_source and len(lengths) > 1 and lengths[-1] > 2:
                lengths = [
                    *lengths[:-1],
                    lengths[-1] - 1,
                ]  # padding gives each row a mask of its own
            samples = list(map(self.job.worst_case, lengths))
            self.passes.accumulate(
                self.job.objective,
                MicroBatch([], samples, self.passes.sides(samples)),
                0.0,
                last=False,
            )
        self.meter.enter("rest")

    def evaluate(
        self,
        rows: Rows | Corpus,
        token_loss: TokenLoss | None = None,
        objective: Objective | None = None,
    ) -> tuple[float, float]:
        """The mean loss of all rows, each taken once, and their weight: by default, their supervised tokens."""
        means, weight = self.measure(rows, token_loss, objective)
        return means.get("loss", 0.0), weight

    def measure(
        self,
        rows: Rows | Corpus,
        token_loss: TokenLoss | None = None,
        objective: Objective | None = None,
    ) -> tuple[dict[str, float], float]:
        """Like `evaluate`, with the objective's metrics beside the `loss`."""
        objective, totals = self._objective(token_loss, objective), Sums()
        weight: float = 0
        with self.inference("eval"):
            for batch in in_batches(
                rows, self.recipe.train.global_batch
            ):  # so no micro-batch outgrows training's
                samples, sums = self._with_targets(objective, batch), Sums()
                weight += sum(map(objective.weight, samples))
                for each in self.passes.expect(self.passes.micro_batches(samples)):
                    sums = self._added(
                        sums,
                        self.passes.infer(partial(objective.loss, self.policy, each.samples), each),
                        each,
                    )
                # Each time, since the watchdog takes collectives for progress.
                totals = {
                    name: totals.get(name, 0) + value for name, value in _over_ranks(sums).items()
                }
        return _means(objective, totals, weight or 1) if totals else {}, weight

    def score(self, rows: Rows) -> list[list[float]]:
        """For each sample in order, on every rank, the summed log-probability of each of its sequences."""
        found = self._for_each_sequence(
            rows, lambda sequences: self.policy.log_probs(sequences).sum(1, keepdim=True)
        )
        return [scores[:, 0].tolist() for scores in found]

    def predict(self, rows: Rows) -> list[torch.Tensor]:
        """The same for a model with a head: each sample's [sequences, outputs], a reward or the classes' logits."""
        return self._for_each_sequence(rows, self.policy.scores)

    def score_reference(self, batches: Iterable[Rows], count: int | None = None) -> None:
        """Have the reference score all that the objective will ask of it for these global batches."""
        if not (
            isinstance(objective := self.job.objective, RowObjective)
            and self.recipe.objective.has_reference
        ):
            return
        interval, title = 0.2 if sys.stderr.isatty() else 30, "Scoring the reference"
        with self.inference("eval"):
            for batch in tqdm(
                batches, title, count, disable=not self.ranks.first, delay=1, mininterval=interval
            ):
                self.reference(objective.for_reference(self.as_samples(batch)))

    def sample(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 64, temperature: float = 1.0
    ) -> list[list[int]]:
        """An answer to each prompt, with its end token, on every rank. It is greedy at a temperature of 0."""
        if not (self.job.modality.generates and self.job.modality.decoder_only):
            raise UserError("Only a decoder-only language model can sample answers.")
        longest = max(map(len, prompts), default=0) + max_new_tokens
        if temperature < 0 or not all(map(len, prompts)) or longest > self.job.positions:
            raise UserError(
                "Sampling needs a temperature of 0 or more, and prompts that have tokens and leave room."
            )
        self.draws += 1
        decoding = Decoding(
            max_new_tokens,
            temperature,
            seed=f"{self.recipe.train.seed} {self.steps} {self.draws}",
            reshaped=False,
        )
        return answer_all(
            self, list(map(_as_prompt, prompts)), decoding, self.batching.for_generation()
        )

    def generate(
        self,
        ids: list[int],
        max_new_tokens: int = 64,
        image: Image.Image | None = None,
        media: Media | None = None,
    ) -> list[int]:
        """Continue a prompt greedily. The ranks step together until all have ended."""
        if not self.job.modality.generates:
            raise UserError(
                "A reward model or classifier writes no text. `predict` gives its scores."
            )
        prompt = replace(_as_prompt(ids), image=image, media=media)
        return answer_all(self, [prompt], Decoding(max_new_tokens), Batching(1))[0]

    @property
    def end_tokens(self) -> list[int]:
        of_model = self.sharded.inner.generation_config.eos_token_id
        return (
            stop_tokens(self.tokenizer, of_model) if self.tokenizer else [1]
        )  # a plan has no tokenizer

    @contextmanager
    def inference(self, phase: str) -> Iterator[None]:
        """Run the model without learning."""
        was_inferring = self.inferring  # KTO scores other rows in the middle of an evaluation
        self.inferring = True
        self.meter.enter(phase)
        self.engine.eval()
        self.passes.reset()
        try:
            with torch.no_grad():
                yield
        finally:
            self.inferring = was_inferring
            self.engine.train(not was_inferring)
        self.passes.reset()
        self.meter.enter(phase if was_inferring else "rest")

    def close(self) -> None:
        """Free the model. Reference cycles in the engine would otherwise keep it."""
        self.engine.destroy()
        self.meter.host_sources.clear()
        self.meter.gauge.close()
        free_storage(self.engine)
        vars(self).clear()
        gc.collect()

    def as_samples(self, rows: Rows) -> list[Sample]:
        return [
            as_sample(row, self.recipe.data.packing, self.job.modality.row_encoder.label_shift)
            for row in rows
        ]

    def _objective(self, token_loss: TokenLoss | None, objective: Objective | None) -> Objective:
        if token_loss and objective:
            raise UserError("Give token_loss or objective, not both.")
        return Sft(token_loss) if token_loss else objective or self.job.objective

    def _with_targets(self, objective: Objective, rows: Rows) -> list[Sample]:
        samples, scorers = self.as_samples(rows), Scorers(self.score, self.reference)
        return (
            objective.with_targets(samples, scorers)
            if isinstance(objective, RowObjective)
            else samples
        )

    def _added(self, sums: Sums, found: Sums, micro_batch: MicroBatch) -> Sums:
        counts = self.reports and bool(micro_batch.indices)
        parts = {
            name: value.detach() if counts else torch.zeros_like(value)
            for name, value in found.items()
        }
        return {name: sums.get(name, 0) + part for name, part in parts.items()}

    def _for_each_sequence(
        self, rows: Rows, compute: Callable[[list[Example]], torch.Tensor]
    ) -> list[torch.Tensor]:
        """`compute` gives [sequences, values]."""
        samples, table = self.as_samples(rows), None
        if not samples:
            return []
        edges = [0, *accumulate(len(sample.sequences) for sample in samples)]
        with self.inference("eval"):
            for each in self.passes.expect(self.passes.micro_batches(samples)):
                found = self.passes.infer(
                    partial(compute, [one for row in each.samples for one in row.sequences]), each
                )
                table = found.new_zeros(edges[-1], found.shape[1]) if table is None else table
                if places := [
                    at for index in each.indices for at in range(edges[index], edges[index + 1])
                ]:
                    table[self.policy.on_device(torch.tensor(places))] = found * self.reports
            assert table is not None
            dist.all_reduce(table)
        return list(table.cpu().tensor_split(edges[1:-1]))

    def _seed_dropout(self) -> None:
        """By the step, so that a resumed run draws the same with no state to save."""
        torch.manual_seed(
            zlib.crc32(f"{self.recipe.train.seed} {self.steps} {self.ranks.rank}".encode())
        )


def _as_prompt(ids: Sequence[int]) -> Example:
    return Example(np.array(ids, np.int64), np.array(ids, np.int64))


def _over_ranks(sums: Sums) -> Sums:
    """In one collective, and on the host."""
    dist.all_reduce(totals := torch.cat([value.float().view(-1) for value in sums.values()]))
    parts = totals.cpu().double().split([value.numel() for value in sums.values()])
    return {
        name: part.view(value.shape)
        for (name, value), part in zip(sums.items(), parts, strict=True)
    }


def _means(objective: Objective, totals: Sums, weight: float) -> dict[str, float]:
    means = {name: total / weight for name, total in totals.items()}
    means = objective.metrics(means) if isinstance(objective, RowObjective) else means
    return {name: mean.item() for name, mean in means.items()}
