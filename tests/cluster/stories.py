"""Tests that mostly wait for Slurm, and so run several at once, each on a cluster of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from cluster.sites import site_in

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


def story(function):
    """Turn `function(site, unbroken)` into a test that waits for its run in the background."""

    def test(running_stories):
        running_stories[function].result()

    test.story = function
    return test


@contextmanager
def running(stories, folder):
    """Start the stories, and yield each one's future."""
    unbroken = Unbroken(folder)

    def run(function):
        with site_in(folder / function.__name__.removeprefix("test_")[:24], unbroken.store) as site:
            function(site, unbroken)

    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        yield {function: pool.submit(run, function) for function in stories}
    finally:
        pool.shutdown(cancel_futures=True)
