"""The words that start a command in a .sqsh under pyxis, enroot or Apptainer.

Under each, the job's variables pass into the image, and the image's own override them.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from snaketune.errors import UserError
from snaketune.files import write_text
from snaketune.images.mounts import Mount

# The runtimes split their mount lists at these, or hand them to a shell.
_UNMOUNTABLE = {"pyxis": ",:\"'`$\\\n\t", "enroot": ":'\\\n\t", "apptainer": '"\n'}

# `rc` replaces the image's entry point. Left alone, enroot passes no variable in.
_ENROOT_CONF = r"""rc() { exec "$@"; }
environ() {
    local name
    for name in $(compgen -e); do
        case $name in PATH | LD_LIBRARY_PATH | BASH_ENV | BASHOPTS | SHELLOPTS) continue ;; esac
        if [[ ${!name} != *$'\n'* ]] && ! grep -q "^$name=" "$ENROOT_ENVIRON"; then
            printf '%s=%s\n' "$name" "${!name}"
        fi
    done
}
"""

# Apptainer does not read a .sqsh file's variables, and --nv puts the driver's libraries last.
_APPTAINER_ENVIRONMENT = r"""
driver=${LD_LIBRARY_PATH-}
[ ! -r /etc/environment ] || while IFS='=' read -r name value || [ "$name" ]; do
    case $name in '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    case $value in \"*\" | \'*\') value=${value#?}; value=${value%?} ;; esac
    export "$name=$value"
done < /etc/environment
[ "${LD_LIBRARY_PATH-}" = "$driver" ] || LD_LIBRARY_PATH=$LD_LIBRARY_PATH${driver:+:$driver}
exec "$@"
"""


def refuse_unmountable(runtime: str, paths: Iterable[Path]) -> None:
    for path in paths:
        if found := set(str(path)) & set(_UNMOUNTABLE[runtime]):
            raise UserError(
                f"{runtime} cannot mount {str(path)!r}, whose path holds {min(found)!r}. "
                "Rename it, or choose another cluster.runtime."
            )


def pyxis_flags(image: Path, mounts: list[Mount]) -> list[str]:
    """For srun."""
    listed = ",".join(f"{m.source}:{m.target}{':ro' * m.read_only}" for m in mounts)
    return [
        f"--container-image={image}",
        f"--container-mounts={listed}",
        "--no-container-mount-home",
        "--no-container-remap-root",
        "--no-container-entrypoint",
    ]


def enroot_words(image: Path, mounts: list[Mount], scratch: Path) -> list[str]:
    write_text(scratch / "enroot.conf", _ENROOT_CONF)
    words = [find_program("enroot"), "start", "--conf", str(scratch / "enroot.conf")]
    for mount in mounts:
        entry = f"{mount.source}:{mount.target}:none:x-create=auto,rbind{',ro' * mount.read_only}"
        words += ["--mount", entry.replace(" ", r"\040")]
    return [*words, str(image)]


def apptainer_words(image: Path, mounts: list[Mount], with_nvidia: bool) -> list[str]:
    words = [find_program("apptainer", "singularity"), "--silent", "exec", "--no-eval"]
    words += ["--no-mount", "home,cwd", "--pwd", "/", *["--nv"] * with_nvidia]
    if os.geteuid() == 0:
        # Root would ask for every capability, and a machine that is itself confined lacks some.
        words.append("--no-privs")
    elif not os.access("/dev/fuse", os.R_OK | os.W_OK):
        words.append("--unsquash")
    for mount in mounts:
        entry = f'type=bind,"source={mount.source}","destination={mount.target}"'
        words += ["--mount", entry + ",ro" * mount.read_only]
    return [*words, str(image), "/bin/sh", "-c", _APPTAINER_ENVIRONMENT, "sh"]


def enroot_variables(with_nvidia: bool) -> dict[str, str]:
    """What enroot and its hooks read from the job's environment, under pyxis too."""
    # A login shell would reset the image's PATH.
    variables = {"ENROOT_LOGIN_SHELL": "no", "ENROOT_MOUNT_HOME": "no"}
    if not with_nvidia:
        # A CUDA image asks for the driver, and would not start on a node that has none.
        return variables | {"NVIDIA_VISIBLE_DEVICES": "void"}
    defaults = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
    return variables | {name: os.environ.get(name, value) for name, value in defaults.items()}


def find_program(*names: str) -> str:
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise UserError(
        f"{names[0]} is not installed on {os.uname().nodename}, or not on its PATH. Load it in "
        "cluster.setup, or give this stage `image: host`."
    )
