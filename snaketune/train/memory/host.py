"""How much host memory a job may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""By the controller's name in /proc: its folder and its file, for cgroups 2 and 1."""


def free_host_bytes(root: Path = Path("/")) -> int:
    """Slurm and containers set their limit on a cgroup, which the kernel's own count ignores."""
    limits = [psutil.virtual_memory().available]
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _LIMITS:
                folder, name = _LIMITS[controller]
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    # No limit is written as `max`.
                    with suppress(OSError, ValueError):
                        limits.append(
                            int((root / "sys/fs/cgroup" / folder / group / name).read_text())
                        )
    return min(limits)
