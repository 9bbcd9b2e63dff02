"""Rows of blank images: the smallest, for a rank with nothing to do, and the heaviest of a length, for plans."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from safetune.data.images.media import Media
from safetune.data.images.processor import Processor
from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError, first_line

Size = tuple[int, int]
LEAST_SIDE, LONGEST_SIDE = 64, 4096
PROPORTIONS = 1, 2, 4  # tiles come in other numbers, and at other costs, for wide images
ROUNDING = 16  # pixels by which a processor may lengthen a side
TEXT_TOKENS = 2  # the least that a row has besides its images


@dataclass(frozen=True)
class Cost:
    size: Size
    tokens: int
    values: int  # in what the tower is given


class BlankImages:
    def __init__(self, processor: Processor) -> None:
        self.processor, self.thread = (
            processor,
            ThreadPoolExecutor(1),
        )  # where a plan's dry run does not reach
        self.costs: dict[Size, Cost] = {}
        self.rows: dict[tuple[Size, ...], Example] = {}

    def row(self, sizes: Sequence[Size], length: int = 0) -> Example:
        """Its text, which is supervised, makes it up to `length` tokens."""
        if (key := tuple(sizes)) not in self.rows:
            media = self._media(sizes, " a")
            ids = self._processed(media)["input_ids"][0]
            self.rows[key] = Example(
                ids, np.append(np.full(len(ids) - 1, IGNORE), ids[-1]), media=media
            )
        row = self.rows[key]
        more = np.full(max(length - len(row.input_ids), 0), row.input_ids[-1])
        return Example(np.append(row.input_ids, more), np.append(row.labels, more), media=row.media)

    def heaviest(self, length: int, most: int) -> list[Cost]:
        """Up to `most` images that fit a row of this length, with as many pixel values as can be."""

        def filled(first: Cost) -> list[Cost]:
            chosen = [first] * min(most, (length - TEXT_TOKENS) // first.tokens)
            rest = length - sum(each.tokens for each in chosen)
            return chosen + (self.heaviest(rest, most - len(chosen)) if len(chosen) < most else [])

        largest = (self._largest(proportion, length - TEXT_TOKENS) for proportion in PROPORTIONS)
        return max(map(filled, filter(None, largest)), key=weight_of, default=[])

    def cost(self, size: Size) -> Cost:
        if size not in self.costs:
            inputs = self._processed(self._media([size], ""))
            values = sum(
                value.size
                for value in inputs.values()
                if isinstance(value, np.ndarray) and value.dtype.kind == "f"
            )
            self.costs[size] = Cost(size, max(inputs["input_ids"].shape[1], 1), values)
        return self.costs[size]

    def _largest(self, proportion: int, tokens: int) -> Cost | None:
        def at(height: int) -> Cost:
            return self.cost((height * proportion, height))

        cap = self.processor.recipe.data.max_pixels
        top = min(
            math.isqrt(cap // proportion) + ROUNDING if cap else LONGEST_SIDE,
            LONGEST_SIDE // proportion,
        )
        low = min(LEAST_SIDE, top)
        if at(low).tokens > tokens:
            return None
        best = at(low)
        while low < top:
            high = min(4 * low, top)
            if at(high).tokens > tokens:
                heights = range(low, high, 4)
                return at(
                    heights[bisect_right(heights, tokens, key=lambda height: at(height).tokens) - 1]
                )
            best, low = max(best, at(high), key=lambda cost: cost.values), high
        return best

    def _media(self, sizes: Sequence[Size], after: str) -> Media:
        # Not grey, which is normalised to the zeros that some families take for padding.
        images = [Image.new("RGB", size, (200, 60, 30)) for size in sizes]
        return Media(" a ".join([self.processor.placeholder] * len(sizes)) + after, images)

    def _processed(self, media: Media) -> dict[str, np.ndarray]:
        try:
            return self.thread.submit(self.processor, [media]).result()
        except UserError:
            raise
        except Exception as error:  # each family's processor has errors of its own
            raise UserError(
                f"The processor of {self.processor.recipe.model.path} fails on a blank image ({first_line(error)})."
            ) from None


def weight_of(images: Sequence[Cost]) -> int:
    return sum(image.values for image in images)
