"""What a store holds that no result uses, and freeing it."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from snaketune.errors import UserError
from snaketune.store.claims import RESULTS, Claim, is_running, linked_products, read_claims
from snaketune.store.product import TRASH, Product, products_in, products_set_aside, trash_lock

ON_REQUEST = {
    "cast": "of finished runs; cast again when a new run needs it",
    "download": "of finished runs; fetched again when a new run needs it",
    "checkpoints": "all but a finished run's last; `eval.checkpoints` needs them",
    "edited": "unused, but it holds a file that you added or changed",
    "set-aside": "what was redone or repaired; it may hold your own edits",
}


@dataclass(frozen=True)
class Item:
    group: str
    """`unused`, or a key of ON_REQUEST."""
    path: Path
    product: Product | None


@dataclass
class Uses:
    """Products by name, and why they stay."""

    kept: set[str] = field(default_factory=set)
    """Results are made from these."""
    needed: set[str] = field(default_factory=set)
    """These stay even on request: results link to them, or they are busy."""
    busy: set[str] = field(default_factory=set)
    """A job has these in use, or they are part of a run that is not finished."""
    folders: dict[Path, bool] = field(default_factory=dict)
    """The work folders that use the store, and whether each can be seen from here."""
    moved: set[Path] = field(default_factory=set)
    """Where a work folder stood before another took its place."""
    unfinished: set[Path] = field(default_factory=set)
    """The results folders of the runs that are not finished."""


def find_uses(store: Path, forgotten: Collection[Path], queued: set[str]) -> Uses:
    """`forgotten` holds claims' files, and `queued` what Slurm's jobs will build and read."""
    uses, claims = Uses(busy=set(queued)), read_claims(store)
    claims = {path: claim for path, claim in claims.items() if path not in forgotten}
    folders = {claim.work_folder(store) for claim in claims.values()}
    for folder in sorted(folders | {Path.cwd()}):
        uses.folders[folder] = _add_links(uses, folder, store)
    for path, claim in claims.items():
        _add_claim(uses, claim, is_running(path), store)
    uses.busy |= {each.name for each in products_in(store) if each.lock("use").is_held()}
    uses.needed |= uses.busy
    _add_what_they_are_made_from(uses, store)
    return uses


def _add_links(uses: Uses, folder: Path, store: Path) -> bool:
    """False if the folder is gone, unreadable or not mounted here."""
    try:
        uses.needed |= linked_products(folder / RESULTS, store)
        return folder == Path.cwd() or _is_seen(folder)
    except OSError:
        return False


def _is_seen(folder: Path) -> bool:
    """The folder alone could be an empty mount point."""
    return (folder / RESULTS).is_dir() or (folder / ".snakemake").is_dir()


def _add_claim(uses: Uses, claim: Claim, running: bool, store: Path) -> None:
    folder = claim.work_folder(store)
    is_seen = uses.folders[folder]
    if not (is_seen and claim.is_in_place()):
        if is_seen:
            uses.moved.add(folder)
        uses.needed.update(claim.linked, claim.results)
    elif not running and not (folder / RESULTS / claim.name).exists():
        return
    finished = not running and all(Product(store, name).manifest() for name in claim.results)
    (uses.kept if finished else uses.busy).update(claim.products)
    uses.needed.update(claim.borrowed)
    if not finished:
        uses.unfinished.add(folder / RESULTS / claim.name)


def _add_what_they_are_made_from(uses: Uses, store: Path) -> None:
    for name in uses.kept | uses.needed:
        uses.kept |= {name, *Product(store, name).ancestors()}
    for product in [Product(store, name) for name in uses.kept]:
        uses.kept.update((product.sealed_as() or {}).get("made_with", {}).values())
        uses.needed |= linked_products(product.output, store) - {product.name}
    uses.kept |= uses.needed


def find_garbage(store: Path, uses: Uses) -> Iterator[Item]:
    for product in products_in(store):
        if product.folder.is_symlink():
            continue  # Its files lie outside the store.
        if product.name not in uses.kept:
            yield Item("edited" if product.is_edited() else "unused", product.folder, product)
        elif product.kind in ("cast", "download") and product.name not in uses.needed:
            yield Item(product.kind, product.folder, product)
        elif product.kind == "train" and product.name not in uses.busy:
            spare = (path for path in _spare_checkpoints(product) if _lies_in(path, store))
            yield from (Item("checkpoints", path, product) for path in spare)
    for path in products_set_aside(store):
        if _lies_in(path, store) and path.name not in uses.needed:
            yield Item("set-aside", path, None)


def _spare_checkpoints(train: Product) -> list[Path]:
    """The last one stays: a damaged adapter is written again from it."""
    if not train.manifest():
        return []
    saved = train.checkpoints
    return sorted(set(saved.folder.glob("*")) - set(map(saved.path, saved.steps()[-1:])))


def _lies_in(path: Path, store: Path) -> bool:
    """Whether it is a folder, and no link leads out of the store on the way."""
    return path.is_dir() and path.resolve() == store.resolve() / path.relative_to(store)


def freed_bytes(folders: Iterable[Path]) -> Iterator[int]:
    """For each folder, as they go one by one. A file counts where its last hard link goes."""
    links: Counter[int] = Counter()
    for folder in folders:
        total = 0
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(parent, name).lstat()
                    links[status.st_ino] += 1
                    total += status.st_size if links[status.st_ino] == status.st_nlink else 0
        yield total


def discard(item: Item, store: Path) -> bool:
    """Take it out of use by a rename, so that a kill leaves no half. False if a job has it."""
    # Beside the products: on a full disk, a new folder could not be made.
    trash = store / f"{TRASH}-{os.urandom(8).hex()}"
    if item.product is None:
        item.path.rename(trash)
        return True
    with item.product.lock("use").if_free() as taken:
        if taken:
            item.path.rename(trash)
        return taken


def empty_trash(store: Path) -> int:
    """Delete what was discarded, by a killed gc too. Returns the bytes freed."""
    with trash_lock(store):
        paths = list(store.glob(f"{TRASH}-*"))
        freed = sum(freed_bytes(paths))
        for path in paths:
            shutil.rmtree(path)
    return freed


def claims_to_forget(store: Path, folder: Path) -> list[Path]:
    found = {
        p: claim for p, claim in read_claims(store).items() if claim.work_folder(store) == folder
    }
    if not found:
        raise UserError(f"--forget: {folder} is not a work folder of {store}. `gc` lists them.")
    gone = [p for p, claim in found.items() if not (_is_seen(folder) and claim.is_in_place())]
    if not gone or any(map(is_running, gone)):
        raise UserError(
            f"--forget: {folder} is still there. To give up its runs, delete them in its results/."
        )
    return gone
