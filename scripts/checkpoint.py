"""python scripts/checkpoint.py --training DIR --step N --output DIR

Write a kept checkpoint as a PEFT adapter. `--training` is the --output of scripts/train.py.
In the workflow, `eval.checkpoints` does this.
"""

import argparse
from pathlib import Path

from snaketune import command
from snaketune.errors import UserError
from snaketune.job import Job
from snaketune.store.inputs import product_behind
from snaketune.weights.lora.kept_checkpoint import find_checkpoint, write_adapter


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training", type=Path, required=True)
    parser.add_argument("--step", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    if not (args.training / "adapter/adapter_config.json").is_file():
        raise UserError(f"{args.training} is no output of a finished scripts/train.py.")
    if args.output.is_dir() and any(args.output.iterdir()):
        raise UserError(f"{args.output} is not empty. Name a new --output.")
    checkpoint = find_checkpoint(args.training / "state", args.step)
    write_adapter(checkpoint, args.training / "adapter", args.output)


def work(job: Job) -> None:
    checkpoint = find_checkpoint(product_behind(job, "adapter").state, job.settings["step"])
    write_adapter(checkpoint, job.inputs["adapter"], job.output)


if __name__ == "__main__":
    command.run(by_hand, work)
