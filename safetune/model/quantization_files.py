"""Where older quantized releases keep their settings and their weights.

Before transformers had `quantization_config`, each tool wrote a file of its own beside config.json.
Those files often still hold settings that config.json lacks.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from safetune.disk import read_json
from safetune.recipe.schema import Json

GPTQ_SETTINGS_FILE = "quantize_config.json"
AWQ_SETTINGS_FILE = "quant_config.json"
OLDER_CONFIG_KEY = "compression_config"  # compressed-tensors' first name for its settings
NOT_IN_CONFIG = "not_in_config"  # marks settings that came only from those places


def add_older_settings(config: PreTrainedConfig, folder: Path) -> None:
    """Complete the config's `quantization_config` from the other places that it can be in."""
    older = _take_older_settings(config, folder)
    settings = getattr(config, "quantization_config", None) or {}
    if not older:
        return
    if not settings:
        config.quantization_config = older | {NOT_IN_CONFIG: True}
    elif settings.get("quant_method", older["quant_method"]) == older["quant_method"]:
        config.quantization_config = older | settings


def gptq_weight_files(folder: Path) -> list[str]:
    """Return the names that AutoGPTQ may have given the weights, which its settings tell."""
    settings = read_json(folder / GPTQ_SETTINGS_FILE)
    if not settings:
        return []
    stems = [f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"]
    if settings.get("model_file_base_name"):
        stems.insert(0, Path(str(settings["model_file_base_name"])).name)
    return [f"{stem}{ending}" for ending in (".safetensors", ".bin") for stem in stems]


def _take_older_settings(config: PreTrainedConfig, folder: Path) -> Json:
    in_config = vars(config).pop(OLDER_CONFIG_KEY, None)
    if isinstance(in_config, dict):
        return {"quant_method": "compressed-tensors"} | in_config
    for name in GPTQ_SETTINGS_FILE, AWQ_SETTINGS_FILE:
        settings = read_json(folder / name)
        if "w_bit" in settings:
            return {"quant_method": "awq"} | settings
        if "bits" in settings:
            return {"quant_method": "gptq"} | settings
    return {}
