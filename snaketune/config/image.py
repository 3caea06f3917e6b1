"""The `image` keys of the `cluster` section: what a stage runs in."""

import re
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from snaketune.config.registries import Reference
from snaketune.config.section import Section, Text

OWN_IMAGES = ("cuda", "rocm", "cpu")
_DOCKERFILE = re.compile(r"(^|\.)(Dockerfile|Containerfile)(\.|$)", re.IGNORECASE)


class ImageConfig(Section):
    source: Text
    """`cuda`, `rocm` or `cpu` (built from containers/), your own Dockerfile, `docker://NAME:TAG`
    (imported), a ready `.sqsh` file, or `host` for no image."""
    args: dict[Text, str] = Field(default_factory=dict)
    """Values for the Dockerfile's `ARG`s, such as `{TORCH_VERSION: 2.13.0}`."""
    push: Text | None = None
    """The target `image` also pushes the built image here: `REGISTRY/NAME:TAG`."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        fields = {"source": value} if isinstance(value, str) else value
        if isinstance(fields, dict) and isinstance(args := fields.get("args"), dict):
            return fields | {"args": {key: "" if v is None else v for key, v in args.items()}}
        return fields

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.kind not in ("own", "dockerfile") and (self.args or self.push):
            raise ValueError(f"args and push are for an image that is built, not for {self.source}")
        if self.kind == "registry":
            Reference.parse(self.source)
        if self.push:
            Reference.parse_destination(self.push)
        return self

    @property
    def kind(self) -> Literal["host", "own", "registry", "file", "dockerfile"]:
        if self.source == "host":
            return "host"
        if self.source in OWN_IMAGES:
            return "own"
        if self.source.startswith("docker://"):
            return "registry"
        if self.source.endswith((".sqsh", ".squashfs")):
            return "file"
        if _DOCKERFILE.search(PurePath(self.source).name):
            return "dockerfile"
        raise ValueError(
            f"name {', '.join(OWN_IMAGES)}, host, a Dockerfile or a .sqsh file, or put docker:// "
            "before an image in a registry"
        )
