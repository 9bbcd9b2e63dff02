"""What a plan tells. These records cross from the child process as JSON, and need no torch."""

from typing import NotRequired, TypedDict

from safetune.recipe.schema import Changes, Json

MIB = 2**20


class Limits(TypedDict, total=False):
    """How far a job could grow on its hardware, and how few GPUs would do."""

    max_micro_batch: int
    max_length: int
    min_gpus: int | None  # None if no number of them would fit it


class TeacherPlan(TypedDict):
    """A teacher's part of a plan. The plan's own peak is the higher of the two here.

    A teacher that stays beside the student counts in both.
    """

    peak_mib: float
    training_peak_mib: float
    offloaded_mib: float
    weight_cache_mib: float
    tokens_per_second: float  # an estimate, of all ranks together
    store_bytes_per_token: int  # that is supervised
    # The most that these can be, or None where the number of steps follows from the data.
    hours: float | None
    store_mib: float | None  # of disk on each node


class Plan(Limits):
    """What `safetune plan --json` prints. Sizes are of one rank, unless they say otherwise."""

    peak_mib: float
    fits: bool
    parts: dict[str, float]  # MiB at the peak, by what they hold
    phase: str  # the one that has the peak
    phases: dict[str, float]  # each phase's peak in MiB
    allowance_mib: int  # for all that is not a tensor
    headroom_mib: int
    target: Json
    micro_batch: int
    micro_batch_tokens: int
    global_batch: int  # rows
    length: int  # of the longest row
    dtype: str
    chosen: Changes  # the recipe keys that the planner has set
    execution: Json  # the `ExecutionPlan` that results
    offloaded_mib: float
    host_mib_per_rank: int
    host_mib_per_node: int
    checkpoint_mib: float
    sent_mib_per_step: float
    collectives_per_step: int
    sent_across_nodes_mib_per_step: float
    copied_mib_per_step: float  # between the host and the device
    read_mib_per_step: float  # of weights, from disk
    spilled_mib_per_step: float  # of activations, to disk and back
    weight_cache_mib: float  # the disk space of the whole model's converted weights
    spill_mib_per_node: float  # the disk space of activations
    operations_per_step: int
    moved_mib_per_step: float  # what those operations read and write
    seconds_per_step: float  # an estimate for rows of `length`, as are the next six
    sampling_seconds_per_step: float  # the part of that which the local sampler takes
    tokens_per_second: float  # of all ranks together
    seconds_by_part: dict[str, float]  # how long each is busy
    exposed_seconds: dict[str, float]  # how long the device waits for the link, host and disk
    bound_by: str
    hours_per_run: float | None
    rates: dict[str, float]
    step_cost: Json  # a `StepCost`, which gives the time of a step on other rows
    quadratic: bool  # whether memory grows with the square of a row's length
    advice: list[str]
    teacher: NotRequired[TeacherPlan]


def training_peak_mib(plan: Plan) -> float:
    """Return the plan's peak, leaving out a teacher's pass."""
    if "teacher" in plan:
        return plan["teacher"]["training_peak_mib"]
    return plan["peak_mib"]
