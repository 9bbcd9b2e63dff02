"""The sentences in which a plan says what to change."""

from collections.abc import Iterator

from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Changes, as_overrides
from safetune.sizing.fastest import WHOLE_WEIGHTS
from safetune.sizing.leaner import SHORTEST_SHARED_ROW, context_parallel_settings
from safetune.sizing.records import MIB, Plan
from safetune.sizing.search import MARGIN, Search, new_in

QUADRATIC = (
    "Here attention keeps a mask or scores of the square of a row's length, "
    "so long rows cost much more."
)
COST_WORTH_TELLING = 0.01  # as a share of the peak
ROUGH_SUM_ERROR = 1.1
SHORTEST_USEFUL_ROW = 16  # tokens


def advise(search: Search, plan: Plan) -> list[str]:
    """Return the notes and advice for the search's job, whose `plan` has its limits."""
    job = search.job
    lines = list(job.model_facts.verdict.notes)
    warning = job.warning_for(plan["length"])
    if warning:
        lines.append(warning)
    if plan["quadratic"]:
        lines.append(QUADRATIC)

    lines += _on_own_zero_sizes(search)
    if plan["fits"]:
        lines += _on_needless_sharding(search)
    else:
        lines += _ways_to_fit(search, plan)
    return lines


def _on_own_zero_sizes(search: Search) -> Iterator[str]:
    """Say what the sizes in the user's own DeepSpeed config cost, beside those that we derive."""
    recipe = search.recipe
    if not recipe.zero.config:
        return
    if not (passed_on(recipe).get("zero_optimization") or recipe.zero.reuse_distance):
        return
    derived_mib = search.footprint({"zero.config": None, "zero.reuse_distance": 0}).peak_mib
    cost_mib = search.footprint({}).peak_mib - derived_mib
    if cost_mib > COST_WORTH_TELLING * derived_mib:
        yield (
            f"The ZeRO sizes in zero.config cost {cost_mib:,.0f} MiB. "
            'With "auto" they follow the model.'
        )


def _on_needless_sharding(search: Search) -> Iterator[str]:
    """Say so if the model is sharded, and would fit whole."""
    layout = search.job.execution.layout
    if not layout.gathers_weights or layout.offload_params:
        return
    # A rough sum comes first, which spares a rehearsal where the model is far too large.
    footprint = search.footprint({})
    other_shards_mib = footprint.model.total_bytes / MIB * (1 - 1 / layout.ranks)
    if footprint.peak_mib + other_shards_mib >= ROUGH_SUM_ERROR * search.room_mib:
        return
    whole = search.footprint(WHOLE_WEIGHTS)
    if whole.peak_mib <= MARGIN * search.room_mib:
        yield (
            "The model fits whole, so ZeRO-3 only costs time: zero.stage=2 peaks at "
            f"{whole.peak_mib:,.0f} MiB and sends {whole.step.bytes_sent / MIB:,.0f} MiB a step."
        )


def _ways_to_fit(search: Search, plan: Plan) -> Iterator[str]:
    """Name the changes that would each make the job fit."""
    recipe = search.recipe
    on_gpu = search.target.gpu is not None
    yield from _on_long_samples(search)
    yield from _on_quantizing(search)
    if on_gpu and plan["min_gpus"]:
        yield f"{plan['min_gpus']} GPUs would fit it."
    if plan["max_micro_batch"] and not recipe.train.micro_batch_tokens:
        yield f"train.micro_batch={plan['max_micro_batch']} fits."
    yield from _on_splitting_pairs(search)
    yield from _on_long_rows(search)

    if plan["max_length"] >= SHORTEST_USEFUL_ROW:
        yield f"data.max_length={plan['max_length']} fits."
    else:
        yield "Shorter rows alone are not enough."
    if not on_gpu:
        yield "More GPUs or RAM would fit it; `safetune rehearse` measures it here without either."
    elif not recipe.memory.has_limit:
        yield "memory.budget=auto looks for settings that fit, offloading included."


def _on_long_samples(search: Search) -> Iterator[str]:
    footprint = search.footprint({})
    if footprint.peak_phase != "generate":
        return
    training_mib = max(size for phase, size in footprint.phases_mib.items() if phase != "generate")
    yield (
        f"The peak is in answering a prompt of {search.estimator.prompt_tokens:,} tokens in "
        f"samples. Without it, a rank peaks at {training_mib:,.0f} MiB."
    )


def _on_quantizing(search: Search) -> Iterator[str]:
    recipe = search.recipe
    if recipe.model.quantize != "none" or recipe.adapter.method == "none":
        return
    peak_mib = search.footprint({"model.quantize": "nf4"}).peak_mib
    if peak_mib <= search.room_mib:
        yield f"model.quantize=nf4 fits: {peak_mib:,.0f} MiB."
    else:
        yield f"model.quantize=nf4 is not enough alone: {peak_mib:,.0f} MiB."


def _on_splitting_pairs(search: Search) -> Iterator[str]:
    split_pairs: Changes = {"memory.pairs_apart": True, "train.micro_batch_tokens": None}
    if search.estimator.sequences_at_once(search.job) > 1 and search.fits(split_pairs, margin=1):
        yield _say_that_it_fits(search, split_pairs)


def _on_long_rows(search: Search) -> Iterator[str]:
    """Name the first that fits of offloaded activations alone, and with more ranks to a row."""
    if search.estimator.length < SHORTEST_SHARED_ROW:
        return
    offload: Changes = {}
    if search.target.gpu and search.recipe.memory.checkpointing:
        offload = {"memory.offload_activations": True}
    for sharing in [{}, *context_parallel_settings(search)]:
        changes = offload | sharing
        if new_in(changes, search.recipe) and search.fits(changes, margin=1):
            yield _say_that_it_fits(search, changes)
            return


def _say_that_it_fits(search: Search, changes: Changes) -> str:
    overrides = as_overrides(new_in(changes, search.recipe))
    return f"{overrides} fits: {search.peak_mib(changes):,.0f} MiB."
