"""A run's reference_scores.json, so that neither a resumed run nor an evaluation scores the same rows again."""

import json
import time
from collections.abc import Iterator

from safetune.checkpoint.files import checksum_of
from safetune.checkpoint.resume import start_identity
from safetune.cluster.ranks import Ranks
from safetune.disk import write_text
from safetune.recipe.schema import Recipe
from safetune.run import Run
from safetune.training.prepared import Prepared
from safetune.training.tuner import Rows

FILE = "reference_scores.json"
SAVE_SECONDS = 5 * 60
ROWS_A_MESSAGE = 20_000


def score_and_store(tuner: Prepared, run: Run, step: int) -> None:
    """For the rest of a run that has taken `step` steps. Call before its checkpoint is loaded."""
    known, ranks = tuner.reference.known, tuner.ranks
    if not tuner.recipe.objective.has_reference:
        return
    known.update(stored_scores(run, tuner.recipe, ranks))
    start, stored = _start(tuner.recipe) if ranks.first else [], len(known)

    def store() -> None:
        nonlocal stored
        if ranks.first and len(known) > stored:
            scores, stored = list(known.items()), len(known)
            write_text(
                run.folder / FILE,
                json.dumps({"checksum": checksum_of([start, scores]), "scores": scores}),
            )

    def batches() -> Iterator[Rows]:
        saved_at = time.monotonic()
        for batch in tuner.batches_to_come(step):
            yield batch
            if (
                time.monotonic() - saved_at > SAVE_SECONDS
            ):  # a job that is killed now keeps most of this work
                store()
                saved_at = time.monotonic()

    tuner.score_reference(batches(), tuner.count_to_come(step))
    store()


def stored_scores(run: Run, recipe: Recipe, ranks: Ranks) -> dict[int, float]:
    """On every rank. Empty if they are damaged, or of another start than this recipe's."""

    def read() -> int:
        content = run.read(FILE)
        if content and content.get("checksum") == checksum_of(
            [_start(recipe), content.get("scores")]
        ):
            scores.extend(content["scores"])
        return len(scores)

    scores: list[tuple[int, float]] = []
    starts = range(0, ranks.first_only(read), ROWS_A_MESSAGE)
    return {
        key: score
        for at in starts
        for key, score in ranks.from_first(scores[at : at + ROWS_A_MESSAGE])
    }


def _start(recipe: Recipe) -> list:
    model = recipe.model.model_dump(exclude={"path", "shape", "kernels", "trust_remote_code"})
    return [
        start_identity(recipe),
        model,
        recipe.adapter.model_dump(exclude={"init_from"}),
        recipe.train.seed,
    ]
