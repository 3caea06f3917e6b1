"""python scripts/local_cluster.py start|stop DIR

A real two-node Slurm on this machine, for trying `snakemake --profile slurm` without a cluster.
"""

import argparse
import shlex
from pathlib import Path

from snaketune import command
from snaketune.cluster import local_cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.action == "stop":
        local_cluster.stop(args.folder)
        return
    conf = local_cluster.start(args.folder)
    print("# Two nodes are up. Point Slurm's commands at them:")
    print(f"export SLURM_CONF={shlex.quote(str(conf))}")


if __name__ == "__main__":
    command.run(main)
