"""The file that `safetune verify` writes. It is whole after each check, so a run that is cut off loses none."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from safetune.disk import read_json, write_json
from safetune.recipe.schema import Json
from safetune.verification.results import Result

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """The launcher and the first rank write it, and never at the same time."""

    path: Path

    def begin(self, names: Sequence[str], machine: Json) -> None:
        write_json(
            self.path,
            {"format": FORMAT, "passed": False, **machine, "checks": [], "pending": list(names)},
        )

    def add(self, result: Result) -> None:
        values = read_json(self.path)
        values["checks"].append(asdict(result))
        values["pending"].remove(result.name)
        if result.name == "start":  # only a rank can ask torch what its device is
            values |= {
                key: result.figures[key] for key in ("device", "simulated") if key in result.figures
            }
        write_json(self.path, values)

    def finish(self, seconds: int) -> Json:
        values = read_json(self.path)
        values["passed"] = all(check["status"] != "FAIL" for check in values["checks"])
        values["seconds"] = seconds
        write_json(self.path, values)
        return values

    def pending(self) -> list[str]:
        return read_json(self.path)["pending"]

    def results(self) -> list[Result]:
        return [Result(**fields) for fields in read_json(self.path)["checks"]]
