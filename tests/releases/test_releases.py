"""Each release's work folder still opens, and nothing in it runs again. See record.py."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from commands import printed, snaketune
from safetensors.numpy import load_file
from workflow.work_folder import WorkFolder

from snaketune import ROOT

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def work(request, tmp_path, hub, no_slurm, monkeypatch):
    """With a Hub that has nothing, so the lock file must do."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    yield WorkFolder(tmp_path / "work", config=None)
    assert hub.requests == 0


def said(work, *words):
    return printed(snaketune(*words, cwd=work.path))


def test_a_release_is_kept():
    assert ARCHIVES


def test_the_finished_run_opens_and_nothing_runs_again(work):
    products, lock = work.products(), (work.path / "snaketune.lock").read_bytes()
    assert "all are whole" in said(work, "verify")
    assert "Nothing to free" in said(work, "gc")
    assert "kept: finished" in said(work, "status")
    assert "sums" in said(work, "report", "--summary", "results/kept")
    assert "kept: finished" in said(work, "status", "--configfile", "results/kept/config.yaml")
    assert work.jobs("all") == {}
    assert (work.products(), (work.path / "snaketune.lock").read_bytes()) == (products, lock)
    for name in ("adapter/adapter_model.safetensors", "merged/config.json", "report.html"):
        assert (work.results("kept") / name).is_file()


def test_the_paused_run_goes_on_from_its_checkpoint(work):
    paused = ("--config", "name=paused", "seed=1")
    assert "resumes after step 2" in said(work, "status", *paused)
    output = work.run("train", *paused)
    assert "Resuming after step 2 of 4" in output
    resumed = load_file(work.results("paused") / "adapter/adapter_model.safetensors")
    unpaused = load_file(work.path / "unpaused")
    assert resumed.keys() == unpaused.keys()
    # Another CPU rounds otherwise, and Adam magnifies that in a few values.
    gaps = np.concatenate([np.abs(resumed[name] - unpaused[name]).ravel() for name in resumed])
    assert np.quantile(gaps, 0.99) < 1e-4
