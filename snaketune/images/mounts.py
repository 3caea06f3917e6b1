"""The bind mounts that make paths work in a container as they do on the host, links included."""

import os
import site
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from snaketune.errors import UserError

_MOST_LINKS = 40
# Mounting one of these would hide the image's own.
_IMAGE_FOLDERS = {
    Path("/", name)
    for name in ("", "bin", "dev", "etc", "lib", "lib64", "opt", "opt/venv", "proc", "run", "sbin")
} | {Path("/usr", name) for name in ("", "bin", "lib", "local", "local/bin", "local/lib", "share")}


class Mount(NamedTuple):
    source: Path
    target: Path
    read_only: bool = False


def mounts_for(paths: Iterable[Path]) -> list[Mount]:
    """The fewest mounts that show the paths, and each link on the way to them."""
    wanted: set[Path] = set()
    aliases: set[Mount] = set()
    for path in paths:
        links, real = _follow(path.absolute())
        if not real.exists():
            continue
        if real in _IMAGE_FOLDERS:
            raise UserError(f"Mounting {real} would hide the image's own. Use a folder inside it.")
        wanted.add(real)
        for link in links:
            # A link is shown as a link where it can be, since `..` after it leaves its target.
            if link.parent in _IMAGE_FOLDERS:
                aliases.add(Mount(link.resolve(), link))
            else:
                wanted.add(link.parent)
    files = Counter(path.parent for path in wanted if path.is_file())
    wanted |= {folder for folder, count in files.items() if count > 1} - _IMAGE_FOLDERS
    outermost = (path for path in wanted if wanted.isdisjoint(path.parents))
    return sorted({Mount(path, path) for path in outermost} | aliases)


def links_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from filter(Path.is_symlink, (Path(parent, name) for name in (*folders, *files)))


def covers_for_host_packages(mounts: list[Mount], work: Path, empty: Path) -> list[Mount]:
    """Empty folders over the host's site-packages, where a mount would show them."""
    folders = {*map(Path, site.getsitepackages()), Path(site.getusersitepackages())}
    folders |= set(work.glob("*/lib/python3*/site-packages"))
    return [
        Mount(empty, mount.target / folder.relative_to(mount.source), read_only=True)
        for folder in sorted({folder.resolve() for folder in folders if folder.is_dir()})
        for mount in mounts
        if mount.source in folder.parents
    ]


def _follow(path: Path) -> tuple[list[Path], Path]:
    """The links that the kernel passes to reach a path, and where it ends."""
    links: list[Path] = []
    here, ahead = Path("/"), list(reversed(path.parts))
    while ahead:
        name = ahead.pop()
        step = here.parent if name == ".." else here / name
        if not step.is_symlink():
            here = step
            continue
        links.append(step)
        if len(links) > _MOST_LINKS:
            raise UserError(f"{path} is a link that leads in a circle.")
        ahead += reversed(step.readlink().parts)
    return links, here
