"""A job from its model's shape alone, with zeros for weights and the longest rows for data.

That is enough to measure it, since memory depends on no value.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from safetune.checkpoint.files import checkpoint_files
from safetune.cluster.gpus import Target
from safetune.cluster.ranks import ALONE, Ranks
from safetune.data.corpus import Corpus, Data
from safetune.data.sample import Sample
from safetune.data.tokenizer import has_tokenizer, load_tokenizer
from safetune.disk import read_tensors
from safetune.errors import UserError
from safetune.memory.meter import Meter, RankMemory
from safetune.objectives.distill import Distill
from safetune.objectives.objective import all_sequences
from safetune.objectives.policy import Policy
from safetune.recipe.best_by import ANSWER_METRICS
from safetune.recipe.schema import ANSWER_TOKENS, SAMPLE_TOKENS, Changes, Json, Recipe
from safetune.recipe.user_code import is_reference
from safetune.resolve.job import Job, resolve
from safetune.resolve.second_model import reward_model_recipe
from safetune.resolve.teacher import teacher_to_run, with_teacher
from safetune.results.answers import sample_prompts
from safetune.training.loop import train
from safetune.training.passes import Compute
from safetune.training.prepared import Prepared
from safetune.training.state import TrainState
from safetune.training.tuner import Tuner

STEPS = 3
BATCHES_OF_DATA = 1000  # far more than a blank run takes, so no batch is a short last one
TEMPLATE_TOKENS = 64  # what a chat template that is not at hand may add to a prompt


def shape_only_job(recipe: Recipe, target: Target) -> Job:
    """Resolve and prove a job without its weights or data, for rows that the model can take."""
    if recipe.train.tf32 and not target.ampere:
        raise UserError(f"{target.gpu} has no TF32. Set train.tf32=false.")
    job = with_teacher(resolve(recipe, target, shape_only=True), target)
    job = job.with_media(job.modality.media_to_plan_for(job.recipe))
    job = job.proven(ALONE)
    if job.teacher:
        job = replace(job, teacher=teacher_to_run(job, ALONE))
    if recipe.objective.reward_model:
        job = replace(job, reward_model=shape_only_job(reward_model_recipe(job.recipe), target))
    return job.changed({"data.max_length": min(recipe.data.max_length, job.positions)})


def longest_prompt(job: Job) -> int:
    """Return the most tokens of prompts that a rank answers at once in training, or 0 for none."""
    best_by = job.recipe.train.best_by
    may_answer = job.recipe.criterion.name in ANSWER_METRICS or is_reference(best_by)
    if may_answer and job.modality.generates:
        return max(_longest_sample(job), job.recipe.data.max_length + ANSWER_TOKENS)
    return _longest_sample(job)


def _longest_sample(job: Job) -> int:
    """Return the tokens of the longest prompt in the recipe's `samples`, or 0 if it has none.

    Without the model's tokenizer and template, each byte counts as a token, which errs high.
    """
    recipe = job.recipe
    folder = job.base.folder
    if not recipe.samples:
        return 0
    if folder and has_tokenizer(folder):
        with suppress(UserError):  # the data may yet give it a chat template
            tokenizer = load_tokenizer(recipe, str(folder))
            prompts = sample_prompts(replace(job, tokenizer=tokenizer))
            return max(len(prompt.input_ids) for prompt in prompts)

    prompt_bytes = max(len(str(prompt).encode()) for prompt in recipe.samples)
    template_bytes = len((recipe.data.prompt_template or "").encode())
    return prompt_bytes + template_bytes + TEMPLATE_TOKENS


def generate_blank(tuner: Tuner, prompt_tokens: int) -> None:
    """Take the memory that answering a prompt of so many tokens would, if there is a prompt."""
    job = tuner.job
    if not prompt_tokens:
        return
    if not job.modality.generates:
        tuner.predict([job.modality.blank(min(prompt_tokens, job.positions))])
        return
    # One pass fills the cache as the prompt and its whole answer would.
    length = min(prompt_tokens + SAMPLE_TOKENS, job.positions - 1)
    tuner.generate([1] * length, 1, job.modality.blank(1).image)


class BlankRows(Corpus):
    """A corpus in which every row is the same sample."""

    def __init__(self, sample: Sample, count: int) -> None:
        self.sample = sample
        self.lengths = np.full(count, len(sample.sequences[0].input_ids))
        self.groups = None
        self.source_names = []

    def __getitem__(self, index: int) -> Sample:
        return self.sample


@dataclass
class RehearsalOutput:
    """The loop's output in a blank run: it gathers what a run would write, and writes nothing."""

    tuner: Prepared
    after_step: Callable[[], None]
    lines: list[Json] = field(default_factory=list)

    def log(self, line: Json) -> None:
        """Keep a step's number and its memory figures."""
        kept_keys = [key for key in line if key == "step" or key.endswith("_mib")]
        self.lines.append({key: line[key] for key in kept_keys})
        self.after_step()

    def log_rollouts(self, lines: list[Json]) -> None:
        """Do nothing: a blank run has no completions to keep."""

    def save_checkpoint(self, state: TrainState) -> None:
        """Gather a checkpoint's tensors, as the ranks that do not write it do."""
        with self.tuner.meter.during("save"):
            read_tensors(checkpoint_files(self.tuner))

    def save_best(self) -> None:
        """Gather a result's tensors, as the ranks that do not write it do."""
        with self.tuner.meter.during("save"):
            self.tuner.result_writer.gather()

    def evaluated(self, step: int) -> None:
        """Do nothing: answering the samples is rehearsed once, at the end."""

    def score(self, means: dict[str, float]) -> dict[str, float]:
        """Return no figure: answering held-out prompts is rehearsed with the samples."""
        return {}

    def call_back(self, hook: str, step: int, line: Json) -> bool:
        """Return False. A rehearsal runs none of the user's code."""
        return False

    def stop_requested(self) -> bool:
        """Return False, since a blank run always goes to its end."""
        return False


def blank_run(
    job: Job,
    ranks: Ranks,
    meter: Meter,
    after_step: Callable[[], None] = lambda: None,
    micro_batches: int = 1,
) -> tuple[list[Json], RankMemory]:
    """Load, train for a few steps, evaluate, save and generate, and write nothing.

    Each step has so many `micro_batches`. Below ZeRO stage 3, a second one begins with the first
    one's gradient held. More than two add time and no memory.

    Returns the memory fields of each step's metrics, and the meter's summary.
    """
    global_batch = _global_batch_for(job, micro_batches)
    short_job = job.changed(_short_run(job.recipe, global_batch))
    if job.execution.sampler_rows:
        short_job = short_job.changed({"objective.sampler_rows": job.execution.sampler_rows})
    data = _blank_data(job, global_batch)
    has_teacher_beside = job.teacher and job.recipe.objective.samples_answers
    if job.teacher and not has_teacher_beside:
        _blank_teacher(job, ranks, meter).close()
        meter.enter("load")
        meter.peaks = {"teacher": max(meter.peaks.values())}
    with ExitStack() as stack:
        tuner = stack.enter_context(closing(Prepared(short_job, data, ranks, meter)))
        if has_teacher_beside:
            stack.enter_context(closing(_blank_teacher(job, ranks, meter, is_second=True)))
        if job.reward_model:
            meter.enter("load")
            second = Tuner(job.reward_model, ranks, meter, is_second=True)
            stack.enter_context(closing(second))
            second.try_inference(work_of_reward_model, second.recipe.data.max_length)
        output = RehearsalOutput(tuner, after_step)
        train(tuner, TrainState(), output)
        output.save_best()
        generate_blank(tuner, longest_prompt(job))
        tuner.sampler.try_longest_rollouts(job.recipe.data.max_length)
        return output.lines, meter.summary()


def work_of_teacher(job: Job) -> Compute[Tensor]:
    """Return what the job's teacher computes for a micro-batch."""
    if isinstance(job.objective, Distill) and job.objective.table:
        return job.objective.table.compute
    temperature = job.recipe.objective.temperature
    return lambda policy, samples: policy.log_probs(all_sequences(samples), temperature)


def work_of_reward_model(policy: Policy, samples: list[Sample]) -> Tensor:
    """Return what a reward model computes for a micro-batch."""
    return policy.scores(all_sequences(samples))


def _blank_teacher(job: Job, ranks: Ranks, meter: Meter, is_second: bool = False) -> Tuner:
    """Load the job's teacher, and run its worst micro-batches."""
    meter.enter("load")
    teacher = Tuner(teacher_to_run(job, ranks), ranks, meter, is_second=is_second)
    teacher.try_inference(work_of_teacher(job), teacher.recipe.data.max_length)
    return teacher


def _global_batch_for(job: Job, micro_batches: int) -> int:
    """Return the rows that fill so many of the largest micro-batches on every rank."""
    rows = len(job.worst_lengths(job.recipe.data.max_length)[0])
    groups = job.ranks // job.execution.batching.context_parallel_size
    least_rows = 2 if job.recipe.objective.traits.scores_other_rows else 1
    global_batch = max(micro_batches * rows * groups, least_rows)
    objective = job.recipe.objective
    if not objective.samples_answers:
        return global_batch
    # Here it counts prompts, whose completions limit both a micro-batch and the sampler's batch.
    to_fill_the_sampler = math.ceil(job.execution.sampler_rows * job.ranks / objective.generations)
    return min(max(global_batch, to_fill_the_sampler), job.recipe.train.global_batch)


def _short_run(recipe: Recipe, global_batch: int) -> Changes:
    """Return the keys for a run of a few steps, which evaluates and saves only at its end."""
    changes: Changes = {
        "train.global_batch": global_batch,
        "train.steps": STEPS * recipe.objective.num_iterations,
        "train.save_every": None,
        "train.eval_every": None,
        "train.patience": None,
        "train.best_by": "eval_loss",
    }
    if recipe.federated:
        clients = recipe.federated.per_round or recipe.federated.clients
        changes["train.steps"] = None
        changes["federated"] = {
            "clients": clients,
            "rounds": 1,
            "local_steps": math.ceil(STEPS / clients),
            "aggregate": recipe.federated.aggregate,
        }
    return changes


def _blank_data(job: Job, global_batch: int) -> Data:
    worst_case = job.worst_case(job.recipe.data.max_length)
    held_out = None
    if job.recipe.data.eval:
        held_out = BlankRows(worst_case, global_batch)
    return Data(
        train=BlankRows(worst_case, BATCHES_OF_DATA * global_batch),
        eval=held_out,
        test=None,
        fingerprint="",
        notes=[],
        kinds=set(),
        templated=False,
    )
