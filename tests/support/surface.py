"""Prints what users' programs, commands and recipes can rely on.

released.json is its output at commit 411d449, cut down to the names that the docs show.
"""

import dataclasses
import inspect
import json
import sys

import typer

import safetune
from safetune.cli.commands import app
from safetune.recipe.load import KEYS

MEMBERS = "batches", "step", "evaluate", "generate", "save", "close"


def parameters(function):
    """Return each parameter in order, as its name and, where that is plain data, its default."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        if isinstance(parameter.default, int | float | str | tuple):
            listed.append([parameter.name, repr(parameter.default)])
        else:
            listed.append([parameter.name])
    return listed


def fields(record):
    return [field.name for field in dataclasses.fields(record)]


def of_the_package():
    """Return the names, commands, flags, keys and functions of the package."""
    flags = {}
    arguments = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments[name] = []
        for parameter in command.params:
            flags |= {f"{name} {flag}": True for flag in parameter.opts}
            if parameter.param_type_name == "argument":
                arguments[name].append(parameter.name)
    verbs = [name for name in [*safetune.__all__, "eval"] if name.islower()]
    return {
        "__all__": dict.fromkeys(safetune.__all__, True),
        "flags": flags,
        "commands": arguments,
        "keys": {key: repr(field.default) for key, field in KEYS.items()},
        "functions": {name: parameters(getattr(safetune, name)) for name in verbs},
    }


def of_a_job(recipe):
    """Return the members of what `safetune.prepare` gives, and the keys of a plan."""
    job = safetune.prepare(recipe)
    batch = next(job.batches())
    step = job.step(batch)
    parts = {name: getattr(job, name) for name in ("model", "tokenizer", "recipe", "data", "ranks")}
    attributes = list(parts)
    for part in "data", "ranks":
        attributes += [f"{part}.{name}" for name in dir(parts[part]) if not name.startswith("_")]
    surface = {
        "members": {name: parameters(getattr(job, name)) for name in MEMBERS},
        "records": {"row": fields(batch[0]), "step": fields(step)},
        "attributes": dict.fromkeys(attributes, True),
    }
    job.close()
    plan = safetune.plan(recipe, ["data.max_length=16"])
    return surface | {"plan": dict.fromkeys(plan, True)}


if __name__ == "__main__":
    surface = of_the_package() | of_a_job(sys.argv[1])
    lines = [f" {json.dumps(part)}: {json.dumps(names)}" for part, names in surface.items()]
    print("{", ",\n".join(lines), "}", sep="\n")
