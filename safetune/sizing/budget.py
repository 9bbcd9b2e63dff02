"""Chooses a job's settings by its memory budget. The global batch, and so the results, stay."""

from safetune.recipe.schema import Changes
from safetune.sizing.fastest import fastest_settings
from safetune.sizing.leaner import leaner_defaults, settings_that_fit
from safetune.sizing.search import Search


def choose_settings(search: Search) -> Changes:
    """Return the changes to the recipe that the job is to run with.

    | The job as it is | No `memory.budget`            | With one                       |
    | ---------------- | ----------------------------- | ------------------------------ |
    | fits             | no changes                    | the fastest settings that fit  |
    | does not fit     | leaner defaults, if they help | savings, until the job fits    |
    """
    if not search.recipe.memory.has_limit:
        if search.fits({}, margin=1):
            return {}
        return leaner_defaults(search)
    if search.fits({}):
        return fastest_settings(search)
    return settings_that_fit(search)
