"""What must narrow with a vision tower, in a thin copy of a config."""

from safetune.recipe.schema import Json

_OF_THE_TOWER = "projection_hidden_size", "vision_output_dim"


def fit_to_the_tower(old: Json, new: Json) -> None:
    """The widths that a few families give as multiples of their vision tower's."""
    towers = [values.get("vision_config") or {} for values in (old, new)]
    before, after = (tower.get("hidden_size") for tower in towers)
    for was, now in [(old, new), towers] if before and after else ():
        now |= {
            key: was[key] * after // before
            for key in _OF_THE_TOWER
            if was.get(key) and not was[key] % before
        }
        if ratio := "projector_output_dim" in was and was.get("pixel_shuffle_ratio"):
            now |= {
                "intermediate_size": int(after / ratio**2),
                "vision_output_dim": now["projector_output_dim"],
            }
