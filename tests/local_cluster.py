"""A real Slurm cluster of two nodes on this machine's loopback, run by an ordinary user."""

import argparse
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from snaketune import command
from snaketune.errors import UserError
from snaketune.files import read_json, replace_link, write_json
from snaketune.processes import free_ports

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "sinfo")
NODES = ("node1", "node2")
_DAEMONS = ("munged", "slurmctld", *NODES)

_CONF = """\
ClusterName=snaketune
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
# A short credential life cuts a requeue from two minutes to seconds.
AuthInfo=socket={sockets}/socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={sockets}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
# Both nodes are this machine, so they are believed about their size, and confine nothing.
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=DEFAULT Nodes=ALL MaxTime=INFINITE State=UP
PartitionName=main Default=YES
PartitionName=other
# Its jobs preempt the others'.
PartitionName=urgent PriorityTier=2
{more}
"""
_NODE = (
    "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
    "CPUs=8 RealMemory=65536 Gres=gpu:fake:2"
)


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not _find(name)]


def start(folder: Path, more: str = "") -> Path:
    """Start the cluster, with `more` lines in its slurm.conf, or the daemons that it has lost.

    Returns what SLURM_CONF must name.
    """
    folder = folder.absolute()
    conf = folder / "slurm.conf"
    if missing := missing_programs():
        raise UserError(f"{', '.join(missing)} not found. Run envs/install-slurm.sh.")
    if any(character.isspace() for character in str(folder)):
        raise UserError(f"Slurm cannot keep its files in '{folder}', whose path holds a space.")
    running = running_daemons(folder)
    if is_new := "munged" not in running:
        stop(folder)
        # Socket paths are limited to about 100 bytes, so munge and the spools live elsewhere.
        munge, running = Path(tempfile.mkdtemp(prefix="munge-")), {}
        _write_files(folder, munge, more)
    else:
        munge = Path(read_json(folder / "daemons.json")["munge"])
    key_and_socket = [f"--key-file={munge}/key", f"--socket={munge}/socket"]
    own_files = [f"--pid-file={munge}/pid", f"--seed-file={munge}/seed"]
    commands = {
        "munged": ["munged", "--foreground", "--force", *key_and_socket, *own_files],
        "slurmctld": ["slurmctld", "-D", *["-c"] * is_new],
        **{name: ["slurmd", "-D", "-N", name] for name in NODES},
    }
    with (folder / "daemons.log").open("a") as log:
        for name in (name for name in _DAEMONS if name not in running):
            program, *arguments = commands[name]
            process = subprocess.Popen(
                [str(_find(program)), *arguments],
                env=os.environ | {"SLURM_CONF": str(conf)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            running[name] = psutil.Process(process.pid)
            started = {daemon.pid: daemon.create_time() for daemon in running.values()}
            write_json(folder / "daemons.json", {"munge": str(munge), "started": started})
            _wait_until(lambda: (munge / "socket").exists(), folder)

    def is_up() -> bool:
        states = _slurm(conf, "sinfo", "-hN", "-p", "main", "-o", "%t")
        return bool(states) and set(states) <= {"idle", "mix", "alloc", "comp"}

    _wait_until(is_up, folder)
    return conf


def stop(folder: Path) -> None:
    folder = folder.absolute()
    if not (folder / "daemons.json").exists():
        return
    daemons = running_daemons(folder)
    if len(daemons) == len(_DAEMONS):
        conf, deadline = folder / "slurm.conf", time.monotonic() + 10
        _slurm(conf, "scancel", f"--user={getpass.getuser()}")
        while _slurm(conf, "squeue", "--noheader") and time.monotonic() < deadline:
            time.sleep(0.2)
    for daemon in daemons.values():
        with suppress(psutil.NoSuchProcess):
            daemon.send_signal(signal.SIGKILL)
    psutil.wait_procs(list(daemons.values()), timeout=1)
    shutil.rmtree(read_json(folder / "daemons.json")["munge"], ignore_errors=True)
    (folder / "daemons.json").unlink()


def _write_files(folder: Path, munge: Path, more: str) -> None:
    for path in (folder / "state", folder / "devices", *(munge / f"spool-{n}" for n in NODES)):
        path.mkdir(parents=True, exist_ok=True)
    (munge / "key").touch(0o600)
    (munge / "key").write_bytes(os.urandom(128))
    for number in range(2):
        replace_link(folder / "devices" / f"gpu{number}", os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu Type=fake File={folder}/devices/gpu[0-1]\n")
    host, (controller_port, *ports) = socket.gethostname().split(".")[0], free_ports(3)
    nodes = zip(NODES, ports, strict=True)
    text = _CONF.format(
        host=host,
        controller_port=controller_port,
        user=getpass.getuser(),
        sockets=munge,
        folder=folder,
        more=more,
        nodes="\n".join(_NODE.format(name=name, host=host, port=port) for name, port in nodes),
    )
    (folder / "slurm.conf").write_text(text)


def running_daemons(folder: Path) -> dict[str, psutil.Process]:
    """By name, or a slurmd by its node. The start time tells them from a reused process id."""
    if not (folder / "daemons.json").exists():
        return {}
    alive = {}
    for pid, created in read_json(folder / "daemons.json")["started"].items():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            if abs(process.create_time() - created) < 2 and process.status() != "zombie":
                name = process.name()
                alive[process.cmdline()[-1] if name == "slurmd" else name] = process
    return alive


def _wait_until(condition: Callable[[], bool], folder: Path) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            stop(folder)
            raise UserError(f"The cluster did not come up. See {folder}/daemons.log.")
        time.sleep(0.1)


def _slurm(conf: Path, *command: str) -> list[str]:
    environment = os.environ | {"SLURM_CONF": str(conf)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout.split()


def _find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin")


def main() -> None:
    """For `make cluster` and `make cluster-stop`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.action == "stop":
        stop(args.folder)
        return
    conf = start(args.folder)
    print("# Two nodes are up. Point Slurm's commands at them:")
    print(f"export SLURM_CONF={shlex.quote(str(conf))}")


if __name__ == "__main__":
    command.run(main)
