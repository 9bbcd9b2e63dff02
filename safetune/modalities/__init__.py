"""What a kind of model reads: its class, how its rows are encoded, and how they are fed to it.

`Modality` in `text.py` is the base class, and each other kind of model has a subclass.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from safetune.modalities.captions import Captions
from safetune.modalities.image_scores import ImageScores, head_reads_images
from safetune.modalities.scores import Scores
from safetune.modalities.text import Modality, is_multimodal
from safetune.modalities.text_to_text import TextToText, is_text_to_text
from safetune.modalities.vision_language import VisionLanguage


def modality_of(config: PreTrainedConfig, folder: Path | None = None) -> Modality:
    """Returns the modality of a model. `folder` holds the files of its processor, if it has one."""
    if config.problem_type and head_reads_images(config):
        return ImageScores(config, folder)
    if config.problem_type:
        return Scores(config, folder)
    if config.model_type == "vision-encoder-decoder":
        return Captions(config, folder)
    if is_text_to_text(config):
        return TextToText(config, folder)
    if is_multimodal(config):
        return VisionLanguage(config, folder)
    return Modality(config, folder)
