"""A job from its model's shape alone: zeros for weights, and the longest rows. Memory depends on no value."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from safetune.checkpoint.files import checkpoint_files
from safetune.cluster.cards import Target
from safetune.cluster.ranks import ALONE, Ranks
from safetune.data.corpus import Corpus, Data
from safetune.data.sample import Sample
from safetune.data.tokenizer import has_tokenizer, load_tokenizer
from safetune.disk import read_tensors
from safetune.errors import UserError
from safetune.export.result import gather_result
from safetune.memory.meter import Meter, RankMemory
from safetune.recipe.schema import SAMPLE_TOKENS, Changes, Json, Recipe
from safetune.resolve.job import Job, resolve
from safetune.results.answers import sample_prompts
from safetune.training.loop import train
from safetune.training.prepared import Prepared
from safetune.training.state import TrainState
from safetune.training.tuner import Tuner

STEPS = 3
TEMPLATE_TOKENS = 64  # what a chat template that is not at hand may add to a prompt


def shape_only_job(recipe: Recipe, target: Target) -> Job:
    """With rows as long as the model allows."""
    if recipe.train.tf32 and not target.ampere:
        raise UserError(f"{target.gpu} has no TF32. Set train.tf32=false.")
    job = resolve(recipe, target, shape_only=True)
    job = job.with_media(job.modality.media_to_plan_for(job.recipe)).proven(ALONE)
    return job.changed({"data.max_length": min(recipe.data.max_length, job.positions)})


def longest_prompt(job: Job) -> int:
    """In `samples`: by the model's tokenizer and template, or without them a token for each byte, which errs high."""
    recipe, folder = job.recipe, job.base.folder
    if recipe.samples and folder and has_tokenizer(folder):
        with suppress(UserError):  # the data may yet give it a chat template
            prompts = sample_prompts(replace(job, tokenizer=load_tokenizer(recipe, str(folder))))
            return max(len(prompt.input_ids) for prompt in prompts)
    around = len((recipe.data.prompt_template or "").encode()) + TEMPLATE_TOKENS
    return max((len(str(prompt).encode()) + around for prompt in recipe.samples), default=0)


def generate_blank(tuner: Tuner, prompt_tokens: int) -> None:
    """Peaks as answering such a prompt does: one pass that fills the cache for prompt and answer."""
    if prompt_tokens and not tuner.job.modality.generates:
        tuner.predict([tuner.job.modality.blank(min(prompt_tokens, tuner.job.positions))])
    elif prompt_tokens:
        length = min(prompt_tokens + SAMPLE_TOKENS, tuner.job.positions - 1)
        tuner.generate([1] * length, 1, tuner.job.modality.blank(1).image)


class BlankRows(Corpus):
    """Nothing but the worst case."""

    def __init__(self, sample: Sample, count: int) -> None:
        self.sample, self.lengths, self.groups = (
            sample,
            np.full(count, len(sample.sequences[0].input_ids)),
            None,
        )

    def __getitem__(self, index: int) -> Sample:
        return self.sample


@dataclass
class RehearsalOutput:
    """Gathers what a run would write, as the ranks that write nothing do, and keeps each step's memory."""

    tuner: Prepared
    after_step: Callable[[], None]
    lines: list[Json] = field(default_factory=list)

    def log(self, line: Json) -> None:
        self.lines.append(
            {key: value for key, value in line.items() if key == "step" or key.endswith("_mib")}
        )
        self.after_step()

    def save_checkpoint(self, state: TrainState) -> None:
        with self.tuner.meter.during("save"):
            read_tensors(checkpoint_files(self.tuner))

    def save_best(self) -> None:
        with self.tuner.meter.during("save"):
            gather_result(self.tuner)

    def evaluated(self, step: int) -> None:
        """Answering the samples is rehearsed once, at the end."""

    def stop_requested(self) -> bool:
        return False


def blank_run(
    job: Job,
    ranks: Ranks,
    meter: Meter,
    after_step: Callable[[], None] = lambda: None,
    micro_batches: int = 1,
) -> tuple[list[Json], RankMemory]:
    """Load, train, evaluate and save, writing nothing. Returns each step's memory fields, and the meter's summary."""
    # Below stage 3, a second micro-batch begins with the first one's gradient held. More add time and no memory.
    batch = (
        len(job.worst_lengths(job.recipe.data.max_length)[0])
        * ranks.size
        // job.execution.batching.context_parallel_size
    )
    batch = max(micro_batches * batch, 2 if job.recipe.objective.kind == "kto" else 1)
    short: Changes = {"train.global_batch": batch, "train.steps": STEPS}
    short |= dict.fromkeys(["train.save_every", "train.eval_every", "train.patience"])
    if rounds := job.recipe.federated:
        clients = rounds.per_round or rounds.clients
        one = {
            "clients": clients,
            "rounds": 1,
            "local_steps": -(-STEPS // clients),
            "aggregate": rounds.aggregate,
        }
        short |= {"federated": one, "train.steps": None}
    rows = partial(BlankRows, job.worst_case(job.recipe.data.max_length))
    data = Data(
        rows(1000 * batch),
        rows(batch) if job.recipe.data.eval else None,
        None,
        "",
        [],
        set(),
        False,
    )
    with closing(Prepared(job.changed(short), data, ranks, meter)) as tuner:
        train(tuner, TrainState(), output := RehearsalOutput(tuner, after_step))
        output.save_best()
        generate_blank(tuner, longest_prompt(job))
        return output.lines, meter.summary()
