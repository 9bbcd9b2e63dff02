"""The private parts of `torch.compile`: Dynamo, which traces, and Inductor, which writes code."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

OPTIONS = {
    "compile_threads": 1,  # else each rank starts a process for each core
    # Timing several versions of a kernel takes memory, and could choose differently in each run.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "deterministic": True,
    "realize_reads_threshold": 8,  # compute a value twice rather than write all of it out
}


def compile_once(
    function: Callable, rows: Sequence[Tensor], fixed: Mapping[str, Any], usual_rows: int
) -> Callable:
    """Compile `function(*rows, **fixed)` now, for any first dimension of `rows` from 2 on.

    The code is tuned for a first dimension of `usual_rows`. The result takes the same arguments,
    and never compiles again: it returns None for a call that the compiled code does not cover.
    """
    # Dynamo keeps compiled versions on a function's code object, and allows only a few on each.
    entry = FunctionType(_only_if_compiled.__code__.replace(), globals())
    known_options = torch._inductor.list_options()
    options = {name: value for name, value in OPTIONS.items() if name in known_options}
    for tensor in rows:
        torch._dynamo.mark_dynamic(tensor, 0, hint_override=usual_rows)
    with torch.no_grad():
        compiling = torch.compile(entry, fullgraph=True, dynamic=False, options=options)
        compiling(function, tuple(rows), dict(fixed))
    run_without_compiling = torch._dynamo.run(entry)

    @torch.no_grad()
    def compiled(*rows: Tensor, **fixed: Any) -> Any:
        return run_without_compiling(function, rows, fixed)

    return compiled


def _only_if_compiled(function: Callable, rows: Sequence[Tensor], fixed: Mapping[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        return None
    return function(*rows, **fixed)
