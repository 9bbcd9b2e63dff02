"""What a rehearsal's hardware counts, against arithmetic. None of this needs a process group."""

import pytest
import torch
import torch.nn.functional as F

from safetune.cluster.device import has_flash_kernel
from safetune.cluster.gpus import gpu_ranks
from safetune.cluster.rehearsal import equal_rounds, growing_rounds, rehearsing
from safetune.compat.torch import flash_forward
from safetune.sizing.fake.dry_run import DryRun
from safetune.sizing.fake.kernels import kernels_of
from safetune.sizing.fake.memory import StorageGauge

A100 = gpu_ranks("a100-40", 1)


@pytest.mark.parametrize(("outer", "inner"), [(0, 5), (2, 3), (4, 1), (50, 7)])
def test_a_plan_counts_the_rounds_that_it_skips(outer, inner):
    dry_run = DryRun(A100, StorageGauge())
    matrix = torch.ones(4, 4)
    rounds_run = 0
    with rehearsing(dry_run.rehearsal), dry_run:
        for _ in equal_rounds(range(outer)):
            for _ in equal_rounds(range(inner)):
                matrix @ matrix
                rounds_run += 1
    assert rounds_run == min(outer, 3) * min(inner, 3)
    assert dry_run.counts.operations == outer * inner
    assert dry_run.counts.flops == outer * inner * 2 * 4**3
    assert dry_run.counts.bytes_moved == outer * inner * 3 * matrix.nbytes


def test_a_dry_run_counts_each_read_and_write():
    table = torch.ones(8, 4)
    row = torch.ones(4)
    ids = torch.tensor([1, 2])
    square = torch.ones(4, 4)
    target = torch.ones(8, 4)
    dry_run = DryRun(A100)

    def moved_by(operation):
        before = dry_run.counts.bytes_moved
        with dry_run:
            operation()
        return dry_run.counts.bytes_moved - before

    assert moved_by(lambda: torch.empty_like(table).T) == 0
    assert moved_by(lambda: table + row.expand(8, 4)) == 2 * table.nbytes + row.nbytes
    assert moved_by(lambda: target.copy_(table)) == 2 * table.nbytes
    assert moved_by(lambda: table[ids]) == ids.nbytes + 4 * row.nbytes
    assert moved_by(lambda: target.addmm_(table, square)) == 3 * table.nbytes + square.nbytes
    assert dry_run.counts.flops == 2 * 8 * 4 * 4


def test_two_tiles_stand_for_a_row_whose_work_grows_evenly():
    dry_run = DryRun(A100, StorageGauge())
    tiles = [torch.ones(8, keys) for keys in range(1, 11)]
    with rehearsing(dry_run.rehearsal), dry_run:
        for tile in growing_rounds(tiles, len):
            tile @ tile.T
    assert dry_run.counts.flops == 2 * 8 * 8 * sum(range(1, 11))


def test_loops_are_whole_in_a_real_run_and_in_a_rehearsal_at_full_depth():
    assert list(equal_rounds(range(9))) == list(range(9))
    with rehearsing(DryRun(A100).rehearsal):
        assert list(equal_rounds(range(9))) == list(range(9))


@pytest.mark.parametrize(("gpu", "has_it"), [("a100-40", True), ("t4", False)])
def test_the_target_decides_on_the_flash_kernel(gpu, has_it):
    query = torch.empty(1, 2, 8, 64, dtype=torch.float16)
    with rehearsing(DryRun(gpu_ranks(gpu, 1)).rehearsal):
        assert has_flash_kernel(query) == has_it
    assert not has_flash_kernel(query)


def test_the_flash_kernel_is_counted_by_the_keys_that_queries_see():
    dry_run = DryRun(A100, StorageGauge())
    states = torch.zeros(30, 2, 8, dtype=torch.bfloat16)
    cu_seqlens = torch.tensor([0, 10, 30], dtype=torch.int32)
    with dry_run:
        output, lse = flash_forward([states] * 3, (cu_seqlens, cu_seqlens, 20, 20), True, None, 1.0)
    assert (output.shape, lse.shape) == (states.shape, (2, 30))
    causal_pairs = (10**2 + 20**2) / 2
    assert dry_run.counts.flops == 2 * 2 * causal_pairs * 2 * 8


def test_a_gpus_kernels_end_with_the_rehearsal():
    x = torch.randn(3, 8)
    expected = x / x.square().mean(-1, keepdim=True).sqrt()
    with kernels_of(A100):
        assert not torch.allclose(F.rms_norm(x, [8], eps=0.0), expected)
    torch.testing.assert_close(F.rms_norm(x, [8], eps=0.0), expected)
