"""The names of columns and parts that hold media, for the code that reads only text."""

from safetune.errors import UserError

# The kind of a captioner's rows, and the usual name of their column.
IMAGE_KIND = "image"
MEDIA = {
    medium + ending
    for medium in ("image", "video", "audio")
    for ending in ("", "s", " url", " urls", " path", " paths")
}


def unshown_media(kind: str, names: set[str]) -> set[str]:
    """Returns the names of the media columns that a table with rows of this kind may not have."""
    if kind == IMAGE_KIND:
        return set()
    if IMAGE_KIND in names:
        # A table of text gets this far with an `image` column only if data.columns chose others.
        return MEDIA - {IMAGE_KIND}
    return MEDIA


def refuse_unclear_columns(path: str, kind: str, names: set[str]) -> None:
    """Refuses a table that can be read both with and without its `image` column."""
    if IMAGE_KIND not in names:
        return
    if kind != IMAGE_KIND or names & {"prompt", "instruction"}:
        listed = ", ".join(sorted(names)[:20])
        raise UserError(
            f"{path}: its columns ({listed}) can be read with or without the images. "
            "Only a vision-language model reads both an image and a prompt. "
            "Say which columns to train on in data.columns."
        )
