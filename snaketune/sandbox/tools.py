"""The command lines that start a program with only the visible files, and with no network."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from snaketune.sandbox.cell import SCRATCH, SCRATCH_BYTES
from snaketune.sandbox.supervisor import ENVIRONMENT
from snaketune.sandbox.visible import VisibleFiles


@contextmanager
def bubblewrap(files: VisibleFiles) -> Iterator[list[str]]:
    argv = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--hostname", "sandbox"]
    argv += ["--die-with-parent", "--new-session", "--as-pid-1"]
    for name, value in ENVIRONMENT.items():
        argv += ["--setenv", name, value]
    argv += [*_size_flag(), "--tmpfs", SCRATCH, "--chdir", SCRATCH]
    # No /proc: nothing needs it, and inside a container the kernel may refuse to mount one.
    for device in ("/dev/null", "/dev/urandom"):
        argv += ["--dev-bind", device, device]
    for inside, path in files.shown.items():
        argv += ["--ro-bind", str(path), inside]
    for folder in files.hidden:
        argv += ["--tmpfs", folder, "--remount-ro", folder]
    yield [*_bindable_root(), *argv, "--remount-ro", "/"]


@cache
def _bindable_root() -> list[str]:
    """Apptainer marks an image's root as unbindable. A private copy of the mounts has no mark."""
    mounts = map(bytes.split, Path("/proc/self/mountinfo").read_bytes().splitlines())
    if any(fields[4] == b"/" and b"unbindable" in fields for fields in mounts):
        return ["unshare", "--map-current-user", "--mount", "--propagation", "private"]
    return []


@cache
def _size_flag() -> list[str]:
    """An old or setuid bwrap refuses it, which leaves the limit to the supervisor."""
    flag = ["--size", str(SCRATCH_BYTES)]
    trial = ["bwrap", *flag, "--tmpfs", SCRATCH, "--version"]
    return [] if subprocess.run(trial, capture_output=True, check=False).returncode else flag


@contextmanager
def apptainer(files: VisibleFiles) -> Iterator[list[str]]:
    """Its image is a folder that holds only the mount points."""
    argv = ["apptainer", "--silent", "exec", "--containall", "--no-init", "--no-eval"]
    argv += ["--net", "--network", "none", "--hostname", "sandbox", "--pwd", SCRATCH]
    # Else it copies in the host's resolv.conf.
    argv += ["--dns", "127.0.0.1"]
    # Each of these may be on in the site's apptainer.conf.
    argv += ["--no-mount", "home,cwd,hostfs,bind-paths,proc,sys", "--no-nv", "--no-rocm"]
    argv += ["--no-privs"] * (os.geteuid() == 0)
    for name, value in ENVIRONMENT.items():
        argv += ["--env", f"{name}={value}"]
    with tempfile.TemporaryDirectory(prefix="snaketune-sandbox-") as temporary:
        image, empty = Path(temporary, "image"), Path(temporary, "empty")
        for folder in (empty, image / "dev", image / "tmp", image / "var/tmp"):
            folder.mkdir(parents=True)
        for inside, path in files.shown.items():
            point = image / inside.lstrip("/")
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir() if path.is_dir() else point.touch()
        # The limit on scratch space would not cover these two file systems.
        hidden = [*files.hidden, "/dev/shm", "/dev/mqueue"]
        for inside, path in (files.shown | dict.fromkeys(hidden, empty)).items():
            argv += ["--mount", f'type=bind,"source={path}","destination={inside}",ro']
        yield [*argv, str(image)]


# In the order of trial.
TOOLS = {"bubblewrap": bubblewrap, "Apptainer": apptainer}
