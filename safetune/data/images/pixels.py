"""Decodes an image into RGB pixels, as a viewer shows it."""

import hashlib
import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from safetune.data.images.references import content_of, locate, source_in
from safetune.data.rows import BadRow
from safetune.errors import UserError
from safetune.recipe.versions import Rules

MOST_PIXELS = 80_000_000
WHITE_IN_8_BITS = 255
WHITE_IN_16_BITS = 65535


@dataclass(frozen=True)
class CheckedImage:
    """An image of a row that has been decoded once, so that it cannot fail hours into a run."""

    reference: bytes  # see `references.py`
    digest: bytes  # of its file's content
    pixels: Image.Image


class StoredImage(Image.Image):
    """An image that is decoded when it is first read, so that a rank decodes only its own rows."""

    def __init__(self, reference: bytes, max_pixels: int | None = None, origin: str = "") -> None:
        """`origin` names the image's row in messages."""
        super().__init__()
        self.reference = reference
        self.max_pixels = max_pixels
        self.origin = origin
        self.decoded = False
        self._mode = "RGB"

    @property
    def size(self) -> tuple[int, int]:
        self.load()
        return self._size

    def load(self) -> Any:
        if not self.decoded:
            try:
                image = as_shown(_open(content_of(self.reference)))
            except OSError as error:
                raise UserError(
                    f"{self.origin}: its image can no longer be read ({error}). Put it back."
                ) from None
            image = scaled_down(image, self.max_pixels)
            self.im = image.im
            self._size = image.size
            self.decoded = True
        return super().load()


def undecoded(image: Image.Image) -> Image.Image:
    """Returns a copy to use and drop, so that a long list of rows keeps no pixels."""
    if isinstance(image, StoredImage):
        return StoredImage(image.reference, image.max_pixels, image.origin)
    return image


def read_image(
    value: object, column: str, table: str, fetch: bool = False, rules: Rules = Rules.CURRENT
) -> CheckedImage:
    """Finds and decodes the image in a cell or a message's part, or raises `BadRow`.

    A relative path starts at `table`, which is the data file or a folder. A URL is downloaded
    only with `fetch`.
    """
    source = source_in(value)
    name = source.strip() if isinstance(source, str) else "the image"
    try:
        reference, name = locate(source, column, table, fetch)
        content = content_of(reference)
        file = _open(content)
        if rules is Rules.CURRENT:
            _refuse_measurements(file, f"field {column}: {name[:200]}")
        return CheckedImage(reference, hashlib.sha256(content).digest(), as_shown(file))
    except BadRow:
        raise
    except FileNotFoundError:
        raise BadRow(
            f"field {column}: there is no file {name}. Write its path from the data file's "
            "folder, or name the images' folder in data.image_folder"
        ) from None
    except Image.DecompressionBombError:
        raise BadRow(
            f"field {column}: {name} has over {MOST_PIXELS:,} pixels, the limit. Scale it down"
        ) from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = str(error)
        if "cannot identify" in cause:
            cause = "its format is unknown"
        raise BadRow(
            f"field {column}: {name[:200]} is not a readable image ({cause}). Replace it"
        ) from None


def as_shown(file: Image.Image) -> Image.Image:
    """Returns the image in RGB as a viewer shows it: upright, and on white where transparent."""
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.mode == "CMYK":
        image = _through_its_profile(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def scaled_down(image: Image.Image, max_pixels: int | None) -> Image.Image:
    """Returns the image with at most so many pixels, in its own proportions."""
    pixels = image.width * image.height
    if not max_pixels or pixels <= max_pixels:
        return image
    factor = math.sqrt(max_pixels / pixels)
    width = max(int(image.width * factor), 1)
    height = max(int(image.height * factor), 1)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def describe(*images: Image.Image | None) -> str:
    """Returns the sizes of the images as the end of a line, such as `, a 70×50 image`."""
    return "".join(f", a {image.width}×{image.height} image" for image in images if image)


def _open(content: bytes) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        file = Image.open(io.BytesIO(content))
    if file.width * file.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return file


def _refuse_measurements(file: Image.Image, name: str) -> None:
    """Refuses values such as decibels or heights. Only their owner knows which of them is white."""
    if file.mode not in ("F", "I"):
        return
    values = np.asarray(file)
    white = WHITE_IN_8_BITS if file.mode == "F" else WHITE_IN_16_BITS
    are_brightness = values.min() >= 0 and values.max() <= white  # false for NaN too
    if not are_brightness:
        raise BadRow(
            f"{name} has values from {values.min():g} to {values.max():g}, which are no "
            "brightness. Scale them to 0 to 255"
        )


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales an image of wider numbers. Pillow's own conversion would clip all over 255."""
    values = np.asarray(image, np.float32)
    if image.mode.startswith("I;16") or values.max() > WHITE_IN_8_BITS:
        white = WHITE_IN_16_BITS
    elif values.max() <= 1:
        white = 1
    else:
        white = WHITE_IN_8_BITS
    scaled = (values * (WHITE_IN_8_BITS / white)).round().clip(0, WHITE_IN_8_BITS)
    return Image.fromarray(scaled.astype(np.uint8))


def _through_its_profile(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if not profile:
        return image
    try:
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError:  # a viewer also shows it without a profile that is damaged
        return image
    return converted or image
