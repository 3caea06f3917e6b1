"""Code runs as a notebook's cell does, and gives the same output each time."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from snaketune.sandbox.running import CodeLimits, Execution

LIMITS = CodeLimits(seconds=10, memory_bytes=1 << 30, output_characters=500)
WORKS = {
    "print('a', end='  \\n\\n')": "a",
    "print(1)\n'b' * 2": "1\nbb",
    "x = 3\nNone": "",
    "print('√2', end='')\nexit()\nprint(2)": "√2",
    "import sys\nprint('warned', file=sys.stderr)": "",
    "import os\nn = os.write(1, b'a\\xff\\0')\nprint('\\ud800')": "a\ufffd\ufffd\\ud800",
    "import pickle\nclass A: pass\ntype(pickle.loads(pickle.dumps(A())))": "<class '__main__.A'>",
    "import bz2, decimal, hashlib, zlib\ndecimal.Decimal(1) / 8": "0.125",
    "import tempfile\nwith tempfile.TemporaryDirectory() as d: open(d + '/a', 'w').write('x')": "",
}
FAILS = {
    "print(1)\nlen(1)": "1\nTypeError: object of type 'int' has no len()",
    "print(1)\n(": "SyntaxError: '(' was never closed",
    "from json import absent": "ImportError: cannot import name 'absent' from 'json'",
    "input()": "EOFError: EOF when reading a line",
    "assert False": "AssertionError",
    "exit(2)": "SystemExit: 2",
    "import os\nprint(1)\nos._exit(137)": "1\nThe code exited with status 137.",
    "import ctypes\nprint(1)\nctypes.string_at(0)": "1\nThe code crashed: Segmentation fault.",
}


@pytest.mark.parametrize("code", [*WORKS, *FAILS])
def test_the_output_is_what_was_printed_then_the_last_value_or_the_error(bubblewrap, code):
    expected = Execution(WORKS[code], "ok") if code in WORKS else Execution(FAILS[code], "error")
    assert bubblewrap.run(code, LIMITS) == expected


@pytest.mark.parametrize("code", ["\0", "'\ud800'", "import os\nos.closerange(0, 64)\n1 / 0"])
def test_odd_code_is_the_models_error(bubblewrap, code):
    assert bubblewrap.run(code, LIMITS).outcome == "error"


def test_earlier_blocks_are_replayed_silently_whatever_became_of_them(sandbox):
    earlier = [
        "x = [1]\nprint('silent', end='')\n1 / 0",
        "import os\nos.mkdir('once')\nx.append(2)\nx",
        "x.append('lost')\nos._exit(0)",
        "x.append('lost')\nwhile True: pass",
        "import sys\nx.append(3)\nsys.stdout = None",
    ]
    assert sandbox.run("x", CodeLimits(0.3, 1 << 30, 500), earlier) == Execution("[1, 2, 3]", "ok")


def test_a_block_longer_than_a_pipe_arrives_whole(bubblewrap):
    assert bubblewrap.run(f"len('{'a' * 300_000}')", LIMITS) == Execution("300000", "ok")


def test_the_same_code_gives_the_same_output(sandbox):
    code = """
import random, numpy, sympy.core.random
random.random(), numpy.random.rand(), sympy.core.random.random(), hash("a"), lambda: 0
"""
    first, second = (sandbox.run(code, LIMITS) for _ in range(2))
    assert first.outcome == "ok"
    assert first == second


def test_numpy_and_sympy_are_loaded_only_for_code_that_names_them(bubblewrap):
    code = "import sys\n[name for name in sys.modules if name[-3:] == 'mpy']"
    assert bubblewrap.run(code, LIMITS).output == "[]"
    assert bubblewrap.run(code, LIMITS, ["# numpy"]).output == "['numpy']"


def test_threads_get_their_own_results_and_scratch_space(sandbox):
    def run(number):
        code = f"import os, time\nos.mkdir('{number}')\ntime.sleep(0.1)\nos.listdir()"
        return sandbox.run(code, LIMITS).output

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(6))) == [f"['{number}']" for number in range(6)]


def test_a_published_solution_gets_its_published_output(bubblewrap, real_data):
    row = json.loads((real_data / "samples/numinamath_tir_row.jsonl").read_text().splitlines()[0])
    code, output = re.findall(r"```\w+\n(.*?)\n```", row["solution"], re.DOTALL)
    assert bubblewrap.run(code, LIMITS) == Execution(output, "ok")
