"""Keep what the compiler made beside the checkpoints, for a run that resumes on another node.

One file, since torch's and Triton's own cache folders are not safe on a network file system.
"""

from pathlib import Path

import torch

from snaketune.files import replacing


class CompileCache:
    def __init__(self, state: Path) -> None:
        self._file, self._is_saved = state / "compiled.bin", False

    def load(self) -> None:
        """What is damaged, or from another torch or GPU, is simply compiled again."""
        if self._file.exists():
            torch.compiler.load_cache_artifacts(self._file.read_bytes())

    def save_once(self) -> None:
        if not self._is_saved and (artifacts := torch.compiler.save_cache_artifacts()):
            with replacing(self._file) as partial:
                partial.write_bytes(artifacts[0])
        self._is_saved = True

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)
