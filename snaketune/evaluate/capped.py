"""Call a function in worker processes that are killed when a call takes too much."""

import multiprocessing
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar, cast

from snaketune.errors import UserError
from snaketune.progress import Progress

T = TypeVar("T")

MEMORY_BYTES = 2 << 30
_CALLS_WORTH_A_WORKER = 100
# The CPU timer, a stack overflow, and compiled code that was refused memory.
_SIGNALS_OF_A_CAP = (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT)


def run_capped(
    function: Callable[..., T], calls: Sequence[tuple], label: str, workers: int, seconds: float
) -> list[T | None]:
    """Each call's result, or None if it ran out of time or memory.

    The time is CPU time, so that a busy machine does not change a result.
    """
    results: list[T | None] = [None] * len(calls)
    waiting = list(reversed(range(len(calls))))
    count = min(workers, -(-len(calls) // _CALLS_WORTH_A_WORKER))
    everyone = [_Worker(function, seconds) for _ in range(count)]
    idle, busy = list(everyone), dict[Connection, tuple[_Worker, int]]()
    try:
        with Progress(label, len(calls), "answer") as progress:
            while waiting or busy:
                while waiting and idle:
                    worker, index = idle.pop(), waiting.pop()
                    busy[worker.send(calls[index])] = worker, index
                for ready in wait(list(busy)):
                    worker, index = busy.pop(cast(Connection, ready))
                    results[index] = worker.receive()
                    idle.append(worker)
                    progress.advance()
    finally:
        for worker in everyone:
            worker.stop()
    return results


class _Worker:
    """Starts its process when it is first needed, and again after a kill."""

    def __init__(self, function: Callable[..., Any], seconds: float) -> None:
        self._arguments = function, seconds
        self._process: Any = None

    def send(self, call: tuple) -> Connection:
        if self._process is None:
            # Not forked: the caller may have threads, as a tokenizer does.
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        self._pipe.send(call)
        return self._pipe

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            self.stop()
        if -status not in _SIGNALS_OF_A_CAP:
            raise UserError(
                f"A grading process ended with status {status}, through no fault of a reply. If "
                "the job ran out of memory, give it more. Then run the same command again."
            )
        return None

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, function: Callable[..., Any], seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # With no handler, the kernel ends the process, even in the middle of compiled code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _cap_memory()
    with suppress(EOFError, ConnectionError):
        while True:
            call = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                result = function(*call)
            except (MemoryError, RecursionError):
                result = None
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(result)


def _cap_memory() -> None:
    """Allow `MEMORY_BYTES` more than the process has now. Only Linux enforces it."""
    usage = Path("/proc/self/statm")
    if usage.exists():
        cap = int(usage.read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        soft = cap if hard == resource.RLIM_INFINITY else min(cap, hard)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
