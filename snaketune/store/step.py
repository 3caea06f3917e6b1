"""A step, its inputs, and the key that follows from them."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

from snaketune.files import hash_json


@dataclass(frozen=True)
class Made:
    """An earlier step's output, or one folder in it."""

    product: str
    folder: str = ""

    @property
    def identity(self) -> str:
        return f"{self.product}/{self.folder}"


@dataclass(frozen=True)
class Local:
    """A user's file or folder, known by its content."""

    path: str
    digest: str
    files: list[str] | None = None
    """The files of a folder that count. By default all that are not hidden."""

    @property
    def identity(self) -> str:
        return self.digest


Input = Made | Local


@dataclass(frozen=True)
class Step:
    name: str
    """Unique in a plan, and safe in a path or command."""
    kind: str
    """Names the product's folder and the rule that builds it."""
    version: int
    """Raised by hand when the same settings and inputs would give another result."""
    settings: dict[str, Any]
    inputs: dict[str, Input]
    options: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, Made] = field(default_factory=dict)
    """Products that the job runs with, such as an environment. They are not in the key."""
    parts: int = 1
    repeatable: bool = True
    """A rebuild gives the same bytes, so it need not be followed by a check of its followers."""

    @cached_property
    def product(self) -> str:
        """The product's folder name. Changing how it is computed orphans every store."""
        inputs = {name: source.identity for name, source in self.inputs.items()}
        return f"{self.kind}-{hash_json([self.kind, self.version, self.settings, inputs])[:20]}"

    @property
    def parents(self) -> list[str]:
        return [source.product for source in self.inputs.values() if isinstance(source, Made)]

    @property
    def needs(self) -> list[str]:
        return [*self.parents, *(tool.product for tool in self.tools.values())]

    def output(self, folder: str = "") -> Made:
        return Made(self.product, folder)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        inputs = {
            name: Made(**source) if "product" in source else Local(**source)
            for name, source in fields["inputs"].items()
        }
        tools = {name: Made(**tool) for name, tool in fields["tools"].items()}
        rebuilt: dict[str, Any] = {**fields, "inputs": inputs, "tools": tools}
        return cls(**rebuilt)
