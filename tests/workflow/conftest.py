import pytest
from commands import printed, snaketune
from workflow.in_process import Project


@pytest.fixture
def project(tmp_path, no_slurm):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A work folder in which `snaketune run` ran the tiny preset, and that process. Copy it."""
    folder = tmp_path_factory.mktemp("finished")
    printed(snaketune("init", folder, "--preset", "tiny-deepseek"))
    done = snaketune("run", cwd=folder)
    printed(done)
    return folder, done
