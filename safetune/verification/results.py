"""The names of the checks, and what one of them finds. The launcher reads this without torch."""

from dataclasses import dataclass, field
from typing import Literal

from safetune.recipe.schema import Changes, Json

_PADDING_FREE: Changes = {"train.micro_batch": "auto", "train.micro_batch_tokens": 64}
_OFFLOADED_ACTIVATIONS: Changes = {"memory.offload_activations": True}
_COMPILED: Changes = {"model.kernels": "compiled"}
_WINDOWS: Changes = {
    "model.config": {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
}
_TOKEN_TILES: Changes = _WINDOWS | _PADDING_FREE | {"memory.attention_tile_tokens": 16}

# What is compared with plain PEFT, as changes to the small job's recipe. Users give these names to
# `--check`, and records store them.
VARIANTS: dict[str, Changes] = {
    "lora": {},
    "qlora": {"model.quantize": "nf4"},
    "packing": {"data.packing": True},
    "offload activations": _OFFLOADED_ACTIVATIONS,
    "joined rows": _PADDING_FREE,
    "many rows a gather": _PADDING_FREE | _OFFLOADED_ACTIVATIONS,  # layer-major execution
    "offload weights": {"zero.offload_params": True},
    "weights on disk": {"zero.offload_params": "disk", "memory.host_budget": "0MiB"},
    "offload optimizer": {"zero.offload_optimizer": True},
    "windows": _WINDOWS,
    "long rows": _TOKEN_TILES,
    "split rows": _TOKEN_TILES,  # and context parallelism over all ranks
    "pairs": {"objective": {"kind": "dpo"}, "memory.pairs_apart": True, **_OFFLOADED_ACTIVATIONS},
    # These two run on a mixture of experts, whose embedding and head are gathered in pieces.
    "experts": {},
    "experts in nf4": {"model.quantize": "nf4"},
    # These two need a real GPU. The second runs on that mixture, for the loss of a head in pieces.
    "compiled": _COMPILED | _PADDING_FREE,
    "experts compiled": _COMPILED,
}

PARITY_CHECKS = [
    *(f"{variant} fp32" for variant in VARIANTS),
    *(f"{variant} 16-bit" for variant in VARIANTS),
    "lora fp16",
]
CHECKS = [
    "start",
    # The plans come first, while no earlier check has left anything in a library's cache.
    "plan",
    "plan qlora",
    *PARITY_CHECKS,
    "fp8 and mxfp4",
    "flat memory",
    "resume",
    "rates",
    "speed",
    "speed qlora",
]

NO_ROOM = "too little memory is free for its job"
STATUS_WIDTH = 6
NAME_WIDTH = 28


@dataclass(frozen=True)
class CheckResult:
    """What one check found."""

    name: str
    status: Literal["ok", "FAIL", "skip"]
    summary: str
    figures: Json = field(default_factory=dict)
    # What the check's job printed besides, such as that a kernel stepped aside.
    notes: list[str] = field(default_factory=list)
    log: str = ""  # the whole message of a check that crashed
    seconds: float = 0.0

    def row(self) -> str:
        """Return the result as `safetune verify` prints it, with a line for each note."""
        lines = [f"{self.status:<{STATUS_WIDTH}}{self.name:<{NAME_WIDTH}}{self.summary}"]
        indent = " " * (STATUS_WIDTH + NAME_WIDTH)
        lines += [f"{indent}{note}" for note in self.notes]
        return "\n".join(lines)


def judged(name: str, holds: bool, summary: str, **figures: object) -> CheckResult:
    """Return the result of a check that passes if `holds`, and fails otherwise."""
    return CheckResult(name, "ok" if holds else "FAIL", summary, figures)
