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
    suspects = f"Ranks that reported nothing, and may have hung: {', '.join(map(str, silent))}. "
    return (
        f"Rank {first.rank} on {first.host} waited in vain for another rank. "
        f"{suspects if silent else ''}A hung rank's log ends with where it stood, and the "
        "flight-recorder-N files beside it list each rank's last collectives. If a step is only "
        f"slow, raise train.collective_timeout_seconds.\n{first.details.splitlines()[-1]}\n{where}"
    )
