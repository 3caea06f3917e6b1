"""python scripts/results.py --plan FILE

Point results/NAME/ at a plan's products. The workflow runs this last.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.plan.results import Results
from snaketune.store.plan import Plan
from snaketune.store.survey import Survey


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=Path, required=True)
    plan = Plan.read(parser.parse_args().plan)
    Results(plan, Survey(plan)).update()


if __name__ == "__main__":
    command.run(main)
