"""python -m snaketune.train.preflight_worker STAGE_FILE OUTPUT

What torchrun starts for each rank of the `preflight` target.
"""

import os
import sys
from pathlib import Path

from snaketune.preflight.stages import CheckAllocation
from snaketune.train.worker import reporting


def main() -> None:
    file, output = map(Path, sys.argv[1:])
    stage, logs = CheckAllocation.model_validate_json(file.read_bytes()), file.with_name("logs")
    with reporting(logs):
        import torch.distributed as dist

        from snaketune.devices import pick_device
        from snaketune.preflight.checks import Preflight
        from snaketune.train.rank import join_ranks

        device = pick_device(stage.device, int(os.environ["LOCAL_RANK"]))
        join_ranks(device)
        Preflight(device, stage.supervision, stage.nodes, logs, output).run()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
