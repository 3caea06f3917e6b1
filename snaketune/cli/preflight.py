"""Check this machine, or the Slurm allocation that the command runs in, as training would.

From the config it takes the `cluster` section. The figures go to DIR/preflight.json.
"""

import argparse
from pathlib import Path

from snaketune.config.loading import load_config_file
from snaketune.job import Job
from snaketune.preflight.stages import CheckAllocation
from snaketune.processes import available_cores


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")


def main(args: argparse.Namespace) -> None:
    config, output = load_config_file(args.config), args.output.absolute()
    cluster = config.cluster
    cores = cluster.stages.train.cpus or cluster.cpus or available_cores()
    CheckAllocation.on(cluster, config.train.engine).run(Job({}, output, output / "state", cores))
