"""One rank's life: join the others, build the engine, run the loop."""

import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from snaketune.devices import pick_device
from snaketune.errors import UserError
from snaketune.train.engine import Engine, size_of, world
from snaketune.train.loop import Loop
from snaketune.train.spec import Spec

log = logging.getLogger(__name__)

# Ranks can finish reading a terabyte far apart, so the short timeout starts after loading.
LOADING_TIMEOUT = timedelta(hours=2)


def train(spec: Spec, alone: bool) -> None:
    device = pick_device(spec.device, 0 if alone else int(os.environ["LOCAL_RANK"]))
    torch.set_num_threads(max(1, spec.cores // spec.ranks_per_node))
    if not alone:
        join_ranks(device)
    try:
        loop = Loop(spec, new_engine(spec, device))
        if not alone:
            shorten_timeouts(timedelta(seconds=spec.collective_timeout_seconds))
        if loop.is_leader:
            log.info(
                "Training %d steps on %d samples: %d × %s, %s, %s engine",
                *(loop.schedule.steps, len(loop.samples), size_of(world())),
                *(device.type, spec.precision, spec.engine),
            )
        loop.run()
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory: {'. '.join(str(error).split('. ')[1:3])}. Lower "
            "train.tokens_per_pass, set train.activation_checkpointing, or divide the model "
            "further with train.parallel. None of these changes the result, and the run resumes."
        ) from None
    if loop.is_leader:
        loop.write_results()
    if not alone:
        dist.destroy_process_group()


def join_ranks(device: torch.device) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=LOADING_TIMEOUT)


def new_engine(spec: Spec, device: torch.device) -> Engine:
    if spec.engine == "colossalai":
        from snaketune.train.colossal.engine import colossal_engine

        return colossal_engine(spec, device)
    from snaketune.train.torch_engine import TorchEngine

    return TorchEngine(spec, device)


def shorten_timeouts(timeout: timedelta) -> None:
    dist.barrier()
    for group in distributed_c10d._world.pg_map:
        distributed_c10d._set_pg_timeout(timeout, group)
