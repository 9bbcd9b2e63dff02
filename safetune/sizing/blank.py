"""A job from its model's shape alone: zeros for weights, and the longest rows. Memory depends on no value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from safetune.cluster.ranks import Ranks
from safetune.data.batches import largest_hand
from safetune.data.example import Example
from safetune.memory.guard import LeakGuard
from safetune.memory.meter import Meter
from safetune.model.adapters import adopt_adapter
from safetune.model.base import open_base
from safetune.model.four_bit import adopt_quantization
from safetune.model.skeleton import position_limit
from safetune.model.weights import Stored
from safetune.recipe.deepspeed_json import with_batch_for
from safetune.recipe.schema import Recipe
from safetune.sizing.cards import Target
from safetune.training.checkpoint import Position
from safetune.training.loop import Surroundings, train
from safetune.training.setup import Job, open_tuner
from safetune.training.tuner import Tuner

STEPS = 3


def shape_only_job(recipe: Recipe, target: Target) -> Job:
    """The job with no tokenizer, data or weights, and with rows as long as the model allows."""
    base = open_base(recipe.model, from_shape=True)
    recipe = with_batch_for(adopt_adapter(adopt_quantization(recipe, base.config)), target.ranks)
    length = min(recipe.data.max_length, (position_limit(base.config) or 2**31) - recipe.adapter.positions_taken)
    dtype = recipe.model.dtype if recipe.model.dtype != "auto" else "bf16" if target.gpu else "fp32"
    rows = base.text_config.vocab_size
    base = base.with_new_tokens(list(range(rows, rows + len(recipe.model.new_tokens))))
    return Job(recipe.changed({"model.dtype": dtype, "data.max_length": length}), base, None)


def open_blank(job: Job, ranks: Ranks, meter: Meter) -> Tuner:
    def zeros(like: torch.Tensor) -> Stored:
        dtype = like.dtype
        return Stored(tuple(like.shape), lambda start, stop: torch.zeros(stop - start, dtype=dtype))

    return open_tuner(job, ranks, meter, lambda model: {name: zeros(t) for name, t in model.state_dict().items()})


@dataclass(frozen=True)
class BlankRows:
    """A corpus of nothing but the longest possible row."""

    example: Example
    count: int
    groups = None

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(self.example.input_ids)])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        return self.example


def blank_run(
    job: Job, ranks: Ranks, meter: Meter, after_step: Callable[[], None] = lambda: None
) -> list[dict[str, Any]]:
    """Load, train, evaluate and save, writing nothing. Returns the memory fields of each step."""
    hand = largest_hand(job.recipe, ranks.size)
    batch = hand * ranks.size  # more micro-batches than one add time and no memory
    short: dict[str, Any] = {"train.global_batch": batch, "train.micro_batch": hand}
    short |= dict.fromkeys(["train.save_every", "train.eval_every", "train.patience"])
    if rounds := job.recipe.federated:
        clients = rounds.per_round or rounds.clients
        short["federated"] = {
            "clients": clients,
            "rounds": 1,
            "local_steps": -(-STEPS // clients),
            "aggregate": rounds.aggregate,
        }
    else:
        short["train.steps"] = STEPS
    tuner, lines = open_blank(replace(job, recipe=job.recipe.changed(short)), ranks, meter), []

    def log(line: dict[str, Any], sync: bool) -> None:
        lines.append({key: value for key, value in line.items() if key == "step" or key.endswith("_mib")})
        after_step()

    rows = BlankRows(tuner.longest(job.recipe.data.max_length), 1000 * batch)
    data = SimpleNamespace(train=rows, eval=job.recipe.data.eval and replace(rows, count=batch), test=None)
    train(tuner, data, Position(), Surroundings(None, {}, log, LeakGuard(tuner.model, meter, ranks.rank)))
    tuner.save(None)
    return lines
