"""Rehash sealed products, and take what is damaged out of use so that the next run rebuilds it."""

import errno
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from snaketune.files import hash_file
from snaketune.progress import Progress
from snaketune.store.product import Product, digest, products_in


@dataclass(frozen=True)
class Damage:
    product: Product
    manifest: dict[str, Any]
    files: list[Path]
    written: dict[str, float]
    """When each changed file was overwritten, by name. Bit rot leaves no such time."""


def find_damage(store: Path, threads: int) -> tuple[list[Damage], int, int]:
    """The damaged products, and how many products and bytes were checked."""
    sealed = {each: manifest for each in products_in(store) if (manifest := each.sealed_as())}
    sizes = [file["size"] for manifest in sealed.values() for file in manifest["files"].values()]
    hashes: dict[tuple[int, int, int], str] = {}
    found = []
    with Progress("verify", sum(sizes), "B") as progress, ThreadPoolExecutor(threads) as pool:
        for product, manifest in sealed.items():
            paths = [product.output / name for name in manifest["files"]]
            now = pool.map(lambda path: _hash_once(path, hashes), paths)
            bad = []
            for path, entry, actual in zip(paths, manifest["files"].values(), now, strict=True):
                progress.advance(entry["size"])
                if actual != entry["hash"]:
                    bad.append(path)
            # A product that was redone or freed while we read it is not damaged.
            if bad and product.sealed_as() == manifest:
                found.append(Damage(product, manifest, bad, _overwritten(product, bad)))
    return found, len(sealed), sum(sizes)


def _hash_once(path: Path, hashes: dict[tuple[int, int, int], str]) -> str | None:
    """Hard links to one file are read once. None for a file that is lost."""
    try:
        status = path.stat()
        file = (status.st_dev, status.st_ino, status.st_ctime_ns)
        if file not in hashes:
            hashes[file] = hash_file(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO):
            return None
        raise
    return hashes[file]


def _overwritten(product: Product, paths: list[Path]) -> dict[str, float]:
    sealed = product.manifest_path.stat().st_mtime
    times = {path: path.stat().st_mtime for path in filter(Path.is_file, paths)}
    return {str(p.relative_to(product.output)): at for p, at in times.items() if at > sealed}


def spoiled_by(damage: Damage) -> list[Product]:
    """What was at work on a file after it was overwritten, and all that was made from that."""
    products = products_in(damage.product.store)
    readers = {
        product.name
        for product in products
        if any(at < _last_worked(product) for at in _times_of_inputs(product, damage))
    }
    return [each for each in products if readers & {each.name, *each.ancestors()}]


def _times_of_inputs(product: Product, damage: Damage) -> Iterator[float]:
    """When the files that a product was given were overwritten."""
    # A stamp names inputs by digest alone, and is all that unfinished work has.
    given = set((product.stamp() or {}).get("inputs", {}).values())
    if product.sealed_as() and damage.product.name not in product.ancestors():
        return
    for name, time in damage.written.items():
        folders = ("" if folder == Path() else str(folder) for folder in Path(name).parents)
        if any(digest(damage.manifest, folder) in given for folder in folders):
            yield time


def _last_worked(product: Product) -> float:
    if attempts := product.attempts():
        return max(attempt["started"] + attempt["seconds"] for attempt in attempts)
    manifest = product.sealed_as()
    return datetime.fromisoformat(manifest["sealed"]).timestamp() if manifest else 0


def open_for_repair(damage: Damage) -> Path | None:
    """Where the damaged files went. None if a job is using the product."""
    with damage.product.lock("use").if_free() as taken:
        if not taken or damage.product.sealed_as() != damage.manifest:
            return None
        return damage.product.unseal(not damage.manifest.get("repeatable"), damage.files)


def withdraw(product: Product) -> Path | None:
    """Where the product went. None if a job is using it."""
    with product.lock("use").if_free() as taken:
        return product.set_aside() if taken else None
