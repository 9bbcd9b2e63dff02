"""What a kind of model reads: its class, how its rows are encoded, and how they are fed to it."""

from pathlib import Path

from transformers import PreTrainedConfig

from safetune.modalities.captions import Captions
from safetune.modalities.scores import Scores
from safetune.modalities.text import Modality, is_multimodal
from safetune.modalities.text_to_text import TextToText, is_text_to_text
from safetune.modalities.vision_language import VisionLanguage


def modality_of(config: PreTrainedConfig, folder: Path | None = None) -> Modality:
    if config.problem_type:
        return Scores(config, folder)
    if config.model_type == "vision-encoder-decoder":
        return Captions(config, folder)
    kind = (
        TextToText
        if is_text_to_text(config)
        else VisionLanguage
        if is_multimodal(config)
        else Modality
    )
    return kind(config, folder)
