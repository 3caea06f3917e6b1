"""File locks. The kernel drops them when their holder dies, so none is ever left behind."""

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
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
        mode = _mode(shared)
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

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Hold it for a block, unless that would mean waiting. Yields whether we do."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+") as file:
            try:
                fcntl.flock(file, _mode(self._shared) | fcntl.LOCK_NB)
                taken = True
            except BlockingIOError:
                taken = False
            yield taken

    def is_held(self) -> bool:
        """Whether some job holds it so that we would have to wait. Creates nothing."""
        try:
            with self._path.open("r" if self._shared else "r+") as file:
                fcntl.flock(file, _mode(self._shared) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def _mode(shared: bool) -> int:
    return fcntl.LOCK_SH if shared else fcntl.LOCK_EX
