"""Run a model's code in a sandbox. docs/sandbox.md says what the code can and cannot do.

`visible.py` chooses the files, and `tools.py` has bubblewrap or Apptainer show only those. In
there, `supervisor.py` watches the process that runs `cell.py` under `seccomp.py`'s filter.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal

from snaketune.errors import UserError
from snaketune.sandbox.tools import TOOLS
from snaketune.sandbox.visible import PYTHON, VisibleFiles, visible_files

# Code that sleeps uses no CPU time. It is stopped after this factor of its limit, plus the margin.
WALL_FACTOR, WALL_MARGIN_SECONDS = 10, 10
# Enough to import sympy from a slow network file system.
START_SECONDS = 300
_SUPERVISOR = (PYTHON, "-Sm", "snaketune.sandbox.supervisor")
_PROBE = "import numpy, sympy\nsympy.sqrt(int(numpy.linalg.det(numpy.eye(2))) * 8)"


@dataclass(frozen=True)
class CodeLimits:
    seconds: float  # Of CPU time, for each block. Importing sympy and numpy is free.
    memory_bytes: int  # Of address space, of which Python, sympy and numpy take about 150 MiB.
    output_characters: int


@dataclass(frozen=True)
class Execution:
    output: str
    outcome: Literal["ok", "error", "timeout"]


@dataclass(frozen=True)
class Sandbox:
    tool: str
    files: VisibleFiles

    def run(self, code: str, limits: CodeLimits, earlier: Sequence[str] = ()) -> Execution:
        """Run `code` like a notebook's cell, after a silent replay of `earlier`. Thread-safe."""
        blocks = [*earlier, code]
        while "fatal_block" in (reply := self._run_blocks(blocks, limits)):
            # It took the process with it, as it did when it first ran. Start anew without it.
            del blocks[reply["fatal_block"]]
        return Execution(**reply)

    def _run_blocks(self, blocks: list[str], limits: CodeLimits) -> dict:
        wall_seconds = WALL_FACTOR * limits.seconds + WALL_MARGIN_SECONDS
        request = {"blocks": blocks, "wall_seconds": wall_seconds, **asdict(limits)}
        patience = START_SECONDS + wall_seconds * len(blocks)
        try:
            with TOOLS[self.tool](self.files) as argv:
                return json.loads(_ask([*argv, *_SUPERVISOR], request, patience))
        except (OSError, ValueError) as error:
            raise UserError(
                f"The {self.tool} sandbox failed, through no fault of the model's code. If the job "
                "ran out of memory, give it more. Then run the same command again. The cause: "
                f"{error}"
            ) from error


def find_sandbox() -> Sandbox:
    """The first tool that really runs sympy and numpy here."""
    if sys.platform != "linux":
        raise UserError("A model's code needs a sandbox, which only Linux has. Evaluate there.")
    files, failures = visible_files(), []
    for tool in TOOLS:
        sandbox = Sandbox(tool, files)
        try:
            probe = sandbox.run(_PROBE, CodeLimits(30, 2 << 30, 1000))
        except UserError as error:
            failures.append(f"  {tool}: {error.__cause__}\n")
            continue
        if probe == Execution("2*sqrt(2)", "ok"):
            return sandbox
        failures.append(f"  {tool}: {probe.output}\n")
    raise UserError(
        f"No sandbox for a model's code works on {os.uname().nodename}.\n{''.join(failures)}"
        "Install bubblewrap (`apt-get install bubblewrap`, or without root `conda "
        "install -c conda-forge bubblewrap`), or put Apptainer on the PATH. bubblewrap needs user "
        "namespaces, and in an image it must be part of the image. See docs/sandbox.md."
    )


def _ask(argv: list[str], request: dict, seconds: float) -> bytes:
    # Not the rest: a site's APPTAINER_BIND, for one, would show its file systems to the code.
    names = ("PATH", "LD_LIBRARY_PATH", "HOME")
    environment = {name: os.environ[name] for name in names if name in os.environ}
    # The supervisor exits when its input ends, and the kernel ends that if we are killed.
    theirs, ours = os.pipe()
    with open(theirs, "rb") as their_end, open(ours, "wb", buffering=0) as our_end:  # noqa: PTH123
        process = subprocess.Popen(
            argv,
            stdin=their_end,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        their_end.close()
        with process:
            try:
                with suppress(BrokenPipeError):
                    unsent = json.dumps(request).encode() + b"\n"
                    while unsent:
                        unsent = unsent[our_end.write(unsent) :]
                reply, complaint = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"{argv[0]} gave no answer in {seconds:g} s.") from None
            finally:
                process.kill()
    if process.returncode or not reply:
        said = complaint.decode(errors="replace").strip()[-1000:]
        raise ChildProcessError(said or f"{argv[0]} ended with status {process.returncode}.")
    return reply
