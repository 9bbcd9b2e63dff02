"""Causal language modelling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from safetune.data.example import IGNORE, Example


class Workload(Protocol):
    def collate(self, examples: Sequence[Example]) -> tuple[dict[str, torch.Tensor], int]:
        """The model's inputs, and how many places ahead of its input a place's label stands."""

    def blank(self, length: int) -> Example:
        """A fully supervised example of this length with no meaning, for trials and rehearsals."""

    def prompt(self, ids: list[int], image: Any) -> dict[str, torch.Tensor]:
        """The inputs to generate from."""

    def save(self, folder: Path) -> None:
        """Write what a server needs besides the tokenizer."""


def padded(rows: Sequence[np.ndarray], value: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.result_type(*rows))
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


class CausalText:
    def collate(self, examples: Sequence[Example]) -> tuple[dict[str, torch.Tensor], int]:
        # No mask: padding comes after every real token, so causality hides it, and attention stays fused.
        inputs = {"input_ids": padded([example.input_ids for example in examples], 0)}
        if any(example.position_ids is not None for example in examples):
            packs = [np.arange(len(e.input_ids)) if e.position_ids is None else e.position_ids for e in examples]
            width = inputs["input_ids"].shape[1]  # the padding is one more row of the pack
            inputs["position_ids"] = padded([np.append(ids, np.arange(width - len(ids))) for ids in packs], 0)
        return inputs, 1

    def blank(self, length: int) -> Example:
        return Example(np.ones(length, np.int64), np.ones(length, np.int64))

    def prompt(self, ids: list[int], image: Any) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}

    def save(self, folder: Path) -> None:
        pass


def supervised_tokens(example: Example) -> int:
    """A text's first token follows nothing, so it is never predicted. A caption's follows its image."""
    return int((example.labels[example.image is None :] != IGNORE).sum())
