"""One product's folder in the store, and its manifest."""

import os
import re
import shutil
import time
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from snaketune import __version__
from snaketune.errors import UserError
from snaketune.files import HASH_NAME, PARTIAL_SUFFIX, hash_file, hash_json, read_json, write_json
from snaketune.store.checkpoints import SavedSteps
from snaketune.store.locks import Lock
from snaketune.store.step import Step

FORMAT = 1
_NAME = r"[a-z_]+-[0-9a-f]{20}"
_SET_ASIDE = "set-aside"
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "math-verify", "huggingface_hub")


class Product:
    def __init__(self, store: Path, name: str) -> None:
        self.store, self.name = store, name
        self.kind = name.rpartition("-")[0]
        self.folder = store / name
        self.output = self.folder / "output"
        self.state = self.folder / "state"
        self.checkpoints = SavedSteps(self.state)
        self.manifest_path = self.folder / "manifest.json"
        self.stamp_path = self.folder / "stamp.json"
        self.attempts_folder = self.folder / "attempts"

    def lock(self, role: str, shared: bool = False) -> Lock:
        """Outside the folder, which may be moved while the lock is held."""
        return Lock(self.store / ".locks" / f"{self.name}.{role}", shared)

    def log_file(self, part: int) -> Path:
        return self.folder / "logs" / f"part-{part}.log"

    def attempts(self) -> list[dict[str, Any]]:
        """Every job that worked on the product, oldest first, as store/attempts.py records it.

        `outcome` is running, done, failed, stopped (it was asked to) or killed.
        """
        records = [*filter(None, map(_read_record, sorted(self.attempts_folder.glob("*.json"))))]
        newest = {record["part"]: record for record in records}
        for record in (record for record in records if record["outcome"] == "running"):
            part = record["part"]
            if record is not newest[part] or not self.lock(f"part-{part}", shared=True).is_held():
                record["outcome"] = "killed"
        return records

    def manifest(self) -> dict[str, Any] | None:
        """The manifest, if the product is sealed and each file has its size."""
        manifest = self.sealed_as()
        return None if manifest is None or self._changed(manifest) else manifest

    def sealed_as(self) -> dict[str, Any] | None:
        """The manifest, whatever has happened to the files since."""
        return _read_record(self.manifest_path)

    def ancestors(self) -> set[str]:
        """The products that a sealed one was made from, however remotely."""
        names = (name.partition("/")[0] for name in (self.sealed_as() or {}).get("ancestors", ()))
        return {name for name in names if re.fullmatch(_NAME, name)}

    def damaged_files(self) -> list[Path]:
        """The sealed files that are missing, or no longer have their size."""
        manifest = self.sealed_as()
        return self._changed(manifest) if manifest else []

    def _changed(self, manifest: dict[str, Any]) -> list[Path]:
        sizes = {self.output / name: entry["size"] for name, entry in manifest["files"].items()}
        return [path for path, size in sizes.items() if _size(path) != size]

    def stamp(self) -> dict[str, Any] | None:
        """What the folder's content, sealed or not, was made from."""
        return _read_record(self.stamp_path)

    def write_stamp(self, inputs: dict[str, str], redone_by: str | None, parts: int) -> None:
        stamp = {"format": FORMAT, "inputs": inputs, "redone_by": redone_by, "parts": parts}
        write_json(self.stamp_path, stamp)

    def seal(self, step: Step, inputs: dict[str, str], known: Mapping[str, str]) -> None:
        files = {}
        for path in sorted(path for path in self.output.rglob("*") if not path.is_dir()):
            if path.name.endswith(PARTIAL_SUFFIX):
                path.unlink()
                continue
            name = str(path.relative_to(self.output))
            files[name] = {"size": path.stat().st_size, "hash": known.get(name) or _settle(path)}
        manifest = {
            "format": FORMAT,
            "kind": step.kind,
            "version": step.version,
            "repeatable": step.repeatable,
            "settings": step.settings,
            "made_from": {name: source.identity for name, source in step.inputs.items()},
            "made_with": {name: tool.product for name, tool in step.tools.items()},
            "inputs": inputs,
            "ancestors": self._ancestors(step, inputs),
            "sealed": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "software": _software(),
            "hash": HASH_NAME,
            "files": files,
        }
        write_json(self.manifest_path, manifest)

    def _ancestors(self, step: Step, inputs: dict[str, str]) -> dict[str, str]:
        """The digests of all that went into the product, to judge it by once a parent is gone."""
        found: dict[str, str] = {}
        for parent in step.parents:
            found |= (Product(self.store, parent).manifest() or {}).get("ancestors", {})
        return found | {source.identity: inputs[name] for name, source in step.inputs.items()}

    def set_aside(self) -> Path:
        return self.folder.rename(self._new_place_aside())

    def unseal(self, keep_all: bool, corrupt: Collection[Path] = ()) -> Path:
        """Open a damaged product for repair. The damage may be a user's edit, so it is kept."""
        aside = self._new_place_aside()
        if keep_all and self.output.is_dir():
            shutil.copytree(self.output, aside / "output", symlinks=True)
        for path in filter(Path.is_file, {*self.damaged_files(), *corrupt}):
            kept = aside / path.relative_to(self.folder)
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.replace(kept)
        aside.mkdir(exist_ok=True)
        self.manifest_path.rename(aside / self.manifest_path.name)
        return aside

    def _new_place_aside(self) -> Path:
        (self.store / _SET_ASIDE).mkdir(exist_ok=True)
        name = f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        return self.store / _SET_ASIDE / name


def products_in(store: Path) -> list[Product]:
    names = sorted(path.name for path in store.iterdir() if path.is_dir())
    return [Product(store, name) for name in names if re.fullmatch(_NAME, name)]


def products_set_aside(store: Path) -> list[Path]:
    places = (store / _SET_ASIDE).glob("*")
    return sorted(path for path in places if re.fullmatch(rf"{_NAME}-[\d-]+[0-9a-f]*", path.name))


def product_at(path: Path, store: Path) -> str | None:
    """The name of the product, in its place or set aside, that a path leads into."""
    real, home = Path(os.path.realpath(path)), store.resolve()
    parts = real.relative_to(home).parts if real.is_relative_to(home) else ()
    return next((part for part in parts[:2] if re.match(_NAME, part)), None)


def digest(manifest: dict[str, Any], folder: str = "") -> str:
    """One hash for a product's files, or for those in one of its folders."""
    prefix = f"{folder}/" if folder else ""
    files = manifest["files"].items()
    return hash_json({name: entry["hash"] for name, entry in files if name.startswith(prefix)})


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = read_json(path)
    except UserError:
        return None
    if not isinstance(record, dict) or "format" not in record:
        return None
    if record["format"] > FORMAT:
        raise UserError(f"{path} was written by a newer snaketune. Upgrade, or use another store.")
    return record


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def _settle(path: Path) -> str:
    """Hash a file, and see that it is on disk before a manifest vouches for it."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return hash_file(path)


def _software() -> dict[str, str]:
    versions = {"snaketune": __version__}
    for library in _LIBRARIES:
        for found in metadata.distributions(name=library):
            versions.setdefault(library, found.version)
    return versions
