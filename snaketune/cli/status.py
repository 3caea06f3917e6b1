"""Show each step as cached, running, queued, partial, failed or missing, and why it will run."""

import argparse
import sys

from snaketune import ROOT
from snaketune.cli.flags import add_config_flags, runs_from_flags
from snaketune.pipeline.queue import jobs_of
from snaketune.pipeline.status import statuses
from snaketune.pipeline.sweep import build_runs


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)


def main(args: argparse.Namespace) -> None:
    runs = runs_from_flags(args)
    pipeline = build_runs(runs, ROOT / "envs")
    jobs = jobs_of(pipeline.plan.store)
    rows = list(statuses(pipeline, jobs))
    # A terminal that is not UTF-8 has no arrow.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    width = max(len(row.step) for row in rows)
    for row in rows:
        notes = f"\n{'':{width + 11}}".join(row.notes)
        print(f"{row.step:<{width}}  {row.state:<7}  {notes}".rstrip())
    left = sum(row.will_run for row in rows)
    print(f"\n{runs.name}: {f'{left} of {len(rows)} steps are left' if left else 'finished'}.")
    for product in sorted(jobs.keys() - pipeline.plan.steps.keys()):
        for job in jobs[product]:
            print(f"Job {job.job} ({job.state.lower()}) builds {product}, for another config.")
