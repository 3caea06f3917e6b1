from pathlib import Path

import pytest

from snaketune.errors import UserError
from snaketune.images.mounts import Mount, links_in, mounts_for


@pytest.fixture
def top(tmp_path):
    for name in ("hub/blobs/1", "hub/blobs/2", "data/rows.jsonl", "data/private", "work/store/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path.resolve()


def shown(top, *paths):
    mounts = mounts_for(top / path for path in paths)
    assert all(mount.source == mount.target for mount in mounts)
    return [str(mount.source.relative_to(top)) for mount in mounts]


def test_only_the_outermost_of_what_exists_is_mounted(top):
    assert shown(top, "work/store", "work", "data/rows.jsonl", "gone") == [
        "data/rows.jsonl",
        "work",
    ]


def test_a_link_needs_its_folder_and_its_target_and_many_files_make_one_mount(top):
    (top / "hub/snapshot").mkdir()
    for name in "12":
        (top / "hub/snapshot" / name).symlink_to(f"../blobs/{name}")
    (top / "work/model").symlink_to(top / "hub/snapshot")
    wanted = ["work/model", *links_in(top / "work/model")]
    assert shown(top, *wanted) == ["hub/blobs", "hub/snapshot", "work"]


def test_a_link_in_one_of_the_images_folders_becomes_a_mount(top, monkeypatch):
    """As when /home points to /fsx/home."""
    monkeypatch.setattr("snaketune.images.mounts._IMAGE_FOLDERS", {top})
    (top / "home").symlink_to("work")
    real = top / "work/store"
    assert mounts_for([top / "home/store"]) == [
        Mount(top / "work", top / "home"),
        Mount(real, real),
    ]


def test_what_cannot_be_mounted_is_named(top):
    with pytest.raises(UserError, match="/usr would hide"):
        mounts_for([Path("/usr")])
    (top / "loop").symlink_to("loop")
    with pytest.raises(UserError, match="loop is a link that leads in a circle"):
        mounts_for([top / "loop"])
