import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets and model configs that the project may not ship."""
    folder = os.environ.get("SNAKETUNE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SNAKETUNE_TEST_DATA does not name the folder of real test data")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_deepseek(tmp_path_factory):
    """The tiny fp8 DeepSeek-V3 checkpoint. Shared, so copy it before changing it."""
    from snaketune.builtin.tiny_deepseek import write_tiny_deepseek

    folder = tmp_path_factory.mktemp("tiny-deepseek")
    write_tiny_deepseek(folder)
    return folder
