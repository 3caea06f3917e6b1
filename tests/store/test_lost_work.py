"""Neither a later run nor `gc --delete` takes away finished work or what a user wrote."""

import shutil

import pytest
from store.toy import Toy, overwrite


def shown(folder):
    return sorted(path.name for path in folder.iterdir() if path.exists())


def test_a_finished_run_stays_in_place_while_the_next_has_nothing_to_show(built):
    results = built.folder / "results/toy"
    built.source.write_text("other weights")
    built.invoke(lr=2, targets=["cast"])
    built.command("gc", "--delete")
    assert shown(results) == ["adapter", "base", "config.yaml", "merged"]
    assert "lr: 1" in (results / "config.yaml").read_text()


def test_a_finished_run_is_kept_apart_until_its_replacement_has_finished(built):
    results, old = built.folder / "results/toy", built.product("merge")
    for lr in (2, 3):
        built.invoke(lr=lr, targets=["train"])
        built.command("gc", "--delete")
        assert shown(results) == ["adapter", "base", "config.yaml", "previous"]
        assert shown(results / "previous") == ["adapter", "base", "config.yaml", "merged"]
        assert "lr: 1" in (results / "previous/config.yaml").read_text()
    built.invoke(lr=3)
    built.command("gc", "--delete")
    assert shown(results) == ["adapter", "base", "config.yaml", "merged"]
    assert not old.folder.exists()


@pytest.mark.parametrize("name", ["LICENSE", "0.txt"])
def test_a_file_that_a_user_added_or_changed_is_not_unused(built, name):
    file = built.product("merge").output / name
    file.touch()
    overwrite(file, "MERGE")
    built.invoke(lr=2)
    assert "--also edited" in built.command("gc", "--delete")[1]
    assert file.read_text() == "MERGE"
    built.command("gc", "--delete", "--also", "edited")
    assert not file.exists()


def test_a_repair_does_not_seal_a_users_file_as_ours(built):
    output = built.product("merge").output
    (output / "LICENSE").write_text("mine")
    (output / "0.txt").unlink()
    built.invoke()
    built.invoke(lr=2)
    built.command("gc", "--delete")
    assert [path.read_text() for path in built.store.rglob("LICENSE")] == ["mine"]


def test_an_edited_config_is_kept_and_an_untouched_one_is_replaced(built):
    results = built.folder / "results/toy"
    built.invoke(lr=2)
    assert len(list(results.glob("*.yaml"))) == 1
    edited = (results / "config.yaml").read_text().replace("lr: 2", "lr: 7")
    (results / "config.yaml").write_text(edited)
    built.invoke(lr=3)
    assert [path.read_text() for path in results.glob("config-*.yaml")] == [edited]


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_renamed_work_folder_keeps_its_runs_when_another_takes_its_path(
    built, tmp_path_factory, is_a_copy
):
    def run_at(folder, lr):
        folder.mkdir(exist_ok=True)
        toy = Toy(folder)
        toy.store = built.store
        toy.invoke(lr=lr)
        return toy

    place = tmp_path_factory.mktemp("projects") / "work"
    run_at(place, lr=2)
    renamed = place.rename(place.with_name("old"))
    if is_a_copy:
        shutil.copytree(renamed, place, symlinks=True)
    second = run_at(place, lr=3)
    assert f"a folder that was {place}" in second.command("gc", "--delete")[1]
    assert (renamed / "results/toy/adapter/0.txt").is_file()

    adapter = (renamed / "results/toy/adapter").resolve()
    shutil.rmtree(renamed)
    second.command("gc", "--delete", "--forget", place)
    assert not adapter.exists()
    assert second.invoke(lr=3) == []
