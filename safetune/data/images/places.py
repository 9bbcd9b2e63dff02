"""Where a message's text has images. Each place is the one character `IMAGE_PLACE`."""

from safetune.data.schemas.messages import IMAGE_PLACE, Message
from safetune.recipe.schema import Json


def has_media(message: Message) -> bool:
    """Returns whether an image stands in the message."""
    return IMAGE_PLACE in message["content"]


def as_parts(content: str) -> list[Json]:
    """Returns a message's text as the list of text and image parts that templates read."""
    if not content:
        return [{"type": "text", "text": ""}]
    parts: list[Json] = []
    for index, text in enumerate(content.split(IMAGE_PLACE)):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
