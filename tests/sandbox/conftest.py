import shutil

import pytest
from installed import lacking, need_image_tools

from snaketune.sandbox.running import Sandbox
from snaketune.sandbox.visible import visible_files


@pytest.fixture(scope="session")
def files():
    return visible_files()


@pytest.fixture(scope="session")
def bubblewrap(files):
    if not shutil.which("bwrap"):
        lacking("bwrap", "sandbox")
    return Sandbox("bubblewrap", files)


@pytest.fixture(scope="session")
def apptainer(files):
    need_image_tools("apptainer")
    return Sandbox("Apptainer", files)


# Only `make test-slow` installs Apptainer.
@pytest.fixture(params=["bubblewrap", pytest.param("apptainer", marks=pytest.mark.slow)])
def sandbox(request):
    return request.getfixturevalue(request.param)
