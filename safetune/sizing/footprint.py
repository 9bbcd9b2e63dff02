"""One rank's memory for a job of any depth, from rehearsing a few of its blocks and scaling.

Nothing here knows a model family, so it covers whatever trains, and cannot drift from the code.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

from torch import nn

from safetune.cluster.device import CPU, DTYPES
from safetune.compat.deepspeed import (
    full_shape,
    host_tensors,
    is_sharded,
    shard_of,
    stepped_tensors,
)
from safetune.execution.layout import layout_for
from safetune.memory.meter import Meter
from safetune.model.skeleton import find_blocks, head_of
from safetune.model.towers import tower_blocks
from safetune.recipe.schema import Changes, Recipe
from safetune.resolve.execution import checkpointed_values, host_bytes_per_token
from safetune.resolve.job import Job
from safetune.sizing.blank import generate_blank
from safetune.sizing.depth import Kept, scaling_of, with_only
from safetune.sizing.dry_run import StorageGauge
from safetune.sizing.rehearsal import FakeCluster
from safetune.training.tuner import Tuner

Figures = dict[
    str, float
]  # bytes and counts by name. Each grows in a straight line with the number of blocks
PASSES = "forward", "backward"
PHASES = "load", *PASSES, "optimizer", "save", "generate"
# A pass's peak may lie in a tower or after it. The two grow unlike with a model's depth, so each is scaled alone.
IN_TOWERS = {phase: f"{phase} in the towers" for phase in PASSES}


@dataclass(frozen=True)
class Footprint:
    figures: Figures

    @property
    def phases(self) -> dict[str, float]:
        """MiB. Only a job with `samples` generates."""
        peaks = {phase: self.figures[phase] for phase in PHASES if self.figures[phase]}
        peaks |= {phase: max(peaks[phase], self.figures[part]) for phase, part in IN_TOWERS.items()}
        peaks["load"] = max(
            size for key, size in self.figures.items() if key.startswith("load part")
        )
        return {phase: size / 2**20 for phase, size in peaks.items()}

    @property
    def phase(self) -> str:
        phases = self.phases
        return max(phases, key=phases.__getitem__)

    @property
    def peak_mib(self) -> float:
        return self.phases[self.phase]

    @property
    def parts(self) -> dict[str, float]:
        """MiB at the peak."""
        of, phase = self.figures, self.phase
        parts = {"weight shard": of["weights"], "adapters and optimizer": of["state"]}
        parts |= {
            "gathered weights": of[f"{phase} gathered"],
            "activations": 0.0,
            "loss": of[f"{phase} loss"],
        }
        parts["buffers"] = max(of["resting"] - of["weights"] - of["state"], 0)
        rest = "activations" if phase in (*PASSES, "generate") else "buffers"
        parts[rest] += max(self.peak_mib * 2**20 - sum(parts.values()), 0)
        return {name: size / 2**20 for name, size in parts.items()}


@dataclass
class Estimator:
    cluster: FakeCluster
    gauge: StorageGauge
    job: Job
    length: int  # of the longest row
    prompt_tokens: int  # of the longest prompt in `samples`
    measured: dict[str, Figures] = field(default_factory=dict)

    def footprint(self, recipe: Recipe) -> Footprint:
        return Footprint(self._scaled(recipe)[2])

    def worst_lengths(self, recipe: Recipe) -> list[int]:
        """Of the rows of the largest micro-batch."""
        return replace(self.job, recipe=recipe).worst_lengths(self.length)[0]

    def host_bytes_a_token(self, recipe: Recipe) -> float:
        """Of a rank, where activations are offloaded."""
        return host_bytes_per_token(recipe, self.job.checkpointed_values)

    def blocks_rehearsed(self, recipe: Recipe) -> int:
        """For each setting that is tried: all of them, where the figures do not scale."""
        return sum(map(len, self._scaled(recipe)[1] or ())) or getattr(
            self.job.base.text_config, "num_hidden_layers", 0
        )

    def resized(self, recipe: Recipe, rows: int, length: int) -> float:
        """The peak in MiB with another micro-batch, at the cost of one shallow rehearsal."""
        shallow, small, full = self._scaled(recipe)
        groups = self.cluster.ranks.size // recipe.zero.sequence_parallel
        batch: Changes = {
            "train.micro_batch": rows,
            "train.global_batch": max(rows * groups, min(recipe.train.global_batch, 2)),
        }
        batch["memory.pairs_apart"] = (
            self.sequences_at_once(recipe) < recipe.objective.sequences or None
        )
        batch |= {"train.micro_batch_tokens": None, "data.max_length": length}
        before = self._measure(shallow, small)
        after = self._measure(shallow.changed(batch), small, length)
        ratio = rows * length / sum(self.worst_lengths(recipe))
        held = (
            full["resting"] - before["resting"]
        )  # the other blocks' weights; the rest of theirs is activations
        peaks = [
            after[phase] + held + ratio * (full[phase] - before[phase] - held)
            for phase in (*PASSES, *IN_TOWERS.values())
            if full[phase]
        ]
        others = [size for phase, size in Footprint(full).phases.items() if phase not in PASSES]
        return max(max(peaks) / 2**20, *others)

    def sequences_at_once(self, recipe: Recipe) -> int:
        """Of one of the longest rows."""
        batching = replace(self.job, recipe=recipe).execution.batching
        return 1 if batching.splits_pairs(self.length * batching.sequences) else batching.sequences

    def _scaled(self, recipe: Recipe) -> tuple[Recipe, Kept | None, Figures]:
        """The recipe and the blocks that were rehearsed, and the figures for the whole model."""
        scaling, depth = (
            scaling_of(self.job.base.config),
            getattr(self.job.base.text_config, "num_hidden_layers", 1),
        )
        plain = min(recipe.memory.plain_blocks, depth)
        # Nothing scales where a weight stays for reuse over many blocks, or adapters may sit on chosen blocks.
        uneven = (
            recipe.adapter.init_from or recipe.adapter.names_blocks or recipe.zero.reuse_distance
        )
        if not scaling or uneven or (plain and len(scaling.small) > 1):
            return recipe, None, self._measure(recipe, None)
        # Whether the adapters stay whole goes by their size in the whole model.
        for resident in True, False:
            whole = resident and recipe.zero.resident_adapters is not False
            shallow = recipe.changed({"zero.resident_adapters": whole, "memory.plain_blocks": 0})
            figures = base = self._measure(shallow, scaling.small)
            for deeper, times in scaling.deeper:
                figures = _moved(figures, base, self._measure(shallow, deeper), times)
            if layout_for(recipe, self.job.ranks).keeps_adapters_whole(figures["adapters"]):
                break
        if plain:
            deeper = scaling.deeper[0][0]
            one, two = (
                self._measure(shallow.changed({"memory.plain_blocks": n}), deeper) for n in (1, 2)
            )
            figures = _moved(
                _moved(figures, self._measure(shallow, deeper), one, 1), one, two, plain - 1
            )
        return shallow, scaling.small, figures

    def _measure(self, recipe: Recipe, blocks: Kept | None, length: int | None = None) -> Figures:
        key, length = f"{blocks} {length} {recipe.model_dump_json()}", length or self.length
        if key not in self.measured:
            base = replace(self.job.base, config=with_only(self.job.base.config, blocks or []))
            self.measured[key] = self._rehearse(replace(self.job, recipe=recipe, base=base), length)
        return self.measured[key]

    def _rehearse(self, job: Job, length: int) -> Figures:
        gauge, traffic, ranks = self.gauge, self.cluster.traffic, self.cluster.ranks.size
        gauge.restart()
        tuner = Tuner(job, self.cluster.ranks, meter := Meter(CPU, gauge))
        head = head_of(tuner.model)
        marks: list[Counter[str]] = []
        vars(tuner.passes)["accumulate"] = partial(
            _marking_first_pass, tuner, tuner.passes.accumulate, marks, traffic
        )
        head.register_forward_pre_hook(lambda *_: setattr(gauge, "label", "loss"))
        head.register_forward_hook(lambda *_: setattr(gauge, "label", "other"))
        if job.modality.most_media:
            _part_the_passes(tuner.sharded.inner, meter)
        tuner.try_longest(length)
        marks.append(traffic.copy())
        with patch.object(
            tuner.engine, "step", partial(_marking, tuner.engine.step, marks, traffic)
        ):
            tuner.step(
                [job.worst_case(2)] * (ranks // job.execution.batching.context_parallel_size)
            )
        figures = _of_a_step(
            job, ranks, length, marks[2] - marks[1], marks[-1] - marks[-2], traffic - marks[-1]
        )
        figures |= _holdings(tuner) | {"resting": meter.live, "host": meter.host}
        meter.enter("save")
        state = tuner.sharded.state
        state.read(max(state.shapes, key=lambda name: state.shapes[name].numel()))
        meter.enter("rest")
        generate_blank(tuner, self.prompt_tokens)
        figures |= {f"load part {index}": peak for index, peak in enumerate(meter.load_peaks)}
        for phase in *PHASES, *IN_TOWERS.values():
            figures[phase], (_, at_peak) = (
                meter.peaks.get(phase, 0),
                gauge.peaks.get(phase, (0, {})),
            )
            figures |= {f"{phase} {label}": at_peak.get(label, 0) for label in ("gathered", "loss")}
        tuner.close()
        return figures


def _part_the_passes(model: nn.Module, meter: Meter) -> None:
    def at_first_block(block: nn.Module, args: tuple) -> None:
        if meter.phase == "forward":
            meter.phase = IN_TOWERS["forward"]
            meter.enter("forward")
            if args and args[0].requires_grad:
                args[0].register_hook(lambda grad: meter.enter(IN_TOWERS["backward"]))

    of_towers = tower_blocks(model)
    next(block for block in find_blocks(model) if block not in of_towers).register_forward_pre_hook(
        at_first_block
    )


def _marking(call: Callable[[], None], marks: list[Counter[str]], traffic: Counter[str]) -> None:
    marks.append(traffic.copy())
    call()


def _marking_first_pass(
    tuner: Tuner,
    accumulate: Callable,
    marks: list[Counter[str]],
    traffic: Counter[str],
    *args: object,
    **options: object,
) -> object:
    """After ZeRO's own hook, whose collectives check its order of prefetches only once in a run."""
    passes: list[Counter[str]] = []
    with tuner.engine.module.register_forward_pre_hook(lambda *_: passes.append(traffic.copy())):
        result = accumulate(*args, **options)
    marks.append(passes[0])
    return result


def _of_a_step(
    job: Job, ranks: int, length: int, worst: Counter, last: Counter, update: Counter
) -> Figures:
    """For a global batch of the longest rows, from the worst micro-batch, a short last one, and the update."""
    recipe, sequences = job.recipe, job.execution.batching.sequences
    steps = job.execution.batching.split([length * sequences] * recipe.train.global_batch, ranks)
    tokens = length * sum(max(map(len, step)) for step in steps)
    share = tokens / sum(job.worst_lengths(length)[0])
    sent = (
        "bytes",
        "across nodes",
        "collectives",
        "shards",
    )  # below stage 2, only the last micro-batch reduces
    apart = sequences > 1 and job.execution.batching.splits_pairs(length * sequences)
    last = worst if apart else last  # a short pair goes whole
    figures: Figures = {
        key: (len(steps) - 1) * worst[key] + last[key] + update[key] for key in sent
    }
    figures |= {
        "flops": share * worst["flops"],
        "operations": len(steps) * worst["operations"] + update["operations"],
    }
    # Forward passes of their own: to count the routes, to score the reference, and both policies for KTO's divergence.
    more = bool(recipe.train.router_aux_loss_coef and (steps[1:] or apart)) + 2 * (
        recipe.objective.kind == "kto"
    )
    more += recipe.objective.has_reference
    figures = {
        key: value * (1 + more / ((2 if key in sent else 3) + apart / 2))
        for key, value in figures.items()
    }
    inputs = (
        2
        * tokens
        * sequences
        * checkpointed_values(job.base.text_config)
        * DTYPES[recipe.model.dtype].itemsize
    )
    figures["copied"] = figures["shards"] if recipe.zero.offload_params else 0
    figures["copied"] += (
        inputs / recipe.zero.sequence_parallel if recipe.memory.offload_activations else 0
    )
    return figures


def _holdings(tuner: Tuner) -> Figures:
    """What a rank holds on its device between steps, and the model's size."""
    zero, parameters = tuner.recipe.zero, list(tuner.model.parameters())

    def held(parameter: nn.Parameter) -> int:
        on_device = is_sharded(parameter) and not zero.offload_params
        tensors = [parameter, shard_of(parameter)] if on_device else [parameter]
        return sum(
            {tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values()
        )  # one rank's shard is the whole

    def whole(module: nn.Module) -> int:
        return sum(full_shape(p).numel() * p.itemsize for p in module.parameters())

    stepped = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for t in host_tensors(tuner.engine)
    }
    own = sum(p.nbytes for p in stepped_tensors(tuner.engine) if any(p is q for q in parameters))
    adapters = [p for p in parameters if p.requires_grad and tuner.recipe.adapter.method != "none"]
    state = sum(map(held, adapters)) + (
        0 if zero.offload_optimizer else sum(stepped.values()) - own
    )
    return {
        "weights": sum(map(held, parameters)) - sum(map(held, adapters)),
        "state": state,
        "adapters": tuner.sharded.adapter_bytes,
        "whole": whole(tuner.model),
        "window": max(map(whole, (head_of(tuner.model), *find_blocks(tuner.model)))),
        "trainable": sum(full_shape(p).numel() for p in parameters if p.requires_grad),
    }


def _moved(figures: Figures, start: Figures, end: Figures, times: float) -> Figures:
    return {key: value + times * (end[key] - start[key]) for key, value in figures.items()}
