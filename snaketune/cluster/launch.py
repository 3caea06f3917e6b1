"""Start ranks with torchrun: on this machine, or on each node of the Slurm job through srun."""

import os
import subprocess
import sys
from pathlib import Path

from snaketune.cluster.failures import explain, forget_failures
from snaketune.cluster.slurm import ask
from snaketune.errors import UserError
from snaketune.images.container import Container
from snaketune.processes import free_ports

_LOOPBACK = "127.0.0.1"


def launch_ranks(
    program: list[str],
    nodes: int,
    ranks_per_node: int,
    cpus: int,
    logs: Path,
    packages: Path | None = None,
) -> None:
    """Run `program` once for each rank, in the job's image if any. `packages` leads the path."""
    refuse_nodes_without_slurm(nodes)
    address = _LOOPBACK if nodes == 1 else _first_node_address()
    arguments = ["-m", "snaketune.cluster.node", str(logs)]
    arguments += [f"--nnodes={nodes}", f"--nproc-per-node={ranks_per_node}"]
    # The port is free here, and so on the first node, where Slurm runs a job's script.
    arguments += [f"--master-addr={address}", f"--master-port={free_ports(1)[0]}", *program]
    placement = []
    if nodes > 1:
        # Without --cpu-bind=none, a node's ranks could all be pinned to one core.
        placement = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        placement += [f"--cpus-per-task={cpus}", "--cpu-bind=none", "--kill-on-bad-exit=1"]
    defaults = {"OMP_NUM_THREADS": str(max(1, cpus // ranks_per_node))}
    if address == _LOOPBACK and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    environment = {**defaults, **os.environ}
    if container := Container.of_this_job():
        command, environment = container.node_launcher(arguments, environment, placement, packages)
    else:
        command = [*(["srun", *placement] if placement else []), sys.executable, *arguments]
        path = (packages, os.environ.get("PYTHONPATH"))
        environment["PYTHONPATH"] = ":".join(str(part) for part in path if part)
    forget_failures(logs)
    status = subprocess.run(command, env=environment, check=False).returncode
    if status:
        raise UserError(explain(logs, nodes * ranks_per_node, status))


def refuse_nodes_without_slurm(nodes: int) -> None:
    if nodes > 1 and "SLURM_JOB_ID" not in os.environ:
        raise UserError(
            f"cluster.nodes is {nodes}, which needs Slurm. Run `snakemake --profile slurm`, or set "
            "cluster.nodes to 1."
        )


def _first_node_address() -> str:
    job = os.environ["SLURM_JOB_ID"]
    # A node's name need not resolve.
    allocated = _ask("squeue", "--noheader", f"--jobs={job}", "--format=%N")
    first = _ask("scontrol", "show", "hostnames", allocated)
    return _ask("sinfo", "--noheader", "--Node", f"--nodes={first}", "--format=%o")


def _ask(*command: str) -> str:
    """The first word of a Slurm command's answer."""
    if not (words := ask(*command).split()):
        raise UserError(f"`{' '.join(command)}` gave no answer.")
    return words[0]
