"""What a layer of experts costs a GPU: host waits and launches."""

import os
from unittest.mock import patch

import pytest
import torch
from support import jobs, watched
from support.expert_layers import (
    FORMATS,
    ROUTINGS,
    expert_layer,
    output_and_gradients,
    routed_tokens,
)

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
TOKENS = 64
EXPERT_COUNTS = 4, 32
# Each is a card, a dtype, a format and what learns.
WITHOUT_A_KERNEL = [
    *[("a100-40gb", "bfloat16", held_as, "adapters") for held_as in FORMATS],
    ("rtx4090", "float16", "dense", None),
    ("h100", "float16", "dense", "experts"),
]


def counts_of(card, dtype_name, held_as, learns):
    """Return the waits, launches and error of a forward and backward pass, in several settings."""
    from simulated_gpu.library import native

    dtype = getattr(torch, dtype_name)
    device = jobs.ranks_here().device
    counts = []
    with patch.dict(os.environ, SIMULATED_GPU_CARD=card):
        for expert_count in EXPERT_COUNTS:
            layer = expert_layer(held_as, expert_count, learns=learns, dtype=dtype, device=device)
            for routing in "even", *ROUTINGS:  # the first pass also finds what a recompute can skip
                x, chosen, weights = routed_tokens(routing, TOKENS, expert_count)
                inputs = x.to(device, dtype), chosen.to(device), weights.to(device, dtype)
                waits = watched.host_waits().total()
                launches = native.operations()
                ours = output_and_gradients(layer.ours, *inputs)
                launches = native.operations() - launches
                waits = watched.host_waits().total() - waits
                error = largest_error(ours, output_and_gradients(layer.plain, x, chosen, weights))
                counts.append({"waits": waits, "launches": launches, "error": error})
            del counts[-len(ROUTINGS) - 1]
    return counts


def largest_error(ours, expected):
    pairs = zip(ours, expected, strict=True)
    return max(((a.cpu() - b).norm() / b.norm()).item() for a, b in pairs)


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    cases = [*WITHOUT_A_KERNEL, ("h100", "bfloat16", "dense", "adapters")]
    calls = {case: (counts_of, *case) for case in cases}
    results = jobs.on_ranks(1, tmp_path_factory.mktemp("counts"), calls, gpu=True)
    return {case: result for case, [result] in results.items()}


@pytest.mark.parametrize("case", WITHOUT_A_KERNEL, ids=str)
def test_one_wait_and_the_same_launches_for_any_experts_and_routing(counted, case):
    counts = counted[case]
    assert len(counts) == len(EXPERT_COUNTS) * len(ROUTINGS), counts
    assert {count["waits"] for count in counts} == {1}
    assert len({count["launches"] for count in counts}) == 1, counts
    assert max(count["error"] for count in counts) < 0.02


def test_dense_experts_keep_the_grouped_kernel_where_there_is_one(counted):
    counts = counted["h100", "bfloat16", "dense", "adapters"]
    assert {count["waits"] for count in counts} == {0}
    assert max(count["error"] for count in counts) < 0.02
