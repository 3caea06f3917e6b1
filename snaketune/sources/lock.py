"""The lock file: Hub revisions, resolved once, so that later runs need no network."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from snaketune.errors import UserError
from snaketune.files import read_json, write_json
from snaketune.sources.dataset_files import dataset_files
from snaketune.sources.model_files import ReadFile, model_files, read_config
from snaketune.store.locks import Lock
from snaketune.weights.formats import is_fp8

log = logging.getLogger(__name__)
LOCK_FILE = Path("snaketune.lock")
FORMAT = 1
_OFFLINE = "and HF_HUB_OFFLINE is set. Unset it for one run, or fetch it with `hf download`."

Entry = dict[str, Any]
"""What was asked (`type`, `id`, `revision`, ...) and what it meant (`commit`, `files`, ...)."""
Select = Callable[[Collection[str], ReadFile, str], tuple[list[str], Entry]]


def locked_model(repo_id: str, revision: str | None) -> Entry:
    def select(names: Collection[str], read: ReadFile, where: str) -> tuple[list[str], Entry]:
        config = read_config(names, read, where)
        fp8 = is_fp8(config, names, where)
        return model_files(names, read, where), {"fp8": fp8, "model_config": config}

    return _locked({"type": "model", "id": repo_id}, revision or "main", select)


def locked_dataset(repo_id: str, revision: str | None, config: str | None, split: str) -> Entry:
    def select(names: Collection[str], read: ReadFile, where: str) -> tuple[list[str], Entry]:
        return dataset_files(names, read, where, config, split), {}

    request = {"type": "dataset", "id": repo_id, "config": config, "split": split}
    return _locked(request, revision or "main", select)


def _locked(request: Entry, revision: str, select: Select) -> Entry:
    same_repo = [
        entry
        for entry in _read()
        if (entry["type"], entry["id"]) == (request["type"], request["id"])
        and revision in (entry["revision"], entry["commit"])
    ]
    known = next((entry for entry in same_repo if request.items() <= entry.items()), None)
    if known and not known.get("offline"):
        return known

    # Imported late: it takes longer than the rest of a run that has nothing to do.
    from snaketune.sources import hub

    # A model shows that it lacks a file. A data set that was listed from the cache does not.
    if known and hub.is_offline() and known["type"] == "model":
        return known
    # Two splits of one data set must come from one commit.
    wanted = same_repo[0]["commit"] if same_repo else revision
    repo, listing = hub.resolve(hub.Repo(request["id"], request["type"], wanted))
    published = hub.cached_names(repo) if hub.is_offline() else list(listing)
    if published is None and repo.type == "dataset":
        raise UserError(f"Nothing shows that the Hub cache has all of {repo}, {_OFFLINE}")
    names, details = select(published or listing, lambda name: hub.read_file(repo, name), str(repo))
    # A model's own code is fetched only for those who trust it.
    names = [name for name in names if name in listing or not name.endswith(".py")]
    if missing := [name for name in names if name not in listing]:
        raise UserError(f"The Hub cache lacks {missing[0]} of {repo}, {_OFFLINE}")
    files = {name: listing[name] for name in names}
    entry = request | {"revision": revision, "commit": repo.revision, "files": files} | details
    if hub.is_offline() and repo.type == "model":
        # The cache may lack files, so the list is asked for again once the Hub can be reached.
        _check_series(names, str(repo))
        log.info("Offline, so %s is taken to be these cached files: %s", repo, ", ".join(names))
        entry["offline"] = True
    with Lock(Path(".snakemake") / "snaketune.lock.lock"):
        others = [other for other in _read() if other != known]
        write_json(LOCK_FILE, {"format": FORMAT, "sources": [*others, entry]})
    return entry


def _check_series(names: list[str], where: str) -> None:
    found = (re.fullmatch(r"(.*)-\d+-of-(\d+)\D.*", name) for name in names)
    for (stem, total), count in Counter(match.groups() for match in found if match).items():
        if count < int(total):
            raise UserError(
                f"The Hub cache has only {count} of the {int(total)} files {stem}-* of {where}, "
                + _OFFLINE
            )


def _read() -> list[Entry]:
    if not LOCK_FILE.exists():
        return []
    fix = "Restore it, or delete it to resolve each revision again."
    try:
        lock = read_json(LOCK_FILE)
        if lock["format"] > FORMAT:
            raise UserError(f"{LOCK_FILE} was written by a newer snaketune.")
        entries = lock["sources"]
        if all({"type", "id", "revision", "commit", "files"} <= set(entry) for entry in entries):
            return list(entries)
    except UserError as error:
        raise UserError(f"{error} {fix}") from None
    except (KeyError, TypeError):
        pass
    raise UserError(f"{LOCK_FILE} is not a lock file of snaketune's. {fix}")
