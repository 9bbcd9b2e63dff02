"""Checks that each detector fires on a planted fault, and stays quiet on correct code.

python selftest.py
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import timedelta
from io import StringIO
from pathlib import Path

FOLDER, MIB = Path(__file__).resolve().parent, 64


def on_two_ranks() -> None:
    """Both ranks run every check.

    One then leaves by `os._exit`, and both must have written a report.
    """
    with tempfile.TemporaryDirectory() as scratch:
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        env |= {"PYTHONPATH": os.pathsep.join([str(FOLDER), scratch]), "OMP_NUM_THREADS": "1"}
        env |= {
            "SIMULATED_GPU_CARD": "a100-40gb",
            "SIMULATED_GPU_COUNT": "2",
            "SIMULATED_GPU_MIB": str(MIB),
        }
        env |= {"SIMULATED_GPU_REPORT": scratch}
        Path(scratch, "sitecustomize.py").write_text("import sys; sys.chained = True")
        lazy = "import sys; assert sys.chained and 'torch' not in sys.modules"
        hidden = "import torch; assert not torch.cuda.is_available()"
        commands = [([__file__, str(rank), f"{scratch}/store"], env) for rank in range(2)]
        commands += [(["-c", lazy], env), (["-c", hidden], env | {"CUDA_VISIBLE_DEVICES": ""})]
        children = [
            subprocess.Popen([sys.executable, "-B", *words], env=own) for words, own in commands
        ]
        codes = [child.wait() for child in children]
        reports = [json.loads(path.read_text()) for path in Path(scratch).glob("*.json")]
    whole = [
        all(each[key] for key in ("races", "host_waits", "peak_mib", "operations"))
        for each in reports
    ]
    if any(codes) or whole != [True, True]:
        sys.exit(f"FAILED, with exit codes {codes} and {sum(whole)} of 2 reports.")
    print("All checks hold.")


if len(sys.argv) == 1:
    on_two_ranks()
    sys.exit()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from simulated_gpu import library, report  # noqa: E402

RANK = int(sys.argv[1])
CHECKS: dict[str, Callable[[], None]] = {}


def check(function: Callable[[], None]) -> None:
    CHECKS[function.__name__] = function


def race(scene: Callable[[bool], None]) -> None:
    """A scene that must race unless it is told to be careful."""

    def both_ways() -> None:
        for careful in True, False:
            torch.cuda.synchronize()
            before = len(report.races)
            with redirect_stderr(StringIO()):
                scene(careful)
            assert bool(found := report.races[before:]) != careful, found or "the race was missed"

    CHECKS[scene.__name__] = both_ways


@contextmanager
def raises(kind: type[Exception], words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape or 8, device="cuda")


def following() -> torch.Stream:
    """A new stream, which has waited for the current one."""
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    return stream


@race
def reading_on_another_stream(careful: bool) -> None:
    x = ones()
    with torch.cuda.stream(following() if careful else torch.cuda.Stream()):
        x.sum()


@race
def writing_what_another_stream_reads(careful: bool) -> None:
    x = ones()
    with torch.cuda.stream(side := following()):
        x.sum()
    if careful:
        torch.cuda.current_stream().wait_event(side.record_event())
    x.zero_()


@race
def writing_parts_of_one_buffer(careful: bool) -> None:
    x = ones()
    with torch.cuda.stream(following()):
        x[:4].zero_()
    x[4 if careful else 3 :].zero_()


@race
def freeing_what_another_stream_reads(careful: bool) -> None:
    x = ones()
    with torch.cuda.stream(side := following()):
        x.sum()
    if careful:
        x.record_stream(side)
    del x
    ones()


@race
def writing_fresh_memory_on_another_stream(careful: bool) -> None:
    ones()  # whose memory is free again while its kernel may still run
    x = torch.empty(8, device="cuda")
    with torch.cuda.stream(following() if careful else torch.cuda.Stream()):
        x.zero_()


@race
def reading_a_pinned_copy(careful: bool) -> None:
    host = ones().to("cpu", non_blocking=True)[2:]
    if careful:
        torch.cuda.current_stream().synchronize()
    host.sum()


@race
def listing_a_pinned_copy(careful: bool) -> None:
    ones().to("cpu", non_blocking=not careful).tolist()


@race
def overwriting_a_pinned_source(careful: bool) -> None:
    (host := torch.ones(8).pin_memory()).to("cuda", non_blocking=True)
    if careful:
        torch.cuda.current_stream().record_event().synchronize()
    host.copy_(torch.zeros(8))


@race
def reading_a_collectives_result(careful: bool) -> None:
    work = dist.all_reduce(x := ones(), async_op=True)
    if careful:
        work.wait()
    x.sum()


@check
def backward_across_streams_is_ordered() -> None:
    x, before = ones().requires_grad_(), len(report.races)
    with torch.cuda.stream(side := following()):
        y = x.sin()
    torch.cuda.current_stream().wait_stream(side)
    y.sum().backward()
    assert torch.allclose(x.grad, ones().cos()) and len(report.races) == before


@check
def devices_do_not_mix() -> None:
    x, other = ones(), torch.ones(8, device=f"cuda:{1 - RANK}")
    for mixed in (
        lambda: x + torch.ones(8),
        lambda: torch.cat([x, x.cpu()]),
        lambda: x.cpu()[x.long()],
        lambda: x + other,
    ):
        with raises(RuntimeError, "same device"):
            mixed()
    with raises(RuntimeError, "device type for generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())
    with raises(TypeError, "cuda"):
        x.numpy()
    assert (
        (x * torch.tensor(2.0))[torch.tensor([0])].device
        == copy.deepcopy(x).device
        == torch.device("cuda", RANK)
    )


@check
def host_waits_are_counted_by_line() -> None:
    x, mask, pinned, ends = ones(), ones().bool(), torch.ones(8).pin_memory(), ones(1).int() * 8
    waiting = [
        x.sum().item,
        x.cpu,
        x.tolist,
        x.nonzero,
        x.unique,
        torch.cuda.synchronize,
        pinned.cuda,
    ]
    waiting += [
        lambda: x[mask],
        lambda: torch.tensor(1, device="cuda"),
        lambda: x.repeat_interleave(mask.long()),
    ]
    waiting += [lambda: torch._grouped_mm(ones(8, 8), ones(1, 8, 8), ends)]
    quiet = [
        x.sum,
        lambda: x[mask.long()],
        lambda: x.__setitem__(mask, 1.0),
        lambda: pinned.cuda(non_blocking=True),
    ]
    for index, call in enumerate(waiting + quiet):
        before = report.host_waits.copy()
        call()
        new = report.host_waits - before
        assert new.total() == (call in waiting) and all("selftest.py:" in line for line in new), (
            index,
            new,
        )


@check
def memory_is_counted_and_runs_out() -> None:
    torch.cuda.reset_peak_memory_stats()
    before, x = torch.cuda.memory_allocated(), ones(2**22)
    assert torch.cuda.memory_stats()["allocated_bytes.all.current"] == before + 2**24
    assert torch.cuda.mem_get_info() == (MIB * 2**20 - before - 2**24, MIB * 2**20)
    x.sin()
    assert torch.cuda.max_memory_allocated() == before + 2**25
    for too_much in lambda: ones(2**40), lambda: torch.cat([x] * 4):
        with raises(torch.OutOfMemoryError, "CUDA out of memory"):
            too_much()
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before


@check
def a_limit_on_pinning_binds() -> None:
    library.native.set_pinned_limit(2**20)
    with raises(RuntimeError, "CUDA error: out of memory"):
        torch.empty(2**20, pin_memory=True)
    library.native.set_pinned_limit(2**62)
    assert torch.empty(2**20, pin_memory=True).is_pinned()


@check
def record_stream_holds_memory_until_the_host_has_waited() -> None:
    def held_back() -> int:
        stats = torch.cuda.memory_stats()
        return stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"]

    torch.cuda.synchronize()
    x = ones(2**10)
    with torch.cuda.stream(side := following()):
        x.zero_()
    x.record_stream(side)
    del x
    assert held_back() == 2**12
    side.synchronize()
    assert held_back() == 0


@check
def attention_with_dropout_keeps_no_square_and_has_its_own_gradient() -> None:
    def attend(query: torch.Tensor) -> torch.Tensor:
        torch.cuda.manual_seed(0)
        return F.scaled_dot_product_attention(
            query, 2 * query, query.sin(), dropout_p=0.3, is_causal=True
        )

    query, direction = torch.randn(2, 1, 2, 256, 8, device="cuda") / 2
    before = torch.cuda.memory_allocated()
    output = attend(query.requires_grad_())
    assert torch.cuda.memory_allocated() - before < 256 * 256
    (gradient,) = torch.autograd.grad(output.sum(), query)
    slope = (attend(query + 0.01 * direction) - attend(query - 0.01 * direction)).sum() / 0.02
    torch.testing.assert_close((gradient * direction).sum(), slope, atol=0, rtol=0.01)


@check
def the_device_draws_apart_from_the_host() -> None:
    state, draws = torch.get_rng_state(), []
    for _ in range(2):
        torch.cuda.manual_seed(1)
        draws.append(F.dropout(torch.rand(64, device="cuda")))
    assert torch.equal(*draws) and torch.equal(state, torch.get_rng_state())


@check
def attention_matches_the_cpus() -> None:
    def results(attend: Callable, device: str) -> list[torch.Tensor]:
        leaves = [each.to(device).requires_grad_() for each in map(torch.clone, states)]
        output = attend(*leaves)
        return [each.cpu().float() for each in (output, *torch.autograd.grad(output.sum(), leaves))]

    def usual(*leaves: torch.Tensor) -> torch.Tensor:
        by_head = (each.transpose(0, 1)[None] for each in leaves)
        return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[
            0
        ].transpose(0, 1)

    def flash(*leaves: torch.Tensor) -> torch.Tensor:
        edges = torch.tensor([0, 9], dtype=torch.int32, device="cuda")
        return torch.ops.aten._flash_attention_forward(
            *leaves, edges, edges, 9, 9, 0.0, True, False
        )[0]

    states = [torch.randn(9, heads, 8, dtype=torch.float16) for heads in (4, 2, 2)]
    for attend in usual, flash:
        torch.testing.assert_close(
            results(attend, "cuda"), results(usual, "cpu"), atol=0.02, rtol=0.02
        )


@check
def norms_and_softmax_match_the_cpus() -> None:
    def results(device: str) -> list[torch.Tensor]:
        x, weight = (each.clone().to(device).requires_grad_() for each in inputs)
        output = F.rms_norm(x, [8], weight).half().log_softmax(-1, torch.float32)
        return [
            each.cpu() for each in (output, *torch.autograd.grad(output[..., 0].sum(), [x, weight]))
        ]

    inputs = torch.randn(2, 3, 8), torch.randn(8)
    torch.testing.assert_close(results("cuda"), results("cpu"), atol=0.01, rtol=0.01)


@check
def collectives_follow_nccl() -> None:
    dist.all_gather_single(whole := ones(2), ones(1) * RANK)
    dist.reduce_scatter_single(part := ones(1), whole + RANK)
    dist.broadcast(sent := ones(1) + RANK, 1)
    dist.all_reduce(mean := ones(1) * RANK, dist.ReduceOp.AVG)
    dist.barrier()
    assert torch.cat([whole, part, sent, mean]).tolist() == [0, 1, 1 + 2 * RANK, 2, 0.5]
    with raises(RuntimeError, "device type cpu"):
        dist.all_reduce(torch.ones(1))
    with raises(ValueError, "contiguous"):
        dist.all_reduce(ones()[::2])


def holds(name: str) -> bool:
    try:
        CHECKS[name]()
    except Exception:
        print(f"FAILED on rank {RANK}: {name}\n{traceback.format_exc()}", flush=True)
        return False
    if RANK == 0:
        print(f"ok  {name.replace('_', ' ')}", flush=True)
    return True


torch.manual_seed(0)
torch.cuda.set_device(RANK)
dist.init_process_group(
    "nccl", f"file://{sys.argv[2]}", timedelta(seconds=60), 2, RANK, device_id=RANK
)
failures = sum(not holds(name) for name in CHECKS)
dist.barrier()
dist.destroy_process_group()
(os._exit if RANK else sys.exit)(failures)
