"""Where a training job's checkpoints lie in its state folder. train/checkpoints.py writes them."""

from pathlib import Path

RECORD = "checkpoint.json"


class SavedSteps:
    def __init__(self, state: Path) -> None:
        self.folder = state / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """In order. A checkpoint gets its name only once it is written."""
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(map(int, filter(str.isdigit, numbers)))

    def newest(self) -> int | None:
        return max(self.steps(), default=None)
