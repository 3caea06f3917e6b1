"""A run that resumes on another node finds what the compiler made on the first."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch
from pathlib import Path
from torch._dynamo.utils import counters
from snaketune.train.compile_cache import CompileCache

cache = CompileCache(Path(sys.argv[1]))
cache.load()
# A matmul alone needs no C++ compiler.
torch.compile(lambda x: x @ x)(torch.ones(4, 4))
cache.save_once()
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_another_node_compiles_nothing_and_a_damaged_file_does_no_harm(tmp_path):
    def hits(node):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / node)}
        command = [sys.executable, "-c", PROGRAM, tmp_path]
        return int(subprocess.check_output(command, env=environment))

    (tmp_path / "compiled.bin").write_bytes(b"cut sho")
    assert (hits("first"), hits("second")) == (0, 1)
