"""What a resolved job reads: its rows and its base model's weights."""

import inspect

from transformers import GenerationConfig, PreTrainedModel

from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import topology
from safetune.data.corpus import Data
from safetune.data.load import DataRequest, load_data
from safetune.errors import UserError
from safetune.model.adapters.init_from import labels_at_start
from safetune.model.base import encoder_section
from safetune.model.hub import model_folder
from safetune.model.vocabulary import refuse_untrained_tokens
from safetune.model.weights.formats.supported import zeros_for_plan
from safetune.model.weights.sources import find_sources
from safetune.model.weights.stored import Stored
from safetune.recipe.versions import Rules
from safetune.resolve.job import Job


def read_data(
    job: Job,
    progress: bool,
    rules: Rules | None = None,
    keep_template: bool = False,
    only_eval: bool = False,
    new_files: bool = False,
) -> Data:
    """Return the job's data. `DataRequest` explains the options; `rules` default to the job's."""
    recipe = job.recipe
    request = DataRequest(
        recipe=recipe,
        tokenizer=job.tokenizer,
        vocab_size=job.base.text_config.vocab_size,
        max_positions=job.positions,
        client_column=recipe.federated.column if recipe.federated and not only_eval else None,
        keep_template=keep_template,
        only_eval=only_eval,
        stops=job.stops,
        rules=job.rules if rules is None else rules,
        encoder=job.modality.encoder_for(recipe.objective),
        processor=job.modality.processor,
        head_labels=labels_at_start(recipe.adapter, job.base),
        base_template=job.base_template,
        trained=job.trained,
        new_files=new_files,
    )
    return load_data(request, progress)


def find_weights(job: Job, ranks: Ranks, skeleton: PreTrainedModel) -> dict[str, Stored]:
    """Return where each of the skeleton's tensors comes from, by name. Call it on every rank.

    They are the checkpoint's, which is downloaded if need be. A job from a shape alone gets zeros,
    since memory depends on no value.
    """
    recipe = job.recipe
    base = job.base
    if base.shape_only:
        return zeros_for_plan(skeleton)

    takes_positions = "position_ids" in inspect.signature(skeleton.forward).parameters
    if recipe.data.packing and not takes_positions:
        raise UserError(f"data.packing: {type(skeleton).__name__} cannot keep packed rows apart.")
    if job.modality.generates and base.folder and (base.folder / "generation_config.json").exists():
        skeleton.generation_config = GenerationConfig.from_pretrained(base.folder)

    # One rank of each node downloads, and shows its progress, while the others wait.
    if topology().local_rank == 0 and recipe.model.pretrained:
        model_folder(recipe.model, weights=True)
        model_folder(encoder_section(recipe.model), weights=True)
    ranks.gather(None)

    sources = find_sources(base, skeleton, recipe.train.seed)
    _check_template_tokens(job, skeleton, sources)
    return sources


def _check_template_tokens(job: Job, skeleton: PreTrainedModel, sources: dict[str, Stored]) -> None:
    """Refuse a chat template whose tokens the base never learnt, if the embedding stays frozen."""
    adapter = job.recipe.adapter
    if not job.templated or adapter.method == "none" or adapter.init_from:
        return
    embedding = skeleton.get_input_embeddings()
    path = next(path for path, module in skeleton.named_modules() if module is embedding)
    name = path.rpartition(".")[2]
    if name not in [*adapter.targets, *adapter.modules_to_save]:
        refuse_untrained_tokens(job.tokenizer, sources[f"{path}.weight"], job.base.new_tokens)
