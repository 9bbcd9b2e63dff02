"""Plants faults of the CUDA path in a copy of the package, one at a time.

The GPU tests that CI runs must find each.

python benchmarks/planted_faults.py [NAME ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The file, its right text, and the wrong one.
FAULTS = {
    "no stream wait in offload": (
        "cluster/offload.py",
        "        self._finish_copy()\n        self.held = self.returning = None",
        "        self.held = self.returning = None",
    ),
    "no stream wait in a gather": (
        "zero/units.py",
        "with beside_compute(self.stream) as self.waits:",
        "self.waits = []\n        with torch.cuda.stream(self.stream):",
    ),
    "no wait for a collective": (
        "zero/units.py",
        "    return work.wait\n",
        "    return lambda: work\n",
    ),
    "a tensor left on the CPU": (
        "objectives/policy.py",
        "self.on_device(labels.view(-1)[local_places])",
        "labels.view(-1)[local_places]",
    ),
    "an item() in a layer": (
        "model/adapters/lora.py",
        "    output = layer.base_layer.with_update(",
        "    x.sum().item()\n    output = layer.base_layer.with_update(",
    ),
}


def is_found(name):
    file, right, wrong = FAULTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        for folder in "safetune", "recipes", "tests":
            shutil.copytree(ROOT / folder, Path(scratch, folder))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        path = Path(scratch, "safetune", file)
        source = path.read_text()
        assert source.count(right) == 1, f"{file} has changed, so this fault must be planted anew"
        path.write_text(source.replace(right, wrong))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--exitfirst",
            "--tb=short",
            "tests/jobs/test_gpu_jobs.py",
        ]
        env = os.environ | {"PYTHONPATH": scratch, "CI": "true"}
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    found = done.returncode == 1
    causes = [line[1:].strip() for line in done.stdout.splitlines() if line.startswith("E ")]
    telling = [
        line
        for line in causes
        if any(word in line for word in ("order them", "Error:", "moves without"))
    ]
    print(
        f"{'found ' if found else 'MISSED'} {name}: {telling[-1][:300] if telling else ''}",
        flush=True,
    )
    return found


if __name__ == "__main__":
    found = [is_found(name) for name in sys.argv[1:] or FAULTS]
    sys.exit(not all(found))
