"""Damage that keeps a file's size is noticed before use, and `verify` finds even bit rot."""

import os
import time

import pytest
from store.toy import interrupt, overwrite

from snaketune.errors import UserError
from snaketune.files import hash_file
from snaketune.store import hashes, local, product


def corrupt(path, keep_time=False):
    status = path.stat()
    # Longer than a tick of the file system's clock, and than an attempt's rounding.
    time.sleep(0.02)
    overwrite(path, path.read_text().upper())
    if keep_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(0.02)


@pytest.fixture
def unnoticed(monkeypatch):
    """Like bit rot, of which the file system shows nothing."""
    monkeypatch.setattr(product, "has_hash", lambda *arguments: True)


@pytest.fixture
def large_files(monkeypatch):
    monkeypatch.setattr(hashes, "REMEMBER_FROM_BYTES", 1)


def test_sealed_files_are_read_only(built):
    assert {path.stat().st_mode & 0o222 for path in built.store.glob("*/output/*")} == {0}


@pytest.mark.parametrize("keep_time", [False, True])
def test_a_changed_file_is_rebuilt_before_it_is_used(large_files, built, keep_time):
    file = built.product("cast").output / "0.txt"
    corrupt(file, keep_time)
    assert built.invoke(lr=2) == ["cast", "train", "merge"]
    assert file.read_text() == "cast"


def test_a_file_that_changed_while_its_reader_queued_is_not_read(built):
    plan = built.plan(lr=2)
    corrupt(built.product("cast").output / "0.txt")
    with pytest.raises(UserError, match=r"0\.txt, which is missing or damaged"):
        built.step(plan, "train")


def test_a_large_file_that_nobody_touched_is_not_read_again(large_files, built, monkeypatch):
    monkeypatch.setattr(hashes, "hash_file", lambda path: pytest.fail(f"hashed {path}"))
    monkeypatch.setattr(local, "hash_of", lambda *arguments: hash_file(built.source))
    assert built.invoke(lr=2) == ["train", "merge"]


def test_a_shard_that_changed_between_two_attempts_is_not_vouched_for(large_files, toy):
    def half(job):
        (job.output / "shard").write_text("sound")
        interrupt(job)

    with pytest.raises(KeyboardInterrupt):
        toy.step(toy.plan(), "cast", work=half)
    shard = toy.product("cast").output / "shard"
    known = {"shard": hash_file(shard)}
    corrupt(shard)
    toy.step(toy.plan(), "cast", finish=lambda job: known)
    assert toy.product("cast").damaged_files() == [shard]


def test_a_whole_store_is_left_alone(built):
    assert built.command("verify") == (0, "Checked 4 products, 22.0B: all are whole.\n")
    assert built.invoke() == []


@pytest.mark.parametrize("keep_time", [False, True])
def test_only_the_damaged_product_is_rebuilt_and_its_bytes_are_kept(built, unnoticed, keep_time):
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


def test_what_was_made_from_damaged_bytes_is_withdrawn_and_what_came_before_is_not(
    built, unnoticed
):
    corrupt(built.product("cast").output / "0.txt")
    built.invoke(lr=2)
    unfinished = built.plan(lr=3)
    with pytest.raises(KeyboardInterrupt):
        built.step(unfinished, "train", work=interrupt)
    assert built.command("verify")[1].count("was made from") == 3
    assert not (built.store / unfinished.step("train").product).exists()
    assert built.invoke(lr=1) == []
    assert built.invoke(lr=2) == ["cast", "train", "merge"]


def test_a_product_that_a_job_is_reading_is_reported_and_left_for_the_next_call(built, unnoticed):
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
