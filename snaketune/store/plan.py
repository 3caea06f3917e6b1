"""The frozen plan of one invocation. Jobs read it, and never the config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from snaketune.files import read_json, write_json
from snaketune.store.step import Step


@dataclass
class Plan:
    run: str
    """Names the invocation."""
    store: Path
    config: dict[str, Any]
    """With defaults filled in and revisions pinned."""
    steps: dict[str, Step]
    """By product, each after its inputs."""
    links: dict[str, tuple[str, str]]
    """Each name in the results folder, with its product and its path in that product's output."""
    goals: list[str] = field(default_factory=list)
    """The products that were asked for."""
    redo: list[str] = field(default_factory=list)
    """The products to build again even if they are valid."""
    waits: dict[str, list[str]] = field(default_factory=dict)
    """The steps that will run, by name, each with the steps that it waits for."""

    def step(self, name: str) -> Step:
        return next(step for step in self.steps.values() if step.name == name)

    def write(self, path: Path) -> None:
        steps = [step.to_json() for step in self.steps.values()]
        write_json(path, vars(self) | {"store": str(self.store), "steps": steps})

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = read_json(path)
        steps = {step.product: step for step in map(Step.from_json, fields["steps"])}
        return cls(**fields | {"store": Path(fields["store"]), "steps": steps})
