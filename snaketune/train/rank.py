"""One rank's life: join the others, check the allocation, build the engine, run the loop."""

import logging
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from snaketune.cluster.stopping import Stopping, on_stop_signals
from snaketune.devices import pick_device
from snaketune.errors import UserError
from snaketune.preflight import figures
from snaketune.preflight.checks import Preflight
from snaketune.train.engine import Engine, rank_in, size_of, total, world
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
        if spec.supervision.preflight != "skip":
            Preflight(device, spec.supervision, spec.nodes, spec.logs, spec.output).run()
        elif rank_in(world()) == 0:
            (spec.output / figures.FILE).unlink(missing_ok=True)
        loop = Loop(spec, new_engine(spec, device))
        if not alone:
            shorten_timeouts(timedelta(seconds=spec.collective_timeout_seconds))
        if loop.is_leader:
            log.info(
                "Training %d steps on %d samples: %d × %s, %s, %s engine",
                *(loop.schedule.steps, len(loop.samples), size_of(world())),
                *(device.type, spec.precision, spec.engine),
            )
        _run(loop, Stopping(spec.logs))
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory: {'. '.join(str(error).split('. ')[1:3])}. Lower "
            "train.tokens_per_pass, set train.activation_checkpointing, or divide the model "
            "further with train.parallel. None of these changes the result, and the run resumes."
        ) from None
    if not alone:
        dist.destroy_process_group()


def _run(loop: Loop, stopping: Stopping) -> None:
    stop = StopCheck(stopping, loop.engine.device)
    with on_stop_signals(stop.ask):
        if loop.is_leader:
            stopping.begin_steps()
        is_finished = loop.run(stop.is_due)
        if loop.is_leader and is_finished:
            loop.write_results()
        elif loop.is_leader:
            stopping.confirm(f"step {loop.done} of {loop.schedule.steps}")


class StopCheck:
    """Whether to save and stop after this step. All ranks get the same answer."""

    def __init__(self, stopping: Stopping, device: torch.device) -> None:
        self._stopping, self._device = stopping, device
        self._is_asked = False
        self._last_call: float | None = None
        self._longest_step = 0.0

    def ask(self) -> None:
        self._is_asked = True
        self._stopping.request()

    def is_due(self) -> bool:
        # The first step is not timed, since it may include minutes of compiling.
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - (self._last_call or now))
        self._last_call = now
        is_due = self._is_asked
        if rank_in(world()) == 0:
            is_late = time.time() + self._longest_step > self._stopping.deadline
            is_due = is_due or is_late or self._stopping.is_requested
        return total(torch.tensor(int(is_due), device=self._device)) > 0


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
