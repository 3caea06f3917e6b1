import pytest
from installed import need_slurm

pytest.register_assert_rewrite("cluster.sites", "cluster.stories")


@pytest.fixture(scope="module")
def running_stories(request, tmp_path_factory):
    """Starts all of the module's stories that were selected, when the first one is due."""
    from cluster.stories import running

    need_slurm()
    selected = [item.function for item in request.session.items if item.module is request.module]
    with running([test.story for test in selected], tmp_path_factory.mktemp("faults")) as futures:
        yield futures
