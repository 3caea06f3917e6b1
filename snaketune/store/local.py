"""Content hashes of users' own files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from snaketune.errors import UserError
from snaketune.files import hash_json
from snaketune.store.hashes import hash_of
from snaketune.store.step import Local


def describe_local(path: Path, store: Path, files: list[str] | None = None) -> Local:
    path = path.absolute()
    if path.is_file():
        # The ending tells a reader the format; the rest of the name changes nothing.
        ending = path.suffixes[-2:] if path.suffix.lower() == ".gz" else [path.suffix]
        return Local(path, hash_json(["".join(ending).lower(), _hash(path, store)]))
    names = visible_files(path) if files is None else files
    with ThreadPoolExecutor(8) as pool:
        hashes = pool.map(lambda name: _hash(path / name, store), names)
        return Local(path, hash_json(dict(zip(names, hashes, strict=True))), files)


def check_unchanged(source: Local, store: Path) -> None:
    if describe_local(source.path, store, source.files).digest != source.digest:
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
        return hash_of(path, store)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist, or is a link to nothing.") from None
