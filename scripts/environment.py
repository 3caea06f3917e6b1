"""python scripts/environment.py --pins envs/colossalai.txt --output DIR

Install an engine's pinned packages into a folder. Put first on PYTHONPATH, it overrides the main
environment's transformers and shares its torch.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from snaketune import command
from snaketune.errors import UserError
from snaketune.job import Job


def install(requirements: list[str], output: Path) -> None:
    # --no-deps: ColossalAI asks for an old torch and for gigabytes that training never imports.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(output)]
    done = subprocess.run([*pip, *requirements], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(
            f"pip could not install the engine's packages:\n{done.stderr.strip()[-2000:]}\n"
            "Without internet, point PIP_FIND_LINKS at a folder that holds them."
        )


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pins", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    install(["--upgrade", "--requirement", str(args.pins)], args.output)


def work(job: Job) -> None:
    shutil.rmtree(job.output)
    install(job.settings["packages"], job.output)


if __name__ == "__main__":
    command.run(by_hand, work)
