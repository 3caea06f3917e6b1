"""A progress bar on a terminal, and a line every half minute in the log."""

import logging
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 30


def in_units(byte_count: int) -> str:
    return tqdm.format_sizeof(byte_count, "B")


class Progress:
    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = self._done_at_start = done
        self._started = self._last_line = self._last_shown = time.monotonic()
        # `disable=None` hides the bar when stderr is no terminal, as in a Slurm log.
        self._bar = tqdm(
            desc=label, total=total, initial=done, unit=unit, unit_scale=unit == "B", disable=None
        )

    def advance(self, amount: int = 1, note: str = "") -> None:
        self._done += amount
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(amount)
        now = time.monotonic()
        is_due = now - self._last_shown >= SECONDS_BETWEEN_LINES or self._done == self._total
        # `snaketune run` reads the log, so early on it gets more lines than the console does.
        if is_due or now - self._last_line >= max(1, (now - self._started) / 20):
            self._last_line, self._last_shown = now, now if is_due else self._last_shown
            level = logging.INFO if is_due and self._bar.disable else logging.DEBUG
            log.log(level, "%s", self._line(now - self._started, note))

    def _line(self, seconds: float, note: str) -> str:
        if self._unit == "B":
            amount = f"{in_units(self._done)} of {in_units(self._total)}"
        else:
            amount = f"{self._unit} {self._done} of {self._total}"
        left = seconds * (self._total - self._done) / max(1, self._done - self._done_at_start)
        details = [amount, note, f"{tqdm.format_interval(left)} left"]
        return f"{self._label}: {', '.join(filter(None, details))}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
