"""The stages that bring files into the store."""

import shutil
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from snaketune.builtin import catalogue
from snaketune.config.section import NotInKey
from snaketune.errors import UserError
from snaketune.job import Job
from snaketune.stage import Sizes, Stage

if TYPE_CHECKING:
    from snaketune.sources.download import Downloader


class Download(Stage):
    kind = target = resources = "download"


class HubDownload(Download):
    """Keyed by content, so that a commit which only edits the README changes nothing."""

    files: dict[str, dict[str, Any]]
    repo_id: NotInKey[str]
    repo_type: NotInKey[str]
    commit: NotInKey[str]

    def run(self, job: Job) -> None:
        self._downloader(job).run()

    def finish(self, job: Job) -> dict[str, str]:
        return self._downloader(job).hashes()

    def disk_bytes(self, sizes: Sizes) -> int:
        return sum(file["size"] for file in self.files.values())

    def _downloader(self, job: Job) -> "Downloader":
        from snaketune.sources.download import Downloader
        from snaketune.sources.hub import Repo

        repo = Repo(self.repo_id, self.repo_type, self.commit)
        return Downloader(repo, self.files, job.output, job.state)


class BuiltinDownload(Download):
    """Generate the test model or the demo's data."""

    builtin: str
    split: str | None

    def key(self) -> dict[str, Any]:
        return super().key() | {"version": (catalogue.MODELS | catalogue.DATA)[self.builtin]}

    def run(self, job: Job) -> None:
        catalogue.write(self.builtin, self.split, job.output)


class Environment(Stage):
    """Install an engine's packages into a folder, which goes ahead of the main environment."""

    kind = "environment"
    target = resources = "download"

    packages: list[str]
    python: str

    def run(self, job: Job) -> None:
        shutil.rmtree(job.output, ignore_errors=True)
        # ColossalAI asks for an old torch, and for gigabytes that training never imports.
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        words = [*pip, "--target", str(job.output), *self.packages]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UserError(
                f"pip could not install the engine's packages:\n{done.stderr.strip()[-2000:]}\n"
                "Without internet, point PIP_FIND_LINKS at a folder that holds them."
            )
