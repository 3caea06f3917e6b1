"""The stages that make container images. Other stages run with these, so they are in no key."""

from typing import Any

from snaketune.config.section import NotInKey
from snaketune.files import write_text
from snaketune.images.making import IMAGE_FILE, build_image, import_image, push_image
from snaketune.job import Job
from snaketune.stage import Stage


class Image(Stage):
    kind = target = resources = "image"

    builder: NotInKey[str]


class BuildImage(Image):
    settings: dict[str, Any]
    """The recipe."""

    def run(self, job: Job) -> None:
        build_image(self.settings, job.output / IMAGE_FILE, self.builder, job.cores)


class ImportImage(Image):
    reference: str
    machine: str

    def key(self) -> dict[str, str]:
        return {"import": self.reference, "machine": self.machine}

    def run(self, job: Job) -> None:
        import_image(self.reference, job.output / IMAGE_FILE, self.builder, job.cores)


class PushImage(Image):
    """A step of its own, so that a new tag or a refused login costs no build."""

    push: str
    recipe: dict[str, Any]

    def run(self, job: Job) -> None:
        push_image(self.recipe, self.push, self.builder)
        write_text(job.output / "pushed.txt", f"{self.push}\n")
