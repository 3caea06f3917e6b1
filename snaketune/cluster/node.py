"""python -m snaketune.cluster.node LOGS TORCHRUN_ARGUMENTS...

One node's torchrun. It records the ranks that died without a word, as from the kernel's OOM killer.
"""

import logging
import os
import signal
import sys
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from snaketune.cluster.failures import Failure
from snaketune.cluster.processes import die_with_parent


def main() -> None:
    die_with_parent()
    logs, *arguments = sys.argv[1:]
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    node = os.environ["SLURM_NODEID"] if "--nnodes=1" not in arguments else "0"
    try:
        torchrun.run(torchrun.parse_args([f"--node-rank={node}", *arguments]))
    except SignalException:
        sys.exit(1)
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            # SIGTERM is how torchrun itself ends the survivors.
            if failure.exitcode != -signal.SIGTERM:
                _record(rank, failure.exitcode, Path(logs))
        sys.exit(1)


def _record(rank: int, status: int, logs: Path) -> None:
    log = logs / f"rank-{rank}.log"
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    # NCCL's watchdog aborts a waiting rank, where gloo raises in it.
    timeouts = [line for line in lines[-200:] if "collective operation timeout" in line]
    if timeouts and status == -signal.SIGABRT:
        Failure.now(rank, timeouts[-1], is_echo=True).write(logs)
        return
    ending = (
        f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    )
    hint = (
        ", which often means that the node ran out of memory" if status == -signal.SIGKILL else ""
    )
    details = "\n".join([f"It {ending}{hint}. Its log ends:", *lines[-10:]])
    Failure.now(rank, details, is_echo=False).write(logs)


if __name__ == "__main__":
    main()
