"""Chooses a job's settings by its memory budget. The global batch, and so the results, stay."""

from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes
from safetune.sizing.fastest import faster_settings
from safetune.sizing.from_disk import settings_for_disk
from safetune.sizing.leaner import leaner_defaults, settings_that_fit
from safetune.sizing.sampling import larger_sampler_batch, smaller_sampler_batch
from safetune.sizing.search import Search


def choose_settings(search: Search) -> Changes:
    """Return the changes to the recipe that the job is to run with.

    | `memory.budget`  | With memory to spare             | If nothing fits               |
    | ---------------- | -------------------------------- | ----------------------------- |
    | `min`            | no changes                       | leaner defaults, if they help |
    | unset, on a GPU  | the smallest of the fast layouts | the same                      |
    | a size or `auto` | the fastest layout               | savings, until the job fits   |

    A job with its weights on disk first gets as many tokens for each read of them as fit. The
    local sampler first takes no more than fits, and at last the memory that is left to spend.
    """
    changes = smaller_sampler_batch(search)
    changes |= _settings_for_training(search.changed(changes))
    return changes | larger_sampler_batch(search, changes)


def _settings_for_training(search: Search) -> Changes:
    if not search.recipe.zero.weights_on_disk:
        return _settings_by_budget(search)
    changes = settings_for_disk(search)
    return changes | _settings_by_budget(search.changed(changes))


def _settings_by_budget(search: Search) -> Changes:
    memory = search.recipe.memory
    if memory.budget != LEAN:
        faster = faster_settings(search)
        if faster is not None:
            return faster
    if memory.has_limit:
        return settings_that_fit(search)
    return leaner_defaults(search)
