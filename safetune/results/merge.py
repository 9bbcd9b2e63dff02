"""Merges an adapter into its base, one tensor at a time, as a plain transformers checkpoint."""

from pathlib import Path

from safetune.checkpoint.saved import open_saved
from safetune.disk import new_folder
from safetune.errors import UserError
from safetune.export import side_files
from safetune.export.model_card import CARD_FILE, model_card
from safetune.model.weights.formats.protocol import quantization_settings
from safetune.model.weights.formats.supported import released_format
from safetune.model.weights.saving import TunedWeights
from safetune.recipe.schema import PROMPT_METHODS, Recipe
from safetune.resolve.job import Job
from safetune.results.merged_tensors import MergedTensors
from safetune.results.provenance import current_facts
from safetune.run import is_checkpoint


def merge(recipe: Recipe, source: Path, target: Path, dequantized: bool | None = None) -> str:
    """Merge an adapter or a checkpoint into the new folder `target`. Returns what was done.

    After QLoRA the adapter goes on the weights as training saw them, unless `dequantized` is False.
    """
    if recipe.adapter.method == "none":
        raise UserError(f"{source} is a whole model already: there is nothing to merge.")
    if recipe.adapter.method in PROMPT_METHODS:
        raise UserError(
            f"{source} is a learnt prompt, which no weight can hold: there is nothing to merge."
        )
    if recipe.adapter.init == "pissa" and is_checkpoint(source) and not recipe.adapter.init_from:
        raise UserError(
            "A checkpoint belongs on weights that PiSSA rewrote. Merge the finished run."
        )

    with new_folder(target, replace=False) as folder:
        job = open_saved(recipe, source).as_trained()
        is_rounded = _goes_on_rounded_weights(job, dequantized)
        _write(job, MergedTensors(job, source, is_rounded), folder)
        side_files.write_settings(job, folder, is_adapter=False)
        card = model_card(job.recipe, current_facts(job.recipe, source), merged=True)
        (folder / CARD_FILE).write_text(card, encoding="utf-8")
    return f"{_what_was_merged(job, is_rounded)} The result is in {target}."


def write_rounded_base(job: Job, source: Path, folder: Path) -> None:
    """Write a quantized base dense. With the LoRA in `source`, it is the trained model."""
    tensors = MergedTensors(job, source, dequantized=True)
    tensors.forget_training()
    folder.mkdir()
    _write(job, tensors, folder)


def _write(job: Job, tensors: MergedTensors, folder: Path) -> None:
    weights = TunedWeights(job.base, tensors.changed, tensors.unties)
    side_files.write_model(job.base, weights, folder)
    side_files.write_serving_files(job.base, job.modality, job.tokenizer, folder)


def _goes_on_rounded_weights(job: Job, dequantized: bool | None) -> bool:
    in_four_bits = job.recipe.model.quantize != "none"
    if dequantized is None:
        return in_four_bits
    released = released_format(job.base.config)
    if dequantized and not (in_four_bits or released):
        raise UserError("--dequantized needs a run on a 4-bit base.")
    is_saved_by_bitsandbytes = quantization_settings(job.base.config).get("load_in_4bit")
    is_released_in_four_bits = released and released.is_in_four_bits()
    if not dequantized and (is_saved_by_bitsandbytes or is_released_in_four_bits):
        raise UserError(
            f"--no-dequantized: {job.recipe.model.path} holds its weights only in 4 bits. "
            "Leave it out."
        )
    return dequantized and in_four_bits


def _what_was_merged(job: Job, is_rounded: bool) -> str:
    model = job.recipe.model
    released = released_format(job.base.config)
    text = f"Merged into the weights of {model.path}"
    if is_rounded:
        text += f" as rounded to {model.quantize}, which is what training saw."
    elif model.quantize != "none":
        text += f", unquantized, as --no-dequantized asks. Training saw them in {model.quantize}."
    elif released:
        text += ", as training saw them."
    else:
        text += ", unquantized."
    if released:
        text += f" What the base has in {released.name} is written in {model.dtype}."
    return text
