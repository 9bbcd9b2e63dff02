"""Images of image-to-text rows. The cache holds a file's path, or the bytes of an embedded image."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any

from safetune.data.rows import BadRow, filled_text

_PATH, _BYTES = b"P", b"B"


def read_image(value: Any, column: str, table: str) -> tuple[bytes, bytes]:
    """A reference to the image and a hash of its content. It is decoded now, so it cannot fail hours in."""
    if isinstance(value, dict):  # how `datasets` stores an image column
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        reference, name = _BYTES + value, "the image"
    else:
        folder = Path(table) if Path(table).is_dir() else Path(table).parent
        name = filled_text(value, column).strip()
        if not os.path.exists(folder / name):
            name = name.replace("\\", "/")  # as Windows writes it
        reference = _PATH + os.fsencode((folder / name).absolute())
        name = str(folder / name)
    try:
        open_image(reference)
        return reference, hashlib.sha256(_content(reference)).digest()
    except FileNotFoundError:
        raise BadRow(f"field {column}: there is no file {name}. Write its path from the data file's folder") from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        cause = "its format is unknown" if "cannot identify" in str(error) else error
        raise BadRow(f"field {column}: {name} is not a readable image ({cause}). Replace it") from None


def _content(reference: bytes) -> bytes:
    return Path(os.fsdecode(reference[1:])).read_bytes() if reference[:1] == _PATH else reference[1:]


def open_image(reference: bytes) -> Any:
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(_content(reference))) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def image_version(reference: bytes) -> bytes:
    """Changes when an image file does. Embedded images change with their table."""
    if reference[:1] != _PATH:
        return b""
    try:
        stat = os.stat(reference[1:])
    except OSError:
        return b"missing"
    return f"{stat.st_size} {stat.st_mtime_ns}".encode()
