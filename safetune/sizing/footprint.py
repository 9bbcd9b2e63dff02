"""What one rank holds and does in a job. Each figure grows in a straight line with the blocks."""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from safetune.sizing.fake.counts import Counts
from safetune.sizing.records import MIB
from safetune.sizing.timing import StepCost

PASSES = ("forward", "backward")
PHASES = ("load", *PASSES, "optimizer", "save", "generate")
# A pass's peak may lie in a vision tower or after it. The two grow differently with a model's
# depth, so each is measured and scaled as a phase of its own.
IN_TOWERS = {phase: f"{phase} in the towers" for phase in PASSES}
# So is a pass on rows with no image, in a job with images: it does not grow with a tower's depth.
ON_TEXT = {phase: f"{phase} on text alone" for phase in PASSES}
SEPARATE_PASSES = (*IN_TOWERS.values(), *ON_TEXT.values())
# And so are the local sampler's two parts of the phase "generate".
READING_PROMPTS = "reading prompts"
DRAWING_TOKENS = "drawing tokens"
SAMPLING = (READING_PROMPTS, DRAWING_TOKENS)


@dataclass(frozen=True)
class PhasePeak:
    """The most bytes that a phase holds, and two of the parts of those."""

    total: float
    gathered_weights: float
    loss: float


@dataclass(frozen=True)
class Resting:
    """The bytes that a rank holds between steps."""

    total: float  # on the device
    weight_shard: float
    adapters_and_optimizer: float
    offloaded: float  # in host memory


@dataclass(frozen=True)
class ModelSize:
    """The size of the whole model, before it is sharded."""

    total_bytes: float
    adapter_bytes: float
    largest_gather_bytes: float  # of the largest block, or of the head
    trainable_parameters: float
    cached_bytes: float = 0  # of weights on disk that the checkpoint's own files cannot serve


@dataclass(frozen=True)
class Footprint:
    """One rank's memory, and its work in a step on a global batch of the longest rows."""

    peaks: dict[str, PhasePeak]  # of `PHASES`, `SEPARATE_PASSES` and `SAMPLING`. Some are zero
    load_peaks: list[float]  # of each stretch of loading, since these too grow differently
    resting: Resting
    model: ModelSize
    step: Counts
    cost: StepCost

    @property
    def phases_mib(self) -> dict[str, float]:
        """The peak of each phase that occurs. Not every job generates."""
        peaks = {phase: self.peaks[phase].total for phase in PHASES if self.peaks[phase].total}
        for phase in PASSES:
            in_towers = self.peaks[IN_TOWERS[phase]].total
            on_text = self.peaks[ON_TEXT[phase]].total
            if phase in peaks:  # a teacher has no backward pass
                peaks[phase] = max(peaks[phase], in_towers, on_text)
        if self.sampling_peak.total:
            peaks["generate"] = max(self.peaks["generate"].total, self.sampling_peak.total)
        peaks["load"] = max(self.load_peaks)
        return {phase: size / MIB for phase, size in peaks.items()}

    @property
    def sampling_peak(self) -> PhasePeak:
        """That of the local sampler, which is zero if the job has none."""
        return max((self.peaks[stretch] for stretch in SAMPLING), key=lambda peak: peak.total)

    @property
    def peaks_in_sampling(self) -> bool:
        """Whether the local sampler takes more memory than anything else."""
        return self.sampling_peak.total / MIB >= self.peak_mib

    @property
    def peak_phase(self) -> str:
        """The phase that takes the most memory."""
        phases = self.phases_mib
        return max(phases, key=lambda phase: phases[phase])

    @property
    def peak_mib(self) -> float:
        """The most that the rank ever holds on its device."""
        return max(self.phases_mib.values())

    @property
    def offloaded_mib(self) -> float:
        """What the rank keeps in host memory."""
        return self.resting.offloaded / MIB

    @property
    def parts_mib(self) -> dict[str, float]:
        """What the peak consists of."""
        resting = self.resting
        peak = self.peaks[self.peak_phase]
        if self.peaks_in_sampling:
            peak = self.sampling_peak
        parts = {
            "weight shard": resting.weight_shard,
            "adapters and optimizer": resting.adapters_and_optimizer,
            "gathered weights": peak.gathered_weights,
            "activations": 0.0,
            "loss": peak.loss,
            "buffers": max(
                resting.total - resting.weight_shard - resting.adapters_and_optimizer, 0
            ),
        }
        remainder = max(self.peak_mib * MIB - sum(parts.values()), 0)
        if self.peaks_in_sampling:
            parts["the sampler's cache and activations"] = remainder
        elif self.peak_phase in (*PASSES, "generate"):
            parts["activations"] += remainder
        else:
            parts["buffers"] += remainder
        return {name: size / MIB for name, size in parts.items()}

    def with_forward_of(self, copies: list["Footprint"]) -> "Footprint":
        """Return the footprint with the largest working set that these shallow copies have.

        A pass without gradients keeps nothing of a block, so its own does not grow with the depth.
        """
        peaks = dict(self.peaks)
        for phase in ("forward", IN_TOWERS["forward"]):
            largest = max(copies, key=lambda copy: copy.peaks[phase].total - copy.resting.total)
            peak = largest.peaks[phase]
            if peak.total:
                more_weights = self.resting.total - largest.resting.total
                peaks[phase] = replace(peak, total=peak.total + more_weights)
        return replace(self, peaks=peaks)

    def with_other_model(self, other: "Footprint | None") -> "Footprint":
        """Return the footprint beside a model that is loaded second, and runs between the steps."""
        if other is None:
            return self
        held = other.resting.total
        peaks = dict(self.peaks)
        for phase, peak in self.peaks.items():
            if peak.total:
                peaks[phase] = replace(peak, total=peak.total + held)
        its_pass = other.peaks["forward"]
        its_pass = replace(its_pass, total=its_pass.total + self.resting.total)
        peaks["forward"] = max(peaks["forward"], its_pass, key=lambda peak: peak.total)
        resting = replace(
            self.resting,
            total=self.resting.total + held,
            weight_shard=self.resting.weight_shard + other.resting.weight_shard,
            offloaded=self.resting.offloaded + other.resting.offloaded,
        )
        return replace(
            self,
            peaks=peaks,
            load_peaks=[*self.load_peaks, self.resting.total + max(other.load_peaks)],
            resting=resting,
            cost=replace(self.cost, update=self.cost.update + other.cost.update),
        )

    def extrapolated(self, before: "Footprint", after: "Footprint", times: float) -> "Footprint":
        """Return `self + times * (after - before)`, figure by figure."""
        return _extrapolated(self, before, after, times)


def _extrapolated(value: Any, before: Any, after: Any, times: float) -> Any:
    """Extrapolate a number, or all the numbers in a record, dictionary or list."""
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(**_extrapolated(vars(value), vars(before), vars(after), times))
    if isinstance(value, dict):
        return {key: _extrapolated(value[key], before[key], after[key], times) for key in value}
    if isinstance(value, list):
        return [_extrapolated(value[i], before[i], after[i], times) for i in range(len(value))]
    return value + times * (after - before)
