"""Import from a registry with the runtime itself, on a machine that has no builder."""

import shlex
import shutil
from pathlib import Path

from snaketune.files import replacing
from snaketune.images.logins import login_for
from snaketune.images.programs import run
from snaketune.images.references import DOCKER_HUB, Reference


def import_with_enroot(reference: Reference, output: Path, scratch: Path) -> None:
    registry = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
    variables = {"ENROOT_ALLOW_HTTP": "yes"} if reference.is_on_loopback else {}
    if login := login_for(reference.registry):
        # enroot expands this file like a shell, so the password itself stays out of it.
        entry = f"machine {registry.partition(':')[0]} login {login.user} password $PASSWORD\n"
        (scratch / ".credentials").write_text(entry)
        variables |= {"ENROOT_CONFIG_PATH": str(scratch), "PASSWORD": login.password}
    name = f"docker://{registry}#{reference.repository}{reference.version}"
    with replacing(output) as partial:
        run(f"import {reference}", ["enroot", "import", "--output", partial, name], variables)


def unpack_with_apptainer(reference: Reference, rootfs: Path) -> dict[str, str]:
    """Write the image's files into a folder, and return its variables."""
    variables = {}
    if login := login_for(reference.registry):
        variables["APPTAINER_DOCKER_USERNAME"] = login.user
        variables["APPTAINER_DOCKER_PASSWORD"] = login.password
    flags = ["--force", "--sandbox", "--fix-perms", "--disable-cache"]
    flags += ["--no-https"] * reference.is_on_loopback
    words = ["apptainer", "build", *flags, str(rootfs), f"docker://{reference}"]
    run(f"import {reference}", words, variables)
    exports = (rootfs / ".singularity.d/env/10-docker2singularity.sh").read_text()
    shutil.rmtree(rootfs / ".singularity.d")
    return dict(_variable(word) for word in shlex.split(exports, comments=True) if "=" in word)


def _variable(word: str) -> tuple[str, str]:
    """Apptainer writes `NAME=VALUE` for PATH, and `NAME=${NAME:-VALUE}` for the others."""
    name, _, value = word.partition("=")
    default = f"${{{name}:-"
    return name, value[len(default) : -1] if value.startswith(default) else value
