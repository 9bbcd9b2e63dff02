"""Where this process stands among a job's ranks.

No other file reads or writes a launcher's environment variables.
"""

import os
import sys
from dataclasses import dataclass

VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "CROSS_SIZE"


@dataclass(frozen=True)
class Topology:
    """What the launcher's variables say. The defaults describe a lone process."""

    rank: int = 0
    local_rank: int = 0
    size: int = 1
    local_size: int | None = None  # the ranks on this node, where the launcher says
    launched: bool = False  # whether a launcher started this process
    siblings: bool = False  # one process started all ranks, and offers them no store
    # The processes above this one. DeepSpeed's command starts a launcher, which starts the ranks.
    launchers: int = 1
    restarts: int = 0  # how often torchrun has started the job again

    def variables(self) -> dict[str, str]:
        """Return the environment variables for a child, or for DeepSpeed, which reads them too."""
        variables = {
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "WORLD_SIZE": str(self.size),
        }
        if self.local_size:
            variables["LOCAL_WORLD_SIZE"] = str(self.local_size)
        return variables


def topology() -> Topology:
    """Read this process's place from its environment. It needs no process group."""
    env = os.environ
    local_size = int(env.get("LOCAL_SIZE") or env.get("LOCAL_WORLD_SIZE") or 0)
    under_deepspeed = "CROSS_SIZE" in env
    return Topology(
        rank=int(env.get("RANK", 0)),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        size=int(env.get("WORLD_SIZE", 1)),
        local_size=local_size or None,
        launched="RANK" in env and "WORLD_SIZE" in env,
        siblings=env.get("LOCAL_SIZE", "") == env.get("WORLD_SIZE"),
        launchers=2 if under_deepspeed else 1,
        restarts=int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )


def is_first_rank() -> bool:
    """Whether this is rank 0, or a process that no launcher started."""
    return topology().rank == 0


def tell(message: str) -> None:
    """Print one line for the user on stderr, however many ranks call this."""
    if is_first_rank():
        print(message, file=sys.stderr, flush=True)
