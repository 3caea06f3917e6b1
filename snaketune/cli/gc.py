"""Show what the store holds that no result uses, and with --delete free it. Every work folder that
has run with the store counts. To give a run up, delete its folder under results/.
"""

import argparse
from datetime import timedelta
from pathlib import Path

from snaketune.cli.flags import add_store_flags, store_from_flags
from snaketune.pipeline.queue import used_by_jobs
from snaketune.progress import in_units
from snaketune.store import garbage
from snaketune.store.claims import claims_lock
from snaketune.store.garbage import ON_REQUEST, Item


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="without it, nothing changes")
    parser.add_argument(
        "--also",
        nargs="+",
        action="extend",
        choices=ON_REQUEST,
        default=[],
        metavar="WHAT",
        help=f"free these too: {', '.join(ON_REQUEST)}",
    )
    parser.add_argument(
        "--forget",
        action="append",
        type=Path,
        default=[],
        metavar="DIR",
        help="a work folder that is gone for good",
    )
    add_store_flags(parser)


def main(args: argparse.Namespace) -> None:
    store, groups = store_from_flags(args), ["unused", *args.also]
    gone = [folder.resolve() for folder in args.forget]

    with claims_lock(store):
        dropped_claims = [
            path for folder in gone for path in garbage.claims_to_forget(store, folder)
        ]
        uses = garbage.find_uses(store, dropped_claims, used_by_jobs(store))
        found = list(garbage.find_garbage(store, uses))
        chosen = [item for item in found if item.group in groups]
        show(store, uses, found, chosen)
        if not args.delete:
            print(f"\nAdd --delete to free {size(chosen)}." if chosen else "\nNothing to free.")
            return
        for path in dropped_claims:
            path.unlink()
        for item in chosen:
            if not garbage.discard(item, store):
                print(f"{item.path.relative_to(store)} stays: a job has just begun to use it.")
    # Outside the lock, since deleting a terabyte takes a while.
    print(f"\nFreed {in_units(garbage.empty_trash(store))}.")


def show(store: Path, uses: garbage.Uses, found: list[Item], chosen: list[Item]) -> None:
    print(f"{store} is used by:")
    for folder, is_seen in uses.folders.items():
        unseen = "  (not found from here, so its runs are kept; if it is gone, use --forget)"
        print(f"  {folder}{'' if is_seen else unseen}")
    for folder in sorted(uses.moved):
        print(f"  a folder that was {folder}  (its runs are kept; if it is gone, use --forget)")
    if uses.unfinished:
        print("\nNot finished, so all that they use is kept:")
    for results in sorted(uses.unfinished):
        print(f"  {results}")
    if chosen:
        print("\nTo be freed:")
    for item, count in zip(chosen, garbage.freed_bytes(each.path for each in chosen), strict=True):
        print(f"  {in_units(count):>8}  {item.path.relative_to(store)}  ({describe(item)})")
    rest = [item for item in found if item not in chosen]
    if rest:
        print("\nOnly on request:")
    for group, meaning in ON_REQUEST.items():
        if items := [item for item in rest if item.group == group]:
            print(f"  {size(items):>8}  --also {group:<12} {meaning}")


def describe(item: Item) -> str:
    """With what it would cost to build again."""
    if not item.product or item.group == "checkpoints":
        return item.group
    notes = [item.group, *([] if item.product.sealed_as() else ["unfinished"])]
    if (seconds := sum(attempt["seconds"] for attempt in item.product.attempts())) >= 60:
        notes.append(f"took {timedelta(seconds=int(seconds))}")
    return ", ".join(notes)


def size(items: list[Item]) -> str:
    return in_units(sum(garbage.freed_bytes(item.path for item in items)))
