"""python scripts/results.py --plan FILE

Point results/NAME/ at a plan's products. The workflow runs this last.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.pipeline.results import link_all, link_run
from snaketune.store.plan import Plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=Path, required=True)
    parser.add_argument("--run", type=int, help="link only this run of a sweep, counted from 0")
    args = parser.parse_args()
    if args.run is None:
        link_all(Plan.read(args.plan))
    else:
        link_run(Plan.read(args.plan), args.run)


if __name__ == "__main__":
    command.run(main)
