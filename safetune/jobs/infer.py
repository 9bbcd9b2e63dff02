"""`safetune eval` and `safetune generate` on one rank. The model is sharded as it is in training."""

import math
from contextlib import closing
from functools import partial
from pathlib import Path

from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import in_batches, steps_per_epoch
from safetune.data.corpus import Corpus
from safetune.data.sample import Example, as_sample
from safetune.errors import UserError
from safetune.modalities.scores import Scores
from safetune.modalities.text import Files, Given
from safetune.objectives.objective import RowObjective
from safetune.recipe.schema import SAMPLE_TOKENS, Recipe
from safetune.run import open_run
from safetune.training.checkpoint import TrainState, load_checkpoint
from safetune.training.job import Job
from safetune.training.reference import unknown
from safetune.training.saved import SavedRun
from safetune.training.stored_reference import stored_scores
from safetune.training.tuner import Tuner


def checked_prompt(job: Job, text: Given, image: Files = None, completion: Given = None) -> tuple[Example, int]:
    """A prompt, and the room that it leaves for an answer. A model with a head scores it with the `completion`."""
    prompt = job.modality.read_prompt(job.tokenizer, job.recipe, text, image)
    if completion is not None:
        if not isinstance(job.modality, Scores):
            raise UserError("--completion is for a reward model or classifier to score. This model writes its own.")
        prompt = job.modality.read_exchange(job.tokenizer, job.recipe, str(text), completion)
    start = job.modality.answer_start(len(prompt.input_ids))
    size = max(len(prompt.input_ids), start)
    if not (size or job.recipe.adapter.positions_taken) or size + job.modality.generates > job.positions:
        raise UserError(f"The prompt has {size} tokens: {'too many for this model' if size else 'give some text'}.")
    return prompt, job.positions - start


def answer(
    tuner: Tuner, text: Given, max_new_tokens: int = SAMPLE_TOKENS, image: Files = None, completion: Given = None
) -> str:
    prompt, room = checked_prompt(tuner.job, text, image, completion)
    if isinstance(tuner.job.modality, Scores):
        return tuner.job.modality.described(tuner.predict([prompt])[0][0])
    stops = tuner.end_tokens
    new = tuner.generate(prompt.input_ids.tolist(), min(max_new_tokens, room), prompt.image, prompt.media)
    skips = not tuner.job.modality.decoder_only  # such as the start token that BART writes first
    return tuner.tokenizer.decode([token for token in new if token not in stops], skip_special_tokens=skips).strip()


def _restored(job: Job, ranks: Ranks, checkpoint: str | None) -> closing[Tuner]:
    tuner = Tuner(job, ranks)
    if checkpoint:
        load_checkpoint(tuner, Path(checkpoint), TrainState(), weights_only=True)
    return closing(tuner)


def evaluate(recipe: Recipe, ranks: Ranks, watchdog: Watchdog, checkpoint: str | None) -> dict[str, float]:
    job, rows = (saved := SavedRun(recipe, checkpoint, ranks)).held_out()
    reference = _reference_scores(saved, job, rows) if recipe.objective.has_reference else {}
    with _restored(job, ranks, checkpoint) as tuner:
        tuner.reference.known = reference
        means, weight = tuner.measure(rows)
    found = {f"eval_{name}": mean for name, mean in means.items()}
    if recipe.objective.kind == "sft":
        found |= {"perplexity": math.exp(min(means["loss"], 700)), "tokens": weight}
    return found | {"rows": len(rows)}


def _reference_scores(saved: SavedRun, job: Job, rows: Corpus) -> dict[int, float]:
    """Those that the run stored. For other rows, the model is first loaded as the run started."""
    objective = job.objective
    assert isinstance(objective, RowObjective)
    start, batches = saved.at_start(), partial(in_batches, rows, job.recipe.train.global_batch)
    known = stored_scores(open_run(saved.folder)[0], start.recipe, saved.ranks)
    samples = ([as_sample(row, False, job.modality.row_encoder.label_shift) for row in batch] for batch in batches())
    if any(unknown(known, objective.for_reference(batch)) for batch in samples):
        with closing(Tuner(start, saved.ranks)) as tuner:
            tuner.reference.known = known
            tuner.score_reference(batches(), steps_per_epoch(job.recipe, len(rows)))
    return known


def generate(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    prompt: Given,
    image: Files,
    most: int,
    completion: Given = None,
) -> str:
    job = SavedRun(recipe, checkpoint, ranks).as_trained()
    checked_prompt(job, prompt, image, completion)
    with _restored(job, ranks, checkpoint) as tuner:
        return answer(tuner, prompt, most, image, completion)
