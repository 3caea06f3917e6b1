"""A corrected stage, or a new key, costs only the work whose input bytes have changed."""

import pytest
from store.toy import interrupt, overwrite

from snaketune.store.runner import is_reused


def test_an_older_revision_is_rebuilt_in_place_and_equal_bytes_stop_there(built):
    name = built.product("cast").name
    built.revisions["cast"] = 2
    assert built.work_done() == ["cast"]
    assert (built.product("cast").name, built.invoke()) == (name, [])


def test_followers_of_a_correction_rerun_as_far_as_bytes_change(built):
    built.revisions["cast"], built.contents["cast"] = 2, "corrected"
    assert built.work_done() == ["cast", "train", "generate"]
    assert built.invoke() == []


def test_a_correction_reaches_the_followers_of_a_product_that_was_freed(built):
    built.product("cast").set_aside()
    built.revisions["cast"] = 2
    assert built.work_done() == ["cast"]
    built.product("cast").set_aside()
    assert built.invoke() == []


def test_unfinished_work_of_an_older_revision_is_not_resumed(toy):
    with pytest.raises(KeyboardInterrupt):
        toy.step(toy.plan(), "cast", work=interrupt)
    toy.revisions["cast"] = 2
    toy.invoke()
    assert not (toy.product("cast").state / "checkpoint").exists()


def test_a_newer_revision_in_a_shared_store_is_left_alone(toy):
    toy.revisions["cast"] = 2
    toy.invoke()
    toy.revisions.clear()
    assert toy.invoke(lr=2) == ["train", "merge"]


def test_a_new_key_with_the_same_input_bytes_takes_over_the_old_result(built):
    (built.product("merge").output / "NOTES").write_text("mine")
    built.source.write_text("other weights, cast to the same bytes")
    assert built.work_done() == ["cast"]
    assert [path.name for path in built.product("merge").output.iterdir()] == ["0.txt"]
    built.command("gc", "--delete", "--also", "cast", "edited")
    assert built.invoke() == []
    assert (built.folder / "results/toy/adapter/0.txt").read_text() == "train"


@pytest.mark.parametrize("options", [{"lr": 2}, {"redo": ["train"]}])
def test_other_settings_or_a_redo_take_nothing_over(built, options):
    built.source.write_text("other weights")
    assert "train" in built.work_done(**options)


def test_a_damaged_result_is_not_taken_over(built):
    overwrite(built.product("train").output / "0.txt", "TRAIN")
    built.source.write_text("other weights")
    assert built.work_done() == ["cast", "train"]


@pytest.mark.parametrize(("lr", "resumes"), [(1, True), (2, False)])
def test_unfinished_work_goes_on_under_a_new_key(toy, lr, resumes):
    toy.invoke(targets=["cast"])
    with pytest.raises(KeyboardInterrupt):
        toy.step(toy.plan(), "train", work=interrupt)
    toy.source.write_text("other weights")
    toy.invoke(lr=lr)
    state = toy.store / toy.plan(lr=lr).step("train").product / "state"
    assert (state / "checkpoint").exists() == resumes


@pytest.mark.parametrize(("content", "expected"), [("cast", True), ("corrected", False)])
def test_no_job_need_queue_to_find_that_its_inputs_are_the_same(built, content, expected):
    built.revisions["cast"], built.contents["cast"] = 2, content
    plan = built.plan()
    built.step(plan, "cast")
    assert is_reused(plan, plan.step("train")) == expected
