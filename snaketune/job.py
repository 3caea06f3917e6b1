"""Where one job of a step reads and writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from snaketune.files import read_json, write_json


@dataclass(frozen=True)
class Job:
    inputs: dict[str, Path]
    """A user's file or folder, or the output folder of an earlier step."""
    output: Path
    """Sealed when the step ends. It may hold what a killed attempt left."""
    state: Path
    """For resuming. It survives restarts for as long as settings and inputs stay the same."""
    cores: int = 1
    part: int = 0
    parts: int = 1
    """The step is spread over this many jobs, which may run at once on different nodes."""
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        """For a job that hands its work to other processes."""
        inputs = {name: str(source) for name, source in self.inputs.items()}
        folders = {"inputs": inputs, "output": str(self.output), "state": str(self.state)}
        write_json(path, vars(self) | folders)

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = read_json(path)
        fields["inputs"] = {name: Path(source) for name, source in fields["inputs"].items()}
        return cls(**fields | {name: Path(fields[name]) for name in ("output", "state")})


Work = Callable[[Job], None]
"""Does one part's share of a step."""

Finish = Callable[[Job], Mapping[str, str] | None]
"""Runs once, after every part. May return known file hashes, by path under `output`."""
