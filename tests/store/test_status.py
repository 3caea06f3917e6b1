"""What `snaketune status` says of each step."""

import os
from contextlib import chdir

import pytest
from store.toy import interrupt

from snaketune import progress
from snaketune.cluster import slurm
from snaketune.errors import UserError
from snaketune.pipeline.build import Pipeline
from snaketune.pipeline.status import statuses


def status(toy, queued=None, **options):
    plan = toy.plan(**options)
    with chdir(toy.folder):
        rows = statuses(Pipeline(toy.graph, plan), queued or {})
        return {row.step: " | ".join([row.state, *row.notes]) for row in rows}


def test_before_and_after_a_run(toy):
    assert set(status(toy).values()) == {"missing"}
    toy.invoke()
    assert set(status(toy).values()) == {"cached"}
    toy.command("gc", "--delete", "--also", "cast")
    assert status(toy)["cast"] == "missing | not needed now"


def test_it_names_the_setting_or_file_that_causes_a_rerun(toy):
    toy.invoke(lr=1e-4)
    assert status(toy, lr=2.5e-4) == {
        "cast": "cached",
        "train": "missing | train.lr 1e-4 → 2.5e-4",
        "generate": "cached",
        "merge": "missing | follows train",
    }
    toy.source.write_text("other weights")
    assert status(toy, lr=1e-4)["cast"] == "missing | source.txt has other content"


def test_a_running_job_shows_its_id_and_progress(toy, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level("DEBUG", "snaketune")
    seen = []

    def work(job):
        with progress.Progress("cast", 10, "shard") as bar:
            bar.advance(3)
        monkeypatch.undo()
        seen.append(status(toy)["cast"])

    toy.step(toy.plan(), "cast", work=work)
    assert seen[0].startswith(f"running | job 4711 on {os.uname().nodename} for 0:00:")
    assert "shard 3 of 10" in seen[0]


def test_failed_stopped_queued_and_damaged_steps(built):
    def fail(job):
        (job.state / "checkpoints/step-12").mkdir(parents=True)
        raise UserError("The loss is nan.")

    train = built.plan(lr=2).step("train").product
    with pytest.raises(UserError):
        built.step(built.plan(lr=2), "train", work=fail)
    log = f"log: store/{train}/logs/part-0.log"
    assert status(built, lr=2)["train"] == f"failed | The loss is nan. | {log}"
    with pytest.raises(KeyboardInterrupt):
        built.step(built.plan(lr=2), "train", work=interrupt)
    assert status(built, lr=2)["train"] == "partial | stopped, resumes after step 12"
    waiting = {train: [slurm.JobStatus("9", "PENDING", reason="Resources")]}
    assert status(built, waiting, lr=2)["train"] == "queued | job 9, pending: Resources"
    (built.product("merge").output / "0.txt").unlink()
    assert status(built)["merge"].endswith("output/0.txt was changed or lost")
