"""Each step's figures: a JSON Lines file, and optionally TensorBoard or Weights & Biases."""

import json
import os
from contextlib import ExitStack, suppress
from typing import Any, Self

from snaketune.files import write_text
from snaketune.train.spec import Spec

FILE = "metrics.jsonl"
Row = dict[str, Any]


class Metrics:
    def __init__(self, spec: Spec, resumed_step: int) -> None:
        self._spec, self._path = spec, spec.output / FILE
        # Steps after the checkpoint are about to run again.
        self.rows = [row for row in self._read() if resumed_step and row["step"] <= resumed_step]
        self._board: Any = None
        self._wandb: Any = None

    def __enter__(self) -> Self:
        spec, self._held = self._spec, ExitStack()
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows))
        self._file = self._held.enter_context(self._path.open("a", buffering=1))
        if "tensorboard" in spec.log_to:
            from torch.utils.tensorboard import SummaryWriter

            next_step = self.rows[-1]["step"] + 1 if self.rows else 0
            writer = SummaryWriter(str(spec.logs / "tensorboard"), purge_step=next_step)
            self._board = self._held.enter_context(writer)
        if "wandb" in spec.log_to:
            import wandb

            # Kept with the checkpoints: a resumed run goes on, and a redone one is new.
            if not (identity := spec.state / "wandb-id").exists():
                write_text(identity, os.urandom(8).hex())
            run = wandb.init(name=spec.name, id=identity.read_text(), resume="allow", dir=spec.logs)
            self._wandb = self._held.enter_context(run)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._held.__exit__(*exception)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._file.write(json.dumps(row) + "\n")
        figures = {name: value for name, value in row.items() if name != "step"}
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, row["step"])
        if self._wandb:
            self._wandb.log(figures, step=row["step"])

    def settle(self) -> None:
        """See that the rows are on disk before a checkpoint claims their steps."""
        os.fsync(self._file.fileno())

    def _read(self) -> list[Row]:
        rows = []
        # A kill can leave half a line.
        with suppress(FileNotFoundError, ValueError), self._path.open() as file:
            for line in file:
                rows.append(json.loads(line))
        return rows
