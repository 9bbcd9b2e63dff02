"""What kind of model a file names. Some keys mean more for a mixture of experts, or for a model that sees images."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from safetune.errors import UserError
from safetune.recipe.files import read_text
from safetune.recipe.schema import Json

# Each is looked for in the config's `model_type`, or else in the model's name.
MIXTURES = r"moe|mixtral|\dx\d+b|-a\d+(\.\d+)?b|deepseek.?(v[234]|r1$)|gpt.oss|llama.?4|jamba|dbrx"
MIXTURES += r"|glm-(4\.[5-9]|5)(?!v-flash)"
WITH_SHARED_EXPERTS = r"qwen(1\.5|2)|qwen3.next|deepseek|glm|hunyuan|ernie"
# PEFT takes `down_proj` to mean the routed experts too, but only where each expert once had layers of its own.
ALWAYS_STACKED = r"gpt.oss|llama.?4|qwen3[._][5-9]|gemma.?4|granite|jamba|dbrx|nemotron"
SEES_IMAGES = r"[-_]vl\b|vlm|vision|llava|idefics|paligemma|pixtral|internvl"


@dataclass(frozen=True)
class BaseModel:
    name: str  # in lower case
    config: Json  # empty unless the model is on this machine

    @property
    def family(self) -> str:
        return str(self.config.get("model_type", self.name))

    @property
    def text_config(self) -> Json:
        return self.config.get("text_config") or self.config

    @property
    def is_mixture(self) -> bool:
        return bool(self.text_config.get("num_experts_per_tok") or re.search(MIXTURES, self.family))

    @property
    def peft_adapts_experts(self) -> bool:
        return self.is_mixture and not re.search(ALWAYS_STACKED, self.family)

    @property
    def has_shared_experts(self) -> bool:
        return self.is_mixture and bool(re.search(WITH_SHARED_EXPERTS, self.family))

    @property
    def sees_images(self) -> bool:
        return bool(re.search(SEES_IMAGES, self.family))


def look_up(path: str) -> BaseModel:
    """From a folder or the hub's cache. Converting a file downloads nothing."""
    name = Path(path).name.lower()
    try:
        cached = try_to_load_from_cache(path, "config.json")
    except HFValidationError:  # a path, and no hub id
        cached = None
    for config in Path(path, "config.json"), cached:
        if isinstance(config, str | Path) and Path(config).is_file():
            return BaseModel(name, read_json(Path(config)))
    return BaseModel(name, {})


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from None
