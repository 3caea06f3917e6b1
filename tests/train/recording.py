"""python recording.py JOB_FILE...

Run jobs through the real loop and keep their gradients. One launch runs many layouts, because
importing torch on every rank takes longer than training these models.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from snaketune.devices import pick_device
from snaketune.train.distributed import rank_in, world
from snaketune.train.loop import Loop
from snaketune.train.rank import join_ranks, new_engine
from snaketune.train.stages import TrainJob
from snaketune.train.torch_private import set_collective_timeouts
from snaketune.weights.checkpoint import Checkpoint

# The first step, and the first one that has fewer samples than ranks.
RECORDED_STEPS = (1, 3)


def value_of(factor):
    return factor.parameter.detach()


class RecordingLoop(Loop):
    def forward_backward(self, step):
        loss = super().forward_backward(step)
        if step in RECORDED_STEPS:
            for kind, read in (("gradients", self.engine.gradient), ("values", value_of)):
                tensors = {
                    name: piece.cpu().clone()
                    for factor in self.engine.trainables
                    for name, piece in factor.split(read(factor)).items()
                }
                save_file(
                    tensors, self.job.output / f"{kind}-{step}-{rank_in(world())}.safetensors"
                )
        return loss


def shared_memory():
    """The inodes that hold this process's streamed layers."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    return {line.split()[4] for line in lines if "snaketune-layer" in line}


def record(job):
    job.logs.mkdir(parents=True, exist_ok=True)
    sizes, real_read, real_read_fp8 = [], Checkpoint.read, Checkpoint.read_fp8

    def read(*arguments):
        sizes.append((tensor := real_read(*arguments)).numel())
        return tensor

    def read_fp8(*arguments):
        sizes.append((pair := real_read_fp8(*arguments))[0].numel())
        return pair

    earlier = shared_memory()
    with mock.patch.multiple(Checkpoint, read=read, read_fp8=read_fp8):
        loop = RecordingLoop(job, new_engine(job, pick_device(job.device)))
    mapped = " ".join(sorted(shared_memory() - earlier))
    (job.output / f"shared-memory-{rank_in(world())}").write_text(mapped)
    (job.output / f"values-read-{rank_in(world())}").write_text(str(sum(sizes)))
    if world():
        torch.distributed.barrier()
        set_collective_timeouts(timedelta(seconds=90))
    loop.run()
    if loop.is_leader:
        loop.write_results()


def join_on_one_device(job):
    # Told that each rank is on a host of its own, NCCL lets them share one GPU, over loopback.
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    # DeepSpeed picks its GPU by this.
    os.environ["LOCAL_RANK"] = "0"
    join_ranks(pick_device(job.device))


def main():
    jobs = [TrainJob.model_validate_json(Path(file).read_bytes()) for file in sys.argv[1:]]
    join_on_one_device(jobs[0])
    for job in jobs:
        record(job)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
