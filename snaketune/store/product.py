"""One product's folder in the store, and its manifest."""

import os
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from snaketune import __version__
from snaketune.errors import UserError
from snaketune.files import HASH_NAME, PARTIAL_SUFFIX, hash_file, hash_json, read_json, write_json
from snaketune.store.step import Step

FORMAT = 1
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "math-verify", "huggingface_hub")


class Product:
    def __init__(self, store: Path, name: str) -> None:
        self.store, self.name = store, name
        self.folder = store / name
        self.output = self.folder / "output"
        self.state = self.folder / "state"
        self.manifest_path = self.folder / "manifest.json"
        self.stamp_path = self.folder / "stamp.json"

    def manifest(self) -> dict[str, Any] | None:
        """The manifest, if the product is sealed and each file has its size."""
        manifest = _read_record(self.manifest_path)
        if manifest is None:
            return None
        try:
            sizes = ((self.output / name).stat().st_size for name in manifest["files"])
            whole = list(sizes) == [entry["size"] for entry in manifest["files"].values()]
        except FileNotFoundError:
            return None
        return manifest if whole else None

    def stamp(self) -> dict[str, Any] | None:
        """What the folder's content, sealed or not, was made from."""
        return _read_record(self.stamp_path)

    def write_stamp(self, inputs: dict[str, str], run: str, parts: int) -> None:
        stamp = {"format": FORMAT, "inputs": inputs, "run": run, "parts": parts}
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
            "settings": step.settings,
            "made_from": {name: source.identity for name, source in step.inputs.items()},
            "inputs": inputs,
            "sealed": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "software": _software(),
            "hash": HASH_NAME,
            "files": files,
        }
        write_json(self.manifest_path, manifest)

    def set_aside(self) -> Path:
        name = f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        (self.store / "set-aside").mkdir(exist_ok=True)
        return self.folder.rename(self.store / "set-aside" / name)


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
