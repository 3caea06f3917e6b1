"""Which network NCCL chose, and why. It falls back without an error, and only its log tells."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_TCP_PROVIDERS = ("tcp", "sockets", "udp", "net")


def log_path(logs: Path, rank: int) -> Path:
    return logs / f"nccl-{rank}.log"


def turn_on(logs: Path, rank: int) -> None:
    """Before NCCL's first call, which reads these once."""
    log_path(logs, rank).unlink(missing_ok=True)
    # NCCL expands %h and %p in the name.
    os.environ["NCCL_DEBUG_FILE"] = str(log_path(logs, rank)).replace("%", "%%")
    if os.environ.get("NCCL_DEBUG", "").upper() != "TRACE":
        os.environ["NCCL_DEBUG"] = "INFO"
    asked = os.environ.get("NCCL_DEBUG_SUBSYS", "")
    if not asked.startswith("^"):
        os.environ["NCCL_DEBUG_SUBSYS"] = f"INIT,ENV,{asked}".rstrip(",")


@dataclass(frozen=True)
class Transport:
    network: str | None
    """NCCL's name for it: Socket, IB, Libfabric..."""
    provider: str | None
    """What libfabric runs on: efa, cxi, tcp..."""
    paths: list[str]
    """How this rank's channels travel: NET, GDRDMA, P2P, SHM."""
    clues: list[str]

    @classmethod
    def read(cls, log: str, environment: Mapping[str, str]) -> Self:
        networks = re.findall(r"NCCL INFO Using network (.+)", log)
        network = networks[-1].strip() if networks else None
        providers = re.findall(r"NET/OFI Selected [Pp]rovider is ([^\s,;]+)", log)
        # The plugin can choose a provider and then fail to start.
        uses_libfabric = providers and re.search("Libfabric|OFI", network or "OFI")
        paths = {*re.findall(r" via (NET|P2P|SHM)/", log), *re.findall(r" via .*/(GDRDMA)", log)}
        clues = [name for name, sign in _CLUES.items() if re.search(sign, log)]
        # NCCL obeys this one without a word.
        clues += ["forced"] * (environment.get("NCCL_NET", "").lower() == "socket")
        return cls(network, providers[-1] if uses_libfabric else None, sorted(paths), clues)

    @property
    def is_tcp(self) -> bool:
        return self.network == "Socket" or self.provider in _TCP_PROVIDERS

    @property
    def name(self) -> str:
        return f"{self.network or 'unknown'}{f' ({self.provider})' if self.provider else ''}"

    def fix(self, needs_plugin: bool) -> str:
        """For a fall-back to TCP. EFA and Slingshot need a plugin, and InfiniBand does not."""
        if self.provider in _TCP_PROVIDERS:
            return (
                "aws-ofi-nccl is loaded, but libfabric offered it no fabric. Check that `fi_info` "
                "lists one where the ranks run, that the devices (/dev/infiniband, /dev/cxi*) are "
                "in the container, and that FI_PROVIDER is not tcp."
            )
        order = ("forced", "plugin failed", *(_OF_PLUGINS if needs_plugin else _OF_VERBS))
        return next(
            (_FIXES[name] for name in order if name in self.clues),
            "NCCL's log names no cause. Check the fabric's drivers and NCCL's network plugin.",
        )


_CLUES = {
    "plugin failed": r"aws-ofi-nccl initialization failed|Failed to initialize NET plugin (?!IB\b)",
    "no plugin": r"NET/Plugin ?: (No plugin found|Could not find|Plugin load .*returned|Failed)",
    "verbs off": r"NCCL_IB_DISABLE set by environment to 1",
    "no verbs": r"Failed to open libibverbs",
    "filtered": r"NCCL_IB_HCA set to",
    "no device": r"NET/IB ?: No device found",
}
_OF_PLUGINS = ("no plugin",)
_OF_VERBS = ("verbs off", "no verbs", "filtered", "no device")
_FIXES = {
    "forced": "NCCL_NET is set to Socket. Unset it.",
    "plugin failed": (
        "NCCL's network plugin was found, but failed to start. Its warning is in NCCL's log. Check "
        "that the fabric's devices are in the container, and that the plugin fits this libfabric."
    ),
    "no plugin": (
        "NCCL found no network plugin. Put the folder of aws-ofi-nccl's libnccl-net.so on "
        "LD_LIBRARY_PATH, or use an image that has it."
    ),
    "verbs off": "NCCL_IB_DISABLE is set to 1. Unset it.",
    "no verbs": "libibverbs is missing where the ranks run. Install rdma-core there.",
    "filtered": "NCCL_IB_HCA matches no active port. Compare it with `ibv_devinfo`.",
    "no device": (
        "NCCL found no active InfiniBand or RoCE port. Check `ibv_devinfo` there, and that "
        "/dev/infiniband is in the container."
    ),
}
