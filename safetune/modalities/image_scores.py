"""Reward models and classifiers on chats with images."""

import inspect
from dataclasses import replace

from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from safetune.data.encode.encoder import Encoder
from safetune.data.encode.questions import Question
from safetune.data.images.tokens import last_image_token
from safetune.data.rows import BadRow
from safetune.data.sample import Example
from safetune.data.schemas.record import RowRecord
from safetune.modalities.scores import RewardEncoder, Scores
from safetune.modalities.vision_language import VisionLanguage


def head_reads_images(config: PreTrainedConfig) -> bool:
    """Returns whether the family's sequence-classification class in transformers takes images."""
    if config.is_encoder_decoder or "vision_config" not in config.sub_configs:
        return False
    classes = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if config.model_type not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return False
    if type(config) not in classes:
        return False
    return "pixel_values" in inspect.signature(classes[type(config)].forward).parameters


class ImageScores(VisionLanguage, Scores):
    """A vision-language model with a head for scores.

    Its model and its rows are those of `Scores`, and `VisionLanguage` adds the images to them.
    """

    def question_text(self, encoder: Encoder, record: RowRecord) -> str:
        """Returns the prompt together with the answer to score, as training had them."""
        assert isinstance(encoder, RewardEncoder)
        if not encoder.is_chat(record):
            raise BadRow("has an image, and this model was trained to score plain text")
        # With its `media`, the encoder would look for the marks of images that are placed already.
        [draft] = encoder.sides(replace(record, media=None), set())
        return draft.text

    def read_question(self, encoder: Encoder, question: Question) -> Example:
        """A long row is cut if the training rows were, but only after its last image."""
        example = super().read_question(encoder, question)
        if not (example.media and encoder.encoding.truncates):
            return example
        limit = encoder.encoding.max_length
        tokens_needed = last_image_token(self.processor, example.input_ids) + 1
        if tokens_needed > limit:
            raise BadRow(
                f"has images that reach to its token {tokens_needed}, and rows are cut to {limit}. "
                "Raise data.max_length"
            )
        ids = example.input_ids[:limit]
        return replace(example, input_ids=ids, labels=ids)
