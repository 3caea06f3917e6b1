"""Which store a command works on."""

import argparse
from pathlib import Path

from snaketune.config.work_folder import add_config_flags, runs_from_flags
from snaketune.errors import UserError


def add_store_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", type=Path, metavar="DIR", help="default: the config's")
    add_config_flags(parser)


def store_from_flags(args: argparse.Namespace) -> Path:
    named = args.store or next(iter(runs_from_flags(args).configs.values())).store
    store = Path(named).expanduser().absolute()
    # Every job leaves a lock, and no folder of a user's should be taken for a store.
    if not (store / ".locks").is_dir() and not any(store.glob("*/stamp.json")):
        raise UserError(
            f"There is no store in {store}. Run this in the work folder with the run's "
            "--configfile, or name the store with --store."
        )
    return store
