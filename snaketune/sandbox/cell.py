"""Inside the sandbox: give up all privileges, then run blocks of code as a notebook runs cells."""

import ast
import importlib
import os
import random
import re
import resource
import site
import sys
import types
from contextlib import suppress
from typing import NoReturn

from snaketune.sandbox.seccomp import refuse_other_system_calls

# The report is one of these for each block, and then the last block's exception, if it had one.
BLOCK_BEGINS = b"\0"
SCRATCH, SCRATCH_BYTES, SCRATCH_FILES = "/tmp", 64 << 20, 10_000
_OPEN_FILES = 64


def import_ahead(blocks: list[str]) -> None:
    """Load and seed the packages that the code names, before its time is counted."""
    for name, generator in (("numpy", "numpy.random"), ("sympy", "sympy.core.random")):
        if any(name in block for block in blocks):
            importlib.import_module(generator).seed(0)


def run_blocks(blocks: list[str], memory_bytes: int, output: int, report: int) -> NoReturn:
    """For a forked process, which must never return to the supervisor's code."""
    try:
        _confine(memory_bytes, keep=(output, report))
        # `random` seeds itself anew after a fork.
        random.seed(0)
        site.setquit()
        sys.stdin = open(os.devnull)  # noqa: PTH123, SIM115
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        for block in blocks[:-1]:
            _begin(report)
            with suppress(BaseException):
                _run_cell(block, vars(main))
        with suppress(Exception):
            sys.stdout.flush()
        os.dup2(output, 1)
        _begin(report)
        try:
            _run_cell(blocks[-1], vars(main))
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                os.write(report, _last_line(error).encode(errors="replace"))
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(0)
    finally:
        os._exit(1)


def _confine(memory_bytes: int, keep: tuple[int, int]) -> None:
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in {*range(3, 1024)} - {null, *keep}:
            os.closerange(descriptor, descriptor + 1)
        limits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_FSIZE: SCRATCH_BYTES,
            resource.RLIMIT_AS: memory_bytes,
        }
        for kind, most in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
        refuse_other_system_calls()
    except Exception as error:
        print(_last_line(error), file=sys.stderr, flush=True)
        raise
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)


def _begin(report: int) -> None:
    # By the line, so that a crash keeps what was printed before it.
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.write(report, BLOCK_BEGINS)


def _run_cell(code: str, namespace: dict) -> None:
    tree = ast.parse(code, "<cell>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<cell>", "exec"), namespace)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), "<cell>", "eval"), namespace)
        if value is not None:
            print(value)


def _last_line(error: BaseException) -> str:
    message = str(error.msg if isinstance(error, SyntaxError) else error).strip()
    if isinstance(error, ImportError):
        message = re.sub(r" \(/.*\)$", "", message)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
