"""From a row's path, URL or embedded data to pixels. The cache holds a file's path, or the image's bytes."""

import base64
import hashlib
import io
import math
import os
import re
import unicodedata
import urllib.parse
import urllib.request
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from safetune.data.rows import BadRow, filled_text
from safetune.errors import UserError
from safetune.recipe.versions import Rules

if TYPE_CHECKING:
    from datasets import Dataset

KIND = "image"
MEDIA = {
    kind + end
    for kind in (KIND, "video", "audio")
    for end in ("", "s", " url", " urls", " path", " paths")
}
MOST_PIXELS, MOST_FETCHED, FETCH_SECONDS = 80_000_000, 2**27, 30
PATH, BYTES = b"P", b"B"
_SOURCE_KEYS = (
    "bytes",
    "path",
    "url",
    "image",
    "image_url",
    "base64",
    "source",
    "data",
    "src",
    "value",
)


class StoredImage(Image.Image):
    """Decoded when it is first read, so that a rank decodes only the rows that it takes."""

    def __init__(self, reference: bytes, max_pixels: int | None = None, origin: str = "") -> None:
        super().__init__()
        self.reference, self.max_pixels, self.origin = reference, max_pixels, origin
        self._mode, self.decoded = "RGB", False

    @property
    def size(self) -> tuple[int, int]:
        self.load()
        return self._size

    def load(self) -> Any:
        if not self.decoded:
            try:
                image = within(open_image(self.reference), self.max_pixels)
            except OSError as error:
                raise UserError(
                    f"{self.origin}: its image can no longer be read ({error}). Put it back."
                ) from None
            self.im, self._size, self.decoded = image.im, image.size, True
        return super().load()


def undecoded(image: Image.Image) -> Image.Image:
    """One to use and drop, so that a long list of prompts does not keep the pixels of them all."""
    return (
        StoredImage(image.reference, image.max_pixels, image.origin)
        if isinstance(image, StoredImage)
        else image
    )


def source_in(value: object) -> object:
    """The path, URL or data in a cell or a message's part, however `datasets` or an API wraps it."""
    if isinstance(value, dict):
        return next(filter(None, (source_in(value.get(key)) for key in _SOURCE_KEYS)), None)
    return value


def read_image(
    value: object, column: str, table: str, fetch: bool = False, rules: Rules = Rules.CURRENT
) -> tuple[bytes, bytes, Image.Image]:
    """A reference to the image, a hash of its content, and its pixels: it is decoded now, so cannot fail hours in."""
    name = "the image"
    try:
        source = source_in(value)
        if isinstance(source, bytes):
            reference = BYTES + source
        elif found := _embedded(name := source.strip() if isinstance(source, str) else ""):
            reference, name = BYTES + found, "the embedded image"
        elif re.match("(?i)https?://", name):
            reference = BYTES + _fetched(name, column, fetch)
        else:
            name = str(_file(filled_text(source, column).strip(), table))
            reference = PATH + os.fsencode(Path(name).absolute())
        file = _opened(reference)
        if rules is Rules.CURRENT:
            _refuse_measurements(file, f"field {column}: {name[:200]}")
        return reference, hashlib.sha256(_content(reference)).digest(), as_shown(file)
    except BadRow:
        raise
    except FileNotFoundError:
        cure = "Write its path from the data file's folder, or name the images' folder in data.image_folder"
        raise BadRow(f"field {column}: there is no file {name}. {cure}") from None
    except Image.DecompressionBombError:
        raise BadRow(
            f"field {column}: {name} has over {MOST_PIXELS:,} pixels, the limit. Scale it down"
        ) from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        cause = "its format is unknown" if "cannot identify" in str(error) else error
        raise BadRow(
            f"field {column}: {name[:200]} is not a readable image ({cause}). Replace it"
        ) from None


def _embedded(text: str) -> bytes | None:
    """A data URL, or bare base64 that begins as a PNG, JPEG, GIF or WebP file does."""
    match = re.match(
        r"data:[^,]*;base64,|(?=iVBORw0KGgo|/9j/[^.]{64}|R0lGOD[^.]{16}|UklGR[^.]{16})", text
    )
    return base64.b64decode(text[match.end() :] + "==") if match else None


def _fetched(url: str, column: str, allowed: bool) -> bytes:
    if not allowed:
        raise BadRow(
            f"field {column}: {url[:200]} is a URL. Download it and write its path, or set data.fetch_urls"
        )
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"User-Agent": "safetune"}), None, FETCH_SECONDS
        ) as response:
            content = response.read(MOST_FETCHED + 1)
    except OSError as error:
        raise BadRow(
            f"field {column}: {url[:200]} cannot be fetched ({error}). Replace it"
        ) from None
    if len(content) > MOST_FETCHED:
        raise BadRow(
            f"field {column}: {url[:200]} is over {MOST_FETCHED // 2**20} MiB, the limit. Replace it"
        )
    return content


def _file(name: str, table: str) -> Path:
    folder = Path(table) if Path(table).is_dir() else Path(table).parent
    name = (
        urllib.parse.unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    )
    name = os.path.expanduser(name)
    # As it is written, as Windows writes it, and with its accents as macOS and the others spell them.
    spellings = [
        name,
        *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")),
    ]
    for start in (
        folder,
        folder.absolute().parent,
    ):  # data sets often keep their lists in a folder beside the images'
        for spelling in spellings:
            if os.path.exists(start / spelling):
                return start / spelling
    return folder / name


def _content(reference: bytes) -> bytes:
    return Path(os.fsdecode(reference[1:])).read_bytes() if reference[:1] == PATH else reference[1:]


def open_image(reference: bytes) -> Image.Image:
    return as_shown(_opened(reference))


def _opened(reference: bytes) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        file = Image.open(io.BytesIO(_content(reference)))
    if file.width * file.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return file


def _refuse_measurements(file: Image.Image, name: str) -> None:
    """Such as decibels or heights. Which of them is black, and which white, only their owner knows."""
    if file.mode not in ("F", "I"):
        return
    values = np.asarray(file)
    white = 255 if file.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        cause = f"has values from {values.min():g} to {values.max():g}, which are no brightness"
        raise BadRow(f"{name} {cause}. Scale them to 0 to 255")


def as_shown(file: Image.Image) -> Image.Image:
    """In RGB, as a viewer shows it: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow would clip all that is over 255
        values = np.asarray(image, np.float32)
        white = (
            65535
            if image.mode.startswith("I;16") or values.max() > 255
            else 1
            if values.max() <= 1
            else 255
        )
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # a viewer shows it without a damaged profile too
            image = (
                ImageCms.profileToProfile(
                    image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
                or image
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def within(image: Image.Image, max_pixels: int | None) -> Image.Image:
    """Scaled down to so many pixels, with its proportions."""
    if not max_pixels or image.width * image.height <= max_pixels:
        return image
    factor = math.sqrt(max_pixels / (image.width * image.height))
    return image.resize(
        (max(int(image.width * factor), 1), max(int(image.height * factor), 1)),
        Image.Resampling.BICUBIC,
    )


def are_among(kinds: set[str]) -> bool:
    return KIND in kinds


def describe(*images: Image.Image | None) -> str:
    return "".join(f", a {image.width}×{image.height} image" for image in images if image)


def unshown_media(kind: str, names: set[str]) -> set[str]:
    """The columns of media that are refused in a table with rows of this kind."""
    # With an `image` column in its first rows, a table of text gets this far only if data.columns chose the others.
    return set() if kind == KIND else MEDIA - {KIND} if KIND in names else MEDIA


def refuse_unclear_columns(path: str, kind: str, names: set[str]) -> None:
    if KIND in names and (kind != KIND or names & {"prompt", "instruction"}):
        raise UserError(
            f"{path}: its columns ({', '.join(sorted(names)[:20])}) can be read with or without the images. "
            "Only a vision-language model reads both an image and a prompt. "
            "Say which columns to train on in data.columns."
        )


def with_images_undecoded(dataset: "Dataset") -> "Dataset":
    import datasets

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, dict):
            return {name: undecoded(inner) for name, inner in feature.items()}
        if isinstance(feature, datasets.List | datasets.LargeList):
            return replace(feature, feature=undecoded(feature.feature))
        is_media = isinstance(feature, datasets.Image | datasets.Audio | datasets.Video)
        return replace(feature, decode=False) if is_media else feature

    for column, feature in dataset.features.items():
        if (plain := undecoded(feature)) != feature:
            dataset = dataset.cast_column(column, plain)
    return dataset


def image_version(reference: bytes) -> bytes:
    """Changes when an image file does. Embedded images change with their table."""
    if reference[:1] != PATH:
        return b""
    try:
        stat = os.stat(reference[1:])
    except OSError:
        return b"missing"
    return f"{stat.st_size} {stat.st_mtime_ns}".encode()
