"""Buckets of experts, and the padded tiles that GPUs without a grouped kernel take."""

import random
from itertools import combinations, pairwise
from unittest.mock import patch

import pytest
import torch
from support.expert_layers import (
    FORMATS,
    ROUTINGS,
    expert_layer,
    output_and_gradients,
    routed_tokens,
)

from safetune.model.experts.buckets import bucket_limits, fill_buckets, rehearsed_buckets
from safetune.model.weights.four_bit import FourBitLayout


def fewest_rows(sizes, count, limits):
    """Try every way to cut the descending sizes into so many buckets."""
    totals = []
    for cuts in combinations(range(1, len(sizes)), count - 1):
        buckets = [sizes[start:stop] for start, stop in pairwise([0, *cuts, len(sizes)])]
        rows = [len(bucket) * bucket[0] for bucket in buckets]
        if max(rows) <= limits.rows and max(map(len, buckets)) <= limits.experts:
            totals.append(sum(rows))
    return min(totals, default=None)


def test_buckets_hold_each_route_once_within_their_limits_and_pad_least():
    for seed in range(200):
        draw = random.Random(seed)
        loads = [int(draw.paretovariate(0.8)) % 40 - draw.randint(0, 1) for _ in range(9)]
        loads = [max(load, 0) for load in loads] + [1]
        max_rows = draw.randint(max(loads) // 2 + 1, 80)
        limits = bucket_limits(
            sum(loads), len(loads), max_rows, draw.randint(1, 6), decoding=seed % 3 == 0
        )
        buckets = fill_buckets(loads, limits)

        owners = [expert for expert, load in enumerate(loads) for _ in range(load)]
        shares = [share for bucket in buckets for share in bucket.shares]
        held = [(s.start + route, s.expert) for s in shares for route in range(s.routes)]
        assert sorted(held) == list(enumerate(owners))

        sizes = [share.routes for share in shares]
        assert sum(bucket.rows for bucket in buckets) == fewest_rows(sizes, len(buckets), limits)
        assert len(buckets) == limits.count or not fewest_rows(sizes, len(buckets) - 1, limits)

        # No routing takes more memory than the one that a plan assumes.
        planned = rehearsed_buckets(sum(loads), len(loads), limits)
        fullest = max(planned, key=lambda bucket: (bucket.rows, len(bucket.shares)))
        for bucket in buckets + planned:
            assert bucket.rows <= fullest.rows <= max_rows
            assert len(bucket.shares) <= len(fullest.shares)


def test_a_larger_buffer_gives_fewer_buckets():
    def bucket_count(max_experts):
        limits = bucket_limits(128 * 128, 128, 4096, max_experts, decoding=False)
        return len(fill_buckets([128] * 128, limits))

    assert [bucket_count(10), bucket_count(40)] == [13 + 5, 4 + 5]
    layer = expert_layer("nf4", 16, expert_buffer="1MiB")
    assert layer.routed.experts_in_buffer == 2**20 // (256 * 128 * 4)


LEARNERS = [(held_as, "adapters") for held_as in FORMATS] + [("nf4", None), ("dense", "experts")]


@pytest.mark.parametrize(("held_as", "learns"), LEARNERS)
def test_padded_tiles_give_plain_pefts_output_and_gradients(held_as, learns):
    layer = expert_layer(held_as, 13, learns=learns, tile_tokens=12)
    layer.routed.always_padded = True
    for routing in ROUTINGS:
        inputs = routed_tokens(routing, 40, 13)
        with patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
            ours = output_and_gradients(layer.ours, *inputs)
        assert bmm.called
        expected = output_and_gradients(layer.plain, *inputs)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_a_buffer_for_all_experts_still_dequantizes_only_a_tiles_own():
    layer = expert_layer("fp8", 8, tile_tokens=20, expert_buffer="1GiB")
    with patch.object(layer.routed.up, "matrices", wraps=layer.routed.up.matrices) as matrices:
        layer.ours(*routed_tokens("even", 80, 8))
    spans = [call.args[0] for call in matrices.call_args_list]
    assert len(spans) == 4 and sum(span.stop - span.start for span in spans) <= 8 + 3


@pytest.mark.parametrize("held_as", FORMATS[1:])
def test_decoding_dequantizes_only_the_experts_in_use(held_as):
    layer = expert_layer(held_as, 32)
    layer.ours.eval()
    for tokens in 1, 5:
        x, chosen, weights = routed_tokens("even", tokens, 32)
        with patch.object(layer.routed.up, "matrices", wraps=layer.routed.up.matrices) as matrices:
            output = layer.ours(x, chosen, weights)
        read = torch.cat([call.args[0] for call in matrices.call_args_list]).tolist()
        assert len(read) == len(set(read)) and set(read) <= set(chosen.view(-1).tolist())
        torch.testing.assert_close(output, layer.plain(x, chosen, weights))


def test_decoding_multiplies_a_lone_expert_in_its_four_bits():
    layer = expert_layer("nf4", 4)
    layer.ours.eval()
    inputs = routed_tokens("even", 3, 4)
    layer.ours(*inputs)  # the first product is checked against a dequantized one
    with patch.object(FourBitLayout, "dequantize", side_effect=AssertionError):
        output = layer.ours(*inputs)
    torch.testing.assert_close(output, layer.plain(*inputs))
