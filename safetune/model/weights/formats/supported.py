"""The list of the quantized checkpoints that can be trained, and what is done with any of them."""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from safetune.errors import UserError
from safetune.model.skeleton import head_of
from safetune.model.weights.formats.awq import AwqFormat
from safetune.model.weights.formats.bitsandbytes import BitsandbytesFormat
from safetune.model.weights.formats.compressed_tensors import CompressedTensorsFormat
from safetune.model.weights.formats.fp8 import Fp8Format
from safetune.model.weights.formats.gptq import GptqFormat
from safetune.model.weights.formats.mxfp4 import Mxfp4Format
from safetune.model.weights.formats.protocol import CheckpointFormat, quantization_settings
from safetune.model.weights.stored import Stored, zeros
from safetune.recipe.schema import Recipe

# Weights in these formats stay as they were released. bitsandbytes is not among them, because
# it is the format of `model.quantize`: such a checkpoint is trained as any other QLoRA base.
RELEASED_FORMATS: list[type[CheckpointFormat]] = [
    Fp8Format,
    Mxfp4Format,
    GptqFormat,
    AwqFormat,
    CompressedTensorsFormat,
]


def released_format(config: PreTrainedConfig) -> CheckpointFormat | None:
    """Return the one of `RELEASED_FORMATS` that the config names, if any."""
    method = quantization_settings(config).get("quant_method")
    for format_class in RELEASED_FORMATS:
        if format_class.quant_method == method:
            return format_class(config)
    return None


def adopt_quantization(recipe: Recipe, config: PreTrainedConfig) -> Recipe:
    """Return the recipe as a quantized checkpoint needs it. An unknown format is refused."""
    settings = quantization_settings(config)
    if not settings:
        return recipe
    # Early checkpoints of bitsandbytes name no method.
    method = settings.get("quant_method", BitsandbytesFormat.quant_method)
    checkpoint_format = released_format(config)
    if method == BitsandbytesFormat.quant_method:
        checkpoint_format = BitsandbytesFormat(config)
    if checkpoint_format is None:
        raise _unsupported(recipe, method)
    variant = checkpoint_format.unsupported_variant()
    if variant:
        raise _unsupported(recipe, variant)
    return checkpoint_format.adopt(recipe)


def _unsupported(recipe: Recipe, format_name: str) -> UserError:
    *others, last = [format_class.name for format_class in RELEASED_FORMATS]
    return UserError(
        f"{recipe.model.path} is quantized with {format_name}, which cannot be read. "
        "Set model.path to its release in 16 bits, and model.quantize=nf4 to hold that in 4 bits. "
        f"Releases in the usual kinds of {', '.join(others)} and {last} are trained as they are."
    )


def join_quantized(tensors: Mapping[str, Stored], model: PreTrainedModel) -> dict[str, Stored]:
    """Return a checkpoint's tensors with each quantized weight and its scales as one tensor."""
    # The tensors of bitsandbytes describe themselves, so they are found without a config.
    checkpoint_format = released_format(model.config) or BitsandbytesFormat(model.config)
    return checkpoint_format.join_tensors(tensors, model)


def zeros_for_plan(model: PreTrainedModel) -> dict[str, Stored]:
    """Return zeros for each of the model's tensors, in the format that its config gives it."""
    sources = {}
    shapes = {}
    for name, tensor in model.state_dict().items():
        shape = tuple(tensor.shape)
        sources[name] = zeros(shape, tensor.dtype)
        if _can_be_quantized(model, name.rpartition(".")[0], shape):
            shapes[name] = shape
    checkpoint_format = released_format(model.config)
    if checkpoint_format:
        for name, quantized in checkpoint_format.zeros_by_name(model, shapes).items():
            sources[name] = quantized or sources[name]
    return sources


def notes_on_release(config: PreTrainedConfig) -> list[str]:
    """Return what a run tells the user about its quantized checkpoint, if it has one."""
    checkpoint_format = released_format(config)
    if checkpoint_format is None:
        return []
    return checkpoint_format.notes()


def _can_be_quantized(model: PreTrainedModel, path: str, shape: tuple[int, ...]) -> bool:
    """Return True for a stack of experts, and for the weight of any linear layer but the head."""
    if len(shape) == 3:
        return path.endswith("experts")
    module = model.get_submodule(path)
    return len(shape) == 2 and type(module) is nn.Linear and module is not head_of(model)
