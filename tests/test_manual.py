"""The commands in the README and the docs work, also from a wheel."""

import os
import re
import shlex
import socket
import subprocess
import sys

import pytest
import typer
from support import hub, jobs

from safetune.cli.commands import app
from safetune.recipe.load import load_recipe

PAGES = {
    path.stem: path.read_text() for path in [jobs.ROOT / "README.md", *jobs.ROOT.glob("docs/*.md")]
}
ENV = {"PATH": f"{jobs.BIN}:{os.environ['PATH']}"}
SHOWN = {"README": "llama30b_qlora .* fits", "nodes": "128 × a100-40", "recipes": "lr: 0.0001"}


def run_blocks(page, folder):
    return run_script("\n".join(re.findall(r"```bash\n(.*?)```", PAGES[page], re.S)), folder)


def run_script(script, folder, env=None):
    """A server gets a free port, and is stopped even if a later command fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = re.sub(r"\b8000\b", str(probe.getsockname()[1]), script)
    done = subprocess.run(
        ["bash", "-ec", f"trap 'jobs -p | xargs -r kill' EXIT\n{script}"],
        cwd=folder,
        env=os.environ | ENV | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    "page", [name for name, text in PAGES.items() if "```bash" in text and name != "walkthrough"]
)
def test_a_pages_commands_run(page, tmp_path):
    assert re.search(SHOWN[page], run_blocks(page, tmp_path).stdout, re.S | re.I)


def test_commands_for_gpus_name_real_verbs_flags_recipes_and_keys():
    verbs = typer.main.get_command(app).commands
    lines = [
        line
        for text in PAGES.values()
        for line in re.findall(r"(?m)(?:^|`)safetune ([a-z]+\b[^`#\n]*)", text)
    ]
    commands = [
        shlex.split(line.replace("[", "").replace("]", "")) for line in lines if "'" not in line
    ]
    assert len(commands) > 30
    for verb, *words in commands:
        flags = {flag for parameter in verbs[verb].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags
        for name in filter(re.compile(r"(llama|gpt2)\w+$").match, words):
            load_recipe(name, [word for word in words if "=" in word])


def test_the_walk_through_and_then_the_quickstart_from_a_wheel_offline(tmp_path):
    done = run_blocks("walkthrough", tmp_path)
    assert re.search(r"Exact match +0.0000 +(1|0.[5-9])", done.stdout)
    team = "(billing|technical)"
    assert re.search(f"\n{team}\n{team}\n", done.stdout)  # the chat
    assert re.findall(rf"(\w+) says '{team}'", done.stdout)[0][0] == "tickets"
    assert (tmp_path / "router/model.safetensors").exists()
    assert (tmp_path / "runs/tickets/report.html").exists()
    assert re.search(r"revision: [0-9a-f]{40}", (tmp_path / "runs/tickets/recipe.yaml").read_text())
    first, *_, last = jobs.metrics(tmp_path / "runs/preferences")
    assert first["loss"] == pytest.approx(0.6931, abs=1e-4) and last["reward_accuracy"] == 1
    assert "Warning" not in done.stderr and "\x1b" not in done.stdout

    # This one is not marked as `bash`, since it needs the reader's account.
    [push] = re.findall(r"(?m)^safetune push .*", PAGES["walkthrough"])
    with hub.serving() as port:
        run_script(push, tmp_path, hub.environment(port))
    card = hub.Hub.pushed["README.md"].decode()
    assert hub.Hub.private and "emails.csv (share 0.7); calls.csv (share 0.3)" in card
    assert re.search(r"(?s)revision:\*\* [0-9a-f]{40}.*\| Exact match \| 0.0000 \|", card)

    site, empty = tmp_path / "site", tmp_path / "empty"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, jobs.ROOT],
        check=True,
    )
    assert len(list(site.glob("safetune/recipes/baselines/*"))) == len(
        list(jobs.ROOT.glob("recipes/*.yaml"))
    )
    empty.mkdir()
    # The walk-through has cached the model.
    options = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    done = jobs.safetune(
        "train", "quickstart", "train.steps=1", "memory.preflight=false", "--num_gpus=1", **options
    )
    assert re.search(r"Prompt: .*Before: .*After: ", done.stdout, re.S)
    assert str(site) in (empty / "runs/quickstart/recipe.yaml").read_text()
