"""Each step's figures: a JSON Lines file, the progress line, and optional trackers."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median_high
from typing import Any

from snaketune.files import write_text
from snaketune.progress import Progress
from snaketune.train.stages import TrainJob

StepMetrics = dict[str, Any]
_NOTES = {
    "loss": "loss {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "flop_use": "{:.0%} of peak FLOP/s",
    "peak_memory_gib": "{:.1f} GiB",
}


class Metrics:
    """Kept by the leader. `held` closes the file and the trackers."""

    def __init__(self, job: TrainJob, resumed: int, steps: int, held: ExitStack) -> None:
        self._trackers: list[Callable[[dict[str, float], int], None]] = []
        self.rows: list[StepMetrics] = []
        path = job.output / "metrics.jsonl"
        # A kill can leave half a line. Steps after the checkpoint are about to run again.
        with suppress(FileNotFoundError, ValueError), path.open() as file:
            self.rows += (r for r in map(json.loads, file) if resumed and r["step"] <= resumed)
        write_text(path, "".join(json.dumps(row) + "\n" for row in self.rows))
        self._file = held.enter_context(path.open("a", buffering=1))
        if "tensorboard" in job.settings.log_to:
            from torch.utils.tensorboard import SummaryWriter

            next_step = self.rows[-1]["step"] + 1 if self.rows else 0
            board = SummaryWriter(str(job.logs / "tensorboard"), purge_step=next_step)
            self._trackers.append(partial(_add_scalars, held.enter_context(board)))
        if "wandb" in job.settings.log_to:
            import wandb

            # Kept with the checkpoints: a resumed run goes on, and a redone one is new.
            if not (identity := job.state / "wandb-id").exists():
                write_text(identity, os.urandom(8).hex())
            run = wandb.init(name=job.name, id=identity.read_text(), resume="allow", dir=job.logs)
            self._trackers.append(held.enter_context(run).log)
        self._progress = held.enter_context(Progress("train", steps, "step", resumed))

    def add(self, row: StepMetrics) -> None:
        self.rows.append(row)
        self._file.write(json.dumps(row) + "\n")
        for track in self._trackers:
            track({name: value for name, value in row.items() if name != "step"}, row["step"])
        if notes := [form.format(row[name]) for name, form in _NOTES.items() if name in row]:
            self._progress.advance(note=", ".join(notes))

    def flush(self) -> None:
        """See that the rows are on disk before a checkpoint claims their steps."""
        os.fsync(self._file.fileno())

    def summary(self) -> StepMetrics:
        """Speeds are medians, which the steps that compile do not move."""
        losses = [row.get("validation_loss") for row in self.rows] or [None]
        summary = {"validation_loss_start": losses[0], "validation_loss_end": losses[-1]}
        averages = {"tokens_per_second": median_high, "flop_use": median_high}
        for name, pick in (averages | {"peak_memory_gib": max}).items():
            values = [row[name] for row in self.rows if name in row]
            summary[name] = pick(values) if values else None
        return summary


def _add_scalars(board: Any, figures: dict[str, float], step: int) -> None:
    for name, value in figures.items():
        board.add_scalar(name, value, step)
