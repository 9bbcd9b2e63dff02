"""What a vision-language model's processor is given for a sequence, and how the store keeps it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from PIL import Image

from safetune.data.images.pixels import StoredImage

PACKED = b"M"  # the first byte of packed media, which no single reference begins with


@dataclass(frozen=True, eq=False)
class Media:
    """A sequence's images, and its text from the chat template with a placeholder for each."""

    text: str
    images: Sequence[Image.Image]
    stored_digest: str = ""

    @cached_property
    def digest(self) -> bytes:
        """A hash of the images' content. Stored images need not be decoded for it."""
        if self.stored_digest:
            return self.stored_digest.encode()
        return hashlib.sha256(b"".join(image.tobytes() for image in self.images)).digest()


@dataclass(frozen=True)
class StoredMedia:
    """`Media` with a reference in place of each image."""

    text: str
    references: Sequence[bytes]
    digest: str

    def opened(self, max_pixels: int | None, origin: str) -> Media | None:
        """Returns media whose images are decoded when they are first read, or None for no image."""
        if not self.references:
            return None
        images = [StoredImage(reference, max_pixels, origin) for reference in self.references]
        return Media(self.text, images, self.digest)


def pack_media(sides: Sequence[StoredMedia]) -> bytes:
    """Returns the media of a row's sequences as bytes, which are empty if there is no image.

    They are a line of JSON and then the references. The sides of a pair share their references.
    """
    references: list[bytes] = []
    entries = []
    for side in sides:
        for reference in side.references:
            if reference not in references:
                references.append(reference)
        indices = [references.index(reference) for reference in side.references]
        entries.append([side.text, indices, side.digest])
    if not references:
        return b""
    sizes = [len(reference) for reference in references]
    header = json.dumps([entries, sizes]).encode()
    return PACKED + header + b"\n" + b"".join(references)


def unpack_media(packed: bytes) -> list[StoredMedia]:
    """Returns what `pack_media` was given.

    The list is empty for a row with no image, and for a captioner's, which is one bare reference.
    """
    if not packed.startswith(PACKED):
        return []
    header, _, body = packed.removeprefix(PACKED).partition(b"\n")
    entries, sizes = json.loads(header)
    references = [body[start:end] for start, end in pairwise([0, *accumulate(sizes)])]
    sides = []
    for text, indices, digest in entries:
        sides.append(StoredMedia(text, [references[index] for index in indices], digest))
    return sides


def references_in(packed: bytes) -> list[bytes]:
    """Returns the references to all the images of a stored row."""
    sides = unpack_media(packed)
    if not sides:
        return [packed]
    references: list[bytes] = []
    for side in sides:
        references += side.references
    return references
