"""python scripts/validate.py --model DIR --samples DIR [--precision bf16|fp32]

Print a model's mean loss on the validation samples that scripts/prepare.py wrote.
"""

import argparse
from pathlib import Path

import torch

from snaketune import command
from snaketune.data.samples import Samples
from snaketune.devices import DTYPES, pick_device
from snaketune.files import write_json
from snaketune.job import Job
from snaketune.train.held_out import held_out_loss


def by_hand() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--samples", type=Path, required=True)
    parser.add_argument("--precision", choices=list(DTYPES), default="fp32")
    args = parser.parse_args()
    samples = Samples(args.samples / "validation")
    print(held_out_loss(args.model, samples, pick_device("auto"), args.precision, False))


def work(job: Job) -> None:
    torch.set_num_threads(job.cores)
    samples, device = Samples(job.inputs["samples"]), pick_device(job.options["device"])
    loss = held_out_loss(job.inputs["model"], samples, device, **job.settings)
    write_json(job.output / "held_out.json", {"loss": loss})


if __name__ == "__main__":
    command.run(by_hand, work)
