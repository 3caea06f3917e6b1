import pytest
import torch
from commands import printed, script
from train.bench import Bench

from snaketune import ROOT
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
            printed(script("environment", "--pins", pins, "--output", folder / "site"))
            (folder / "done").touch()
    return folder / "site"
