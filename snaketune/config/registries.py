"""The names of images in registries."""

import re
from dataclasses import dataclass
from typing import Self

DOCKER_HUB = "docker.io"
_NAME = re.compile(
    r"(?:(?P<registry>localhost|[\w-]+(?:\.[\w-]+)+|[\w.-]+:\d+)[/#])?"
    r"(?P<repository>[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    version: str
    """A tag after `:`, or a digest after `@`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read Docker's form, or enroot's `REGISTRY#NAME`."""
        if not (match := _NAME.fullmatch(text.removeprefix("docker://"))):
            raise ValueError("an image in a registry is written REGISTRY/NAME:TAG, with no login")
        registry, repository = match["registry"] or DOCKER_HUB, match["repository"]
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        version = f"@{match['digest']}" if match["digest"] else f":{match['tag'] or 'latest'}"
        return cls(registry, repository, version)

    @classmethod
    def parse_destination(cls, text: str) -> Self:
        reference = cls.parse(text)
        # Or a name with its registry forgotten would be published on Docker Hub.
        if not text.removeprefix("docker://").startswith(reference.registry) or "@" in text:
            raise ValueError("push must name its registry, as in REGISTRY/NAME:TAG")
        return reference

    @property
    def is_on_loopback(self) -> bool:
        """Docker speaks plain HTTP to such a registry, and we tell the other tools to."""
        return self.registry.partition(":")[0] in ("localhost", "127.0.0.1")

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{self.version}"
