"""Each run tells the store what it uses, so that `gc` in another work folder leaves that alone."""

import atexit
import errno
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from snaketune.errors import UserError
from snaketune.files import hash_json, read_json, write_json, write_text
from snaketune.store.locks import Lock
from snaketune.store.plan import Plan
from snaketune.store.product import product_at
from snaketune.store.step import Local

FORMAT = 1
RESULTS = Path("results")
RUNS = Path(".snakemake/snaketune")
_FOLDER_ID = RUNS / "folder-id"


@dataclass(frozen=True)
class Claim:
    folder: str
    """The work folder. Relative to the store if it holds the store, so that both can move."""
    name: str
    """The claim lasts until results/NAME is deleted, or until that name runs with another plan."""
    products: list[str]
    results: list[str]
    """The run is finished when these are sealed."""
    borrowed: list[str]
    """Other runs' products that the config names by path."""
    linked: list[str]
    """What the folder's results linked to, for whoever cannot see the folder."""
    folder_id: str = ""
    """Tells the folder from a later one at the same path."""

    def work_folder(self, store: Path) -> Path:
        return Path(os.path.normpath(store.resolve() / self.folder))

    def is_in_place(self) -> bool:
        """False if another folder has taken the path. One that holds the store moves with it."""
        return not Path(self.folder).is_absolute() or _id_of(Path(self.folder)) == self.folder_id


def _id_of(folder: Path) -> str | None:
    """Empty for a folder whose claims were made without one, and None for one that never ran."""
    with suppress(OSError):
        # With the inode, since a copy has the same text.
        return f"{(folder / _FOLDER_ID).read_text()}-{(folder / _FOLDER_ID).stat().st_ino}"
    return "" if any((folder / RUNS).glob("*/plan.json")) else None


def own_folder_id() -> str:
    """Call it before the folder's first plan is written."""
    if _id_of(Path()) is None:
        write_text(_FOLDER_ID, os.urandom(8).hex())
    return _id_of(Path()) or ""


def claim(plan: Plan, results: Iterable[str]) -> ExitStack:
    """Call it before the store is surveyed.

    The run counts as running until what is returned is closed, or this process ends.
    """
    store, here = plan.store.resolve(), Path.cwd()
    sources = (source for step in plan.steps.values() for source in step.inputs.values())
    paths = [source.path for source in sources if isinstance(source, Local)]
    paths += _named_images(plan.config.get("cluster"))
    ours = Claim(
        folder=os.path.relpath(here, store) if store.is_relative_to(here) else str(here),
        name=plan.config["name"],
        products=sorted(plan.steps),
        results=sorted(results),
        borrowed=sorted({name for path in paths if (name := product_at(path, store))}),
        linked=sorted(linked_products(RESULTS, store)),
        folder_id=own_folder_id(),
    )
    (RESULTS / ours.name).mkdir(parents=True, exist_ok=True)
    held = ExitStack()
    atexit.register(held.close)
    try:
        with claims_lock(store):
            _record(ours, store, held)
    except OSError as error:
        # A finished run can be looked up in a store that we may only read.
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
    return held


def _named_images(section: object) -> list[Path]:
    """A ready image is no step's input. It may stand under `cluster` or under any stage."""
    if isinstance(section, dict):
        return [path for value in section.values() for path in _named_images(value)]
    is_image = isinstance(section, str) and section.endswith((".sqsh", ".squashfs"))
    return [Path(os.path.expanduser(str(section)))] if is_image else []  # noqa: PTH111


def _record(ours: Claim, store: Path, held: ExitStack) -> None:
    path = store / ".claims" / f"{hash_json(asdict(ours))}.json"
    if not path.exists():
        write_json(path, {"format": FORMAT} | asdict(ours))
    held.enter_context(Lock(path, shared=True))
    for other in set(path.parent.glob("*.json")) - {path}:
        with suppress(UserError):
            theirs = _read(other)
            is_same_run = (theirs.folder, theirs.name) == (ours.folder, ours.name)
            if is_same_run and theirs.is_in_place() and not is_running(other):
                other.unlink()


def claims_lock(store: Path) -> Lock:
    """While it is held, no run begins."""
    return Lock(store / ".locks" / "claims")


def is_running(claim_file: Path) -> bool:
    return Lock(claim_file).is_held()


def read_claims(store: Path) -> dict[Path, Claim]:
    return {path: _read(path) for path in sorted(store.glob(".claims/*.json"))}


def _read(path: Path) -> Claim:
    fields = read_json(path)
    with suppress(AttributeError, KeyError, TypeError):
        if fields.pop("format") <= FORMAT:
            return Claim(**fields)
    raise UserError(f"{path} is damaged, or from a newer snaketune. Upgrade, or delete it.")


def linked_products(folder: Path, store: Path) -> set[str]:
    """The products that links at any depth under a folder lead into."""
    found = set()
    for parent, folders, files in os.walk(folder, onerror=_raise_unless_missing):
        paths = (Path(parent, name) for name in (*folders, *files))
        found |= {product_at(path, store) for path in paths if path.is_symlink()}
    return set(filter(None, found))


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
