"""Where a message's text has images."""

from safetune.data.schemas.messages import IMAGE_PLACE, Message
from safetune.recipe.schema import Json


def has_places(message: Message) -> bool:
    return IMAGE_PLACE in message["content"]


def as_parts(content: str) -> list[Json]:
    first, *rest = content.split(IMAGE_PLACE)
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""] or parts
