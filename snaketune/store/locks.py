"""File locks. The kernel drops them when their holder dies, so none is ever left behind."""

import errno
import fcntl
import logging
from pathlib import Path
from typing import Self

from snaketune.errors import UserError

log = logging.getLogger(__name__)


class Lock:
    def __init__(self, path: Path, shared: bool = False) -> None:
        self._path, self._shared = path, shared

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+")
        self.take(self._shared)
        return self

    def take(self, shared: bool) -> None:
        """Take the lock, or change how it is held."""
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self._file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another job, which holds %s", self._path)
            fcntl.flock(self._file, mode)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UserError(
                f"The file system of {self._path.parent} has no file locks. Mount it with them "
                "(`-o flock` on Lustre), or set `store` to another folder."
            ) from None

    def __exit__(self, *exception: object) -> None:
        self._file.close()
