"""Run the programs that make images, and say why one failed."""

import logging
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from snaketune.errors import UserError

log = logging.getLogger(__name__)

Argv = Sequence[str | Path]


def run(doing: str, argv: Argv, variables: Mapping[str, str] | None = None) -> None:
    """Run a long command, and log what it prints."""
    last_lines: deque[str] = deque(maxlen=15)
    with subprocess.Popen(
        argv,
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            log.info("  %s", line)
            last_lines.append(line)
    if process.returncode:
        heading = f"{Path(argv[0]).name} could not {doing}. Its output ends:"
        raise UserError("\n".join([heading, *last_lines]))


def ask(argv: Argv) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"`{' '.join(map(str, argv[:3]))}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def succeeds(argv: Argv) -> bool:
    if not shutil.which(argv[0]):
        return False
    return subprocess.run(argv, capture_output=True, check=False).returncode == 0
