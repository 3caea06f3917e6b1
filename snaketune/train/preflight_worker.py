"""python -m snaketune.train.preflight_worker JOB_FILE

What torchrun starts for each rank of the `preflight` target.
"""

import os
import sys
from pathlib import Path

from snaketune.cluster.oversight import Oversight
from snaketune.job import Job
from snaketune.train.worker import reporting


def main() -> None:
    job = Job.read(Path(sys.argv[1]))
    logs = job.state / "logs"
    with reporting(logs):
        import torch.distributed as dist

        from snaketune.devices import pick_device
        from snaketune.preflight.checks import Preflight
        from snaketune.train.rank import join_ranks

        device = pick_device(job.options["device"], int(os.environ["LOCAL_RANK"]))
        join_ranks(device)
        oversight = Oversight(**job.options["oversight"])
        Preflight(device, oversight, job.options["nodes"], logs, job.output).run()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
