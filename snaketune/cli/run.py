"""Run the pipeline up to TARGET: all by default, or a stage such as prepare, train or evaluate.

Any other flag goes to Snakemake, such as --profile slurm, --cores 8, -R merge or -n.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from snaketune import SNAKEFILE
from snaketune.cli.flags import add_config_flags
from snaketune.cli.watching import Watcher
from snaketune.command import WATCHER_VARIABLE
from snaketune.config.work_folder import ASSIGNMENTS_VARIABLE, snakemake_config

# With one of these, `--cores all` would cap a whole cluster at this machine's cores.
_CHOOSES_ITS_OWN_CORES = ("--profile", "--executor", "-e", "--jobs", "-j")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "snaketune run [TARGET] [--set KEY=VALUE] [--verbose] [Snakemake's flags]"
    parser.set_defaults(other_flags=[])
    add_config_flags(parser)
    parser.add_argument("--directory", "-d", type=Path, default=Path(), help="the work folder")
    parser.add_argument("--verbose", action="store_true", help="show Snakemake's own lines")


def main(args: argparse.Namespace) -> None:
    # Snakemake would answer a missing or malformed file with a traceback.
    snakemake_config(args.configfile, args.config)
    folder = args.directory / "logs" / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder.mkdir(parents=True)
    watcher = Watcher(folder, args.directory, args.verbose)
    ours = {WATCHER_VARIABLE: str(folder.absolute()), ASSIGNMENTS_VARIABLE: json.dumps(args.set)}
    with watcher.log_file.open("ab") as log_file:
        snakemake = subprocess.Popen(_command(args), stderr=log_file, env=os.environ | ours)

    def stop(number: int, frame: object) -> None:
        watcher.stopped_by = number
        # Ctrl-C reaches Snakemake too, and a second one would keep it from cancelling its jobs.
        if number != signal.SIGINT:
            snakemake.send_signal(number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    # Even if showing fails, as into a closed pipe, Snakemake is waited for.
    with snakemake:
        sys.exit(watcher.follow(snakemake))


def _command(args: argparse.Namespace) -> list[str]:
    """Our defaults come first, since Snakemake takes the last of a repeated flag."""
    snakefiles = filter(Path.exists, (Path("Snakefile"), Path("workflow/Snakefile")))
    own = next((file for file in snakefiles if b"snaketune" in file.read_bytes()), None)
    words = [sys.executable, "-m", "snakemake", "--snakefile", own or SNAKEFILE]
    if args.directory != Path():
        words += ["--directory", args.directory]
    has_profile = "SNAKEMAKE_PROFILE" in os.environ
    if not (has_profile or any(w.startswith(_CHOOSES_ITS_OWN_CORES) for w in args.other_flags)):
        words += ["--cores", "all"]
    words += args.other_flags
    for flag, values in (("--configfile", args.configfile), ("--config", args.config)):
        words += [flag, *values] if values else []
    return list(map(str, words))
