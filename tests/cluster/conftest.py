import pytest

pytest.register_assert_rewrite("cluster.blows", "cluster.sites")
