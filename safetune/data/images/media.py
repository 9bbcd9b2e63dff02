"""What a vision-language model's processor is given for a sequence, and how the store keeps that."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from PIL import Image

from safetune.data.images.pixels import StoredImage

PACKED = b"M"


@dataclass(frozen=True, eq=False)
class Media:
    text: str  # through the chat template, with a placeholder for each image
    images: Sequence[Image.Image]
    stored_digest: str = ""

    @cached_property
    def digest(self) -> bytes:
        """Of the images' content."""
        return (
            self.stored_digest.encode()
            or hashlib.sha256(b"".join(each.tobytes() for each in self.images)).digest()
        )


@dataclass(frozen=True)
class StoredMedia:
    text: str
    references: Sequence[bytes]
    digest: str

    def opened(self, max_pixels: int | None, origin: str) -> Media | None:
        images = [StoredImage(reference, max_pixels, origin) for reference in self.references]
        return Media(self.text, images, self.digest) if images else None


def pack_media(sides: Sequence[StoredMedia]) -> bytes:
    """A line of JSON, then the references. The sides of a pair share theirs."""
    references = list(dict.fromkeys(reference for side in sides for reference in side.references))
    listed = [
        [side.text, list(map(references.index, side.references)), side.digest] for side in sides
    ]
    header = json.dumps([listed, list(map(len, references))]).encode()
    return PACKED + header + b"\n" + b"".join(references) if references else b""


def unpack_media(packed: bytes) -> list[StoredMedia]:
    """Empty for a row with no image, or a captioner's, which is one bare reference."""
    if packed[:1] != PACKED:
        return []
    header, _, body = packed[1:].partition(b"\n")
    listed, sizes = json.loads(header)
    references = [body[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]
    return [
        StoredMedia(text, [references[at] for at in places], digest)
        for text, places, digest in listed
    ]


def references_in(packed: bytes) -> list[bytes]:
    return [reference for side in unpack_media(packed) for reference in side.references] or [packed]
