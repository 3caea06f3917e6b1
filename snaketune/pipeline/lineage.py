"""What the weights that a run starts from were already trained on, as far as a store knows."""

from collections.abc import Iterator
from pathlib import Path

from snaketune.files import hash_json
from snaketune.store.hashes import hash_of
from snaketune.store.product import Product, products_in
from snaketune.weights.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def earlier_samples(folders: list[Path], store: Path) -> list[Path]:
    """The prepared samples behind these adapters and models, however many runs back."""
    waiting = [run for folder in folders for run in _runs_behind(folder.resolve(), store)]
    found: dict[str, Path] = {}
    while waiting:
        run = waiting.pop()
        if run.name in found or not (manifest := run.sealed_as()):
            continue
        prepare, _, folder = manifest["made_from"]["train"].partition("/")
        found[run.name] = Product(run.store, prepare).output / folder
        if start := manifest["made_from"].get("start"):
            waiting += _runs_with_adapter(run.store, start)
    return sorted(set(filter(Path.is_dir, found.values())))


def _runs_behind(folder: Path, store: Path) -> Iterator[Product]:
    """By its place in any store, and by its content in ours, since it may be a copy."""
    for place in list(folder.parents)[:2]:
        yield from _training_runs(Product(place.parent, place.name))
    if (folder / ADAPTER_WEIGHTS).is_file():
        yield from _runs_with_adapter(store, hash_of(folder / ADAPTER_WEIGHTS, store))


def _runs_with_adapter(store: Path, wanted: str) -> Iterator[Product]:
    """`wanted` is the hash of the adapter's weights, or the digest of its two files."""
    for product in products_in(store) if store.is_dir() else ():
        if product.kind not in ("train", "card", "checkpoint"):
            continue
        files = (product.sealed_as() or {}).get("files", {})
        hashes = {name.removeprefix("adapter/"): entry["hash"] for name, entry in files.items()}
        own = {name: hashes.get(name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        if wanted in (own[ADAPTER_WEIGHTS], hash_json(own)):
            yield from _training_runs(product)


def _training_runs(product: Product) -> list[Product]:
    related = (Product(product.store, name) for name in {product.name, *product.ancestors()})
    return [each for each in related if each.kind == "train"]
