"""Encoded samples waiting on disk, so that choosing among them takes no memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

_Arrays = tuple[NDArray[np.int32], NDArray[np.bool_]]


def fingerprint(tokens: NDArray[np.int32], trained: NDArray[np.bool_]) -> bytes:
    return xxhash.xxh3_128_digest(tokens.astype("<i4").tobytes() + trained.tobytes())


class Pool(ExitStack):
    """Samples in the order added, and in the order of their hashes, which is as good as random."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        arrays, self._index_path = folder / "pool.bin", folder / "pool.sqlite"
        self._arrays = self.enter_context(arrays.open("w+b"))
        self._index_path.unlink(missing_ok=True)
        for path in (arrays, self._index_path):
            self.callback(path.unlink, missing_ok=True)
        # Only this process uses the file, and some cluster file systems have no locks.
        address = f"{self._index_path.absolute().as_uri()}?nolock=1"
        self._index = self.enter_context(closing(sqlite3.connect(address, uri=True)))
        self._index.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE samples (hash BLOB, source TEXT, start INT, length INT, held_out INT);"
            "CREATE INDEX by_hash ON samples (hash);"
        )

    def first_source_of(self, key: bytes) -> str | None:
        found = self._query("SELECT source FROM samples WHERE hash = ? LIMIT 1", key).fetchone()
        return found[0] if found else None

    def add(self, key: bytes, source: str, arrays: _Arrays) -> None:
        tokens, trained = arrays
        start = self._arrays.tell()
        self._query("INSERT INTO samples VALUES (?, ?, ?, ?, 0)", key, source, start, len(tokens))
        self._arrays.write(tokens.tobytes() + trained.tobytes())

    def leave_out_copies_of(self, source: str) -> bool:
        """Remove the other sources' copies of its samples, unless nothing else would be left."""
        its_own = "(SELECT hash FROM samples WHERE source = ?)"
        if not self._query(f"SELECT 1 FROM samples WHERE hash NOT IN {its_own}", source).fetchone():
            return False
        self._query(f"DELETE FROM samples WHERE source != ? AND hash IN {its_own}", source, source)
        return True

    def hold_out(self, fraction: float, most: int) -> None:
        """Mark the distinct samples with the lowest hashes, and every copy of them."""
        (distinct,) = self._query("SELECT count(DISTINCT hash) FROM samples").fetchone()
        self._query(
            "UPDATE samples SET held_out = 1 WHERE hash IN "
            "(SELECT DISTINCT hash FROM samples ORDER BY hash LIMIT ?)",
            min(most, int(fraction * distinct)),
        )

    def top_share(self, source: str, share: float) -> bytes:
        """The hash at and above which `share` of the source's training samples lie."""
        chosen = "FROM samples INDEXED BY by_hash WHERE source = ? AND NOT held_out"
        if share:
            (count,) = self._query(f"SELECT count(*) {chosen}", source).fetchone()
            if taken := round(share * count):
                lowest = f"SELECT hash {chosen} ORDER BY hash DESC LIMIT 1 OFFSET ?"
                return self._query(lowest, source, taken - 1).fetchone()[0]
        return b"\xff" * 17

    def __iter__(self) -> Iterator[tuple[bytes, str, bool, _Arrays]]:
        """Each sample's hash, source, whether it is held out, and its arrays."""
        rows = self._query("SELECT * FROM samples ORDER BY rowid")
        for key, source, start, length, held_out in rows:
            self._arrays.seek(start)
            tokens = np.frombuffer(self._arrays.read(4 * length), np.int32)
            trained = np.frombuffer(self._arrays.read(length), np.bool_)
            yield key, source, bool(held_out), (tokens, trained)

    def _query(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._index.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise OSError(f"{self._index_path}: {error}") from None
