"""What a stage is. Each package declares its own in its stages.py; docs/extending.md shows how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

from snaketune.config.cluster import ClusterConfig
from snaketune.config.image import ImageConfig
from snaketune.config.section import Section
from snaketune.job import Job
from snaketune.store.step import Input, Local, Made, Step


@dataclass(frozen=True)
class Sizes:
    """What is known before anything is downloaded, to estimate disk space from."""

    of: Callable[[Input], int]
    """In bytes, or 0 for an input that is yet to be computed."""
    model: Input
    model_config: dict[str, Any]
    is_quantised: bool


class Stage(Section):
    """One kind of work. An instance, with its inputs and settings, is one step of a run.

    A field is an input if it holds an `Input`, or a dict of them by role. Every other field is a
    setting, and is in the key unless its type says otherwise.
    """

    kind: ClassVar[str]
    """Names the product's folder."""
    target: ClassVar[str | None] = None
    """The Snakemake target that it belongs to."""
    version: ClassVar[int] = 1
    revision: ClassVar[int] = 1
    repeatable: ClassVar[bool] = True
    """store/step.py explains these three."""
    resources: ClassVar[str | None] = None
    """The key of `cluster.stages` that gives its resources and image. None is the login node."""
    sharded: ClassVar[bool] = False
    """Whether its work is spread over that key's `jobs`."""
    guards_training: ClassVar[bool] = False
    """Whether training waits for it, since it finds mistakes that should cost no GPU-hours."""
    imports: ClassVar[tuple[str, ...]] = ()
    """The packages that a user's own image needs for it."""

    def run(self, job: Job) -> None:
        """Do this job's share. Import heavy libraries here, since planning loads every stage."""
        raise NotImplementedError

    def finish(self, job: Job) -> Mapping[str, str] | None:
        """Runs once, after every share. May return known file hashes, by path under the output."""
        return None

    def check_host(self, cluster: ClusterConfig) -> None:
        """Raise, before any job queues, if this machine shows that the step cannot work."""

    def disk_bytes(self, sizes: Sizes) -> int:
        """An estimate of the product's size, or 0 for none."""
        return 0

    def image(self, cluster: ClusterConfig) -> ImageConfig | None:
        return cluster.image_for(self.resources) if self.resources else None

    def needed_imports(self) -> list[str]:
        return ["numpy", "pydantic", "xxhash", *self.imports]

    @property
    def starts_on_host(self) -> bool:
        """Whether the job itself stays outside its image, and starts programs in it."""
        return False

    @property
    def set_up_key(self) -> str | None:
        """Steps that agree in this are done in turn by one job, and share its `set_up`."""
        return None

    @property
    def environment(self) -> dict[str, str | None]:
        """Variables for its job, where the config gives them no value. None unsets one."""
        return {}

    @property
    def layout(self) -> dict[str, Any]:
        """The devices that a job of it has, from the fields of these names."""
        return self.model_dump(include={"device", "gpus", "nodes", "ranks_per_node"})

    def key(self) -> dict[str, Any]:
        """The keys of a field called `settings` count as the stage's own."""
        key = super().key()
        own = {name: value for name, value in key.items() if name not in self.input_fields()}
        return own.pop("settings", {}) | own

    @classmethod
    def input_fields(cls) -> list[str]:
        kinds = (Input, Input | None, dict[str, Input])
        return [name for name, field in cls.model_fields.items() if field.annotation in kinds]

    def inputs(self, field: str | None = None) -> dict[str, Input]:
        """By role: those of one field, or all."""
        found: dict[str, Input] = {}
        for name in [field] if field else self.input_fields():
            value = getattr(self, name)
            found |= {name: value} if isinstance(value, Made | Local) else value or {}
        return found

    def located(self, paths: Mapping[str, Path]) -> Self:
        """With each input's `path` set to where the job finds it."""
        changes: dict[str, Any] = {}
        for name in self.input_fields():
            found = {k: replace(v, path=paths[k]) for k, v in self.inputs(name).items()}
            changes[name] = found if isinstance(getattr(self, name), dict) else found.get(name)
        return self.model_copy(update=changes)

    def step(self, name: str) -> Step:
        """As the store and the frozen plan hold it."""
        cls = type(self)
        return Step(
            *(name, self.kind, self.version, self.key(), self.inputs()),
            layout=self.layout,
            repeatable=self.repeatable,
            revision=self.revision,
            set_up_key=self.set_up_key,
            stage=f"{cls.__module__}:{cls.__name__}",
            fields=self.model_dump(mode="json"),
        )

    @staticmethod
    def class_of(step: Step) -> "type[Stage]":
        found: type[Stage] = resolve_name(step.stage)
        return found

    @staticmethod
    def of(step: Step) -> "Stage":
        return Stage.class_of(step).model_validate(step.fields)


def paths(inputs: Mapping[str, Input]) -> dict[str, Path]:
    return {role: source.path for role, source in inputs.items()}
