"""The entry point of every script: logging, users' errors, and the two ways to be run."""

import logging
import sys
from collections.abc import Callable

from snaketune.errors import UserError
from snaketune.job import Finish, Work

log = logging.getLogger(__name__)


def run(
    by_hand: Callable[[], None], work: Work | None = None, finish: Finish | None = None
) -> None:
    """Run `work` as a step of a plan if the workflow called us, and otherwise `by_hand`."""
    log_to_stderr()
    try:
        if work and sys.argv[1:2] == ["--plan"]:
            from snaketune.store.runner import run_step

            run_step(sys.argv[1:], work, finish)
        else:
            by_hand()
    except BrokenPipeError:
        sys.exit(141)
    except (UserError, OSError) as error:
        log.error("error: %s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        log.exception("error: this is not a failure that snaketune foresaw")
        sys.exit(1)


def log_to_stderr() -> None:
    logger = logging.getLogger("snaketune")
    if logger.handlers:
        return
    console = logging.StreamHandler()
    console.setLevel(logging.INFO)
    logger.addHandler(console)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
