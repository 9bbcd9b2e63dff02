"""Liger's fused kernels, each used only once it has matched plain torch on this device."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from safetune.cluster.device import CPU, is_gpu, seeded
from safetune.cluster.topology import tell
from safetune.errors import UserError, first_line
from safetune.model.loss.head import TokenLoss, cross_entropy
from safetune.model.norms import plain_rms_norms

ACTIVATIONS: dict[str, Callable] = {"SwiGLU": F.silu, "GeGLU": partial(F.gelu, approximate="tanh")}
PROJECTIONS, ROTARY = ("gate_proj", "up_proj", "down_proj"), "apply_rotary_pos_emb"
ROWS, TOKENS = 2, 3


def liger_is_installed() -> bool:
    return all(find_spec(name) for name in ("liger_kernel", "triton"))


def check_kernels(choice: str, device: torch.device) -> None:
    """Before training only: a run with Liger's kernels is planned, evaluated and merged anywhere."""
    if choice == "liger" and not is_gpu(device):
        raise UserError("model.kernels: liger needs a GPU. Set it to auto.")
    if choice == "liger" and not liger_is_installed():
        raise UserError(
            "model.kernels: liger needs Liger. Install safetune with its extra, [kernels]."
        )


def use_liger_kernels(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype
) -> TokenLoss:
    """Call on the skeleton, before any `forward` is wrapped. Returns the loss to use in place of `cross_entropy`."""
    try:
        liger = import_module("safetune.compat.liger")
    except Exception as failure:
        tell(
            f"Liger's kernels cannot be loaded ({first_line(failure)}), so torch's run. That only costs time."
        )
        return cross_entropy
    draw = torch.Generator().manual_seed(
        0
    )  # of its own, since dropout must not depend on these proofs

    def fits(*tensors: Tensor) -> bool:
        return all(each.dtype == dtype and each.device.type == device.type for each in tensors)

    def made_up(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=draw).to(device, dtype)

    norms = plain_rms_norms(model)
    sizes = sorted({(len(norm.weight), eps) for norm, eps in norms.items()})
    cases: list = [
        ([eps**0.5 * made_up(ROWS, TOKENS, width), made_up(width)], [eps]) for width, eps in sizes
    ]
    if _proven(
        "RMS norm",
        liger.rms_norm,
        lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
        cases,
    ):
        for norm, eps in norms.items():
            norm.forward = partial(_norm, liger, fits, norm, norm.forward, eps)

    gated = {module: _gate_of(module) for module in list(model.modules())}
    for kind in ACTIVATIONS:
        mlps = [module for module, found in gated.items() if found == kind]
        widths = sorted({mlp.up_proj.out_features for mlp in mlps})
        cases = [([3 * made_up(ROWS, TOKENS, width) for _ in range(2)], []) for width in widths]
        if _proven(kind, partial(liger.FusedGate.apply, kind), partial(_plain_gate, kind), cases):
            for mlp in mlps:
                mlp.forward = partial(_mlp, liger, fits, mlp, kind)

    if turning := {
        module: names for module in model.modules() if (names := _rotary_namespace(module))
    }:
        shapes = sorted(
            {(getattr(module, "num_key_value_groups", 1), module.head_dim) for module in turning}
        )
        cases = [_rotary_case(made_up, *shape, tables) for shape in shapes for tables in (1, ROWS)]
        if _proven("rotary", liger.rotate, _plain_rotary, cases):
            for module, names in turning.items():
                rotate = partial(_rotate, liger, fits, names[ROTARY], [])
                module.forward = partial(_attend, module.forward, names, rotate)

    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    logits = 3 * made_up(TOKENS, vocabulary, dtype=torch.float32)
    targets = torch.linspace(0, vocabulary - 1, TOKENS).long().to(device)
    if _proven("cross-entropy", liger.FusedLoss.apply, cross_entropy, [([logits], [targets])]):
        return lambda logits, targets, **extras: liger.FusedLoss.apply(logits, targets)
    return cross_entropy


def _proven(
    name: str, kernel: Callable, plain: Callable, cases: Iterable[tuple[list[Tensor], list]]
) -> bool:
    """A case is the inputs that have gradients, and the rest. False, after one line that says why, on any fault."""
    try:
        for inputs, rest in cases:
            for learning in {1, len(inputs)}:  # a frozen weight takes another kernel
                found = _results(kernel, inputs, rest, learning)
                error = _error(
                    found, _results(plain, [each.float() for each in inputs], rest, learning)
                )
                if not error < (
                    1e-4 if inputs[0].dtype == torch.float32 else 0.03
                ):  # bf16 rounds to about 0.4%
                    tell(
                        f"Liger's {name} kernel is {error:.2%} off here, so it is not used. That only costs time."
                    )
                    return False
    except Exception as failure:  # Triton and its compilers raise errors of many kinds
        tell(
            f"Liger's {name} kernel fails here ({first_line(failure)}), so it is not used. That only costs time."
        )
        return False
    return True


@torch.enable_grad()
def _results(function: Callable, inputs: list[Tensor], rest: list, learning: int) -> list[Tensor]:
    """The outputs, the gradients of the first inputs, and the incoming gradients, which must not be written to."""
    leaves = [each.clone().requires_grad_(index < learning) for index, each in enumerate(inputs)]
    outputs, draw = function(*leaves, *rest), torch.Generator().manual_seed(1)
    outputs = [
        each
        for each in (outputs if isinstance(outputs, tuple) else [outputs])
        if each.requires_grad
    ]
    grads = [torch.randn(each.shape, generator=draw).to(each) for each in outputs]
    return [*outputs[:learning], *torch.autograd.grad(outputs, leaves[:learning], grads), grads[0]]


@torch.no_grad()
def _error(found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    return float(
        torch.stack([(ours.float() - plain).norm() / plain.norm() for ours, plain in pairs]).max()
    )


def _norm(
    liger: ModuleType, fits: Callable, norm: nn.Module, own: Callable, eps: float, x: Tensor
) -> Tensor:
    return liger.rms_norm(x, norm.weight, eps) if fits(x, norm.weight) else own(x)


def _plain_gate(kind: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[kind](gate) * up


def _mlp(liger: ModuleType, fits: Callable, mlp: nn.Module, kind: str, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    inner = liger.FusedGate.apply(kind, gate, up) if fits(gate, up) else _plain_gate(kind, gate, up)
    del gate, up  # without gradients, nothing else holds them
    return mlp.down_proj(inner)


def _gate_of(module: nn.Module) -> str | None:
    """The gate that a module is seen to compute around stand-in projections, both in training and out of it."""
    own = {name: child for name, child in module.named_children() if name in PROJECTIONS}
    if len(own) < 3 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    others = any(name.partition(".")[0] not in own for name, _ in module.named_parameters())
    if others or not hasattr(own["up_proj"], "out_features"):
        return None
    modes = {part: part.training for part in module.modules()}
    with (
        suppress(Exception),
        seeded(CPU, 0),
        torch.no_grad(),
    ):  # one that cannot take the stand-ins is left alone
        try:
            for name in own:
                setattr(module, name, nn.Linear(32, 32))
            x = (
                torch.randn(1, 128, 32) * torch.logspace(-1, 4, 128)[:, None]
            )  # up to sizes at which a clamp shows
            found = torch.cat([module.train(mode).forward(x)[0] for mode in (False, True)])
            for kind in ACTIVATIONS:
                expected = module.down_proj(
                    _plain_gate(kind, module.gate_proj(x), module.up_proj(x))
                )[0].repeat(2, 1)
                if _error(found, expected) < 1e-5:  # of the worst token
                    return kind
        finally:
            for name, child in own.items():
                setattr(module, name, child)
            for part, mode in modes.items():
                part.training = mode
    return None


def _plain_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin, half = cos[:, None], sin[:, None], cos.shape[-1] // 2
    return tuple(
        x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (query, key)
    )


def _rotary_case(made_up: Callable, groups: int, width: int, tables: int) -> tuple[list, list]:
    """Every token has angles of its own, so this covers rows laid end to end too."""
    angles = made_up(tables, TOKENS, width // 2).repeat(1, 1, 2)
    states = [made_up(ROWS, TOKENS, heads, width).transpose(1, 2) for heads in (3 * groups, 3)]
    return states, [angles.cos(), angles.sin()]


def _rotary_namespace(module: nn.Module) -> dict[str, Any] | None:
    """The globals of a module's `forward`, if it calls a rotary function there that is seen to be the plain one."""
    forward = inspect.unwrap(type(module).forward)
    made_up = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    with suppress(Exception):  # such as a function with other arguments
        if ROTARY in forward.__code__.co_names:
            cases = (_rotary_case(made_up, 2, module.head_dim, tables) for tables in (1, ROWS))
            own = forward.__globals__[ROTARY]
            if all(
                _error(own(*states, *tables), _plain_rotary(*states, *tables)) < 1e-5
                for states, tables in cases
            ):
                return forward.__globals__
    return None


def _attend(
    forward: Callable, names: dict[str, Any], rotate: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    """The family's function is replaced for this call alone, so that other models keep it."""
    own, names[ROTARY] = names[ROTARY], rotate
    try:
        return forward(*args, **kwargs)
    finally:
        names[ROTARY] = own


def _rotate(
    liger: ModuleType,
    fits: Callable,
    own: Callable,
    twice: list[bool],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (
        not kwargs
        and len(args) == 4
        and all(map(torch.is_tensor, args))
        and fits(*args)
        and _is_covered(*args)
    ):
        if (
            not twice
        ):  # the kernel reads half of each table. Asked once, since the answer waits for the device
            twice.append(all(torch.equal(*table.chunk(2, -1)) for table in args[2:]))
        if twice[0]:
            return liger.rotate(*args)
    return own(*args, **kwargs)


def _is_covered(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whole heads [rows, heads, tokens, width] and fixed tables. A lone token may be at 0, where all tables agree."""
    if (
        not (query.dim() == key.dim() == 4 and cos.shape == sin.shape)
        or cos.requires_grad
        or sin.requires_grad
    ):
        return False
    same = query.shape[2:] == key.shape[2:] == cos.shape[1:] and len(query) == len(key)
    return same and len(cos) in (1, len(query)) and cos.shape[1] > 1
