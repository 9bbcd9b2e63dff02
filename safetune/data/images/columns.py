"""Finds the columns of a table that hold images. The other columns are then read as text."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from safetune.data.rows import plain_name
from safetune.data.schemas.known_layouts import NAMES_BESIDE_TARGETS, USUAL_NAMES, chat_roles
from safetune.data.schemas.layouts import Layout
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns

IMAGES_ROLE = "images"
IMAGE_ROLES = (IMAGES_ROLE, "image")  # data.columns may have either
USUAL_COLUMNS = ("images", "image", "image paths", "image path", "image urls", "image url")

# Gives the layout of a table of text, from its columns and the roles that data.columns maps.
FindLayout = Callable[[list[str], Columns], Layout]


def image_column(names: list[str], mapped: Columns) -> str | None:
    """Returns the column that data.columns names for images, or else one with a usual name."""
    present = {plain_name(name): name for name in names}
    candidates = [plain_name(name) for role, name in mapped.items() if role in IMAGE_ROLES]
    if not candidates:
        taken = {plain_name(name) for name in mapped.values()}
        candidates = [name for name in USUAL_COLUMNS if name not in taken]
    for name in candidates:
        if name in present:
            return present[name]
    return None


def has_image_column(names: list[str], mapped: Columns, sees_images: bool) -> bool:
    """Returns whether a line names an image column, which shows that it is a table's header."""
    return sees_images and image_column(names, mapped) is not None


def layout_with_images(
    path: str, names: list[str], mapped: Columns, sees_images: bool, find: FindLayout
) -> Layout:
    """Returns the layout of a table with the columns `names`, with a role for each image column."""
    if not sees_images:
        if IMAGES_ROLE in mapped:
            raise UserError(
                f"{path}: the role {IMAGES_ROLE} needs a vision-language model. A reward model "
                "or classifier must be of a family whose head reads images, such as Gemma 3."
            )
        return find(names, mapped)

    text_roles: Columns = {role: name for role, name in mapped.items() if role not in IMAGE_ROLES}
    is_mapped = text_roles != mapped
    column = image_column(names, mapped)
    if column is None and is_mapped:
        wanted = mapped.get("images") or mapped["image"]
        raise UserError(
            f"{path}: has no column {wanted} for data.columns.{IMAGES_ROLE}."
            f"{did_you_mean(wanted, names)}"
        )
    if column is None:
        return find(names, mapped)

    image_columns = [column]
    if not is_mapped:
        # Rows with one image and rows with several may have them in different columns.
        image_columns += [name for name in names if name != column and image_column([name], mapped)]
    text_columns = [name for name in names if name not in image_columns]
    layout = _layout_of_the_text(text_columns, text_roles, column, find)
    if layout.kind not in ("chat", "prompted"):
        raise UserError(
            f"{path}: rows with images need messages or a completion. Name the roles in "
            f"data.columns, such as {{{IMAGES_ROLE}: {column}, completion: text}}, "
            f"or add {column} to data.ignore."
        )

    roles = {IMAGES_ROLE: column}
    for number, name in enumerate(image_columns[1:], start=2):
        roles[f"{IMAGES_ROLE} {number}"] = name
    return replace(layout, columns=layout.columns | roles)


def _layout_of_the_text(names: list[str], mapped: Columns, images: str, find: FindLayout) -> Layout:
    """`images` is the image column, which is the whole prompt if no other column is one."""

    def has_role(role: str, usual_names: Iterable[str]) -> bool:
        return role in mapped or any(plain_name(name) in usual_names for name in names)

    prompt_roles = ["prompt", *chat_roles(USUAL_NAMES)]
    has_prompt = any(has_role(role, USUAL_NAMES[role]) for role in prompt_roles)
    has_answer = has_role("completion", USUAL_NAMES["completion"])
    has_label = has_role("label", NAMES_BESIDE_TARGETS["label"])
    try:
        # This may succeed with no prompt column, since data.prompt_template can make a prompt.
        layout = find(names, mapped)
    except UserError:
        if has_prompt or not (has_answer or has_label):
            raise
        return find([*names, images], mapped | {"prompt": images})

    if "text" in layout.columns and not layout.is_document:
        # A classifier's text is a prompt here, since only a chat template gives an image a place.
        roles: Columns = {role: name for role, name in mapped.items() if role != "text"}
        return find(names, roles | {"prompt": layout.columns["text"]})
    return layout
