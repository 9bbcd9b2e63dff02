"""The `hardware` section of a recipe."""

from pydantic import Field

from safetune.recipe.section import Section


class HardwareSection(Section):
    """The hardware that a job is planned for, and the rates behind the estimate of its time."""

    gpu: str | None = None
    """The GPU that the recipe is planned for: a name such as `a100-80` or `rtx3080`, or an amount
    of memory such as `16GiB`."""
    num_gpus: int | None = Field(None, ge=1)
    """The number of GPUs that the recipe is written for, over all nodes."""
    gpus_per_node: int = Field(8, ge=1)
    """The number of GPUs in one node. A plan for more GPUs than this spans several nodes."""
    tflops: float | None = Field(None, gt=0)
    """The TFLOPS that one GPU sustains in matrix multiplications, used to estimate time. If unset,
    the [built-in figure for the GPU](gpus.md) is used."""
    memory_gb_per_s: float | None = Field(None, gt=0)
    """The GB per second that one GPU's kernels read and write in its own memory, used to estimate
    time. If unset, the built-in figure is used."""
    link_gb_per_s: float | None = Field(None, gt=0)
    """The GB per second that one GPU sends in all-gathers within its node, used to estimate time.
    If unset, the built-in figure is used."""
    network_gb_per_s: float | None = Field(None, gt=0)
    """The GB per second that one GPU sends in all-gathers across nodes, used to estimate time. If
    unset, the built-in figure is used."""
    offload_gb_per_s: float | None = Field(None, gt=0)
    """The GB per second that one GPU copies from host memory, used to estimate time. If unset, the
    built-in figure is used."""
    disk_gb_per_s: float | None = Field(None, gt=0)
    """The GB per second that each GPU reads from disk while all of its node's do, used to estimate
    time. If unset, a node's GPUs share 3."""
    operations_per_s: float | None = Field(None, gt=0)
    """The number of GPU operations that Python can launch per second, used to estimate time. If
    unset, the built-in figure is used."""
