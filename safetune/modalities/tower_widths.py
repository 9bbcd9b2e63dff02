"""The widths that must narrow together with a vision tower, in a thin copy of a config."""

from safetune.recipe.schema import Json

# A few families give these as multiples of their vision tower's width.
MULTIPLES_OF_THE_TOWER = ("projection_hidden_size", "vision_output_dim")


def fit_to_the_tower(original: Json, thin: Json) -> None:
    """Changes the values of a `thin` config to suit its narrower vision tower."""
    original_tower = original.get("vision_config") or {}
    thin_tower = thin.get("vision_config") or {}
    original_width = original_tower.get("hidden_size")
    thin_width = thin_tower.get("hidden_size")
    if not (original_width and thin_width):
        return

    for original_values, thin_values in [(original, thin), (original_tower, thin_tower)]:
        for key in MULTIPLES_OF_THE_TOWER:
            width = original_values.get(key)
            if width and width % original_width == 0:
                thin_values[key] = width * thin_width // original_width

        # In Llama 4, a pixel shuffle joins neighbouring patches before the projector.
        ratio = original_values.get("pixel_shuffle_ratio")
        if ratio and "projector_output_dim" in original_values:
            thin_values["intermediate_size"] = int(thin_width / ratio**2)
            thin_values["vision_output_dim"] = thin_values["projector_output_dim"]
