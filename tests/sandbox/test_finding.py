"""`find_sandbox` chooses the files, tries each tool, and says what to install if none works."""

import pytest

from snaketune.errors import UserError
from snaketune.sandbox import visible
from snaketune.sandbox.running import find_sandbox

REFUSAL = "bwrap: No permissions to create new namespace"


@pytest.fixture
def broken_bwrap(tmp_path):
    """The folder that holds it."""
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{REFUSAL}' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    return str(tmp_path)


def test_bubblewrap_goes_first(bubblewrap):
    assert find_sandbox() == bubblewrap


@pytest.mark.slow
def test_apptainer_serves_where_bubblewrap_fails(apptainer, broken_bwrap, monkeypatch):
    monkeypatch.setenv("PATH", broken_bwrap, prepend=":")
    assert find_sandbox() == apptainer


def test_with_neither_the_error_says_why_and_what_to_install(broken_bwrap, monkeypatch):
    monkeypatch.setenv("PATH", broken_bwrap)
    with pytest.raises(UserError) as raised:
        find_sandbox()
    assert f"bubblewrap: {REFUSAL}" in str(raised.value)
    assert "No such file or directory: 'apptainer'" in str(raised.value)
    assert "apt-get install bubblewrap" in str(raised.value)


def test_a_library_is_shown_under_each_of_its_names_without_its_neighbours(tmp_path, monkeypatch):
    for name in ("libopenblas.so", "libsite.so.1"):
        (tmp_path / name).touch()
    for name in ("libblas.so.3", "libcblas.so.3"):
        (tmp_path / name).symlink_to("libopenblas.so")
    monkeypatch.setattr(visible, "_loaded_libraries", lambda *_: [tmp_path / "libcblas.so.3"])
    shown = {path for path in visible.visible_files().shown if path.startswith("/libraries/")}
    assert shown == {"/libraries/libblas.so.3", "/libraries/libcblas.so.3"}
