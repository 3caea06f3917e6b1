"""Start ranks with torchrun: on this machine, or on each node of the Slurm job through srun."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from snaketune.cluster.failures import explain, forget_failures
from snaketune.errors import UserError

_LOOPBACK = "127.0.0.1"


def launch_ranks(
    program: list[str],
    nodes: int,
    ranks_per_node: int,
    cpus: int,
    logs: Path,
    environment: Mapping[str, str],
) -> None:
    address = _LOOPBACK if nodes == 1 else _first_node_address(nodes)
    command = [sys.executable, "-m", "snaketune.cluster.node", str(logs)]
    command += [f"--nnodes={nodes}", f"--nproc-per-node={ranks_per_node}"]
    command += [f"--master-addr={address}", f"--master-port={_free_port()}", *program]
    if nodes > 1:
        # Without --cpu-bind=none, a node's ranks could all be pinned to one core.
        placement = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        placement += [f"--cpus-per-task={cpus}", "--cpu-bind=none", "--kill-on-bad-exit=1"]
        command = ["srun", *placement, *command]
    defaults = {"OMP_NUM_THREADS": str(max(1, cpus // ranks_per_node))}
    if address == _LOOPBACK and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    forget_failures(logs)
    status = subprocess.run(command, env={**defaults, **environment}, check=False).returncode
    if status:
        raise UserError(explain(logs, nodes * ranks_per_node, status))


def _first_node_address(nodes: int) -> str:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise UserError(
            f"cluster.nodes is {nodes}, which needs Slurm. Run `snakemake --profile slurm`, or set "
            "cluster.nodes to 1."
        )
    # The executor removes Slurm's own variables, and a node's name need not resolve.
    allocated = _ask("squeue", "--noheader", f"--jobs={job}", "--format=%N")
    first = _ask("scontrol", "show", "hostnames", allocated)
    return _ask("sinfo", "--noheader", "--Node", f"--nodes={first}", "--format=%o")


def _ask(*command: str) -> str:
    """The first word of a Slurm command's answer."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or not done.stdout.split():
        raise UserError(f"`{' '.join(command)}` gave no answer: {done.stderr.strip()}")
    return done.stdout.split()[0]


def _free_port() -> int:
    """Free here, and so on the first node, where Slurm runs a job's script."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
