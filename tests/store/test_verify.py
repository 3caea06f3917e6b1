"""`snaketune verify` finds damage that keeps a file's size, and costs no more than it must."""

import os
import time

import pytest
from store.toy import interrupt


def corrupt(path, keep_time=False):
    status = path.stat()
    # Longer than a tick of the file system's clock, and than an attempt's rounding.
    time.sleep(0.02)
    path.write_text(path.read_text().upper())
    if keep_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(0.02)


def test_a_whole_store_is_left_alone(built):
    assert built.command("verify") == (0, "Checked 4 products, 22.0B: all are whole.\n")
    assert built.invoke() == []


@pytest.mark.parametrize("keep_time", [False, True])
def test_only_the_damaged_product_is_rebuilt_and_its_bytes_are_kept(built, keep_time):
    file = built.product("merge").output / "0.txt"
    corrupt(file, keep_time)
    assert built.invoke() == []
    status, output = built.command("verify")
    assert (status, f"{file} has changed" in output) == (1, True)
    assert ("Nothing shows when" in output) == keep_time
    assert built.invoke() == ["merge"]
    assert file.read_text() == "merge"
    assert next(built.store.glob("set-aside/merge-*/output/0.txt")).read_text() == "MERGE"
    assert built.command("verify")[0] == 0


def test_a_cast_that_was_damaged_after_training_costs_nothing_until_it_is_needed(built):
    corrupt(built.product("cast").output / "0.txt")
    assert built.command("verify")[0] == 1
    assert built.invoke() == []
    assert built.invoke(lr=2) == ["cast", "train", "merge"]


def test_what_was_made_from_damaged_bytes_is_withdrawn_and_what_came_before_is_not(built):
    corrupt(built.product("cast").output / "0.txt")
    built.invoke(lr=2)
    unfinished = built.plan(lr=3)
    with pytest.raises(KeyboardInterrupt):
        built.step(unfinished, "train", work=interrupt)
    assert built.command("verify")[1].count("was made from") == 3
    assert not (built.store / unfinished.step("train").product).exists()
    assert built.invoke(lr=1) == []
    assert built.invoke(lr=2) == ["cast", "train", "merge"]


def test_a_product_that_a_job_is_reading_is_reported_and_left_for_the_next_call(built):
    def work(job):
        corrupt(job.inputs["model"] / "0.txt")
        assert "A job is using it" in built.command("verify")[1]
        assert built.product("cast").manifest()

    built.step(built.plan(lr=2), "train", work=work)
    assert built.command("verify")[0] == 1
    assert built.invoke(lr=2) == ["cast", "train", "merge"]


def test_a_lost_file_is_found(built):
    (built.product("generate").output / "0.txt").unlink()
    assert "is lost" in built.command("verify")[1]
    assert built.invoke() == ["generate"]


def test_a_manifest_that_cannot_be_read_is_named(built):
    built.product("merge").manifest_path.write_bytes(bytes(20))
    assert "manifest.json is unreadable" in built.command("verify")[1]
    assert built.invoke() == ["merge"]
