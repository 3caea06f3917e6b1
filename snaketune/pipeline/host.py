"""The workflow that our rules are part of: our own Snakefile, or a user's that brings them in."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from snaketune.config.origins import KeyPath, as_typed, read_yaml
from snaketune.errors import UserError, did_you_mean
from snaketune.pipeline.graph import TARGETS
from snaketune.pipeline.invocation import Invocation, stopping_on_mistakes

_MARKER_VARIABLE = "SNAKETUNE_FINISHED"


class Host:
    invocation: Invocation

    def __init__(self, root: Path, config: Mapping[str, Any], renaming: str) -> None:
        """`renaming` is what follows `as` in `use rule *`, such as `tune_*`."""
        self._root, self._config = root, config
        self._prefix, _, self._suffix = renaming.partition("*")
        self._awaited: set[str] = set()
        self._is_job = False

    def begin(
        self, whole_config: Mapping[str, Any], files: Sequence[Path], has_own_rules: bool
    ) -> None:
        """In the main process. `files` made `whole_config`, of which ours may be one section."""
        given = self._config
        with stopping_on_mistakes():
            files = [file for file in files if file.exists()]
            if given != whole_config:
                given, files = _as_typed_in(files, given, whole_config), []
            self.invocation = Invocation.begin(self._root, given, files)
            if has_own_rules:
                # Their Slurm jobs parse our rules too, even when we have nothing to run.
                self.invocation.freeze()

    def join(self) -> None:
        self.invocation, self._is_job = Invocation.join(self._root), True

    def check_use(self, config: Mapping[str, Any], path_prefix: str | None) -> None:
        with stopping_on_mistakes():
            if config != self._config:
                raise UserError(
                    "A workflow can hold snaketune once. For several runs, give that one a `sweep`."
                )
            if path_prefix:
                raise UserError("The snaketune module takes no `prefix`. Set `name` and `store`.")

    def wait_for(self, target: str) -> None:
        with stopping_on_mistakes():
            if target not in (known := (*TARGETS, "all")):
                raise UserError(
                    f"finished('{target}'): no such target. {did_you_mean(target, known)}"
                )
        self._awaited.add(target)

    def finished_marker(self, scheduled: Invocation) -> str:
        # A job does not schedule, so it cannot tell whether there was anything to run.
        if not self._is_job:
            os.environ[_MARKER_VARIABLE] = scheduled.results_marker()
        return os.environ.get(_MARKER_VARIABLE, scheduled.linked_marker)

    def our_rules(self, names: Collection[str], files: Mapping[str, Path]) -> set[str]:
        """By our own names for them. `files` holds the file that defines each rule."""
        return {
            name.removeprefix(self._prefix).removesuffix(self._suffix)
            for name in names
            if name in files and self._is_ours(files[name].absolute())
        }

    def targets(self, names: Collection[str], files: Mapping[str, Path]) -> set[str]:
        """A target of the user's own stands for all that their rules wait for."""
        ours = self.our_rules(names, files)
        return ours | (self._awaited if len(ours) < len(names) else set())

    def _is_ours(self, file: Path) -> bool:
        return file == self._root / "Snakefile" or file.parent == self._root / "rules"


def _as_typed_in(
    files: Sequence[Path], section: Mapping[str, Any], whole: Mapping[str, Any]
) -> Any:
    """Undo YAML's guesses in a section of the user's files, as we do in a file of our own."""
    place = _place_of(section, whole, ())
    if place is None:
        return section
    origins = {path: origin for file in files for path, origin in read_yaml(file)[1].items()}
    return as_typed(section, origins, place)


def _place_of(section: Mapping[str, Any], within: Any, path: KeyPath) -> KeyPath | None:
    if within == section:
        return path
    inner = within.items() if isinstance(within, Mapping) else ()
    return next(filter(None, (_place_of(section, v, (*path, str(k))) for k, v in inner)), None)
