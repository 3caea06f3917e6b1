"""`find_sandbox` tries each tool, and says what to install if none works."""

import pytest

from snaketune.errors import UserError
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
