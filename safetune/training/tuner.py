"""A sharded model with its training step, its evaluation and its generation."""

import gc
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image

from safetune.cluster.device import DTYPES
from safetune.cluster.progress import progress_bar
from safetune.cluster.ranks import Ranks
from safetune.cluster.rehearsal import current_rehearsal
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import free_storage, release_trained
from safetune.data.batches import in_batches
from safetune.data.corpus import Corpus
from safetune.data.images.media import Media
from safetune.data.sample import IGNORE, Example, Sample, SampleLike, as_sample
from safetune.errors import UserError
from safetune.execution.batching import Batching
from safetune.execution.optimizations import Optimization
from safetune.generation.sampling import Decoding, Sampler
from safetune.memory.meter import Meter, meter_for
from safetune.model.assemble import FindWeights
from safetune.model.attention.context_parallel import context_parallel_group
from safetune.model.build import build_model
from safetune.model.experts.stacks import expert_modules
from safetune.model.kernels.compiler import begin_without_compiled, recording
from safetune.model.kernels.start_up import TOKENS_TO_RECORD, compile_and_prove
from safetune.model.loss.head import TokenLoss, cross_entropy
from safetune.model.towers import towers_learn
from safetune.objectives.objective import Objective, RowObjective, Scorers, Sums, all_sequences
from safetune.objectives.policy import Policy
from safetune.objectives.sft import Sft
from safetune.recipe.best_by import OF_A_SOURCE
from safetune.resolve.inputs import find_weights
from safetune.resolve.job import Job
from safetune.training.passes import Compute, MicroBatch, Passes
from safetune.training.probes import check_loaded_model
from safetune.training.reference import Reference
from safetune.training.start_weights import StartWeights
from safetune.training.teacher_head import with_teacher_head
from safetune.zero.engine import update

Rows = Sequence[SampleLike]


@dataclass(frozen=True)
class StepResult:
    """What one optimizer step did, the same on every rank."""

    loss: float  # the mean over the global batch, by the objective's weights
    grad_norm: float | None  # before clipping. None if not finite: then no weight was changed
    lr: float
    tokens: int  # supervised
    total_tokens: int
    metrics: dict[str, float] = field(default_factory=dict)  # the objective's, as means


class Interrupted(Exception):
    """A step was given up between micro-batches. The weights can be saved, but not stepped."""


class Tuner:
    """A job's model, sharded over the ranks. Every rank makes the same calls with it."""

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        meter: Meter | None = None,
        find: FindWeights | None = None,
        is_second: bool = False,
    ) -> None:
        """Load the model. `find` gives its weights, which by default are the checkpoint's.

        A model that `is_second` in its process leaves the first one's compiled kernels in use.
        """
        job = job.proven(ranks)
        self.job = job
        self.recipe = job.recipe
        self.tokenizer = job.tokenizer
        self.execution = job.execution
        self.batching = job.execution.batching
        self.ranks = ranks
        self.meter = meter or meter_for(job.recipe.memory, ranks.device)

        find = find or partial(find_weights, job, ranks)
        self.sharded = build_model(job.recipe, job.base, job.execution, find, self.meter)
        self.job = with_teacher_head(job, ranks, self.meter)
        self.model = self.sharded.model
        self.engine = self.sharded.engine
        self.policy = self._make_policy()
        self.passes = self._make_passes()
        self.sampler = Sampler(job, self.sharded, self.policy, ranks, self.inference)

        self.schedule: Callable[[int], float] = lambda updates: job.recipe.train.lr
        self.steps = 0
        self.updates = 0  # steps that were not skipped
        self.draws = 0  # calls of `sample` since the last step
        self.inferring = False
        self.reference = Reference(self.score, has_changed=lambda: self.updates > 0)
        self.start_weights = self._keep_start_weights()
        if not is_second:
            begin_without_compiled(planned=job.execution.uses(Optimization.COMPILED_KERNELS))
        self._check_model()

    def compile_kernels(self) -> list[str]:
        """Compile and prove the kernels that the job calls, if its execution plan says so.

        A short pass with a weight of zero shows which those are. Nothing is compiled afterwards.
        Returns the names of the kernels that have stepped aside.
        """
        if current_rehearsal() or not self.execution.uses(Optimization.COMPILED_KERNELS):
            return []
        length = TOKENS_TO_RECORD * self.batching.context_parallel_size
        samples = [self.job.worst_case(min(length, self.recipe.data.max_length))]
        micro_batch = MicroBatch([], samples, self.passes.sides(samples))
        with recording() as calls:
            with self.inference("load"):
                self.passes.infer(self.job.objective.loss, micro_batch)
            self._try_micro_batch(samples)
        with self.meter.during("load"):
            return compile_and_prove(calls, self.ranks)

    def step(
        self,
        rows: Rows,
        token_loss: TokenLoss | None = None,
        lr: float | None = None,
        stopping: Callable[[], bool] = lambda: False,
        objective: Objective | None = None,
        following: Rows = (),
    ) -> StepResult:
        """Take one optimizer step on a global batch, which is split among the ranks here.

        The loss is the job's, unless a `token_loss` or an `objective` is given. `stopping` is asked
        between micro-batches, and raises `Interrupted` if it says yes. `following` are the next
        step's rows, whose images are then decoded during this one.
        """
        objective = self._objective(token_loss, objective)
        samples = self._with_targets(objective, rows)
        if not samples:
            raise UserError("A step needs at least one row. Leave out the step of an empty batch.")
        weight = sum(map(objective.weight, samples)) or 1

        self.meter.begin_step()
        trained = self._with_a_gradient(objective, samples)
        micro_batches = self.passes.micro_batches(trained, learning=True)
        self.passes.expect(micro_batches + self.passes.micro_batches(self.as_samples(following)))
        sums = self._accumulate_gradients(objective, micro_batches, weight, stopping)

        if lr is None:
            lr = self.schedule(self.updates)
        grad_norm = self._update_weights(lr)

        means = _means(objective, _sum_over_ranks(sums), weight)
        expert_load = self.sharded.expert_load
        if expert_load:
            means |= expert_load.metrics()
            means["loss"] += expert_load.coefficient * means.get("aux_loss", 0)
        self.meter.enter("rest")
        return StepResult(
            loss=means.pop("loss"),
            grad_norm=grad_norm,
            lr=lr,
            tokens=sum(sample.supervised_tokens for sample in samples),
            total_tokens=sum(sample.total_tokens for sample in samples),
            metrics=means,
        )

    def try_longest(self, length: int) -> None:
        """Run the worst micro-batches for rows of this length. They add nothing to the gradient."""
        # A short pass comes first, since the peak is higher once a gradient is held.
        short = [self.job.worst_case(2)]
        for samples in chain([short], self.job.worst_micro_batches(length)):
            self._try_micro_batch(samples)

    def try_longest_text(self, length: int) -> None:
        """Do the same for the rows with no image, if the job has images. Call it second."""
        for samples in self.job.worst_text_micro_batches(length):
            self._try_micro_batch(samples)

    def try_inference(self, compute: Compute[torch.Tensor], length: int) -> None:
        """Run `compute` without gradients on a short micro-batch, and then on the worst ones."""
        short = [self.job.worst_case(2)]
        on_text = self.job.worst_text_micro_batches(length)
        for samples in chain([short], self.job.worst_micro_batches(length), on_text):
            with self.inference("forward"):
                self.passes.infer(compute, MicroBatch([], samples))

    def evaluate(
        self,
        rows: Rows | Corpus,
        token_loss: TokenLoss | None = None,
        objective: Objective | None = None,
    ) -> tuple[float, float]:
        """Return the rows' mean loss, and their weight: by default, their supervised tokens."""
        means, weight = self.measure(rows, token_loss, objective)
        return means.get("loss", 0.0), weight

    def measure(
        self,
        rows: Rows | Corpus,
        token_loss: TokenLoss | None = None,
        objective: Objective | None = None,
    ) -> tuple[dict[str, float], float]:
        """Like `evaluate`, but return all of the objective's metrics by name, `loss` among them.

        Held-out rows of several sources also get the loss of each, as `loss/NAME`.
        """
        objective = self._objective(token_loss, objective)
        sources = [""] * len(rows)
        if isinstance(rows, Corpus) and rows.source_names:
            sources = rows.source_of_each_row()
        totals: dict[str, Sums] = {source: Sums() for source in sources}
        weights: dict[str, float] = dict.fromkeys(sources, 0)
        # A global batch at a time, so that no micro-batch is larger than in training.
        size = self.recipe.train.global_batch
        with self.inference("eval"):
            for batch, names in zip(in_batches(rows, size), in_batches(sources, size), strict=True):
                samples = list(zip(names, self._with_targets(objective, batch), strict=True))
                for source in dict.fromkeys(names):
                    of_source = [sample for name, sample in samples if name == source]
                    weights[source] += sum(map(objective.weight, of_source))
                    totals[source] = _added([totals[source], self._sums_of(objective, of_source)])
        return _means_with_sources(objective, totals, weights), sum(weights.values())

    def score(self, rows: Rows) -> list[list[float]]:
        """Return the summed log-probability of each sequence of each sample, on every rank."""

        def summed_log_probs(policy: Policy, sequences: list[Example]) -> torch.Tensor:
            return policy.log_probs(sequences).sum(1, keepdim=True)

        return [scores[:, 0].tolist() for scores in self._for_each_sequence(rows, summed_log_probs)]

    def token_log_probs(self, rows: Rows, temperature: float = 1.0) -> list[np.ndarray]:
        """Return each supervised token's log-probability, for samples of one sequence each."""
        return self._for_each_token(rows, partial(Policy.log_probs, temperature=temperature))

    def token_entropies(self, rows: Rows, temperature: float = 1.0) -> list[np.ndarray]:
        """Like `token_log_probs`, for the entropy of the distribution that predicts each token."""

        def entropies_of(policy: Policy, sequences: list[Example]) -> torch.Tensor:
            _, entropies = policy.log_probs_and_entropies(sequences, temperature)
            return entropies

        return self._for_each_token(rows, entropies_of)

    def predict(self, rows: Rows) -> list[torch.Tensor]:
        """Return a head's [sequences, outputs] for each sample: a reward, or class logits."""
        return self._for_each_sequence(rows, Policy.scores)

    def infer_each(
        self, samples: list[Sample], compute: Compute[torch.Tensor]
    ) -> Iterator[tuple[dict[int, Sample], torch.Tensor]]:
        """Run `compute` without gradients on each of this rank's micro-batches of the samples.

        Each result comes with its samples by their index. There are none if it is a filler's, or if
        another rank has the same result. Every rank must take all results.
        """
        with self.inference("eval"):
            for micro_batch in self.passes.expect(self.passes.micro_batches(samples)):
                own_samples = {}
                if self._counts_in_sum(micro_batch):
                    own_samples = {index: samples[index] for index in micro_batch.indices}
                yield own_samples, self.passes.infer(compute, micro_batch)

    def score_reference(self, batches: Iterable[Rows], count: int | None = None) -> None:
        """Have the reference score all that the objective will ask of it for these global batches.

        `count` is their number, for the progress bar.
        """
        objective = self.job.objective
        if not (isinstance(objective, RowObjective) and self.recipe.objective.has_reference):
            return
        with_progress = progress_bar(
            "Scoring the reference", "batches", batches, count, is_always_slow=True
        )
        with self.inference("eval"):
            for batch in with_progress:
                self.reference(objective.for_reference(self.as_samples(batch)))

    def sample(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 64, temperature: float = 1.0
    ) -> list[list[int]]:
        """Return an answer to each prompt, as token ids with the end token, on every rank.

        At a temperature of 0 the answers are greedy.
        """
        if not (self.job.modality.generates and self.job.modality.decoder_only):
            raise UserError("Only a decoder-only language model can sample answers.")
        lengths = [len(prompt) for prompt in prompts]
        has_room = max(lengths, default=0) + max_new_tokens <= self.job.positions
        if temperature < 0 or 0 in lengths or not has_room:
            raise UserError(
                "Sampling needs a temperature of 0 or more, "
                "and prompts that have tokens and leave room."
            )
        self.draws += 1
        seed = f"{self.recipe.train.seed} {self.steps} {self.draws}"
        decoding = Decoding(max_new_tokens, temperature, seed=seed, reshaped=False)
        examples = [_as_prompt(prompt) for prompt in prompts]
        return self.sampler.answer_all(examples, decoding, self.batching.for_generation())

    def generate(
        self,
        ids: list[int],
        max_new_tokens: int = 64,
        image: Image.Image | None = None,
        media: Media | None = None,
    ) -> list[int]:
        """Continue one prompt greedily, and return the new token ids on every rank."""
        if not self.job.modality.generates:
            raise UserError(
                "A reward model or classifier writes no text. `predict` gives its scores."
            )
        prompt = replace(_as_prompt(ids), image=image, media=media)
        return self.sampler.answer_all([prompt], Decoding(max_new_tokens), Batching(rows=1))[0]

    @contextmanager
    def inference(self, phase: str) -> Iterator[None]:
        """Run the model without learning. The meter counts its memory under `phase`."""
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
        """Return rows in any of the forms that `step` takes as checked `Sample`s."""
        label_shift = self.job.modality.row_encoder.label_shift
        return [as_sample(row, self.recipe.data.packing, label_shift) for row in rows]

    def _make_policy(self) -> Policy:
        group = context_parallel_group(self.batching.context_parallel_size, dist.group.WORLD)
        return Policy(
            self.model,
            self.job.modality,
            self.ranks.device,
            DTYPES[self.recipe.model.dtype],
            self.batching.padding_free,
            context_parallel=group,
            has_routed_experts=self.sharded.expert_load is not None,
        )

    def _make_passes(self) -> Passes:
        modality = self.job.modality
        media_learn = False
        if modality.most_media:
            media_learn = towers_learn(self.sharded.inner) or not modality.sized_by_tokens
        can_pad = self.execution.uses(Optimization.MASK_FREE_PADDING)
        return Passes(
            self.sharded, self.policy, self.batching, self.ranks, self.meter, can_pad, media_learn
        )

    def _keep_start_weights(self) -> StartWeights | None:
        if not self.recipe.objective.has_kl_term:
            return None
        start_weights = StartWeights(self.sharded)
        self.meter.host_sources.append(lambda: start_weights.on_host)
        return start_weights

    def _check_model(self) -> None:
        """Find out what only the loaded weights can show."""
        if self.execution.uses(Optimization.CHUNKED_LOSS):
            with self.inference("load"):
                self.engine(self.policy.probe)
            if self.policy.transform is None:
                tell(
                    "This model changes its logits after its head, "
                    "so they are computed whole, not in chunks."
                )
        if self.job.base.shape_only:
            return

        def loss_of(example: Example) -> float:
            loss, _ = self.evaluate([example], cross_entropy)
            return loss

        check_loaded_model(self.job, loss_of, bool(expert_modules(self.sharded.inner)))

    def _objective(self, token_loss: TokenLoss | None, objective: Objective | None) -> Objective:
        if token_loss and objective:
            raise UserError("Give token_loss or objective, not both.")
        if token_loss:
            return Sft(token_loss)
        return objective or self.job.objective

    def _with_targets(self, objective: Objective, rows: Rows) -> list[Sample]:
        samples = self.as_samples(rows)
        if isinstance(objective, RowObjective):
            scorers = Scorers(self.score, self.reference, self.token_entropies)
            return objective.with_targets(samples, scorers)
        return samples

    def _with_a_gradient(self, objective: Objective, samples: list[Sample]) -> list[Sample]:
        """Return the samples that a step must run. If none has a gradient, that is one filler."""
        # The experts' balancing loss has a gradient for every token.
        if not isinstance(objective, RowObjective) or self.recipe.train.router_aux_loss_coef:
            return samples
        kept = list(filter(objective.has_gradient, samples))
        return kept or [self.job.modality.filler(samples[0])]

    def _try_micro_batch(self, samples: list[Sample]) -> None:
        micro_batch = MicroBatch([], samples, self.passes.sides(samples))
        self.passes.accumulate(self.job.objective, micro_batch, 0.0, last=False)
        self.meter.enter("rest")  # after each, since a plan counts their work apart

    def _sums_of(self, objective: Objective, samples: list[Sample]) -> Sums:
        """Return the objective's sums over the samples, on the host of every rank."""
        sums = Sums()
        for micro_batch in self.passes.expect(self.passes.micro_batches(samples)):
            self._add_to(sums, self.passes.infer(objective.loss, micro_batch), micro_batch)
        return _sum_over_ranks(sums)  # the watchdog takes it as a sign of progress

    def _accumulate_gradients(
        self,
        objective: Objective,
        micro_batches: list[MicroBatch],
        weight: float,
        stopping: Callable[[], bool],
    ) -> Sums:
        """Run forward and backward on this rank's micro-batches. Returns the objective's sums."""
        expert_load = self.sharded.expert_load
        pass_count = sum(micro_batch.sides for micro_batch in micro_batches)
        if expert_load and expert_load.begin_step(pass_count):
            self._seed_dropout()
            self.passes.count_routes(objective, micro_batches)

        self._seed_dropout()
        sums = Sums()
        for number, micro_batch in enumerate(micro_batches, 1):
            if number > 1 and stopping():
                raise Interrupted
            scale = 0.0  # for a filler
            if micro_batch.indices:
                scale = self.ranks.size / weight  # DeepSpeed averages gradients over the ranks
            is_last = number == len(micro_batches)
            new_sums = self.passes.accumulate(objective, micro_batch, scale, last=is_last)
            self._add_to(sums, new_sums, micro_batch)
        return sums

    def _update_weights(self, lr: float) -> float | None:
        """Clip and step. Returns the gradient's norm, or None if the step was skipped."""
        if self.execution.layout.gathers_weights:
            self.sharded.gathers.order.check(self.ranks)
        release_trained(self.sharded.resident)
        self.meter.enter("optimizer")  # a plan counts the update's work from here
        grad_norm = update(self.engine, lr)
        self.sharded.gather_resident()
        self.steps += 1
        self.draws = 0
        if grad_norm is not None:
            self.updates += 1
        return grad_norm

    def _counts_in_sum(self, micro_batch: MicroBatch) -> bool:
        """Whether this rank's results for the micro-batch count in a sum over the ranks."""
        # Ranks that share a row all have its results, so only the first of them reports.
        is_first_of_group = self.ranks.rank % self.batching.context_parallel_size == 0
        return is_first_of_group and bool(micro_batch.indices)

    def _add_to(self, sums: Sums, new_sums: Sums, micro_batch: MicroBatch) -> None:
        for name, value in new_sums.items():
            if self._counts_in_sum(micro_batch):
                sums[name] = sums.get(name, 0) + value.detach()
            else:
                sums[name] = sums.get(name, 0) + torch.zeros_like(value)

    def _for_each_sequence(
        self, rows: Rows, compute: Callable[[Policy, list[Example]], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Return [sequences, values] for each sample, on the host of every rank.

        `compute` gives [sequences, values] for the sequences of a micro-batch.
        """
        samples = self.as_samples(rows)
        if not samples:
            return []
        offsets = [0, *accumulate(len(sample.sequences) for sample in samples)]

        def compute_samples(policy: Policy, local_samples: list[Sample]) -> torch.Tensor:
            return compute(policy, all_sequences(local_samples))

        table = None  # [all sequences, values]. Each rank fills its rows, and the rest stay zero
        for own_samples, values in self.infer_each(samples, compute_samples):
            if table is None:
                table = values.new_zeros(offsets[-1], values.shape[1])
            table_rows: list[int] = []
            for index in own_samples:
                table_rows += range(offsets[index], offsets[index + 1])
            if table_rows:
                table[self.policy.on_device(torch.tensor(table_rows))] = values
        assert table is not None
        dist.all_reduce(table)
        return list(table.cpu().tensor_split(offsets[1:-1]))

    def _for_each_token(
        self, rows: Rows, compute: Callable[[Policy, list[Example]], torch.Tensor]
    ) -> list[np.ndarray]:
        """Return [supervised tokens] for each sample of one sequence, on the host of every rank.

        `compute` gives [sequences, tokens] for the sequences of a micro-batch.
        """
        sequences = all_sequences(self.as_samples(rows))
        longest = max((len(sequence.labels) for sequence in sequences), default=0)

        def compute_to_one_width(policy: Policy, local: list[Example]) -> torch.Tensor:
            values = compute(policy, local)
            return F.pad(values, (0, longest - values.shape[1]))

        tables = self._for_each_sequence(sequences, compute_to_one_width)
        return [
            table[0, : len(sequence.labels)].numpy()[sequence.labels != IGNORE]
            for sequence, table in zip(sequences, tables, strict=True)
        ]

    def _seed_dropout(self) -> None:
        """Seed by the step, so that a resumed run draws the same with no state to save."""
        key = f"{self.recipe.train.seed} {self.steps} {self.ranks.rank}"
        torch.manual_seed(zlib.crc32(key.encode()))


def _as_prompt(ids: Sequence[int]) -> Example:
    return Example(np.array(ids, np.int64), np.array(ids, np.int64))


def _sum_over_ranks(sums: Sums) -> Sums:
    """Add up all ranks' sums in one collective, and return them on the host."""
    flat = torch.cat([value.float().view(-1) for value in sums.values()])
    dist.all_reduce(flat)
    parts = flat.cpu().double().split([value.numel() for value in sums.values()])
    return {name: part.view(sums[name].shape) for name, part in zip(sums, parts, strict=True)}


def _means(objective: Objective, totals: Sums, weight: float) -> dict[str, float]:
    means = {name: total / weight for name, total in totals.items()}
    if isinstance(objective, RowObjective):
        means = objective.metrics(means)
    return {name: mean.item() for name, mean in means.items()}


def _added(parts: Iterable[Sums]) -> Sums:
    totals = Sums()
    for sums in parts:
        for name, value in sums.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def _means_with_sources(
    objective: Objective, totals: dict[str, Sums], weights: dict[str, float]
) -> dict[str, float]:
    """Return the means over all sources, and if there are several, the loss of each."""
    if not totals:
        return {}
    means = _means(objective, _added(totals.values()), sum(weights.values()) or 1)
    if len(totals) > 1:
        for source, sums in totals.items():
            means[OF_A_SOURCE + source] = _means(objective, sums, weights[source] or 1)["loss"]
    return means
