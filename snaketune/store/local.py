"""Content hashes of users' own files."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from snaketune.errors import UserError
from snaketune.files import hash_file, hash_json, read_json, write_json
from snaketune.store.step import Local

log = logging.getLogger(__name__)

# Smaller files are hashed every time. Larger ones only when the file system shows a change.
REMEMBER_FROM_BYTES = 32 << 20
# A file written this recently could change again within one tick of the file system's clock.
SETTLED_AFTER_NS = 2 * 10**9


def describe_local(path: Path, store: Path, files: list[str] | None = None) -> Local:
    path = path.absolute()
    if path.is_file():
        # The ending tells a reader the format; the rest of the name changes nothing.
        ending = path.suffixes[-2:] if path.suffix.lower() == ".gz" else [path.suffix]
        return Local(str(path), hash_json(["".join(ending).lower(), _hash(path, store)]))
    names = visible_files(path) if files is None else files
    with ThreadPoolExecutor(8) as pool:
        hashes = pool.map(lambda name: _hash(path / name, store), names)
        return Local(str(path), hash_json(dict(zip(names, hashes, strict=True))), files)


def check_unchanged(source: Local, store: Path) -> None:
    if describe_local(Path(source.path), store, source.files).digest != source.digest:
        raise UserError(
            f"{source.path} has changed since this run was planned. "
            "Run the same command again to use its new content."
        )


def is_present(source: Local) -> bool:
    return all(Path(source.path, name).exists() for name in source.files or [""])


def visible_files(folder: Path) -> list[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return sorted(str(name) for name in names if not any(p.startswith(".") for p in name.parts))


def _hash(path: Path, store: Path) -> str:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist, or is a link to nothing.") from None
    if status.st_size < REMEMBER_FROM_BYTES:
        return hash_file(path)
    # No program can set ctime back, so an edit that restores mtime still shows.
    signature = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    note = store / ".hashes" / f"{hash_json(str(path.resolve()))}.json"
    with suppress(UserError):
        if (remembered := read_json(note))["signature"] == signature:
            return str(remembered["hash"])
    if status.st_size > 1 << 30:
        log.info("Hashing %s, once", path)
    settled = time.time_ns() - status.st_ctime_ns > SETTLED_AFTER_NS
    digest = hash_file(path)
    if settled:
        write_json(note, {"signature": signature, "hash": digest})
    return digest
