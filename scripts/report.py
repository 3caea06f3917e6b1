"""python scripts/report.py (--summary results/NAME | --metrics FILE --output FILE)

`--summary` prints a finished run's or sweep's scores and the path of its report. `--metrics` writes
as much of the report as a metrics.json holds.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.files import read_json, write_text
from snaketune.job import Job
from snaketune.report.findings import read_metrics, summary, sweep_summary


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--summary", type=Path, metavar="DIR")
    action.add_argument("--metrics", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    if args.summary:
        if (args.summary / "sweep.json").exists():
            print(sweep_summary(read_json(args.summary / "sweep.json")))
        else:
            print(summary(read_metrics(args.summary / "metrics.json")))
        print(f"Report: {args.summary / 'report.html'}")
    elif args.output:
        from snaketune.report.page import Run, render_page

        write_text(args.output, render_page(Run(args.output.stem, read_metrics(args.metrics))))
    else:
        parser.error("--metrics needs --output")


def work(job: Job) -> None:
    from snaketune.report.page import read_run, render_page

    write_text(job.output / "report.html", render_page(read_run(job)))


if __name__ == "__main__":
    command.run(by_hand, work)
