"""python scripts/sweep.py RESULTS RESULTS ... --output FILE

Compare finished runs, such as results/a and results/b, on one HTML page with paired tests.
For a config with `sweep`, the workflow does this.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.evaluate.sweep import compare_runs
from snaketune.files import write_json, write_text
from snaketune.job import Job
from snaketune.report.finished_runs import read_finished_runs
from snaketune.report.sweep_page import render_sweep


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    sweep = compare_runs(*read_finished_runs(args.results))
    write_text(args.output, render_sweep(args.output.stem, sweep, links_runs=False))


def work(job: Job) -> None:
    sweep = compare_runs(job.settings["runs"], job.inputs)
    write_json(job.output / "sweep.json", sweep)
    write_text(job.output / "report.html", render_sweep(job.settings["name"], sweep))


if __name__ == "__main__":
    command.run(by_hand, work)
