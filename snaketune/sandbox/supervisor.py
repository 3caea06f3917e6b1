"""The sandbox's first process: it reads a request, forks the model's code and holds it to limits.

The code can neither signal this process nor write to its pipes. So a reply always comes, unless
the sandbox itself has failed. When this process exits, the kernel kills the code.
"""

import ctypes
import json
import os
import select
import signal
import sys
import time
from dataclasses import dataclass, field

from snaketune.sandbox import cell
from snaketune.sandbox.cell import SCRATCH, SCRATCH_BYTES, SCRATCH_FILES

ENVIRONMENT = {
    "LD_LIBRARY_PATH": "/libraries",
    "PYTHONHOME": "/python",
    "PYTHONPATH": "/packages",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
}
_POLL_SECONDS = 0.02
_ADDR_NO_RANDOMIZE = 0x40000
_CUT = "\n[output cut]"


@dataclass
class _Request:
    blocks: list[str]
    seconds: float
    wall_seconds: float
    memory_bytes: int
    output_characters: int


@dataclass
class _Attempt:
    printed: bytearray = field(default_factory=bytearray)
    reported: bytearray = field(default_factory=bytearray)
    blocks_begun: int = 0
    timed_out: bool = False
    death: str = ""


def main() -> None:
    if "again" not in sys.argv:
        # With fixed addresses, `<function f at 0x…>` and the order of a set of objects repeat.
        # The new start also sheds the variables that the tool has set or passed on.
        ctypes.CDLL(None).personality(_ADDR_NO_RANDOMIZE)
        os.execve(sys.executable, [*sys.orig_argv, "again"], ENVIRONMENT)
    if not os.statvfs(SCRATCH).f_blocks:
        sys.exit("The scratch space has no size. Set `memory fs type = tmpfs` in apptainer.conf.")
    request = _Request(**json.loads(sys.stdin.readline()))
    cell.import_ahead(request.blocks)
    print(json.dumps(_reply(_watch_code(request), request)), flush=True)
    # Python takes longer to unload sympy than most code takes to run.
    os._exit(0)


def _watch_code(request: _Request) -> _Attempt:
    (output, their_output), (report, their_report) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        cell.run_blocks(request.blocks, request.memory_bytes, their_output, their_report)
    os.close(their_output)
    os.close(their_report)
    attempt = _Attempt()
    pipes = {output: attempt.printed, report: attempt.reported}
    most_bytes = 4 * request.output_characters + len(request.blocks) + 4
    cpu_clock = ~pid << 3 | 2  # What clock_getcpuclockid(3) returns.
    cpu_start, wall_start = 0.0, time.monotonic()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        _read_some(pipes, most_bytes)
        cpu, wall = time.clock_gettime(cpu_clock), time.monotonic()
        if (begun := _blocks_begun(attempt, request)) > attempt.blocks_begun:
            attempt.blocks_begun, cpu_start, wall_start = begun, cpu, wall
        if cpu - cpu_start > request.seconds or wall - wall_start > request.wall_seconds:
            attempt.timed_out = attempt.blocks_begun > 0
        if _scratch_is_overfull():
            attempt.death = "The code wrote too much to files."
        if attempt.timed_out or attempt.death:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            break
    else:
        attempt.death = _explain_exit(os.waitstatus_to_exitcode(ended[1]))
    while pipes:
        _read_some(pipes, most_bytes)
    attempt.blocks_begun = _blocks_begun(attempt, request)
    if not attempt.blocks_begun:
        sys.exit("The code's limits could not be set.")
    return attempt


def _read_some(pipes: dict[int, bytearray], most_bytes: int) -> None:
    """Keep the start of what comes through each pipe, and forget a pipe at its end."""
    for pipe in select.select([0, *pipes], [], [], _POLL_SECONDS if pipes else 0.001)[0]:
        if pipe == 0:
            sys.exit("The caller has gone.")
        if not (chunk := os.read(pipe, 1 << 16)):
            os.close(pipe)
            del pipes[pipe]
        elif len(pipes[pipe]) < most_bytes:
            pipes[pipe] += chunk
        elif chunk.strip():
            # So that what we kept is still too long once its trailing white space has gone.
            pipes[pipe][-1:] = b"."


def _blocks_begun(attempt: _Attempt, request: _Request) -> int:
    return min(attempt.reported.count(cell.BLOCK_BEGINS), len(request.blocks))


def _scratch_is_overfull() -> bool:
    """Not every tool can set the tmpfs's size, and none limits its number of files."""
    usage = os.statvfs(SCRATCH)
    size = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return size > SCRATCH_BYTES or usage.f_files - usage.f_ffree > SCRATCH_FILES


def _explain_exit(status: int) -> str:
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        # The code can send no signal, so this is Slurm, or the kernel for want of memory.
        sys.exit(f"The code was killed from outside, by {signal.Signals(-status).name}.")
    if status < 0:
        return f"The code crashed: {signal.strsignal(-status)}."
    return f"The code exited with status {status}." if status else ""


def _reply(attempt: _Attempt, request: _Request) -> dict:
    if attempt.blocks_begun < len(request.blocks):
        return {"fatal_block": attempt.blocks_begun - 1}
    if attempt.timed_out:
        return {
            "output": f"The code ran out of time ({request.seconds:g} s).",
            "outcome": "timeout",
        }
    room = request.output_characters
    error = _cut(attempt.reported.replace(cell.BLOCK_BEGINS, b""), room) or attempt.death
    printed = _cut(attempt.printed, max(room - len(error), 0))
    output = "\n".join(filter(None, (printed, error)))
    return {"output": output, "outcome": "error" if error else "ok"}


def _cut(written: bytearray, characters: int) -> str:
    text = written.decode(errors="replace").replace("\0", "\ufffd").rstrip()
    return text if len(text) <= characters else text[:characters].rstrip() + _CUT


if __name__ == "__main__":
    main()
