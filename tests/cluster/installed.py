import os

import pytest

from snaketune.cluster import local_cluster


def need_slurm():
    """Skips without Slurm, except in CI."""
    if missing := local_cluster.missing_programs():
        reason = f"Slurm is not installed ({', '.join(missing)}): see envs/install-slurm.sh"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
