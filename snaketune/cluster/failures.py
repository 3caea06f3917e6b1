"""Why a run of many ranks failed. One rank's error sets off all the others', so order matters."""

import socket
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from snaketune.files import read_json, write_json


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    time: float
    details: str
    is_echo: bool
    """The rank only waited for another, or lost its connection to one."""

    @classmethod
    def now(cls, rank: int, details: str, is_echo: bool) -> Self:
        return cls(rank, socket.gethostname(), time.time(), details.strip(), is_echo)

    def write(self, logs: Path) -> None:
        """Record the failure, unless the rank has already given its own account."""
        if not (path := logs / f"failure-{self.rank}.json").exists():
            write_json(path, asdict(self))


def forget_failures(logs: Path) -> None:
    for path in logs.glob("failure-*.json"):
        path.unlink()


def explain(logs: Path, ranks: int, exit_status: int) -> str:
    failures = [Failure(**read_json(path)) for path in logs.glob("failure-*.json")]
    where = f"Each rank's log is {logs}/rank-N.log."
    if not failures:
        return f"The ranks' launcher ended with status {exit_status}: see its output above. {where}"
    first = min(failures, key=lambda failure: (failure.is_echo, failure.time))
    if not first.is_echo:
        return f"Rank {first.rank} on {first.host} failed first:\n{first.details}\n{where}"
    silent = sorted(set(range(ranks)) - {failure.rank for failure in failures})
    # Under NCCL the first abort ends the rest before they report, so most may be silent.
    suspects = f"Ranks that reported nothing, and may have hung: {', '.join(map(str, silent))}. "
    return (
        f"Rank {first.rank} on {first.host} waited in vain for another rank. "
        f"{suspects if 0 < len(silent) <= len(failures) else ''}Each log ends with where its rank "
        "stood, and the flight-recorder-N files beside them, which `torchfrtrace` reads, list its "
        "last collectives. If a step is only slow, raise train.collective_timeout_seconds.\n"
        f"{first.details.splitlines()[-1]}\n{where}"
    )
