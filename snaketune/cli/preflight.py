"""Check this machine, or the Slurm allocation that the command runs in, as training would.

From the config it takes the `cluster` section. The figures go to DIR/preflight.json.
"""

import argparse
from pathlib import Path

from snaketune.cluster.launch import launch_ranks
from snaketune.config.loading import load_config_file
from snaketune.job import Job
from snaketune.pipeline.by_hand import training_cores
from snaketune.pipeline.preflight_steps import options_for


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")


def main(args: argparse.Namespace) -> None:
    config, output = load_config_file(args.config), args.output.absolute()
    job = Job({}, {}, options_for(config), output, output / "state", training_cores(config))
    logs, job_file = job.state / "logs", job.state / "job.json"
    logs.mkdir(parents=True, exist_ok=True)
    job.write(job_file)
    program = ["-m", "snaketune.train.preflight_worker", str(job_file)]
    launch_ranks(program, config.cluster.nodes, config.cluster.ranks, job.cores, logs)
