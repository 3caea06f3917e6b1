"""python scripts/report.py (--summary results/NAME | --metrics FILE --output FILE)

`--summary` prints a finished run's scores and the path of its report. `--metrics` writes the
report of a metrics.json as one HTML file.
"""

import argparse
from pathlib import Path
from typing import Any

from snaketune import command
from snaketune.files import write_text
from snaketune.job import Job
from snaketune.report.findings import read_metrics, summary


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--summary", type=Path, metavar="DIR")
    action.add_argument("--metrics", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    if args.summary:
        print(summary(read_metrics(args.summary / "metrics.json")))
        print(f"Report: {args.summary / 'report.html'}")
    elif args.output:
        write_report(args.metrics, {"name": args.output.stem}, args.output)
    else:
        parser.error("--metrics needs --output")


def work(job: Job) -> None:
    metrics = job.inputs["compare"] / "metrics.json"
    write_report(metrics, job.settings, job.output / "report.html")


def write_report(metrics: Path, run: dict[str, Any], output: Path) -> None:
    from snaketune.report.page import render_page

    write_text(output, render_page(read_metrics(metrics), run))


if __name__ == "__main__":
    command.run(by_hand, work)
