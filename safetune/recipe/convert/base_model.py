"""What kind of model a file names.

Some keys mean more for a mixture of experts, or for a vision-language model. Converting a file
downloads nothing, so the model's config.json may not be there to say which it is.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from safetune.errors import UserError
from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.experts import DENSE_ONLY, count_experts
from safetune.recipe.files import read_text
from safetune.recipe.schema import Json

# transformers stacks a layer's routed experts in a few tensors. Where each expert once had linear
# layers of its own, PEFT still takes the names of those layers to mean the routed experts.
MIXTRAL_LAYERS = frozenset({"w1", "w2", "w3"})
QWEN_LAYERS = frozenset({"gate_proj", "up_proj", "down_proj"})
MIXTRAL_LIKE = {"mixtral", "minimax", "minimax_m2"}
# These also have ordinary MLPs with the same layer names: shared experts, or some dense blocks.
QWEN_LIKE_WITH_DENSE_MLPS = {
    "afmoe",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "dots1",
    "ernie4_5_moe",
    "exaone_moe",
    "glm4_moe",
    "glm4_moe_lite",
    "glm4v_moe",
    "glm_moe_dsa",
    "hunyuan_v1_moe",
    "longcat_flash",
    "qwen2_moe",
    "qwen3_next",
    "sarvam_mla",
    "solar_open",
}
QWEN_LIKE = QWEN_LIKE_WITH_DENSE_MLPS | {
    "beam",
    "cohere2_moe",
    "flex_olmo",
    "mellum",
    "olmoe",
    "qwen3_moe",
    "qwen3_omni_moe",
    "qwen3_omni_moe_text",
    "qwen3_omni_moe_thinker",
}
# A config with one of these set has ordinary MLPs beside its routed experts.
DENSE_MLP_KEYS = (
    "n_shared_experts",
    "num_shared_experts",
    "first_k_dense_replace",
    "mlp_only_layers",
)
# The `model_type` of published mixtures, by a pattern in their names. The first match counts.
PUBLISHED_MIXTURES = {
    r"mixtral": "mixtral",
    r"minimax-m2": "minimax_m2",
    r"qwen1\.5-moe|qwen2-57b-a14b": "qwen2_moe",
    r"qwen3-(coder-)?next": "qwen3_next",
    r"qwen3\.[5-9]-\d+b-a\d+b": "qwen3_5_moe",
    r"qwen3-vl-\d+b-a\d+b": "qwen3_vl_moe",
    r"qwen3-(coder-)?\d+b-a\d+b": "qwen3_moe",
    r"deepseek-(coder-)?v2": "deepseek_v2",
    r"deepseek-(v3|r1$)": "deepseek_v3",
    r"deepseek-v4": "deepseek_v4",
    r"glm-4\.[56]v(?!-flash)": "glm4v_moe",
    r"glm-4\.[5-7](?!v)": "glm4_moe",
    r"glm-5": "glm_moe_dsa",
    r"gpt-oss": "gpt_oss",
    r"llama-4-(scout|maverick)": "llama4",
    r"gemma-4-\d+b-a\d+b": "gemma4",
    r"nemotron-3.*-a\d+b": "nemotron_h",
    r"lfm2-\d+b-a\d+b": "lfm2_moe",
    r"granite-4\.0-(h-)?(tiny|small)": "granitemoehybrid",
    r"jamba-(v0\.1|1\.5|mini|large)": "jamba",
    r"kimi-linear": "kimi_linear",
    r"trinity-(nano|mini|large)": "afmoe",
    r"mistral-small-4": "mistral4",
    r"dbrx": "dbrx",
    r"olmoe": "olmoe",
}
# Looked for in the config's `model_type`, or else in the model's name.
VISION_LANGUAGE = r"[-_]vl\b|vlm|vision|llava|idefics|paligemma|pixtral|internvl"


@dataclass(frozen=True)
class Mixture:
    """How PEFT's target names apply to a mixture of experts."""

    # The names that PEFT takes to mean the routed experts. Empty if no name does.
    expert_layers: frozenset[str]
    # Whether the model also has ordinary linear layers with those names.
    has_dense_mlps: bool


@dataclass(frozen=True)
class ModelInfo:
    """What is known of the model that a file names."""

    # The last part of its path, in lower case.
    name: str
    # Its config.json, or {} if that is not on this machine.
    config: Json

    @property
    def text_config(self) -> Json:
        """The part of the config that describes the language model."""
        return self.config.get("text_config") or self.config

    @property
    def mixture(self) -> Mixture | None:
        """How its experts are laid out. None if it is dense, or not known to be a mixture."""
        model_type = self._mixture_type()
        if model_type is None:
            return None
        expert_layers: frozenset[str] = frozenset()
        if model_type in MIXTRAL_LIKE:
            expert_layers = MIXTRAL_LAYERS
        elif model_type in QWEN_LIKE:
            expert_layers = QWEN_LAYERS
        config_has_dense_mlps = any(self.text_config.get(key) for key in DENSE_MLP_KEYS)
        has_dense_mlps = config_has_dense_mlps or model_type in QWEN_LIKE_WITH_DENSE_MLPS
        return Mixture(expert_layers, has_dense_mlps)

    @property
    def is_known_to_be_dense(self) -> bool:
        """Whether its config shows that it has no routed experts. A name never shows that."""
        return bool(self.config) and self.mixture is None

    @property
    def is_vision_language(self) -> bool:
        """Whether it belongs to a family that is mostly trained on rows with images."""
        family = str(self.config.get("model_type", self.name))
        return re.search(VISION_LANGUAGE, family) is not None

    def _mixture_type(self) -> str | None:
        """Return the `model_type` of a mixture of experts, or None for a dense model."""
        if not self.config:
            for pattern, model_type in PUBLISHED_MIXTURES.items():
                if re.search(pattern, self.name):
                    return model_type
            return None
        model_type = str(self.config.get("model_type"))
        num_experts = count_experts(self.config)
        if num_experts is None:  # the config leaves the number to its class's default
            is_mixture = model_type in {*MIXTRAL_LIKE, *QWEN_LIKE, *PUBLISHED_MIXTURES.values()}
        else:
            is_mixture = num_experts > 1
        if not is_mixture:
            return None
        return model_type


def look_up(path: str) -> ModelInfo:
    """Read a model's config.json from its folder or from the hub's cache, if it is in either."""
    name = Path(path).name.lower()
    in_folder = Path(path, "config.json").expanduser()
    if in_folder.is_file():
        return ModelInfo(name, read_json_object(in_folder))
    try:
        cached = try_to_load_from_cache(path, "config.json")
    except HFValidationError:  # a folder's path that is not a valid hub id
        cached = None
    if isinstance(cached, str):
        return ModelInfo(name, read_json_object(Path(cached)))
    return ModelInfo(name, {})


def require_dense_if_unknown(file: SourceFile, model: ModelInfo, settled_by: str) -> None:
    """Make the recipe refuse a mixture of experts, if the model might be one without our knowing.

    Call this where the recipe would differ for a mixture in its key `settled_by`. Nothing is
    required if the user has overridden that key.
    """
    if model.config or model.mixture or settled_by in file.overrides:
        return
    file.recipe["model.config"] = file.recipe.get("model.config", {}) | DENSE_ONLY
    file.remarks.append(
        "The model's config.json is not here, so this is for a dense model. "
        "num_experts_per_tok: null refuses a mixture of experts."
    )


def read_json_object(path: Path) -> Json:
    """Return the object in a JSON file that must exist."""
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from None
