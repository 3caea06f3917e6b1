"""Builds, pushes and imports of a small image, against a real registry on loopback."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from commands import script
from images.tools import SLOW, build_with, need_runtime, output_of
from installed import need_image_tools
from workflow.work_folder import WorkFolder

from snaketune.errors import UserError
from snaketune.images.logins import VARIABLE, login_for
from snaketune.processes import free_ports

PASSWORD = "s3cr:t@$word"


def slow(test):
    return SLOW[0](SLOW[1](test))


@pytest.fixture(scope="module")
def registry(scratch):
    need_image_tools("docker-registry", "htpasswd")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    (scratch / "users").write_text(output_of("htpasswd", "-Bbn", "me", PASSWORD))
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(scratch / "registry")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": str(scratch / "users")}},
    }
    (scratch / "registry.yaml").write_text(yaml.safe_dump(settings))
    words = ["docker-registry", "serve", scratch / "registry.yaml"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None and not answers(address):
            time.sleep(0.1)
        yield address
        server.kill()


def answers(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@pytest.fixture(scope="module")
def pushed(registry, busybox_dockerfile, tmp_path_factory):
    """The `image` target, first with a wrong password. Gives the name, the folder and its logs."""
    work, name = WorkFolder(tmp_path_factory.mktemp("work")), f"{registry}/team/small:1"
    image = {"source": str(busybox_dockerfile), "args": {"GREETING": "it's $x"}, "push": name}
    cluster = yaml.safe_dump({"image": image, "builder": "buildah"}, default_flow_style=True)
    attempts = []
    with pytest.MonkeyPatch.context() as patch:
        for password in ("wrong", PASSWORD):
            patch.setenv(VARIABLE, f"other:x@localhost:1 me:{password}@{registry}")
            attempts.append(work.attempt("image", "--config", f"cluster={cluster}"))
    return name, work, attempts


def image_script(*words, **variables):
    return script("image", *words, env=os.environ | variables)


def variables_of(image):
    return output_of("unsquashfs", "-cat", image, "etc/environment").splitlines()


@slow
def test_a_refused_push_keeps_the_image_and_no_password_is_written_down(pushed):
    _, work, [(refused, first), (status, second)] = pushed
    assert refused == 1
    assert "buildah could not push" in first
    assert "Traceback" not in first
    assert status == 0, second
    assert "Pushed" in second
    assert "STEP 1" in first and "STEP 1" not in second
    (image,) = work.path.glob("store/image-*/output/image.sqsh")
    assert "GREETING=it's $x" in variables_of(image)
    written = [path.read_bytes() for path in work.path.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in data for data in [*written, second.encode()])


@slow
@pytest.mark.parametrize("tool", ["podman", "buildah", "apptainer", "enroot"])
def test_each_tool_imports_what_was_pushed(pushed, registry, tool, tmp_path):
    (need_runtime if tool == "enroot" else need_image_tools)(tool)
    # A PATH on which this tool is the only one that can import.
    (tmp_path / "bin").mkdir()
    others = {"docker", "podman", "buildah", "apptainer", "enroot"} - {tool}
    programs = (path for folder in reversed(os.get_exec_path()) for path in Path(folder).glob("*"))
    for name, path in {path.name: path for path in programs if path.name not in others}.items():
        (tmp_path / "bin" / name).symlink_to(path)
    words = ["--source", f"docker://{pushed[0]}", "--output", tmp_path / "a.sqsh"]
    login = {VARIABLE: f"me:{PASSWORD}@{registry}"}
    done = image_script(*words, PATH=str(tmp_path / "bin"), **login)
    assert done.returncode == 0, done.stderr
    wanted = {"GREETING=it's $x", "IN_IMAGE=a b=c", "PATH=/opt/tools:/bin"}
    assert wanted <= set(variables_of(tmp_path / "a.sqsh"))
    assert "torch==" in output_of("unsquashfs", "-cat", tmp_path / "a.sqsh", "pins.txt")


@slow
def test_podman_builds_with_the_sites_wheels_and_bundle_and_keeps_neither(
    busybox_dockerfile, tmp_path, monkeypatch
):
    need_image_tools("podman")
    (tmp_path / "my wheels").mkdir()
    (tmp_path / "my wheels/a-1-py3-none-any.whl").write_text("wheel ")
    (tmp_path / "site.pem").write_text("bundle")
    (tmp_path / "Dockerfile").write_text(
        "FROM localhost/busybox\nRUN --mount=type=bind,target=/context "
        ". /context/site/variables.sh && cat $PIP_FIND_LINKS/* $PIP_CERT > /seen\n"
    )
    image = tmp_path / "a.sqsh"
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "my wheels"))
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "site.pem"))
    build_with("podman", tmp_path / "Dockerfile", image)
    assert output_of("unsquashfs", "-cat", image, "seen") == "wheel bundle"
    assert "context/" not in output_of("unsquashfs", "-l", image)


@slow
def test_a_failed_build_shows_why_and_writes_nothing(busybox_dockerfile, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM localhost/busybox\nRUN echo no $((6 * 7)); false\n")
    with pytest.raises(UserError, match=r"(?s)buildah could not build the image.*no 42"):
        build_with("buildah", tmp_path / "Dockerfile", tmp_path / "a.sqsh")
    assert [path.name for path in tmp_path.iterdir()] == ["Dockerfile"]


def test_a_login_goes_only_to_its_own_registry(monkeypatch):
    monkeypatch.setenv(VARIABLE, f"me:{PASSWORD}@localhost:5000")
    assert login_for("localhost:5000").password == PASSWORD
    assert login_for("docker.io") is None
    monkeypatch.setenv(VARIABLE, "hunter2")
    with pytest.raises(UserError, match="USER:PASSWORD@REGISTRY") as refusal:
        login_for("docker.io")
    assert "hunter2" not in str(refusal.value)


def test_ecrs_password_comes_from_the_aws_command_for_its_region(tmp_path, monkeypatch):
    (tmp_path / "aws").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "aws").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(VARIABLE, raising=False)
    login = login_for("123456789012.dkr.ecr.us-west-2.amazonaws.com")
    assert login[1:] == ("AWS", "ecr get-login-password --region us-west-2")
