"""python scripts/compare.py --base DIR --tuned DIR --output FILE [--name SET]

Compare two models' grades on the same problems, from `scripts/grade.py --problems`, and write
the accuracies, intervals and paired test as JSON.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.evaluate.comparison import compare
from snaketune.files import write_json
from snaketune.job import Job


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", type=Path, required=True)
    parser.add_argument("--tuned", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--name", default="test")
    args = parser.parse_args()
    inputs = {f"base/{args.name}": args.base, f"tuned/{args.name}": args.tuned}
    write_json(args.output, compare(inputs))


def work(job: Job) -> None:
    write_json(job.output / "metrics.json", compare(job.inputs))


if __name__ == "__main__":
    command.run(by_hand, work)
