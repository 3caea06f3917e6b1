"""The entry point of every script: logging, users' errors, and the two ways to be run."""

import errno
import logging
import os
import sys
from collections.abc import Callable

from snaketune.errors import UserError

log = logging.getLogger(__name__)


def run(main: Callable[[], None]) -> None:
    log_to_stderr()
    try:
        main()
    except BrokenPipeError:
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not isinstance(error, UserError) and _is_a_full_disk(error):
            log.error(
                "error: %s. Make room, then run the same command again: finished work is kept. "
                "`snaketune gc` shows what can go.",
                error,
            )
        elif isinstance(error, UserError | OSError):
            log.error("error: %s", error)
        else:
            log.exception("error: this is not a failure that snaketune foresaw")
        sys.exit(1)


def _is_a_full_disk(error: Exception) -> bool:
    """By its words, since libraries in Rust and C++ raise errors of their own for it."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def log_to_stderr() -> None:
    logger = logging.getLogger("snaketune")
    if logger.handlers:
        return
    # Or each line that a full disk keeps out of a log file would print a traceback.
    logging.raiseExceptions = False
    console = logging.StreamHandler()
    console.setLevel(logging.INFO)
    logger.addHandler(console)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
