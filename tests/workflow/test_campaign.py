"""The short form of tests/campaign: each kind of fault strikes one real run."""

import os
import shutil
import subprocess
import sys

import pytest
from campaign.__main__ import OWN_MOUNTS

from snaketune import ROOT


def can_mount(folder):
    words = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", folder]
    return shutil.which(words[0]) and subprocess.run(words, check=False).returncode == 0


@pytest.mark.slow
def test_after_each_fault_the_same_command_ends_as_the_unbroken_run_does(tmp_path):
    if not os.environ.get("CI") and not can_mount(tmp_path):
        pytest.skip("the small disk needs `unshare` and user namespaces")
    done = subprocess.run(
        [sys.executable, "-m", "campaign", "--short"],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for line in ("cut downloads: 1", "full disks: 1", "kills, by victim: ", "corrupt shards: 1"):
        assert line in done.stdout
