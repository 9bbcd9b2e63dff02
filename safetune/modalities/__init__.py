"""What a kind of model reads: its class, how its rows are encoded, and how they are fed to it."""

from pathlib import Path

from transformers import PreTrainedConfig

from safetune.modalities.captions import Captions
from safetune.modalities.scores import Scores
from safetune.modalities.text import Modality


def modality_of(config: PreTrainedConfig, folder: Path | None = None) -> Modality:
    if config.problem_type:
        return Scores(config, folder)
    return (Captions if config.model_type == "vision-encoder-decoder" else Modality)(config, folder)
