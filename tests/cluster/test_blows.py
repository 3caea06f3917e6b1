"""The stories of blows.py. They mostly wait for Slurm, so several run at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster.blows import STORIES
from cluster.sites import site_in
from installed import need_slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("blows")]

AT_ONCE = 4


class Unbroken:
    """Runs that nothing disturbed, each made when it is first asked for."""

    def __init__(self, folder):
        self._folder, self._adapters, self._lock = folder, {}, threading.Lock()
        with site_in(folder / "inputs") as site:
            site.run("cast")
            site.run("prepare")
        self.store = site.path / "store"

    def adapter(self, nodes):
        with self._lock:
            if nodes not in self._adapters:
                with site_in(self._folder / f"unbroken-{nodes}", self.store) as site:
                    site.use_slurm()
                    site.configure(nodes=nodes)
                    site.run()
                    assert site.outcomes() == ["done"]
                    self._adapters[nodes] = site.adapter
            return self._adapters[nodes]


@pytest.fixture(scope="module")
def running(request, tmp_path_factory):
    need_slurm()
    folder = tmp_path_factory.mktemp("blows")
    unbroken = Unbroken(folder)

    def tell(name):
        with site_in(folder / name[:24], unbroken.store) as site:
            STORIES[name](site, unbroken)

    selected = [item for item in request.session.items if item.module is request.module]
    names = [item.callspec.params["name"] for item in selected]
    pool = ThreadPoolExecutor(AT_ONCE)
    yield {name: pool.submit(tell, name) for name in names}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", STORIES)
def test_story(running, name):
    running[name].result()
