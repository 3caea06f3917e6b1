"""A user's folder as a job sees it: the files that are in the key, and no others."""

from pathlib import Path

from snaketune.files import hash_json, replace_link
from snaketune.store.step import Local


def view_of(source: Local, store: Path) -> Path:
    """Libraries read whatever they find beside a model, so they are shown a folder of links."""
    if source.files is None:
        return source.path
    return store / ".views" / hash_json([str(source.path), source.files])[:20] / source.path.name


def make_view(source: Local, store: Path) -> Path:
    view = view_of(source, store)
    for name in source.files or ():
        if not (view / name).is_symlink():
            replace_link(view / name, Path(source.path, name))
    return view


def with_own_paths(message: str, sources: list[Local], store: Path) -> str:
    """A message about views, in the paths that the user knows."""
    for source in sources:
        message = message.replace(str(view_of(source, store)), str(source.path))
    return message
