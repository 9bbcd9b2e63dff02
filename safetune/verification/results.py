"""The names of the checks, and what one of them finds. The launcher reads this without importing torch."""

from dataclasses import dataclass, field
from typing import Literal

from safetune.recipe.schema import Changes, Json

_BY_TOKENS: Changes = {"train.micro_batch": "auto", "train.micro_batch_tokens": 64}
_WINDOWS: Changes = {
    "model.config": {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
}
# What is compared with plain PEFT, as changes to the small job's recipe.
VARIANTS: dict[str, Changes] = {
    "lora": {},
    "qlora": {"model.quantize": "nf4"},
    "packing": {"data.packing": True},
    "offload activations": {"memory.offload_activations": True},
    "joined rows": _BY_TOKENS,
    "many rows a gather": _BY_TOKENS | {"memory.offload_activations": True},
    "offload weights": {"zero.offload_params": True},
    "offload optimizer": {"zero.offload_optimizer": True},
    "windows": _WINDOWS,
    "long rows": _WINDOWS | _BY_TOKENS | {"memory.attention_tile_tokens": 16},
    "split rows": _WINDOWS | _BY_TOKENS | {"memory.attention_tile_tokens": 16},  # over all ranks
    "pairs": {
        "objective": {"kind": "dpo"},
        "memory.offload_activations": True,
        "memory.pairs_apart": True,
    },
    # On a mixture, whose embedding and head travel in pieces.
    "experts": {},
    "experts in nf4": {"model.quantize": "nf4"},
}

PARITY = [
    *(f"{variant} {precision}" for precision in ("fp32", "16-bit") for variant in VARIANTS),
    "lora fp16",
]
# The plan comes first, while the process holds nothing that an earlier check left in a library's cache.
CHECKS = ["start", "plan", "plan qlora", *PARITY, "fp8 and mxfp4", "flat memory", "resume"]
CHECKS += ["rates", "speed", "speed qlora"]

NO_ROOM = "too little memory is free for its job"


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["ok", "FAIL", "skip"]
    summary: str
    figures: Json = field(default_factory=dict)
    notes: list[str] = field(
        default_factory=list
    )  # what a job said besides, such as that a kernel stepped aside
    log: str = ""  # the whole message of a check that crashed
    seconds: float = 0.0

    def row(self) -> str:
        lines = [
            f"{self.status:<6}{self.name:<28}{self.summary}",
            *(f"{'':<34}{note}" for note in self.notes),
        ]
        return "\n".join(lines)


def judged(name: str, holds: bool, summary: str, **figures: object) -> Result:
    return Result(name, "ok" if holds else "FAIL", summary, figures)
