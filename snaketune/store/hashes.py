"""File hashes that are taken again only when the file system shows a change."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from snaketune.errors import UserError
from snaketune.files import hash_file, hash_json, read_json, write_json

log = logging.getLogger(__name__)

# Smaller files are hashed every time.
REMEMBER_FROM_BYTES = 32 << 20
# A file written this recently could change again within one tick of the file system's clock.
SETTLED_AFTER_NS = 2 * 10**9


def hash_of(path: Path, store: Path) -> str:
    """Of a user's file."""
    return _hash(path, _note(store, str(path.resolve())))


def has_hash(path: Path, store: Path, expected: str) -> bool:
    """Of a sealed file."""
    return _hash(path, _sealed_note(path, store, expected)) == expected


def vouch_for(path: Path, store: Path, digest: str) -> None:
    """Note the hash of a file that was just sealed, so that its first reader need not take it."""
    if (status := path.stat()).st_size >= REMEMBER_FROM_BYTES:
        _remember(_sealed_note(path, store, digest), status, digest)


def _sealed_note(path: Path, store: Path, digest: str) -> Path:
    """By inode, since hard links share their times."""
    return _note(store, [path.stat().st_ino, digest])


def _note(store: Path, subject: object) -> Path:
    return store / ".hashes" / f"{hash_json(subject)}.json"


def _hash(path: Path, note: Path) -> str:
    status = path.stat()
    if status.st_size < REMEMBER_FROM_BYTES:
        return hash_file(path)
    with suppress(UserError):
        if (remembered := read_json(note))["signature"] == _signature(status):
            return str(remembered["hash"])
    if status.st_size > 1 << 30:
        log.info("Hashing %s, once", path)
    settled = time.time_ns() - status.st_ctime_ns > SETTLED_AFTER_NS
    digest = hash_file(path)
    if settled:
        _remember(note, status, digest)
    return digest


def _remember(note: Path, status: os.stat_result, digest: str) -> None:
    # The store may be one that we can only read.
    with suppress(OSError):
        write_json(note, {"signature": _signature(status), "hash": digest})


def _signature(status: os.stat_result) -> list[int]:
    # No program can set ctime back, so an edit that restores mtime still shows.
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
