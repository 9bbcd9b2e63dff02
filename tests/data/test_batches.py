import random

import numpy as np
import pytest
import torch

from safetune import UserError
from safetune.data.batches import global_batch
from safetune.execution.batching import Batching
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import FederatedSection
from safetune.training.aggregation import best_of_rank
from safetune.training.federated import split_rows


def test_a_split_has_each_row_once_in_the_fewest_accumulation_steps():
    draw = random.Random(0)
    for _ in range(300):
        lengths = [draw.randint(1, 99) for _ in range(draw.randint(1, 40))]
        ranks, micro = draw.randint(1, 9), draw.randint(1, 7)
        steps = Batching(micro).split(lengths, ranks)
        assert sorted(index for step in steps for part in step for index in part) == list(
            range(len(lengths))
        )
        assert all(len(step) == ranks and max(map(len, step)) <= micro for step in steps)
        assert (len(steps) - 1) * ranks * micro < len(lengths)


def test_the_largest_micro_batch_is_the_largest_of_any_batch():
    draw = random.Random(0)
    drawn = ((draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 5)) for _ in range(99))
    for batch, micro, ranks in (16, 5, 1), *drawn:
        splits = (Batching(micro).split([1] * size, ranks) for size in range(1, batch + 1))
        most = max(len(part) for split in splits for step in split for part in step)
        assert Batching(micro).worst_cases(batch, ranks, 7) == [[7] * most]


@pytest.mark.parametrize("joined", [True, False])
def test_a_split_by_tokens_has_each_row_once_and_never_passes_the_worst_case(joined):
    draw = random.Random(0)
    for _ in range(500):
        lengths = [draw.randint(1, draw.choice([9, 99])) for _ in range(draw.randint(1, 40))]
        ranks, batching = draw.randint(1, 5), Batching(None, draw.randint(1, 400), joined)
        steps = batching.split(lengths, ranks)
        assert sorted(index for step in steps for part in step for index in part) == list(
            range(len(lengths))
        )
        assert all(len(step) == ranks and any(step) for step in steps)
        parts = [[lengths[index] for index in part] for step in steps for part in step if part]
        sizes = [sum(part) if joined else len(part) * max(part) for part in parts]
        assert all(
            size <= batching.tokens or len(part) == 1
            for size, part in zip(sizes, parts, strict=True)
        )
        worst = batching.worst_cases(len(lengths), ranks, max(lengths))
        assert max(sizes) <= max(sum(rows) + (0 if joined else len(rows)) for rows in worst)


def test_ranks_get_like_work_in_as_few_steps_as_hold_it():
    lengths = [90, 10, 10, 50, 40, 20, 30, 50]
    for tokens, expected in (150, [[150, 150]]), (149, [[90, 70], [70, 70]]):
        steps = Batching(None, tokens, padding_free=True).split(lengths, 2)
        assert [
            [sum(lengths[index] for index in part) for part in step] for step in steps
        ] == expected
    padded = Batching(None, 400).split([9, 100, 8, 99, 7, 10], 2)
    assert padded == [[[1, 3], [5, 0, 2, 4]]]


def test_each_epoch_has_every_row_in_a_new_order():
    recipe = load_recipe("quickstart", ["train.global_batch=4"])
    first, second = (
        [i for step in steps for i in global_batch(recipe, 10, step)]
        for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    in_order = recipe.changed({"data.shuffle": False})
    assert [global_batch(in_order, 10, step) for step in (2, 3, 4)] == [
        [4, 5, 6, 7],
        [8, 9],
        [0, 1, 2, 3],
    ]


def test_clients_share_out_every_row():
    groups = np.random.RandomState(0).randint(0, 6, 600)

    def shares(**split):
        settings = FederatedSection(**{"clients": 3, "rounds": 1, "local_steps": 1} | split)
        found = split_rows(settings, 600, groups if "column" in split else None, 0)
        assert sorted(np.concatenate(found)) == list(range(600))
        return found

    assert [len(rows) for rows in shares()] == [200] * 3
    assert [set(groups[rows]) for rows in shares(split="column", column="c")] == [
        {0, 3},
        {1, 4},
        {2, 5},
    ]
    skewed, even = (
        shares(split="dirichlet", column="c", concentration=c, per_round=1) for c in (0.01, 100)
    )
    largest = [
        np.array([np.bincount(groups[rows], minlength=6) for rows in s]).max(0).sum()
        for s in (skewed, even)
    ]
    assert largest[0] > 550 and largest[1] < 280
    with pytest.raises(UserError, match="only 6 of 7 clients"):
        shares(split="column", column="c", clients=7)


def test_the_svd_aggregate_is_the_best_of_its_rank():
    torch.manual_seed(0)
    left, right = torch.randn(20, 9), torch.randn(9, 13)
    u, s, vh = torch.linalg.svd(left @ right)
    b, a = best_of_rank(left, right, 3)
    torch.testing.assert_close(b @ a, u[:, :3] * s[:3] @ vh[:3], atol=1e-4, rtol=1e-4)
