"""The libraries' versions, and what can be known of them without importing them."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

LIBRARIES = "safetune", "torch", "deepspeed", "transformers", "peft", "bitsandbytes"


def installed_version(name: str) -> str | None:
    """Return a package's version. None if it is absent, or runs from a folder uninstalled."""
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def library_versions() -> dict[str, str]:
    """Return the versions that runs and reports record, by package."""
    return {name: installed_version(name) or "unknown" for name in LIBRARIES}


def allocator_variable() -> str:
    """Return the environment variable that configures this torch's CUDA allocator.

    torch 2.9 reads only the older name. Every release reads that one too.
    """
    if _torch_release() >= (2, 11):
        return "PYTORCH_ALLOC_CONF"
    return "PYTORCH_CUDA_ALLOC_CONF"


def allocator_settings() -> str:
    """Return our value for `allocator_variable`."""
    settings = ["expandable_segments:True"]
    # Without the threshold, each offloaded shard pins the next power of two of its size. torch 2.11
    # rejects the key, and before 2.14.1 it can hand out a cached block that is too small
    # (pytorch#192722).
    if _torch_release() >= (2, 14, 1):
        settings.append("pinned_max_round_threshold_mb:1")
    return ",".join(settings)


def _torch_release() -> tuple[int, ...]:
    """A pre-release counts as older than its release, and an unknown version as the oldest."""
    installed = Version(installed_version("torch") or "0")
    if installed.is_prerelease:
        return (*installed.release[:2], -1)
    return installed.release


def dataset_fingerprint(dataset: object) -> str:
    """Return the fingerprint by which `datasets` finds a data set's cache."""
    return vars(dataset)["_fingerprint"]
