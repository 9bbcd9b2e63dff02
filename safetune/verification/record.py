"""The file that `safetune verify` writes.

It is written anew after each check, so a run that is cut off loses no result.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from safetune.disk import read_json, write_json
from safetune.recipe.schema import Json
from safetune.verification.results import CheckResult

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """The record at `path`. The launcher and the first rank write it, never at the same time."""

    path: Path

    def begin(self, names: Sequence[str], machine: Json) -> None:
        """Start the file with a description of the machine, and these checks pending."""
        values = {
            "format": FORMAT,
            "passed": False,
            **machine,
            "checks": [],
            "pending": list(names),
        }
        write_json(self.path, values)

    def add(self, result: CheckResult) -> None:
        """Store the result of a pending check."""
        values = read_json(self.path)
        values["checks"].append(asdict(result))
        values["pending"].remove(result.name)
        if result.name == "start" and result.figures:  # only a rank can ask torch for its device
            values["device"] = result.figures["device"]
            values["simulated"] = result.figures["simulated"]
        write_json(self.path, values)

    def finish(self, seconds: int) -> Json:
        """Store the verdict and the time that all checks took. Returns the file's content."""
        values = read_json(self.path)
        values["passed"] = all(check["status"] != "FAIL" for check in values["checks"])
        values["seconds"] = seconds
        write_json(self.path, values)
        return values

    def pending(self) -> list[str]:
        """Return the names of the checks that have no result yet."""
        return read_json(self.path)["pending"]

    def results(self) -> list[CheckResult]:
        """Return the results so far, in order."""
        return [CheckResult(**fields) for fields in read_json(self.path)["checks"]]
