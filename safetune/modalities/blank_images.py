"""Rows of blank images: the smallest for an idle rank, and the heaviest of a length for a plan."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from safetune.data.images.media import Media
from safetune.data.images.processor import Arrays, Processor
from safetune.data.sample import IGNORE, Example
from safetune.errors import UserError, first_line

Size = tuple[int, int]  # width and height

LEAST_SIDE = 64
LONGEST_SIDE = 4096
# Widths for a height of 1. Wide images are cut into other numbers of tiles, at other costs.
ASPECT_RATIOS = (1, 2, 4)
ROUNDING_PIXELS = 16  # a processor may lengthen a side by so much
LEAST_TEXT_TOKENS = 2  # in a row, besides its images
# The search for the largest image multiplies its height by one, and then bisects in the other.
COARSE_FACTOR = 4
FINE_STEP_PIXELS = 4
# Grey would be normalised to the zeros that some families take for padding.
COLOUR = (200, 60, 30)


@dataclass(frozen=True)
class ImageCost:
    """What an image of one size costs the model."""

    size: Size
    tokens: int
    pixel_values: int  # how many numbers the vision tower is given


def total_pixel_values(images: Sequence[ImageCost]) -> int:
    """Returns how much work the images give the vision tower."""
    return sum(image.pixel_values for image in images)


class BlankImages:
    """Makes rows of blank images, and measures them with the model's own processor."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        # A plan's dry run computes no values, but only on its own thread.
        self._thread = ThreadPoolExecutor(1)
        self._costs: dict[Size, ImageCost] = {}
        self._shortest_rows: dict[tuple[Size, ...], Example] = {}

    def row(self, sizes: Sequence[Size], length: int = 0) -> Example:
        """Returns a row with images of these sizes, and supervised text up to `length` tokens."""
        shortest = self._shortest_row(tuple(sizes))
        missing = max(length - len(shortest.input_ids), 0)
        text = np.full(missing, shortest.input_ids[-1])
        return Example(
            np.append(shortest.input_ids, text),
            np.append(shortest.labels, text),
            media=shortest.media,
        )

    def heaviest(self, length: int, most_images: int) -> list[ImageCost]:
        """Returns the images with the most pixel values that fit a row of this length."""
        room = length - LEAST_TEXT_TOKENS
        candidates = []
        for aspect_ratio in ASPECT_RATIOS:
            largest = self._largest(aspect_ratio, room)
            if largest is None:
                continue
            count = min(most_images, room // largest.tokens)
            images = [largest] * count
            if count < most_images:
                images += self.heaviest(length - count * largest.tokens, most_images - count)
            candidates.append(images)
        return max(candidates, key=total_pixel_values, default=[])

    def cost(self, size: Size) -> ImageCost:
        """Returns what the processor makes of one image of this size."""
        if size not in self._costs:
            inputs = self._process(self._media([size], text_after=""))
            arrays = [value for value in inputs.values() if isinstance(value, np.ndarray)]
            pixel_values = sum(array.size for array in arrays if array.dtype.kind == "f")
            tokens = max(inputs["input_ids"].shape[1], 1)
            self._costs[size] = ImageCost(size, tokens, pixel_values)
        return self._costs[size]

    def _shortest_row(self, sizes: tuple[Size, ...]) -> Example:
        """Only its last token, which is text, is supervised."""
        if sizes not in self._shortest_rows:
            media = self._media(sizes, text_after=" a")
            ids = self._process(media)["input_ids"][0]
            labels = np.append(np.full(len(ids) - 1, IGNORE), ids[-1])
            self._shortest_rows[sizes] = Example(ids, labels, media=media)
        return self._shortest_rows[sizes]

    def _largest(self, aspect_ratio: int, most_tokens: int) -> ImageCost | None:
        """Returns the largest image of this shape within so many tokens, if any is."""

        def cost_at(height: int) -> ImageCost:
            return self.cost((height * aspect_ratio, height))

        greatest_height = self._greatest_height(aspect_ratio)
        low = min(LEAST_SIDE, greatest_height)
        best = cost_at(low)
        if best.tokens > most_tokens:
            return None
        while low < greatest_height:
            high = min(COARSE_FACTOR * low, greatest_height)
            if cost_at(high).tokens > most_tokens:
                heights = range(low, high, FINE_STEP_PIXELS)
                fitting = bisect_right(heights, most_tokens, key=lambda h: cost_at(h).tokens)
                return cost_at(heights[fitting - 1])
            if cost_at(high).pixel_values > best.pixel_values:
                best = cost_at(high)
            low = high
        return best

    def _greatest_height(self, aspect_ratio: int) -> int:
        height = LONGEST_SIDE // aspect_ratio
        max_pixels = self._processor.recipe.data.max_pixels
        if max_pixels:
            return min(height, math.isqrt(max_pixels // aspect_ratio) + ROUNDING_PIXELS)
        return height

    def _media(self, sizes: Sequence[Size], text_after: str) -> Media:
        text = " a ".join([self._processor.placeholder] * len(sizes)) + text_after
        return Media(text, [Image.new("RGB", size, COLOUR) for size in sizes])

    def _process(self, media: Media) -> Arrays:
        try:
            return self._thread.submit(self._processor, [media]).result()
        except UserError:
            raise
        except Exception as error:  # each family's processor has errors of its own
            raise UserError(
                f"The processor of {self._processor.recipe.model.path} fails on a blank image "
                f"({first_line(error)})."
            ) from None
