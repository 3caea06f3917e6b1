import pytest
from workflow.in_process import Project


@pytest.fixture
def project(tmp_path, no_slurm):
    return Project(tmp_path)
