"""Images: where a row has them, their pixels, and the tokens that stand for them."""

from safetune.data.images.pixels import read_image

__all__ = ["read_image"]
