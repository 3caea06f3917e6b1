"""python scripts/card.py results/NAME (adapter | merged)

Print a finished run's model card. The workflow writes both as README.md.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.config.origins import read_yaml
from snaketune.report.carded_folders import FOLDERS, known_hashes, write_folders
from snaketune.report.cards import model_card
from snaketune.report.findings import read_metrics


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("kind", choices=FOLDERS)
    args = parser.parse_args()
    metrics = read_metrics(args.results / "metrics.json")
    print(model_card(args.kind, read_yaml(args.results / "config.yaml")[0], metrics), end="")


if __name__ == "__main__":
    command.run(by_hand, write_folders, known_hashes)
