"""The images inside a client's messages. A client can name no file and no URL for us to read."""

import base64

from safetune.data.images.pixels import StoredImage, read_image
from safetune.data.images.references import source_in
from safetune.data.images.rows import IMAGE_PART_TYPES
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import IMAGE_PLACE, Message


def take_embedded(
    messages: list[Message], sees_images: bool, max_pixels: int | None
) -> tuple[list[Message], list[StoredImage]]:
    """Return the messages with a place for each part that is an image, and those images."""
    placed = []
    images = []
    for index, message in enumerate(messages):
        if not isinstance(message.get("content"), list):
            placed.append(message)
            continue
        parts = []
        for part in message["content"]:
            if isinstance(part, dict) and part.get("type") in IMAGE_PART_TYPES:
                reference = _reference(part, f"messages[{index}].content", sees_images)
                images.append(StoredImage(reference, max_pixels, "the request"))
                part = {"type": "text", "text": IMAGE_PLACE}
            parts.append(part)
        placed.append(message | {"content": parts})
    return placed, images


def _reference(part: dict, name: str, sees_images: bool) -> bytes:
    if not sees_images:
        raise BadRow(f"field {name}: has an image, and this model reads only text")
    options = part.get("image_url")
    if isinstance(options, dict) and options.get("detail") not in (None, "auto"):
        raise BadRow(f"field {name}: has a detail, which cannot be honoured. Leave it out")
    try:
        header, _, encoded = str(source_in(part)).partition(",")
        is_embedded = header.startswith("data:") and header.endswith(";base64")
        content = base64.b64decode(encoded, validate=True) if is_embedded else b""
    except ValueError:
        content = b""
    if not content:
        raise BadRow(f"field {name}: an image must be a data: URL in base64")
    return read_image(content, name, table="").reference
