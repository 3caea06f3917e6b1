"""How long to wait for a Slurm controller that does not answer."""

import logging
import time

from snaketune.cluster.slurm import NoAnswer
from snaketune.errors import UserError

log = logging.getLogger(__name__)

SILENCE_SECONDS = 3600


class Silence:
    """Timed from the first failure: while local jobs run, nobody may ask for hours."""

    def __init__(self) -> None:
        self._has_answered = False
        self._began: float | None = None

    def end(self) -> None:
        self._has_answered, self._began = True, None

    def bear(self, error: NoAnswer) -> None:
        """A controller that has answered before is probably being restarted."""
        if not self._has_answered:
            raise error
        if self._began is None:
            self._began = time.monotonic()
            log.warning("Waiting for Slurm to answer again. %s", error)
        if time.monotonic() - self._began > SILENCE_SECONDS:
            raise UserError(
                f"Slurm has not answered for {SILENCE_SECONDS // 60} minutes. Its jobs may live "
                f"on, and the same command takes them over. {error}"
            )
