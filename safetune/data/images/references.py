"""From a row's path, URL or embedded data to a reference, by which the cache finds an image again.

A reference is one byte that tells its kind, followed by a file's absolute path or by the image's
own bytes.
"""

import base64
import os
import re
import unicodedata
import urllib.parse
import urllib.request
from pathlib import Path

from safetune.data.rows import BadRow, filled_text

PATH = b"P"
BYTES = b"B"
MOST_FETCHED_MIB = 128
FETCH_SECONDS = 30

# Where `datasets` and the chat APIs keep an image within a cell or a part, in order of preference.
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
# A data URL's header, or bare base64 that begins as a PNG, JPEG, GIF or WebP file does.
_BEFORE_BASE64 = re.compile(
    r"data:[^,]*;base64,|(?=iVBORw0KGgo|/9j/[^.]{64}|R0lGOD[^.]{16}|UklGR[^.]{16})"
)
_HTTP_URL = re.compile("(?i)https?://")


def source_in(value: object) -> object:
    """Returns the path, URL or data in a cell or a message's part, or None if it has none."""
    if not isinstance(value, dict):
        return value
    for key in _SOURCE_KEYS:
        source = source_in(value.get(key))
        if source:
            return source
    return None


def locate(source: object, column: str, table: str, fetch: bool) -> tuple[bytes, str]:
    """Returns a reference to the image that a source gives, and a name for it in messages.

    A relative path starts at `table`, which is the data file or a folder. A URL is downloaded
    only with `fetch`.
    """
    if isinstance(source, bytes):
        return BYTES + source, "the image"
    text = filled_text(source, column).strip()
    embedded = _embedded_bytes(text)
    if embedded:
        return BYTES + embedded, "the embedded image"
    if _HTTP_URL.match(text):
        if not fetch:
            raise BadRow(
                f"field {column}: {text[:200]} is a URL. "
                "Download it and write its path, or set data.fetch_urls"
            )
        return BYTES + _download(text, column), text
    path = _find_file(text, table)
    return PATH + os.fsencode(path.absolute()), str(path)


def content_of(reference: bytes) -> bytes:
    """Returns the bytes of the image's file."""
    if reference.startswith(PATH):
        return Path(os.fsdecode(reference[1:])).read_bytes()
    return reference[1:]


def image_version(reference: bytes) -> bytes:
    """Returns bytes that change when the image's file does.

    They are empty for an embedded image, which changes only with its table.
    """
    if not reference.startswith(PATH):
        return b""
    try:
        stat = os.stat(reference[1:])
    except OSError:
        return b"missing"
    return f"{stat.st_size} {stat.st_mtime_ns}".encode()


def _embedded_bytes(text: str) -> bytes | None:
    header = _BEFORE_BASE64.match(text)
    if not header:
        return None
    return base64.b64decode(text[header.end() :] + "==")  # its padding is often left out


def _download(url: str, column: str) -> bytes:
    most_bytes = MOST_FETCHED_MIB * 2**20
    request = urllib.request.Request(url, headers={"User-Agent": "safetune"})
    try:
        with urllib.request.urlopen(request, timeout=FETCH_SECONDS) as response:
            content = response.read(most_bytes + 1)
    except OSError as error:
        raise BadRow(
            f"field {column}: {url[:200]} cannot be fetched ({error}). Replace it"
        ) from None
    if len(content) > most_bytes:
        raise BadRow(
            f"field {column}: {url[:200]} is over {MOST_FETCHED_MIB} MiB, the limit. Replace it"
        )
    return content


def _find_file(name: str, table: str) -> Path:
    """Returns the first path that exists of those that the name may mean, or else the plainest."""
    folder = Path(table)
    if not folder.is_dir():
        folder = folder.parent
    if name.startswith("file://"):
        name = urllib.parse.unquote(name.removeprefix("file://"))
    name = os.path.expanduser(name)

    # Windows writes backslashes, and macOS spells accents otherwise than other systems do.
    with_slashes = name.replace("\\", "/")
    spellings = [
        name,
        unicodedata.normalize("NFC", with_slashes),
        unicodedata.normalize("NFD", with_slashes),
    ]
    # Data sets often keep their lists in a folder beside that of the images.
    for start in (folder, folder.absolute().parent):
        for spelling in spellings:
            if os.path.exists(start / spelling):
                return start / spelling
    return folder / name
