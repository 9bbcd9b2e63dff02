"""Prints what users' programs, commands and recipes can rely on. released.json is its output at commit 411d449."""

import dataclasses
import inspect
import json
import sys

import typer

import safetune
from safetune.cli import app
from safetune.recipe.load import KEYS

MEMBERS = "batches", "step", "evaluate", "generate", "save", "close"


def parameters(function):
    """In order, each with its default where that is plain data."""
    listed = inspect.signature(function).parameters.values()
    plain = int | float | str | tuple
    return [
        [each.name, *([repr(each.default)] if isinstance(each.default, plain) else [])]
        for each in listed
    ]


def fields(record):
    return [field.name for field in dataclasses.fields(record)]


def of_the_package():
    commands = typer.main.get_command(app).commands
    verbs = {
        name: getattr(safetune, name) for name in [*safetune.__all__, "eval"] if name.islower()
    }
    return {
        "__all__": dict.fromkeys(safetune.__all__, True),
        "flags": {
            f"{name} {flag}": True
            for name in commands
            for each in commands[name].params
            for flag in each.opts
        },
        "commands": {
            name: [each.name for each in command.params if each.param_type_name == "argument"]
            for name, command in commands.items()
        },
        "keys": {key: repr(field.default) for key, field in KEYS.items()},
        "functions": {name: parameters(verb) for name, verb in verbs.items()},
    }


def of_a_job(recipe):
    job = safetune.prepare(recipe)
    batch = next(job.batches())
    records = {"row": batch[0], "step": job.step(batch), "data": job.data, "ranks": job.ranks}
    parts = {name: getattr(job, name) for name in ("model", "tokenizer", "recipe", "data", "ranks")}
    attributes = [
        f"{name}.{each}"
        for name in ("data", "ranks")
        for each in dir(parts[name])
        if each[0] != "_"
    ]
    found = {
        "members": {name: parameters(getattr(job, name)) for name in MEMBERS},
        "records": {name: fields(records[name]) for name in ("row", "step")},
        "attributes": dict.fromkeys([*parts, *attributes], True),
    }
    job.close()
    return found | {"plan": dict.fromkeys(safetune.plan(recipe, ["data.max_length=16"]), True)}


if __name__ == "__main__":
    found = of_the_package() | of_a_job(sys.argv[1])
    print(
        "{\n"
        + ",\n".join(f" {json.dumps(part)}: {json.dumps(names)}" for part, names in found.items())
        + "\n}"
    )
