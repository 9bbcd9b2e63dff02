"""The simulated hardware, as the environment describes it."""

import os
from itertools import takewhile
from typing import NamedTuple

MOST_CARDS = 64  # MOST_DEVICES in native/timeline.h


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    mib: int  # what torch sees, which is less than the maker's figure
    multiprocessors: int


CARDS = {
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", (8, 0), 40_326, 108),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", (8, 0), 81_049, 108),
    "b200": Card("NVIDIA B200", (10, 0), 182_631, 148),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81_079, 132),
    "rtx3080": Card("NVIDIA GeForce RTX 3080", (8, 6), 10_014, 68),
    "rtx4080": Card("NVIDIA GeForce RTX 4080", (8, 9), 16_072, 76),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 24_074, 128),
    "t4": Card("Tesla T4", (7, 5), 14_909, 40),
}


def card() -> Card:
    name = os.environ.get("SIMULATED_GPU_CARD") or "a100-40gb"
    if name not in CARDS:
        raise ValueError(f"SIMULATED_GPU_CARD is {name}, and must be one of {', '.join(CARDS)}.")
    return CARDS[name]._replace(mib=_whole_number("SIMULATED_GPU_MIB", CARDS[name].mib, most=2**30))


def installed_count() -> int:
    return _whole_number("SIMULATED_GPU_COUNT", 1, most=MOST_CARDS)


def visible_cards() -> list[int]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names no card."""
    cards = [str(index) for index in range(installed_count())]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(cards)).replace(" ", "").split(",")
    return [int(entry) for entry in takewhile(cards.__contains__, listed)]


def uuid_of(index: int) -> str:
    return f"00000000-0000-0000-0000-{index:012}"


def _whole_number(variable: str, default: int, most: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) > most:
        raise ValueError(f"{variable} is {text}, and must be a whole number up to {most}.")
    return int(text)
