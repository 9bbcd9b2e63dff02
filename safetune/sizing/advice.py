"""The sentences in which a plan says what to change."""

from collections.abc import Iterator

from safetune.export.vllm_command import how_to_start_sampler
from safetune.model.weights.formats.supported import released_format
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes, as_overrides
from safetune.sizing.from_disk import way_to_disk
from safetune.sizing.leaner import SHORTEST_SHARED_ROW, context_parallel_settings
from safetune.sizing.records import MIB, Plan
from safetune.sizing.sampling import ROWS, most_sampler_rows
from safetune.sizing.search import MARGIN, Search, new_in

QUADRATIC = (
    "Here attention keeps a mask or scores of the square of a row's length, "
    "so long rows cost much more."
)
COST_WORTH_TELLING = 0.01  # as a share of the peak
SPARE_WORTH_TELLING = 0.25  # likewise
WAIT_WORTH_TELLING = 0.1  # as a share of a step
SAMPLING_WORTH_TELLING = 0.5  # likewise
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

    if job.recipe.objective.has_server:
        lines.append(f"Sampling is not in this plan. {how_to_start_sampler(job.recipe)}")
    lines += _on_gathering_for_each_token(search)

    if not plan["fits"]:
        lines += _on_own_zero_sizes(search)
        lines += _ways_to_fit(search, plan)
    if search.fits({}, margin=1):  # which asks for room in the host's memory too
        lines.append(_on_speed(search, plan))
    else:
        lines += _on_weights_on_disk(search)
    return lines


def _on_speed(search: Search, plan: Plan) -> str:
    """Return the one change that promises the most speed. This costs no further rehearsal."""
    timing = search.timing({})
    sampling = search.sampling_timing({})
    if sampling.seconds > SAMPLING_WORTH_TELLING * timing.seconds:
        return _on_slow_sampling(search, share=sampling.seconds / timing.seconds)
    if timing.disk_wait > WAIT_WORTH_TELLING * timing.seconds:
        share = timing.disk_wait / timing.seconds
        return f"Compute waits for the disk for {share:.0%} of a step. {_more_tokens(search)}"
    if _leaves_memory_unused(search, plan):
        return _on_unused_memory(search, plan)
    if timing.link_wait > WAIT_WORTH_TELLING * timing.seconds:
        share = timing.link_wait / timing.seconds
        return f"Compute waits for transfers for {share:.0%} of a step. {_less_traffic(search)}"
    if search.target.gpu and timing.host_wait > WAIT_WORTH_TELLING * timing.seconds:
        share = timing.host_wait / timing.seconds
        return f"The GPU waits for Python for {share:.0%} of a step. {_more_tokens(search)}"
    return "The time is estimated from assumed rates. `safetune verify` measures your machine's."


def _on_gathering_for_each_token(search: Search) -> Iterator[str]:
    execution = search.job.execution
    if not (execution.sampler_rows and execution.layout.gathers_weights):
        return
    sampling = search.sampling_timing({})
    weights_mib = search.footprint({}).model.total_bytes / MIB
    sentence = (
        f"The local sampler gathers all {weights_mib:,.0f} MiB of weights again for each token, "
        f"and waits for them for an estimated {sampling.link_wait + sampling.disk_wait:,.1f} s of "
        f"a step's {search.timing({}).seconds:,.1f}. A vLLM server as objective.sampler is sent "
        "only the adapter."
    )
    if _would_fit_whole(search):
        sentence += " Or set zero.stage=2, since the model should fit whole."
    yield sentence


def _on_slow_sampling(search: Search, share: float) -> str:
    job = search.job
    sentence = f"Sampling takes {share:.0%} of a step, if every completion is of the longest."
    if job.execution.sampler_rows * job.ranks < job.recipe.samples_per_step:
        return f"{sentence} A larger {ROWS} is faster, and so is a vLLM server."
    return f"{sentence} A vLLM server as objective.sampler is faster."


def _leaves_memory_unused(search: Search, plan: Plan) -> bool:
    """Return whether the job has the lean layout, and room to spare."""
    is_lean = search.recipe.memory.budget_on(search.target.gpu) == LEAN
    return is_lean and plan["headroom_mib"] > SPARE_WORTH_TELLING * plan["peak_mib"]


def _on_unused_memory(search: Search, plan: Plan) -> str:
    setting = "Leaving memory.budget unset" if search.target.gpu else "memory.budget=auto"
    sentence = f"{setting} lets the plan spend the spare {plan['headroom_mib']:,} MiB on speed"
    if _would_fit_whole(search):
        return f"{sentence}, such as on keeping the weights whole (zero.stage=2)."
    return f"{sentence}."


def _would_fit_whole(search: Search) -> bool:
    """Return whether the weights are gathered now, and by a rough sum need not be."""
    layout = search.job.execution.layout
    if not layout.gathers_weights or layout.offload_params:
        return False
    footprint = search.footprint({})
    other_shards_mib = (footprint.model.total_bytes - footprint.resting.weight_shard) / MIB
    if search.recipe.adapter.method == "none":  # its gradients would be whole as well
        other_shards_mib *= 2
    return footprint.peak_mib + other_shards_mib <= MARGIN * search.room_mib


def _less_traffic(search: Search) -> str:
    """Name a change that relieves the link. Those that keep the results come first."""
    recipe = search.recipe
    execution = search.job.execution
    layout = execution.layout
    if not layout.gathers_weights:
        return "A larger train.global_batch would spread a step's transfers over more tokens."
    if _would_fit_whole(search):
        return "The model should fit whole, and zero.stage=2 then gathers no weights."
    has_frozen_weights = recipe.adapter.method != "none"
    crosses_nodes = search.target.ranks > search.target.per_node and layout.shard_within != "node"
    if has_frozen_weights and crosses_nodes:
        return "zero.shard_within=node keeps the gathers within each node, for larger shards."
    if search.target.gpu and _accumulates(search) and not execution.activations.offload:
        return "memory.offload_activations=true lets all of a step's rows share each gather."
    if has_frozen_weights and recipe.model.quantize == "none" and not _accumulates(search):
        return "A larger train.global_batch hides more of them, and model.quantize=nf4 has fewer."
    return _more_tokens(search)


def _more_tokens(search: Search) -> str:
    """Name the key that keeps the micro-batches as small as they are."""
    if not _accumulates(search):
        key = "train.global_batch"
    elif search.job.execution.batching.rows:
        key = "train.micro_batch"
    elif search.recipe.memory.tokens_per_read:
        key = "memory.tokens_per_read"
    elif search.job.execution.batching.row_tile:
        key = "memory.host_budget"
    else:
        key = "train.micro_batch_tokens"
    return f"A larger {key} would give each pass more tokens."


def _accumulates(search: Search) -> bool:
    """Return whether a step on the longest rows takes more than one micro-batch on a rank."""
    batching = search.job.execution.batching
    row_tokens = search.estimator.length * batching.sequences
    split = batching.split([row_tokens] * search.recipe.samples_per_step, search.target.ranks)
    return len(split) > 1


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


def _ways_to_fit(search: Search, plan: Plan) -> Iterator[str]:
    """Name the changes that would each make the job fit."""
    recipe = search.recipe
    on_gpu = search.target.gpu is not None
    yield from _on_long_samples(search)
    yield from _on_the_samplers_cache(search)
    yield from _on_quantizing(search)
    if on_gpu and plan["min_gpus"]:
        yield f"{plan['min_gpus']} GPUs would fit it."
    if plan["max_micro_batch"] and not recipe.train.micro_batch_tokens:
        yield f"train.micro_batch={plan['max_micro_batch']} fits."
    yield from _on_splitting_pairs(search)
    yield from _on_long_rows(search)

    if plan["max_length"] >= SHORTEST_USEFUL_ROW:
        shorter = search.estimator.changes_for_length(search.job, plan["max_length"])
        yield f"{as_overrides(shorter)} fits."
    else:
        yield "Shorter rows alone are not enough."
    if not on_gpu:
        yield "More GPUs or RAM would fit it; `safetune rehearse` measures it here without either."
    elif not recipe.memory.has_limit:
        yield "memory.budget=auto looks for settings that fit, offloading included."


def _on_weights_on_disk(search: Search) -> Iterator[str]:
    """Say whether the job would fit with its weights on disk, and what that would cost in time."""
    changes = way_to_disk(search)
    if changes is None:
        return
    timing = search.timing(changes)
    rate = search.estimator.cluster.timeline.rates.disk_gb_per_s
    yield (
        f"{_say_that_it_fits(search, changes)} A step would then take an estimated "
        f"{timing.seconds:,.1f} s, and wait {timing.disk_wait:,.1f} s of them for a disk that "
        f"gives each rank {rate:.3g} GB a second."
    )


def _on_long_samples(search: Search) -> Iterator[str]:
    footprint = search.footprint({})
    if footprint.peak_phase != "generate" or footprint.peaks_in_sampling:
        return
    training_mib = max(size for phase, size in footprint.phases_mib.items() if phase != "generate")
    prompts = f"a prompt of {search.estimator.prompt_tokens:,} tokens in samples"
    if not search.recipe.samples:
        prompts = "held-out prompts, for train.best_by"
    yield (
        f"The peak is in answering {prompts}. Without it, a rank peaks at {training_mib:,.0f} MiB."
    )


def _on_the_samplers_cache(search: Search) -> Iterator[str]:
    if not search.footprint({}).peaks_in_sampling:
        return
    rows = most_sampler_rows(search, MARGIN * search.room_mib, search.job.execution.sampler_rows)
    if rows and search.fits({ROWS: rows}, margin=1):
        yield _say_that_it_fits(search, {ROWS: rows})
    yield "The peak is in sampling. With a vLLM server as objective.sampler, the ranks do none."


def _on_quantizing(search: Search) -> Iterator[str]:
    recipe = search.recipe
    if recipe.model.quantize != "none" or recipe.adapter.method == "none":
        return
    released = released_format(search.job.base.config)
    if released and released.is_in_four_bits():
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
