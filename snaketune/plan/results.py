"""`results/<name>/`: links into the store, and the resolved config."""

import logging
import os
import re
from pathlib import Path

import yaml

from snaketune.errors import UserError
from snaketune.files import replace_link, write_text
from snaketune.store.claims import RESULTS
from snaketune.store.plan import Folder, Plan
from snaketune.store.product import Product
from snaketune.store.redo import with_redo_advice
from snaketune.store.survey import Survey

log = logging.getLogger(__name__)

# Every link that a run or a sweep can have. A user's own links are left alone.
_OWN_LINK = re.compile(r"adapter(-step-\d+)?|merged|export|(metrics|sweep)\.json|report\.html")


class Results:
    def __init__(self, plan: Plan, survey: Survey, shown: Folder) -> None:
        self._store, self._survey, self._shown = plan.store, survey, shown
        self.folder = RESULTS / shown.config["name"]

    def check_replaceable(self) -> None:
        for path in (self.folder / name for name in self._shown.links):
            if path.exists() and not path.is_symlink():
                raise UserError(
                    f"{path} is not a link that snaketune made, so it will not be replaced. "
                    "Move it away, or give the run another `name`."
                )

    def is_current(self) -> bool:
        config = self.folder / "config.yaml"
        if not config.is_file() or config.read_bytes() != self._config_text().encode():
            return False
        return {path.name: str(path.readlink()) for path in self._found()} == self._links()

    def update(self) -> None:
        """Link what is valid for this config and nothing else, so that two runs never mix."""
        self.check_replaceable()
        if self.is_current():
            return
        links = self._links()
        for path in self._found():
            path.unlink(missing_ok=True)
        write_text(self.folder / "config.yaml", self._config_text())
        for name, target in links.items():
            replace_link(self.folder / name, target)

    def _found(self) -> list[Path]:
        links = filter(Path.is_symlink, self.folder.glob("*"))
        return [p for p in links if p.name in self._shown.links or _OWN_LINK.fullmatch(p.name)]

    def _links(self) -> dict[str, str]:
        # Relative, so that a work folder can be moved with its store.
        here, store = self.folder.resolve(), self._store.resolve()
        return {
            name: os.path.relpath(Product(store, product).output / path, here)
            for links in (self._shown.links, self._shown.with_cards)
            for name, (product, path) in links.items()
            if self._survey.is_valid(product)
        }

    def _config_text(self) -> str:
        return yaml.safe_dump(self._shown.config, sort_keys=False, allow_unicode=True)


def link_run(plan: Plan, number: int) -> None:
    """One run of a sweep, as soon as it ends: another may yet fail."""
    results = Results(plan, Survey(plan), plan.runs[number])
    results.update()
    log.info("Results are in %s", results.folder)


def link_all(plan: Plan) -> None:
    survey = Survey(plan)
    folders = [Results(plan, survey, shown) for shown in plan.folders]
    for results in folders:
        results.update()
    if unfinished := [goal for goal in plan.goals if not survey.is_valid(goal)]:
        message = (
            f"{plan.steps[unfinished[0]].name} is out of date, because one of its inputs "
            "was rebuilt with other bytes. Run the same command again."
        )
        raise UserError(with_redo_advice(message, plan))
    log.info("Results are in %s", folders[-1].folder)
