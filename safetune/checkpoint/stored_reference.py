"""A run's reference_scores.json, which saves a resumed run or an evaluation from scoring again."""

import json
import time
from collections.abc import Iterator

from safetune.checkpoint.files import checksum_of
from safetune.checkpoint.identity import start_identity
from safetune.cluster.ranks import Ranks
from safetune.disk import write_text
from safetune.recipe.schema import Recipe
from safetune.run import Run
from safetune.training.prepared import Prepared
from safetune.training.tuner import Rows

FILE = "reference_scores.json"
SAVE_SECONDS = 5 * 60
SCORES_PER_MESSAGE = 20_000


def score_and_store(tuner: Prepared, run: Run, step: int) -> None:
    """Have the reference score the rows that a run needs after `step`, and store the scores.

    Call it on every rank, before the run's checkpoint is loaded.
    """
    if not tuner.recipe.objective.has_reference:
        return
    ranks = tuner.ranks
    known = tuner.reference.known
    known.update(stored_scores(run, tuner.recipe, ranks))
    stored_count = len(known)
    reference = _reference_identity(tuner.recipe) if ranks.first else []

    def store() -> None:
        nonlocal stored_count
        if not ranks.first or len(known) == stored_count:
            return
        scores = list(known.items())
        content = {"checksum": checksum_of([reference, scores]), "scores": scores}
        write_text(run.folder / FILE, json.dumps(content))
        stored_count = len(scores)

    def batches_with_saves() -> Iterator[Rows]:
        """Store now and then, so that a job that is killed keeps most of this work."""
        saved_time = time.monotonic()
        for batch in tuner.batches_to_come(step):
            yield batch
            if time.monotonic() - saved_time > SAVE_SECONDS:
                store()
                saved_time = time.monotonic()

    tuner.score_reference(batches_with_saves(), tuner.count_to_come(step))
    store()


def stored_scores(run: Run, recipe: Recipe, ranks: Ranks) -> dict[int, float]:
    """Return the stored scores on every rank, or none if they are damaged or of another model."""
    on_first_rank: list[tuple[int, float]] = []

    def read() -> int:
        content = run.read(FILE)
        if content:
            expected = checksum_of([_reference_identity(recipe), content.get("scores")])
            if content.get("checksum") == expected:
                on_first_rank.extend(content["scores"])
        return len(on_first_rank)

    count = ranks.first_only(read)
    scores: dict[int, float] = {}
    for start in range(0, count, SCORES_PER_MESSAGE):
        scores.update(ranks.from_first(on_first_rank[start : start + SCORES_PER_MESSAGE]))
    return scores


def _reference_identity(recipe: Recipe) -> list:
    """Return all that decides the model that a run starts with."""
    model = recipe.model.model_dump(exclude={"path", "shape", "kernels", "trust_remote_code"})
    adapter = recipe.adapter.model_dump(exclude={"init_from"})
    return [start_identity(recipe), model, adapter, recipe.train.seed]
