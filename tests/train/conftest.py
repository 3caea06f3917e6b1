import subprocess
import sys

import pytest
import torch
from train.bench import ROOT, Bench

from snaketune.files import hash_file
from snaketune.store.locks import Lock


@pytest.fixture(scope="session")
def bench(tmp_path_factory, tiny_deepseek):
    torch.set_num_threads(1)
    return Bench(tmp_path_factory.mktemp("bench"), tiny_deepseek)


@pytest.fixture(scope="session")
def colossal_packages(pytestconfig):
    """ColossalAI's packages, installed as the workflow does it and kept between test runs."""
    pins = ROOT / "envs/colossalai.txt"
    folder = pytestconfig.cache.mkdir(f"colossalai-{hash_file(pins)[:8]}")
    with Lock(folder / "lock"):
        if not (folder / "done").exists():
            install = [ROOT / "scripts/environment.py", "--pins", pins, "--output", folder / "site"]
            subprocess.run([sys.executable, *install], check=True)
            (folder / "done").touch()
    return folder / "site"
